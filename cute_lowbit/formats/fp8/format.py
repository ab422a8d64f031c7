"""FP8 weights as a `Format`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cute_lowbit.formats import small_floats
from cute_lowbit.formats.fp8 import layout
from cute_lowbit.formats.fp8.layout import BLOCK
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.layers import cpu
from cute_lowbit.layers.format import PackedWeights, Stacked, Tensors, joined_biases, kernel_vector, pick
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.hardware import ceil_div

_E4M3 = torch.float8_e4m3fn
_NANS = 0xFF


@dataclass(frozen=True)
class Fp8(small_floats.SmallFloats):
    """Scales by block lie in the units, and `export` has its own copy of them, `block_scales`."""

    by_block: bool
    scale_shape: tuple[int, ...]

    OPERANDS = ("weights", "output_scales", "bias")
    SAMPLES = ("fp8", "fp8:block")
    ACTIVATIONS = (torch.bfloat16, torch.float16)

    @classmethod
    def pack(
        cls, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None = None
    ) -> PackedWeights:
        small_floats.check_matrix("weight", weight, (_E4M3,))
        checks.tensor("scale", scale, (*checks.FLOATS, torch.float64))
        n, k = weight.shape
        blocks = (ceil_div(n, BLOCK), ceil_div(k, BLOCK))
        by_block = scale.numel() != 1 and scale.shape not in ((n,), (n, 1))
        if by_block and scale.shape != blocks:
            raise ValueError(
                f"scale has shape {list(scale.shape)}; wanted one value, {[n, 1]} for one in each row, "
                f"or {list(blocks)} for blocks of {BLOCK} x {BLOCK}"
            )
        if bias is not None:
            checks.float_vector("bias", bias, n)
        checks.same_device("weight", weight, scale=scale, bias=bias)
        codes, scale = weight.detach().view(torch.uint8), scale.detach()
        if (codes | 0x80).max() == _NANS:
            checks.finite("weight", weight.half())
        small_floats.check_scales("scale", scale.float())
        weights = layout.pack(codes, scale if by_block else None)
        rows = len(weights) * UNIT_ROWS
        tensors = {
            "weights": weights,
            "output_scales": None if by_block else small_floats.kernel_scales(scale, rows),
            "block_scales": scale.clone(memory_format=torch.contiguous_format) if by_block else None,
            "bias": kernel_vector(bias, rows),
        }
        return PackedWeights(cls(n, k, by_block, tuple(scale.shape)), tensors)

    @classmethod
    def sample(cls, name: str, n: int, k: int, device: Any) -> PackedWeights:
        shape = (ceil_div(n, BLOCK), ceil_div(k, BLOCK)) if "block" in name else (n, 1)
        scale = (0.5 + torch.rand(shape, device=device)) / (32 * k**0.5)
        return cls.pack((32 * torch.randn(n, k, device=device)).to(_E4M3), scale)

    def export(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        weight = layout.unpack(tensors["weights"], self.by_block)[: self.n, : self.k].clone()
        scale = (
            tensors["block_scales"].clone()
            if self.by_block
            else self.exported_scales(tensors, self.scale_shape)
        )
        return {"weight": weight, "scale": scale, **self.exported_bias(tensors)}

    def keywords(self) -> dict[str, Any]:
        return {}

    def decoded(self, weights: torch.Tensor) -> torch.Tensor:
        values = layout.unpack(weights, self.by_block).float()
        if self.by_block:
            values.view(len(weights), UNIT_ROWS, -1, UNIT_K).mul_(layout.unit_scales(weights)[:, None, :, :1])
        return values[:, : self.k]

    def encoding(self, operand: torch.dtype, sm: int) -> Encoding:
        return layout.encoding(self.by_block, operand, sm)

    def cpu_decoder(self) -> cpu.Decoder:
        return layout.cpu_decoder(self.by_block)

    def random_units(self, n: int, k: int, generator: torch.Generator) -> tuple[torch.Tensor, None]:
        codes = torch.randn(n, k, generator=generator).to(_E4M3).view(torch.uint8)
        scales = 0.5 + torch.rand(ceil_div(n, BLOCK), k // BLOCK, generator=generator)
        return layout.pack(codes, scales if self.by_block else None), None

    def _blocks_of(self, runs: Sequence[range], size: int, what: str) -> list[range]:
        """A lone run may be an equal part of one block. Equal shards are all refused, or none is."""
        for run in runs:
            is_whole = run.start % BLOCK == 0 and (
                run.stop % BLOCK == 0 or (run.stop == size and run is runs[-1])
            )
            is_part = len(runs) == 1 and (size <= BLOCK or BLOCK % len(run) == run.start % len(run) == 0)
            if not is_whole and not is_part:
                raise ValueError(
                    f"{what} {run.start} to {run.stop} of {size} cut a block of {BLOCK}, "
                    "which shares a scale, in two; use fewer shards"
                )
        return [range(run.start // BLOCK, ceil_div(run.stop, BLOCK)) for run in runs]

    def columns(self, tensors: Tensors, runs: Sequence[range]) -> PackedWeights:
        whole = self.export(tensors)
        if self.by_block:
            scale = pick(whole["scale"], self._blocks_of(runs, self.n, "outputs"))
        else:
            scale = small_floats.cut_scales(whole["scale"], runs)
        return self.pack(pick(whole["weight"], runs), scale, pick(whole.get("bias"), runs))

    def rows(self, tensors: Tensors, inputs: range, with_bias: bool) -> PackedWeights:
        whole = self.export(tensors)
        scale = whole["scale"]
        if self.by_block:
            scale = pick(scale, self._blocks_of([inputs], self.k, "inputs"), 1)
        return self.pack(pick(whole["weight"], [inputs], 1), scale, whole.get("bias") if with_bias else None)

    @classmethod
    def join(cls, parts: Sequence[PackedWeights]) -> PackedWeights | None:
        kinds, widths = {each.by_block for each, _ in parts}, [each.n for each, _ in parts]
        if len(kinds) > 1 or (True in kinds and any(n % BLOCK for n in widths[:-1])):
            return None
        states = [each.export(held) for each, held in parts]
        scales = [state["scale"].float() for state in states]
        return cls.pack(
            torch.cat([state["weight"] for state in states]),
            torch.cat(scales) if True in kinds else small_floats.joined_scales(scales, widths),
            joined_biases([state.get("bias") for state in states], widths),
        )

    @classmethod
    def stack(cls, parts: Sequence[PackedWeights]) -> Stacked | None:
        if len({each.by_block for each, _ in parts}) > 1:
            return None
        tensors = small_floats.stacked_operands(parts)
        whole = replace(parts[0].format, n=len(tensors["weights"]) * UNIT_ROWS)
        return Stacked(PackedWeights(whole, tensors), parts)
