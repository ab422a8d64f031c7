"""What each kind of layer registers, and the helpers that they share."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import torch


@singledispatch
def take_columns(layer: Any, runs: Sequence[range]) -> Any:
    """The layer that gives those outputs, one run after another."""
    raise TypeError(f"a {type(layer).__name__} can't be cut")


@singledispatch
def take_rows(layer: Any, inputs: range, with_bias: bool) -> Any:
    """The layer that takes only those inputs."""
    raise TypeError(f"a {type(layer).__name__} can't be cut")


def join(layers: Sequence[Any]) -> Any:
    """One layer that gives all their outputs side by side, or None where the format doesn't allow it."""
    first = layers[0]
    if any(type(layer) is not type(first) or layer.in_features != first.in_features for layer in layers):
        return None
    return join_alike(first, layers)


@singledispatch
def join_alike(first: Any, layers: Sequence[Any]) -> Any:
    return None


def pick(values: torch.Tensor | None, runs: Sequence[range], dim: int = 0) -> Any:
    return (
        None if values is None else torch.cat([values.narrow(dim, run.start, len(run)) for run in runs], dim)
    )


def joined_biases(biases: Sequence[torch.Tensor | None], layers: Sequence[Any]) -> torch.Tensor | None:
    some = next((bias for bias in biases if bias is not None), None)
    if some is None:
        return None
    pairs = zip(biases, (layer.out_features for layer in layers), strict=True)
    return torch.cat([some.new_zeros(n) if bias is None else bias[:n] for bias, n in pairs])
