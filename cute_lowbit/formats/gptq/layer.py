"""GPTQ's linear layer."""

from collections.abc import Mapping
from math import gcd
from typing import Any

import torch

from cute_lowbit.formats.gptq import rounding
from cute_lowbit.formats.gptq.config import OURS, Config
from cute_lowbit.formats.gptq.format import Gptq
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.runtime import checks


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

    @classmethod
    def from_float(
        cls,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int = 128,
        sym: bool = False,
        backend: str = "auto",
    ) -> "GPTQLinear":
        """Round dense [N, K] weights to the nearest of `2**bits` even steps that span their group and 0."""
        config = {"bits": bits, "group_size": group_size, "sym": sym, "format": "gptq_v2", "provider": OURS}
        Config.parse(config)
        checks.tensor("weight", weight, (*checks.FLOATS, torch.float64), dims=2)
        if weight.numel() == 0 or weight.shape[1] * bits % 32:
            raise ValueError(
                f"weight has shape {list(weight.shape)}; wanted [N, K] with N and K positive, and K a "
                f"multiple of {32 // gcd(bits, 32)} so that {bits}-bit codes fill whole words"
            )
        if weight.is_meta:
            raise ValueError("weight is on the meta device; wanted real values to round")
        checks.finite("weight", weight := weight.detach())
        qweight, qzeros, scales = rounding.to_nearest(weight, bits, group_size, sym)
        return cls(qweight, qzeros, scales, config=config, bias=bias, backend=backend)

    def extra_repr(self) -> str:
        config = self._format.config
        return f"{super().extra_repr()}, bits={config.bits}, group_size={config.group_size}"
