"""QTIP's linear layer."""

from collections.abc import Mapping
from typing import Any

import torch

from cute_lowbit.formats.qtip.format import Qtip
from cute_lowbit.layers.linear import PackedLinear


class TrellisLinear(PackedLinear):
    """`SV * U(W @ U.T(SU * x)) + bias`, where W is trellis-coded and decoded inside the product.

    The tensors are a QTIP checkpoint's, and `config` is its `quip_params`; `tlut` is None for a computed
    codebook. With `rcp` 1 the input's transform, and with 2 the output's, is `tp_rank` smaller ones.
    Only the reference takes fp32 input.
    """

    __module__, _FORMAT = "cute_lowbit", Qtip

    def __init__(
        self,
        trellis: torch.Tensor,
        tlut: torch.Tensor | None,
        SU: torch.Tensor,
        SV: torch.Tensor,
        *,
        config: Mapping[str, Any],
        bias: torch.Tensor | None = None,
        rcp: int = 0,
        tp_rank: int = 8,
        backend: str = "auto",
    ) -> None:
        super().__init__(
            Qtip.pack(trellis, SU, SV, tlut, bias, config=config, rcp=rcp, tp_rank=tp_rank), backend
        )

    @property
    def rcp(self) -> int:
        return self._format.rcp

    @property
    def tp_rank(self) -> int:
        return self._format.tp_rank

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, bits={self._format.code.bits}, decode_mode={self._format.code.mode!r}"
        )
