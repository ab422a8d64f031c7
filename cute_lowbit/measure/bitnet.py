"""Cases for ternary weights against int8 activations."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

import cute_lowbit
from cute_lowbit.formats.bitnet import bitgemm, layout
from cute_lowbit.formats.bitnet.format import BitNet
from cute_lowbit.measure import cases
from cute_lowbit.measure.cases import OURS, Builder, Contender, Op
from cute_lowbit.measure.timing import Call
from cute_lowbit.ops import quantize
from cute_lowbit.runtime.devices import Unavailable

CHAIN_LENGTH = 200


class Tokens(NamedTuple):
    x: torch.Tensor
    a: torch.Tensor
    s: torch.Tensor


class Ternary(cases.Problem):
    """The product, from activations that are already quantised."""

    operand_dtype = torch.int8

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.read_bytes = n * k // 4
        self.w = self.random_integers(-1, 2, n, k, dtype=torch.int8)
        self.packed = layout.pack(self.w)
        # Outputs then spread as the inputs do, which a chain needs.
        self.ws = torch.full((1,), (1.5 / k) ** 0.5, dtype=torch.bfloat16, device=device)

    def inputs(self, m: int) -> Tokens:
        x = torch.randn(m, self.k, dtype=torch.bfloat16, device=self.device)
        return Tokens(x, *quantize.reference(x, x.dtype))

    def reference(self, inputs: Tokens) -> torch.Tensor:
        return self.rescale(inputs.a.float() @ self.w.float().T, inputs)  # These sums are exact in fp32.

    def rescale(self, sums: torch.Tensor, inputs: Tokens) -> torch.Tensor:
        return layout.rescale(sums, inputs.s, self.ws, None).bfloat16()

    def builders(self) -> dict[str, Builder]:
        return {
            **cases.each_backend(self.matmul, cases.BACKENDS),
            f"{OURS}:function": self.function,
            f"{OURS}:no_pdl": self.plain_launch,
        }

    def layer(self, backend: str = "auto") -> Any:
        return cute_lowbit.BitLinear(self.packed, self.ws, backend=backend)

    def matmul(self, backend: str) -> Contender:
        os.environ.pop(bitgemm.SETTING, None)  # Or `wmma` would run the original, which has its own column.
        layers = self.cold_copies(self.layer(backend))
        return Contender(lambda t: [functools.partial(layer.matmul, t.a, t.s) for layer in layers])

    def plain_launch(self) -> Contender:
        calls = self.matmul("auto").calls
        return Contender(lambda t: [*map(cases.without_dependent_launch, calls(t))] if len(t.a) == 1 else [])

    def function(self) -> Contender:
        gemm = cute_lowbit.bitlinear_fused_int8xint2
        self.packed_weights.append((BitNet.pack(self.packed, self.ws, reorders=False), "auto"))
        copies = self.cold_copies(self.packed)
        return Contender(lambda t: [functools.partial(gemm, t.a, packed, t.s, self.ws) for packed in copies])

    def originals(self, bitgemm: Path | None) -> dict[str, Builder]:
        return {"bitgemm.cu": functools.partial(self.original, bitgemm)} if type(self) is Ternary else {}

    def original(self, path: Path | None) -> Contender:
        """Microsoft's kernel, built from the file at `path`."""
        if path is None:
            raise Unavailable("absent: give its path with --bitgemm")
        if (self.n, self.k) not in bitgemm.SHAPES:
            raise Unavailable("it takes only its own four shapes")
        ws = bitgemm.scales(self.ws, None, self.n)
        copies = self.cold_copies(self.packed)

        def gemm(t: Tokens, packed: torch.Tensor) -> torch.Tensor:
            out = t.x.new_empty(len(t.x), self.n)
            bitgemm.gemm(t.a, packed, t.s, ws, out, path)
            return out

        return Contender(lambda t: [functools.partial(gemm, t, packed) for packed in copies])


class Forward(Ternary):
    """The whole layer, from bf16 input."""

    def builders(self) -> dict[str, Builder]:
        return {OURS: self.forward}

    def forward(self) -> Contender:
        layers = self.cold_copies(self.layer())
        return Contender(lambda t: [functools.partial(layer, t.x) for layer in layers])


class Eager(Ternary):
    """One layer, called again and again from Python."""

    def builders(self) -> dict[str, Builder]:
        return {OURS: self.one_layer, f"{OURS}:function": self.function}

    def one_layer(self) -> Contender:
        layer = self.layer()
        self.packed_weights.append((layer._packed, "auto"))
        return Contender(lambda t: [functools.partial(layer.matmul, t.a, t.s)])


class Chain(cases.Problem):
    """Different square layers, each reading the output of the one before."""

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.links = [Ternary(n, k, device) for _ in range(CHAIN_LENGTH if self.is_timed else 3)]

    def inputs(self, m: int) -> torch.Tensor:
        return self.links[0].inputs(m).x

    def reference(self, inputs: torch.Tensor) -> torch.Tensor:
        return functools.reduce(
            lambda x, link: link.reference(Tokens(x, *quantize.reference(x, x.dtype))), self.links, inputs
        )

    def builders(self) -> dict[str, Builder]:
        return {
            OURS: lambda: Contender(lambda x: [self.run(x)]),
            f"{OURS}:no_pdl": lambda: Contender(lambda x: [cases.without_dependent_launch(self.run(x))]),
        }

    @functools.cached_property
    def layers(self) -> torch.nn.Sequential:
        return torch.nn.Sequential(*(link.layer() for link in self.links))

    def run(self, x: torch.Tensor) -> Call:
        return functools.partial(self.layers, x)


_SQUARE = ((2560, 2560),)
OPS = (
    Op("w2a8", "W2A8 product", Ternary, bitgemm.SHAPES, cases.MS, on_models=True, sample="bitnet"),
    Op("w2a8_forward", "W2A8 layer, from bf16 input", Forward, bitgemm.SHAPES, cases.MS, variant_of="w2a8"),
    Op(
        "w2a8_chain",
        f"W2A8 layer in a dependent chain of {CHAIN_LENGTH}",
        Chain,
        _SQUARE,
        (1, 16),
        steps=CHAIN_LENGTH,
    ),
    Op("w2a8_host", "W2A8 product, host time of an eager call", Eager, _SQUARE, (1,), host_time=True),
)
