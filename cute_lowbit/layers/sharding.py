"""Shards: cutting a layer along N (columns) or K (rows), joining along N, and summing over processes.

Packed layers are cut by their format. Dense ones, which a checkpoint may leave among them, are cut here.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from cute_lowbit.layers.format import joined_biases, pick


def check_rank(rank: int, world_size: int, group: Any) -> None:
    for name, value in (("rank", rank), ("world_size", world_size)):
        if not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}; wanted an integer")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank} and world_size {world_size}; wanted 0 <= rank < world_size")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is a {type(group).__name__}; wanted a torch.distributed process group")
    if group is not None and group.size() != world_size:
        raise ValueError(f"world_size is {world_size}; wanted {group.size()}, the size of group")


def share(count: int, rank: int, size: int, granule: int = 1) -> range:
    """That rank's part of `count`, in whole granules and as even as they allow."""
    granules = count // granule
    return range(granules * rank // size * granule, granules * (rank + 1) // size * granule)


def equal_share(kind: str, widths: list[int], rank: int, world_size: int, group: Any) -> list[range]:
    """That rank's part of each of the runs that lie side by side."""
    if kind not in ("column", "row"):
        raise ValueError(f"kind is {kind!r}; wanted 'column' or 'row'")
    check_rank(rank, world_size, group)
    if any(width % world_size for width in widths):
        features = "outputs" if kind == "column" else "inputs"
        sizes = " + ".join(map(str, widths))
        raise ValueError(
            f"world_size is {world_size}; wanted one that divides the layer's {sizes} {features}"
        )
    return side_by_side(widths, [share(width, rank, world_size) for width in widths])


def side_by_side(widths: Sequence[int], runs: Sequence[range]) -> list[range]:
    """Where a run of each of several matrices lies, once they are joined."""
    starts = accumulate(widths, initial=0)
    return [range(at + run.start, at + run.stop) for at, run in zip(starts, runs, strict=False)]


def _is_dense(layer: Any) -> bool:
    return not hasattr(layer, "_format")


def columns(layer: Any, runs: Sequence[range]) -> Any:
    if _is_dense(layer):
        return dense_layer(pick(layer.weight, runs), pick(layer.bias, runs))
    return layer._columns(runs)


def row_shard(layer: Any, inputs: range, group: Any) -> Any:
    if _is_dense(layer):
        return RowShard(
            dense_layer(pick(layer.weight, [inputs], 1), None if inputs.start else layer.bias), group
        )
    return layer._row_shard(inputs, group)


def join(layers: Sequence[Any]) -> Any:
    """One layer that gives all their outputs side by side, or None where the format doesn't allow it."""
    first = layers[0]
    if any(type(layer) is not type(first) or layer.in_features != first.in_features for layer in layers):
        return None
    if not _is_dense(first):
        return first._joined(layers)
    bias = joined_biases([layer.bias for layer in layers], [layer.out_features for layer in layers])
    return dense_layer(torch.cat([layer.weight for layer in layers]), bias)


def dense_layer(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.detach())
    if bias is not None:
        layer.bias = torch.nn.Parameter(bias.detach())
    return layer


def all_reduce(values: torch.Tensor, group: Any) -> torch.Tensor:
    """The sum over the group, taken in fp32 and rounded once. fp32 values are summed in place."""
    total = values.detach().float().contiguous()
    dist.all_reduce(total, group=group)
    return without_gradient(total.to(values.dtype), values)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> None:
        raise RuntimeError(
            "a layer that is split over processes has no backward pass; "
            "to train, load the model with tensor_parallel=False"
        )


def without_gradient(result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Backward from `result` raises. Else it would go round by a residual sum, and be wrong in silence."""
    return _NoGradient.apply(result, source) if source.requires_grad and torch.is_grad_enabled() else result


class RowShard(torch.nn.Module):
    """Takes this process's inputs, and gives the whole layer's output."""

    def __init__(self, part: Any, group: Any) -> None:
        super().__init__()
        self.part, self.group = part, group
        self.in_features, self.out_features = part.in_features, part.out_features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return all_reduce(self.part(x), self.group)

    def dequantize(self) -> torch.Tensor:
        return self.part.dequantize()


class ExpertsShard(torch.nn.Module):
    """Takes a whole layer's arguments. Its `part` holds the experts from `first` on, or a slice of each."""

    def __init__(self, part: Any, first: int, group: Any) -> None:
        super().__init__()
        self.part, self.first, self.group = part, first, group

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        share = self.part(x, ids - self.first if self.first else ids, weights)
        return share if self.group is None else all_reduce(share, self.group)

    def dequantize(self) -> tuple[torch.Tensor, ...]:
        return self.part.dequantize()


class SpanningNorm(torch.nn.Module):
    """Any norm over features that are split: gathers them, applies it, and keeps this process's part."""

    def __init__(self, whole: torch.nn.Module, features: range, width: int, group: Any) -> None:
        super().__init__()
        self.whole, self.features, self.width, self.group = whole, features, width, group

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        start, stop = self.features.start, self.features.stop
        return self.whole(all_reduce(pad(x, (start, self.width - stop)), self.group))[..., start:stop]


class EmbeddingShard(torch.nn.Module):
    """Some rows of an embedding. Every rank gets every token's vector."""

    def __init__(self, whole: torch.nn.Embedding, tokens: range, group: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(whole.weight[tokens.start : tokens.stop].detach().clone())
        self.first, self.group = tokens.start, group

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = ids - self.first
        held = rows.clamp(0, len(self.weight) - 1)
        vectors = torch.nn.functional.embedding(held, self.weight).masked_fill((held != rows)[..., None], 0)
        return all_reduce(vectors, self.group)


class HeadShard(torch.nn.Module):
    """Some rows of the output head. Every rank gets all the logits."""

    def __init__(self, whole: torch.nn.Linear, tokens: range, group: Any) -> None:
        super().__init__()
        self.part = columns(whole, [tokens])
        self.others, self.group = (tokens.start, whole.out_features - tokens.stop), group

    @property
    def weight(self) -> torch.Tensor:
        return self.part.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return all_reduce(pad(self.part(x), self.others), self.group)
