"""GPTQ's linear layer."""

from collections.abc import Mapping
from typing import Any

import torch

from cute_lowbit.formats import gptq, gptq_config, gptq_units
from cute_lowbit.formats.encoding import UNIT_ROWS
from cute_lowbit.layers.base import PackedLinear, kernel_vector
from cute_lowbit.layers.replay import replayed
from cute_lowbit.ops import checks
from cute_lowbit.ops import gptq as ops


class GPTQLinear(PackedLinear):
    """`x @ W + bias` for 2-, 3-, 4- or 8-bit GPTQ weights, which are decoded inside the product.

    The tensors are a checkpoint's, and `config` is its `quantization_config`. A `g_idx` may put the
    inputs in any order and in groups of any size, empty ones included.
    """

    _x_map: torch.Tensor | None
    _set_groups: torch.Tensor
    # The groups that no input belongs to, as in a row shard. Only `_export` needs them.
    _idle_groups: torch.Tensor
    _idle_scales: torch.Tensor
    _idle_zeros: torch.Tensor

    def __init__(
        self,
        qweight: torch.Tensor,
        qzeros: torch.Tensor,
        scales: torch.Tensor,
        g_idx: torch.Tensor | None = None,
        *,
        config: Mapping[str, Any],
        bias: torch.Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        parsed = gptq_config.Config.parse(config)
        n, k = ops.check_tensors(qweight, qzeros, scales, g_idx, parsed.bits)
        if bias is not None:
            checks.float_vector("bias", bias, n)
        checks.same_device("qweight", qweight, bias=bias)
        super().__init__(k, n, backend, scales.dtype)
        self._config = parsed
        self._hold(qweight=qweight, qzeros=qzeros, scales=scales, g_idx=g_idx, bias=bias)

    @replayed
    def _forward(self, x: torch.Tensor) -> torch.Tensor:
        """fp16 or bf16 [..., K] -> [..., N] of the same dtype. Only the reference takes fp32."""
        self._check_input(x, checks.FLOATS, self._weights)
        return ops.gptq_matmul(
            x, self._weights, self._x_map, self._bias, *self._layout, self.out_features, self.backend
        )

    def dequantize(self) -> torch.Tensor:
        """The dense [N, K] weights, in the dtype of `scales`."""
        dense = gptq_units.dequantize(
            self._weights, self.in_features, self._layout, self._columns(), self._idle_scales.dtype
        )
        return dense[: self.out_features]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self._config.bits}, group_size={self._config.group_size}"

    def _columns(self) -> gptq_units.Columns:
        return gptq_units.Columns(self._x_map, self._set_groups)

    def _input_groups(self) -> torch.Tensor:
        """The int32 `g_idx` that holds for this layer, whether or not it was given one."""
        return gptq_units.input_groups(self._columns(), self.in_features, self._layout).int()

    def _repack(self, **tensors: Any) -> dict[str, torch.Tensor | None]:
        config, scales, g_idx = self._config, tensors["scales"], tensors.get("g_idx")
        checks.finite("scales", scales)
        groups = gptq.input_groups(g_idx, self.in_features, config.group_size, scales)
        if config.needs_g_idx and groups.any() and (g_idx is None or not g_idx.any()):
            raise ValueError(
                "g_idx is missing or all zeros, and the config sets desc_act, so the order of the inputs is "
                "lost; if they are in order, set desc_act to false"
            )
        zeros, self._zero_storage = gptq_config.read_zeros(tensors["qzeros"], config, self.out_features)
        layout, columns = gptq_units.plan(config.bits, groups, scales, zeros)
        weights = gptq_units.pack(tensors["qweight"], scales, zeros, config.bits, layout, columns)
        idle = (groups.bincount(minlength=len(scales)) == 0).nonzero()[:, 0]

        self._layout, self._group_count = layout, len(scales)
        self._g_idx_dtype = None if g_idx is None else g_idx.dtype
        self._g_idx_blank = g_idx is not None and not g_idx.any()
        return {
            "_weights": weights,
            "_x_map": columns.x_map,
            "_set_groups": columns.set_groups,
            "_idle_groups": idle,
            "_idle_scales": scales[idle],
            "_idle_zeros": zeros[idle],
            "_bias": kernel_vector(tensors.get("bias"), len(weights) * UNIT_ROWS),
        }

    def _export(self) -> dict[str, torch.Tensor]:
        bits, k, n = self._config.bits, self.in_features, self.out_features
        qweight = self._weights.new_empty((k * bits // 32, n), dtype=torch.int32)
        scales, zeros = (
            idle.new_empty((self._group_count, n)) for idle in (self._idle_scales, self._idle_zeros)
        )
        scales[self._idle_groups], zeros[self._idle_groups] = self._idle_scales, self._idle_zeros
        gptq_units.unpack(self._weights, qweight, scales, zeros, bits, self._layout, self._columns())
        qzeros = gptq_config.encode_zeros(zeros, self._zero_storage, bits)
        tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
        if self._g_idx_dtype is not None:
            groups = self._input_groups().to(self._g_idx_dtype)
            tensors["g_idx"] = groups.zero_() if self._g_idx_blank else groups
        if self._bias is not None:
            tensors["bias"] = self._bias[:n].clone()
        return tensors
