"""Cases for any format, from its registered samples. One with cases of its own needs none of these."""

import functools

import torch

from cute_lowbit.formats import registry
from cute_lowbit.measure import cases
from cute_lowbit.measure.cases import Builder, Contender, Op


class Layer(cases.HalfProduct):
    tolerance = 2e-2  # A format may round its activations to 8 bits.

    def __init__(self, sample: str, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.layer = registry.random_layer(sample, n, k, device)
        self.read_bytes = sum(tensor.nbytes for tensor in self.layer._packed.operands.values())

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        return self.layer.dequantize()

    def builders(self) -> dict[str, Builder]:
        return cases.each_backend(self.forward, cases.DSL_BACKENDS)

    def forward(self, backend: str) -> Contender:
        return self.forward_of(self.layer._holding(self.layer._packed, backend))


def op(sample: str) -> Op:
    problem = functools.partial(Layer, sample)
    return Op(sample, f"{sample} layer", problem, cases.LLAMA_SHAPES, cases.MS, on_models=True, sample=sample)
