"""Rounding activations to 4 bits, by the rules of FlashInfer and TensorRT-LLM.

The results stay 16-bit floats, which hold a code times its scale exactly, so the weight-only kernel gives the
sums that FP4 tensor cores would. NVFP4's `input_scale` is left for the epilogue to multiply by.
"""

import torch

from cute_lowbit.formats.fp4 import numbers
from cute_lowbit.formats.fp4.numbers import LARGEST_CODE, LARGEST_E4M3, MXFP4_BLOCK, NVFP4_BLOCK
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call

JUST_OVER_6 = LARGEST_CODE + 2.0**-21
"""In fp32."""


def reference(x: torch.Tensor, input_scale: torch.Tensor | None) -> torch.Tensor:
    """MXFP4 if there is no `input_scale`. A block that holds a NaN or an infinity becomes NaN."""
    block = MXFP4_BLOCK if input_scale is None else NVFP4_BLOCK
    blocks = x.float().unflatten(-1, (-1, block))
    largest = blocks.abs().amax(-1, keepdim=True)
    if input_scale is None:
        scales = divisors = numbers.scale_values(numbers.exponents(largest, JUST_OVER_6), block)
    else:
        wanted = largest / (LARGEST_CODE * input_scale.float())
        scales = wanted.clamp(max=LARGEST_E4M3).to(torch.float8_e4m3fn).float()
        divisors = (scales * input_scale).where(scales > 0, 1)
    rounded = numbers.nearest(blocks / divisors) * scales
    return rounded.where(largest.isfinite(), torch.nan).flatten(-2).to(x.dtype)


def plan(choice: Choice, x: Buffer, input_scale: Buffer | None) -> Plan:
    return call(reference, (x, input_scale), torch.empty_like(x))
