"""FP8's linear layer."""

import torch

from cute_lowbit.formats.fp8.format import Fp8
from cute_lowbit.formats.small_floats import SmallFloatLinear


class FP8Linear(SmallFloatLinear):
    """`x @ (weight * scale).T + bias`. The input is not quantised.

    `weight` is float8_e4m3fn [N, K]. `scale` is one value, [N, 1], or one for each block of 128 x 128.
    """

    __module__, _FORMAT = "cute_lowbit", Fp8

    def __init__(
        self,
        weight: torch.Tensor,
        scale: torch.Tensor,
        *,
        bias: torch.Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(Fp8.pack(weight, scale, bias), backend)
