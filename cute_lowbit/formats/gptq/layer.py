"""GPTQ's linear layer."""

from collections.abc import Mapping
from typing import Any

import torch

from cute_lowbit.formats.gptq.format import Gptq
from cute_lowbit.layers.linear import PackedLinear


class GPTQLinear(PackedLinear):
    """`x @ W + bias` for 2-, 3-, 4- or 8-bit GPTQ weights, which are decoded inside the product.

    The tensors are a checkpoint's, and `config` is its `quantization_config`. A `g_idx` may put the
    inputs in any order and in groups of any size, empty ones included. Only the reference takes fp32 input.
    """

    __module__, _FORMAT = "cute_lowbit", Gptq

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
        super().__init__(
            Gptq.pack(qweight, qzeros, scales, g_idx, bias, config=config), backend, scales.dtype
        )

    def extra_repr(self) -> str:
        config = self._format.config
        return f"{super().extra_repr()}, bits={config.bits}, group_size={config.group_size}"
