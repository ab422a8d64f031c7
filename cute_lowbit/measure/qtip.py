"""Cases for QTIP's trellis weights, in the published configuration."""

import functools
from typing import Any

import torch

import cute_lowbit
from cute_lowbit.formats.qtip.format import PUBLISHED
from cute_lowbit.measure import cases
from cute_lowbit.measure.cases import LLAMA_SHAPES, OURS, Builder, Contender, Op

_STATE_BITS = 16
_TABLE_BITS = 9


class Trellis(cases.HalfProduct):
    """The product alone, without the Hadamard transforms."""

    def __init__(self, bits: int, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.bits = bits
        self.read_bytes = n * k * bits // 8
        self.trellis = self.random_integers(-(2**15), 2**15, n * k // 256, 16 * bits, dtype=torch.int16)
        self.tlut = torch.randn(2**_TABLE_BITS, 2, dtype=torch.float16, device=device)
        self.su, self.sv = torch.randn(k, device=device).sign(), 0.02 * torch.randn(n, device=device).sign()

    @functools.cached_property
    def expanded_lut(self) -> torch.Tensor:
        states = torch.arange(2**_STATE_BITS, device=self.device)
        hashes = states * (states + 1)
        lut = self.tlut[(hashes >> 15 - _TABLE_BITS) % 2**_TABLE_BITS]
        lut[:, 0] *= 1 - 2 * (hashes >> 15 & 1)
        return lut

    def decode(self, trellis: torch.Tensor, backend: str = "auto") -> torch.Tensor:
        sizes = (_STATE_BITS, _TABLE_BITS, self.bits, 1, self.n, self.k)
        return cute_lowbit.decode_compressed(*sizes, trellis.view(-1), self.expanded_lut, backend=backend)

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        return self.decode(self.trellis, "torch")

    def layer(self, backend: str) -> Any:
        config = {**PUBLISHED, "K": self.bits}
        return cute_lowbit.TrellisLinear(
            self.trellis, self.tlut, self.su, self.sv, config=config, backend=backend
        )

    def builders(self) -> dict[str, Builder]:
        return cases.each_backend(self.product, cases.DSL_BACKENDS)

    def product(self, backend: str) -> Contender:
        layer = self.layer(backend)
        return self.forward_of(layer._like(layer._format.bare(layer._packed.tensors)))


class Layer(Trellis):
    """The product between its two Hadamard transforms."""

    tolerance = 2e-3  # Each of the three steps rounds to fp16.

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        return self.layer("torch").dequantize()

    def builders(self) -> dict[str, Builder]:
        return {OURS: self.forward}

    def forward(self) -> Contender:
        return self.forward_of(self.layer("auto"))


class Decode(Trellis):
    def __init__(self, bits: int, n: int, k: int, device: str) -> None:
        super().__init__(bits, n, k, device)
        self.write_bytes = 2 * n * k

    def reference(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.dense

    def builders(self) -> dict[str, Builder]:
        return {OURS: self.decoder}

    def decoder(self) -> Contender:
        return cases.on_each_copy(self.decode, self.cold_copies(self.trellis))


def _ops(bits: int) -> tuple[Op, ...]:
    product, layer, decode = (functools.partial(kind, bits) for kind in (Trellis, Layer, Decode))
    name, title = f"qtip{bits}", f"QTIP {bits}-bit"
    return (
        Op(name, f"{title} product", product, LLAMA_SHAPES, (1, 8, *cases.MS[1:]), sample=name),
        Op(f"{name}_layer", f"{title} layer", layer, LLAMA_SHAPES, (1, 16, 1024), variant_of=name),
        Op(f"decode{bits}", f"{title} decode", decode, LLAMA_SHAPES[:2]),
    )


OPS = (*_ops(2), *_ops(3), *_ops(4))
