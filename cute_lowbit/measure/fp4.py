"""Cases for FP4 and FP8 weights, in bf16 as their checkpoints are."""

import functools
from abc import abstractmethod

import torch

import cute_lowbit
from cute_lowbit.measure import cases
from cute_lowbit.measure.cases import LLAMA_SHAPES, MS, Builder, Contender, Op
from cute_lowbit.runtime.hardware import ceil_div

FP8_BLOCK = 128
_CODE_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def decoded(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    sizes = torch.tensor(_CODE_SIZES, device=codes.device)
    values = torch.cat([sizes, -sizes])[torch.stack([codes & 15, codes >> 4], -1).int()]
    return values.view(*scales.shape, -1).mul_(scales.float()[..., None]).flatten(1)


class SmallFloats(cases.HalfProduct):
    operand_dtype = torch.bfloat16
    tolerance = 4e-3  # Rounding the output to bf16 errs by 1.7e-3, and rounding weights by as much.

    @abstractmethod
    def layer(self, backend: str) -> torch.nn.Module:
        """Ours."""

    def inputs(self, m: int) -> torch.Tensor:
        return torch.randn(m, self.k, dtype=torch.bfloat16, device=self.device)

    def builders(self) -> dict[str, Builder]:
        return cases.each_backend(self.forward, cases.DSL_BACKENDS)

    def forward(self, backend: str) -> Contender:
        return self.forward_of(self.layer(backend))


class Mxfp4(SmallFloats):
    """`codes` and `scales` are a checkpoint's bytes."""

    block, scale_bytes, scale_dtype = 32, range(118, 123), torch.float8_e8m0fnu
    global_scale: torch.Tensor | None = None

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.codes = self.random_integers(0, 256, n, k // 2, dtype=torch.uint8)
        least, stop = self.scale_bytes.start, self.scale_bytes.stop
        self.scales = self.random_integers(least, stop, n, k // self.block, dtype=torch.uint8)
        self.read_bytes = self.codes.nbytes + self.scales.nbytes

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        values = decoded(self.codes, self.scales.view(self.scale_dtype))
        return values if self.global_scale is None else values.mul_(self.global_scale)

    def layer(self, backend: str) -> torch.nn.Module:
        return cute_lowbit.FP4Linear(self.codes, self.scales, backend=backend)


class Nvfp4(Mxfp4):
    block, scale_bytes, scale_dtype = 16, range(0x60, 0x7F), torch.float8_e4m3fn

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.global_scale = torch.full((1,), 0.1 / 2688, device=device)

    def layer(self, backend: str) -> torch.nn.Module:
        scales = self.scales.view(self.scale_dtype)
        return cute_lowbit.FP4Linear(self.codes, scales, self.global_scale, backend=backend)


class Fp8(SmallFloats):
    """A scale for each row."""

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.weight = torch.randn(n, k, dtype=torch.bfloat16, device=device).mul_(48).to(torch.float8_e4m3fn)
        self.scales = self.random_scales()
        self.read_bytes = self.weight.nbytes + self.scales.nbytes

    def random_scales(self) -> torch.Tensor:
        return ((1 + torch.rand(self.n, 1, device=self.device)) / 4096).bfloat16()

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        return self.weight.float().mul_(self.scales)

    def layer(self, backend: str) -> torch.nn.Module:
        return cute_lowbit.FP8Linear(self.weight, self.scales, backend=backend)


class BlockFp8(Fp8):
    def random_scales(self) -> torch.Tensor:
        blocks = [ceil_div(size, FP8_BLOCK) for size in (self.n, self.k)]
        return (1 + torch.rand(blocks, device=self.device)) / 4096

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        each = self.scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
        return self.weight.float().mul_(each[: self.n, : self.k])


OPS = (
    Op("nvfp4", "NVFP4", Nvfp4, LLAMA_SHAPES, MS, on_models=True, sample="nvfp4"),
    Op("mxfp4", "MXFP4", Mxfp4, LLAMA_SHAPES, MS, on_models=True, sample="mxfp4"),
    Op("fp8", "FP8, a scale for each row", Fp8, LLAMA_SHAPES, MS, on_models=True, sample="fp8"),
    Op(
        "fp8_block",
        "FP8, a scale for each block",
        BlockFp8,
        LLAMA_SHAPES,
        MS,
        variant_of="fp8",
        sample="fp8:block",
    ),
)
