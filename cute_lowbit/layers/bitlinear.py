"""BitNet's linear layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from cute_lowbit.formats import bitnet
from cute_lowbit.formats.encoding import UNIT_K, UNIT_ROWS
from cute_lowbit.layers.base import PackedLinear, kernel_vector
from cute_lowbit.layers.replay import replayed
from cute_lowbit.ops import bitnet as ops
from cute_lowbit.ops import checks


class BitLinear(PackedLinear):
    """Ternary weights against activations that are quantised to int8 per token.

    `packed` comes from `pack_int2`. `ws` multiplies the output and holds one scale per entry of
    `segments` (widths along N), or else 1 or N scales. `norm` is applied to the input first.
    """

    _scales: torch.Tensor
    _quantises_in_fp32 = False  # Even bf16 input, as some checkpoints were trained to.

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
        n, k = ops.check_packed(packed)
        super().__init__(k, n, backend, torch.float32)
        checks.tensor("ws", ws, checks.FLOATS)
        if bias is not None:
            checks.float_vector("bias", bias, n)
        if norm is not None and not isinstance(norm, torch.nn.Module):
            raise TypeError(f"norm is a {type(norm).__name__}; wanted a torch.nn.Module")
        checks.same_device("packed", packed, ws=ws, bias=bias)
        self._scale_width, self._scale_edges = ops.scale_map(ws, n, segments)
        self._segments = None if segments is None else tuple(segments)
        # Any other K would need padding, and the original layout is nearly as fast.
        self._fragment_layout = k % UNIT_K == 0 and backend != "wmma"
        self.norm = norm
        self._hold(packed=packed, ws=ws, bias=bias)

    @classmethod
    def from_float(
        cls, weight: torch.Tensor, bias: torch.Tensor | None = None, *, backend: str = "auto"
    ) -> "BitLinear":
        """Ternarise dense [N, K] weights of any shape by BitNet's absmean rule."""
        checks.tensor("weight", weight, (*checks.FLOATS, torch.float64), dims=2)
        n, k = weight.shape
        if weight.numel() == 0:
            raise ValueError(f"weight has shape {[n, k]}; wanted at least one row and column")
        if bias is not None:
            checks.float_vector("bias", bias, n)
        checks.finite("weight", weight)
        return cls._from_ternary(*bitnet.ternarise(weight), bias=bias, backend=backend)

    @classmethod
    def _from_ternary(
        cls,
        w: torch.Tensor,
        ws: torch.Tensor,
        *,
        segments: Sequence[int] | None = None,
        bias: torch.Tensor | None = None,
        quantises_in_fp32: bool = False,
        **options: Any,
    ) -> "BitLinear":
        """From int8 [N, K] weights of any shape, which it pads."""
        n, k = w.shape
        more_rows, more_columns = -n % UNIT_ROWS, -k % bitnet.K_MULTIPLE
        if segments:
            segments = [*segments[:-1], segments[-1] + more_rows]
        elif ws.numel() > 1:
            ws = pad(ws, (0, more_rows))
        if more_rows or more_columns:
            w = pad(w, (0, more_columns, 0, more_rows))
        layer = cls(bitnet.pack(w), ws, segments=segments, bias=kernel_vector(bias, len(w)), **options)
        layer.in_features, layer.out_features = k, n
        layer._quantises_in_fp32 = quantises_in_fp32
        return layer

    def _forward(self, x: torch.Tensor) -> torch.Tensor:
        """bf16, fp16 or fp32 [..., K] -> [..., N] of the same dtype."""
        if self.norm is None:
            return self._forward_without_norm(x)
        self._check_input(x, checks.FLOATS, self._weights)
        return self._quantise_and_multiply(self.norm(x), x.dtype)

    @replayed
    def matmul(self, a: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        """The rest of `forward`, bias included, for what `quantize_activations` returned. Gives bf16."""
        ops.check_activations(a, s, self.in_features, self._weights)
        return self._multiply(a, s, torch.bfloat16, just_quantised=False)

    @replayed
    def _forward_without_norm(self, x: torch.Tensor) -> torch.Tensor:
        self._check_input(x, checks.FLOATS, self._weights)
        return self._quantise_and_multiply(x, x.dtype)

    def _quantise_and_multiply(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        work_dtype = torch.float32 if self._quantises_in_fp32 else bitnet.work_dtype(x.dtype)
        a, s = ops.quantize(x, work_dtype, self.backend)
        return self._multiply(a, s, dtype, just_quantised=True)

    def _multiply(
        self, a: torch.Tensor, s: torch.Tensor, dtype: torch.dtype, just_quantised: bool
    ) -> torch.Tensor:
        scales = (self._scales, self._bias, self._scale_width, self._scale_edges)
        layout = (self.out_features, self._fragment_layout)
        return ops.ternary_matmul(
            a, self._weights, s, *scales, *layout, True, just_quantised, dtype, self.backend
        )

    def dequantize(self) -> torch.Tensor:
        """The dense fp32 [N, K] weights, scales included."""
        return self._ternary() * self._feature_scales()[:, None]

    def _ternary(self) -> torch.Tensor:
        return bitnet.unpack(self._weights, self._fragment_layout)[: self.out_features, : self.in_features]

    def _feature_scales(self) -> torch.Tensor:
        return bitnet.column_scales(self._scales, self.out_features, self._scale_width, self._scale_edges)

    def _segment_widths(self) -> list[int]:
        leading = list(self._segments or ())[:-1]
        return [*leading, self.out_features - sum(leading)]

    def _repack(self, **tensors: Any) -> dict[str, torch.Tensor | None]:
        packed = tensors["packed"]
        checks.finite("ws", tensors["ws"])
        return {
            "_weights": bitnet.pack(bitnet.unpack(packed), self._fragment_layout),
            "_scales": tensors["ws"].clone(memory_format=torch.contiguous_format),
            "_bias": kernel_vector(tensors.get("bias"), len(packed)),
        }

    def _export(self) -> dict[str, torch.Tensor]:
        tensors = {
            "packed": bitnet.pack(bitnet.unpack(self._weights, self._fragment_layout)),
            "ws": self._scales.clone(),
        }
        if self._bias is not None:
            tensors["bias"] = self._bias.clone()
        return tensors
