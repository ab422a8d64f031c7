"""Sparing an MLP's down projection its gather, by keeping gate's and up's outputs in its order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cute_lowbit.layers.linear import PackedLinear

ARCHITECTURES = {
    f"{family}ForCausalLM" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "Gemma2", "Gemma3")
}
"""vLLM shows us layers and not what lies between them. In these, that treats every feature alike."""


class Fold:
    """An MLP's served gate and up, and then its down. It holds once both have weights that allow it."""

    def __init__(self) -> None:
        self.members: list[Any] = []

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside, both hold their weights as the checkpoint has them, so either can take new ones."""
        if (order := self._order()) is not None:
            self._reorder(order.argsort())
        try:
            yield
        finally:
            if (order := self._order()) is not None:
                self._reorder(order)
                self._skip_gather()

    def _order(self) -> torch.Tensor | None:
        if len(self.members) < 2:
            return None
        first, down = (each.module for each in self.members)
        order = down._packed.tensors.get("x_map") if isinstance(down, PackedLinear) else None
        if first is None or order is None or len(order) != down.in_features:  # Padding is no permutation.
            return None
        layers = self._feeders()
        if any(type(layer) is not type(down) or layer.bias is not None for layer in layers):
            return None
        is_gated = [layer.out_features for layer in layers] in ([2 * len(order)], [len(order)] * 2)
        return order if is_gated else None

    def _feeders(self) -> list[Any]:
        first = self.members[0].module
        return list(first) if isinstance(first, torch.nn.ModuleList) else [first]

    def _reorder(self, order: torch.Tensor) -> None:
        """In place, since the addresses are in vLLM's CUDA graphs."""
        for layer in self._feeders():
            whole = torch.cat([order + start for start in range(0, layer.out_features, len(order))])
            layer._weights.copy_(layer._format.reordered(layer._weights, whole))

    def _skip_gather(self) -> None:
        """The twin shares the layer's memory."""
        served = self.members[1]
        if served.running is served.module:
            packed = served.module._packed
            served.run(served.module._like(packed._replace(tensors={**packed.tensors, "x_map": None})))
