"""One process's share of a layer: some of its outputs (a column shard) or of its inputs (a row shard)."""

from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from cute_lowbit.formats import bitnet
from cute_lowbit.layers import parts
from cute_lowbit.layers.bitlinear import BitLinear
from cute_lowbit.ops import bitnet as bitnet_ops
from cute_lowbit.ops import checks


def shard(layer: Any, kind: str, rank: int, world_size: int, group: Any = None) -> Any:
    if kind not in ("column", "row"):
        raise ValueError(f"kind is {kind!r}; wanted 'column' or 'row'")
    for name, value in (("rank", rank), ("world_size", world_size)):
        if not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}; wanted an integer")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank} and world_size {world_size}; wanted 0 <= rank < world_size")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is a {type(group).__name__}; wanted a torch.distributed process group")
    if group is not None and group.size() != world_size:
        raise ValueError(f"world_size is {world_size}; wanted {group.size()}, the size of group")

    widths = _output_runs(layer) if kind == "column" else [layer.in_features]
    if any(width % world_size for width in widths):
        features = "outputs" if kind == "column" else "inputs"
        sizes = " + ".join(map(str, widths))
        raise ValueError(
            f"world_size is {world_size}; wanted one that divides the layer's {sizes} {features}"
        )
    runs = [
        range(start + rank * width // world_size, start + (rank + 1) * width // world_size)
        for start, width in zip(accumulate(widths, initial=0), widths, strict=False)
    ]
    return parts.take_columns(layer, runs) if kind == "column" else row_shard(layer, runs[0], group)


def _output_runs(layer: Any) -> list[int]:
    """The widths along N that a column shard splits one by one."""
    return layer._segment_widths() if isinstance(layer, BitLinear) else [layer.out_features]


def row_shard(layer: Any, inputs: range, group: Any) -> Any:
    """Without a group the caller adds up the outputs. Either way the bias counts once."""
    if isinstance(layer, BitLinear) and group is not None:
        return TernaryRowShard(layer, inputs, group)
    norm = layer.norm if isinstance(layer, BitLinear) else None
    if norm is not None and len(inputs) < layer.in_features:
        raise ValueError("group is None; a row shard needs one, since the layer's norm spans all its inputs")
    part = parts.take_rows(layer, inputs, inputs.start == 0)
    if norm is not None:
        part.norm = norm
    return part if group is None else RowShard(part, group)


def all_reduce(values: torch.Tensor, group: Any) -> torch.Tensor:
    """The sum over the group, taken in fp32 and rounded once. fp32 values are summed in place."""
    total = values.detach().float().contiguous()
    dist.all_reduce(total, group=group)
    return total.to(values.dtype)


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


class TernaryRowShard(RowShard):
    """Shares the activation scale and adds up integer sums, so it gives the whole layer's very bits."""

    def __init__(self, whole: BitLinear, inputs: range, group: Any) -> None:
        super().__init__(parts.take_rows(whole, inputs, True), group)
        self.norm = None if whole.norm is None else SpanningNorm(whole.norm, inputs, whole.in_features, group)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        part, dtype = self.part, x.dtype
        part._check_input(x, checks.FLOATS, part._weights)
        x = (x if self.norm is None else self.norm(x)).detach()
        if x.dtype != torch.bfloat16 or part._quantises_in_fp32:
            x = x.float()
        # As integers, magnitudes keep their order and NaN is the largest, on every kind of group.
        amax = x.abs().amax(dim=-1, keepdim=True).float().abs().view(torch.int32)
        dist.all_reduce(amax, dist.ReduceOp.MAX, self.group)
        return self._multiply(*bitnet.quantize(x, amax.view(torch.float32).to(x.dtype)), dtype)

    def matmul(self, a: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        """For this process's part of the codes, and the scale that all share."""
        bitnet_ops.check_activations(a, s, self.in_features, self.part._weights)
        return self._multiply(a, s, torch.bfloat16)

    def _multiply(self, a: torch.Tensor, s: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        part, n = self.part, self.out_features
        unscaled = (torch.ones_like(s), s.new_ones(1), None, len(part._weights), ())
        layout = (n, part._fragment_layout, False, False)
        sums = bitnet_ops.ternary_matmul(a, part._weights, *unscaled, *layout, torch.float32, part.backend)
        bias = None if part._bias is None else part._bias[:n]
        out = bitnet.rescale(all_reduce(sums, self.group).view(-1, n), s, part._feature_scales(), bias)
        return out.to(dtype).view(sums.shape)


class SpanningNorm(torch.nn.Module):
    """Any norm over features that are split: gathers them, applies it, and keeps this process's part."""

    def __init__(self, whole: torch.nn.Module, features: range, width: int, group: Any) -> None:
        super().__init__()
        self.whole, self.features, self.width, self.group = whole, features, width, group

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        start, stop = self.features.start, self.features.stop
        return self.whole(all_reduce(pad(x, (start, self.width - stop)), self.group))[..., start:stop]
