"""The linear layer of NVFP4 and MXFP4."""

import torch

from cute_lowbit.formats import small_floats
from cute_lowbit.formats.fp4 import numbers
from cute_lowbit.formats.fp4.format import BLOCKS, Fp4
from cute_lowbit.runtime import checks


class FP4Linear(small_floats.SmallFloatLinear):
    """`x @ W.T + bias`, where a weight is its code times its block's scale times `global_scale`.

    `codes` is uint8 [N, K / 2], with the earlier input in a byte's low half. `scales` is float8_e4m3fn
    [N, K / 16] for NVFP4, or uint8 [N, K / 32] for MXFP4. `global_scale` has 1 or N values.

    With `activations="fp4"` the input is rounded to the same format first, NVFP4 in multiples of
    `input_scale`. "exact" never does that, and "auto" only on FP4 tensor cores, beyond 128 tokens.
    """

    __module__, _FORMAT = "cute_lowbit", Fp4

    def __init__(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor | None = None,
        *,
        input_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        activations: str = "exact",
        backend: str = "auto",
    ) -> None:
        super().__init__(Fp4.pack(codes, scales, global_scale, input_scale, bias, activations), backend)

    @classmethod
    def from_float(
        cls,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        format: str = "nvfp4",
        backend: str = "auto",
    ) -> "FP4Linear":
        """Round dense [N, K] weights to the nearest "nvfp4" or "mxfp4" numbers."""
        if not isinstance(format, str) or format not in BLOCKS:
            raise ValueError(f"format is {format!r}; wanted one of {', '.join(BLOCKS)}")
        small_floats.check_matrix("weight", weight, (*checks.FLOATS, torch.float64))
        checks.finite("weight", weight.float() if weight.dtype == torch.float64 else weight)
        return cls(*numbers.quantise(weight.detach(), BLOCKS[format]), bias=bias, backend=backend)

    def extra_repr(self) -> str:
        name = next(name for name, block in BLOCKS.items() if block == self._format.layout.block)
        return f"{super().extra_repr()}, format={name!r}, activations={self._format.activations!r}"
