"""The activation between an expert's products."""

from typing import NamedTuple

import torch
from torch.nn import functional

ACTIVATIONS = ("silu", "relu2", "gelu_tanh", "swiglu_oai")


class Gate(NamedTuple):
    activation: str
    alpha: float = 1.702
    limit: float = 7.0

    def reference(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if self.activation == "swiglu_oai":
            gate = gate.clamp(max=self.limit)
            return gate * (self.alpha * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)
        if self.activation == "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * up
        return (functional.silu(gate) if self.activation == "silu" else gate.relu().square()) * up
