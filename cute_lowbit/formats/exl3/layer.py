"""EXL3's linear layer."""

import torch

from cute_lowbit.formats.exl3.format import Exl3
from cute_lowbit.layers.linear import PackedLinear


class EXL3Linear(PackedLinear):
    """`svh * H(H(suh * x) @ W) + bias`, where W is trellis-coded and H transforms each block of 128.

    The tensors are an exllamav3 checkpoint's, and `trellis` is int16 [K / 16, N / 16, 16 * bits].
    `codebook` is "mcg" or "mul1" if the layer has a tensor of that name. Only the reference takes fp32 input.
    """

    __module__, _FORMAT = "cute_lowbit", Exl3

    def __init__(
        self,
        trellis: torch.Tensor,
        suh: torch.Tensor,
        svh: torch.Tensor,
        *,
        codebook: str = "3inst",
        bias: torch.Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(Exl3.pack(trellis, suh, svh, bias, codebook=codebook), backend)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self._format.bits}, codebook={self._format.codebook!r}"
