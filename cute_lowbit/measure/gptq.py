"""Cases for GPTQ's weights."""

import copy
import functools

import torch

import cute_lowbit
from cute_lowbit.formats.gptq.fields import write_fields
from cute_lowbit.measure import cases
from cute_lowbit.measure.cases import LLAMA_SHAPES, MS, OURS, PLAIN, Builder, Contender, Op

GROUP_SIZE = 128


class Int4(cases.HalfProduct):
    """Symmetric weights. `codes` is [N, K]; `zeros` and `scales` are [N, groups]."""

    bits = 4
    zero_points = False
    act_order = False
    backends: tuple[str, ...] = cases.DSL_BACKENDS

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        bits, groups, middle = self.bits, k // GROUP_SIZE, 2 ** (self.bits - 1)
        self.read_bytes = n * k * bits // 8 + n * groups * 2 + n * groups * bits // 8 * self.zero_points
        self.codes = self.random_integers(0, 2 * middle, n, k, dtype=torch.uint8)
        bounds = (1, 2 * middle) if self.zero_points else (middle, middle + 1)
        self.zeros = self.random_integers(*bounds, n, groups, dtype=torch.uint8)
        self.scales = (torch.rand(n, groups, device=device) * 0.01 + 0.005).half()
        order = torch.randperm if self.act_order else torch.arange
        self.g_idx = order(k, device=device) // GROUP_SIZE

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        return (self.codes.half() - self.zeros.half()[:, self.g_idx]) * self.scales[:, self.g_idx]

    def checkpoint(self, zero_offset: int) -> tuple[torch.Tensor, ...]:
        """qweight, qzeros and scales, with `zero_offset` taken off the stored zeros."""
        qzeros = write_fields(self.zeros - zero_offset, self.bits).T.contiguous()
        return write_fields(self.codes.T, self.bits), qzeros, self.scales.T.contiguous()

    def builders(self) -> dict[str, Builder]:
        return cases.each_backend(self.forward, self.backends)

    def forward(self, backend: str) -> Contender:
        config = {
            "bits": self.bits,
            "group_size": GROUP_SIZE,
            "sym": not self.zero_points,
            "desc_act": self.act_order,
            "checkpoint_format": "gptq_v2",
        }
        qweight, qzeros, scales = self.checkpoint(0)
        layer = cute_lowbit.GPTQLinear(
            qweight, qzeros, scales, self.g_idx.int(), config=config, backend=backend
        )
        return self.forward_of(layer)


class ZeroPoints(Int4):
    zero_points = True
    backends = ()


class ActOrder(Int4):
    act_order = True
    backends = ()

    def builders(self) -> dict[str, Builder]:
        return {**super().builders(), PLAIN: self.presorted}

    def presorted(self) -> Contender:
        """The same product with nothing to gather."""
        twin, order = copy.copy(self), self.g_idx.argsort(stable=True)
        twin.codes, twin.g_idx = self.codes[:, order], self.g_idx[order]
        calls = twin.forward("auto").calls
        return Contender(lambda x: calls(x[:, order].contiguous()), self.tolerance)


class OtherWidth(Int4):
    def __init__(self, bits: int, n: int, k: int, device: str) -> None:
        self.bits = bits
        super().__init__(n, k, device)

    def builders(self) -> dict[str, Builder]:
        return super().builders() | ({PLAIN: self.widened} if self.bits < 4 else {})

    def widened(self) -> Contender:
        """The same weights, held at 4 bits."""
        twin, gain = copy.copy(self), 8 - 2 ** (self.bits - 1)
        twin.bits, twin.codes, twin.zeros = 4, self.codes + gain, self.zeros + gain
        return twin.forward("auto")


class Reconstruct(Int4):
    zero_points = True

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.write_bytes = 2 * n * k

    def reference(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.dense.T

    def builders(self) -> dict[str, Builder]:
        return {OURS: self.reconstruct}

    def reconstruct(self) -> Contender:
        matrices = self.cold_copies(cute_lowbit.Q4Matrix(*self.checkpoint(1)))
        calls = [
            functools.partial(each.reconstruct, out=self.scales.new_empty(self.k, self.n))
            for each in matrices
        ]
        return Contender(lambda _: calls)


def _other_width(bits: int) -> Op:
    problem, title = functools.partial(OtherWidth, bits), f"W{bits}A16, symmetric"
    return Op(f"w{bits}a16", title, problem, LLAMA_SHAPES, MS, variant_of="w4a16", sample=f"gptq{bits}")


OPS = (
    Op("w4a16", "W4A16, symmetric", Int4, LLAMA_SHAPES, MS, on_models=True, sample="gptq"),
    Op("w4a16_zp", "W4A16 with zero points", ZeroPoints, LLAMA_SHAPES, MS, variant_of="w4a16"),
    Op("w4a16_actorder", "W4A16 with act-order", ActOrder, LLAMA_SHAPES, MS, variant_of="w4a16"),
    *map(_other_width, (2, 3, 8)),
    Op("reconstruct", "GPTQ reconstruct", Reconstruct, LLAMA_SHAPES),
)
