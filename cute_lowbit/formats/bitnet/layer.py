"""BitNet's linear layer, and its row shard."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from cute_lowbit.formats.bitnet import layout
from cute_lowbit.formats.bitnet.format import BitNet
from cute_lowbit.formats.bitnet.functions import check_activations
from cute_lowbit.layers import sharding
from cute_lowbit.layers.format import PackedWeights, check_input, from_key
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.layers.module import autocast
from cute_lowbit.ops import quantize
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan


def _check(a: torch.Tensor, s: torch.Tensor, key: str, dtype: Any, *operands: torch.Tensor) -> None:
    check_activations(a, s, from_key(key, operands).format.k, operands[0])


@operation(check=_check, hint=lambda a, s, key, *_: (key, a.numel()), returns=1, unaligned=["s"])
def bitnet_matmul(
    choice: Choice, a: Buffer, s: Buffer, key: str, dtype: torch.dtype, *operands: Buffer
) -> Plan:
    weights = from_key(key, operands)
    return weights.format.product(choice, a, s, dtype, weights.tensors)


class BitLinear(PackedLinear):
    """Ternary weights against activations that are quantised to int8 per token.

    `packed` comes from `pack_int2`. `ws` multiplies the output and holds one scale per entry of
    `segments` (widths along N), or else 1 or N scales. `norm` is applied to the input first.
    """

    __module__, _FORMAT = "cute_lowbit", BitNet

    def __init__(
        self,
        packed: torch.Tensor,
        ws: torch.Tensor,
        *,
        segments: Sequence[int] | None = None,
        bias: torch.Tensor | None = None,
        norm: torch.nn.Module | None = None,
        backend: str = "auto",
    ) -> None:
        if norm is not None and not isinstance(norm, torch.nn.Module):
            raise TypeError(f"norm is a {type(norm).__name__}; wanted a torch.nn.Module")
        super().__init__(BitNet.pack(packed, ws, bias, segments, reorders=backend != "wmma"), backend)
        self.norm = norm

    @classmethod
    def _holding(cls, weights: PackedWeights, backend: str = "auto", norm: Any = None) -> "BitLinear":
        layer = super()._holding(weights, backend)
        layer.norm = norm
        return layer

    @classmethod
    def from_float(
        cls, weight: torch.Tensor, bias: torch.Tensor | None = None, *, backend: str = "auto"
    ) -> "BitLinear":
        """Ternarise dense [N, K] weights of any shape by BitNet's absmean rule."""
        checks.tensor("weight", weight, (*checks.FLOATS, torch.float64), dims=2)
        if weight.numel() == 0:
            raise ValueError(f"weight has shape {list(weight.shape)}; wanted at least one row and column")
        if bias is not None:
            checks.float_vector("bias", bias, len(weight))
        checks.finite("weight", weight)
        return cls._holding(
            BitNet.from_ternary(*layout.ternarise(weight), bias, reorders=backend != "wmma"), backend
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """bf16, fp16 or fp32 [..., K] -> [..., N] of the same dtype."""
        if self.norm is None:
            return super().forward(x)
        x = autocast(x)
        check_input(x, self._key, None, self._weights)
        return self._multiply(self.norm(x), x.dtype)

    def matmul(self, a: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        """The rest of `forward`, bias included, for what `quantize_activations` returned. Gives bf16."""
        buffers = self._buffers
        return bitnet_matmul(
            self.backend, a, s, self._key, torch.bfloat16, *[buffers[n] for n in self._operands]
        )

    def _like(self, weights: PackedWeights) -> Any:
        layer = super()._like(weights)
        layer.norm = self.norm if layer.in_features == self.in_features else None
        return layer

    def _row_shard(self, inputs: range, group: Any) -> Any:
        if group is not None:
            return BitNetRowShard(self, inputs, group)
        if self.norm is not None and len(inputs) < self.in_features:
            raise ValueError(
                "group is None; a row shard needs one, since the layer's norm spans all its inputs"
            )
        return super()._row_shard(inputs, None)

    def _joined(self, layers: Sequence[Any]) -> Any:
        return super()._joined(layers) if all(layer.norm is self.norm for layer in layers) else None


class BitNetRowShard(sharding.RowShard):
    """Shares the activation scale and adds up integer sums, so it gives the whole layer's very bits."""

    def __init__(self, whole: BitLinear, inputs: range, group: Any) -> None:
        weights = whole._format.rows(whole._packed.tensors, inputs, True)
        super().__init__(BitLinear._holding(weights, whole.backend), group)
        self.norm = whole.norm and sharding.SpanningNorm(whole.norm, inputs, whole.in_features, group)
        unscaled = replace(weights.format, scale_width=len(weights.tensors["weights"]), scale_edges=())
        self._key = PackedWeights(unscaled, {**weights.tensors, "bias": None}).key()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        part, x = self.part, autocast(x)
        check_input(x, part._key, None, part._weights)
        normed = (x if self.norm is None else self.norm(x)).detach()
        work = quantize.work_dtype(normed.dtype, part._format.quantises_in_fp32)
        # As integers, magnitudes keep their order and NaN is the largest, on every kind of group.
        amax = normed.abs().amax(dim=-1, keepdim=True).float().abs().view(torch.int32)
        dist.all_reduce(amax, dist.ReduceOp.MAX, self.group)
        a, s = quantize.reference(normed, work, amax.view(torch.float32).to(work))
        return sharding.without_gradient(self._multiply(a, s, x.dtype), x)

    def matmul(self, a: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        """For this process's part of the codes, and the scale that all share."""
        check_activations(a, s, self.in_features, self.part._weights)
        return self._multiply(a, s, torch.bfloat16)

    def _multiply(self, a: torch.Tensor, s: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        part, n, ones = self.part, self.out_features, torch.ones_like(s)
        sums = bitnet_matmul(part.backend, a, ones, self._key, torch.float32, part._weights, s.new_ones(1))
        scales, bias = part._format.output_scales(part._scales), part._bias
        total = sharding.all_reduce(sums, self.group).view(-1, n)
        return layout.rescale(total, s, scales, None if bias is None else bias[:n]).to(dtype).view(sums.shape)
