"""Rounding activations to 4 bits, as compressed-tensors does.

The results stay 16-bit floats, which hold a code times its scale exactly, so the weight-only kernel gives the
sums that FP4 tensor cores would. NVFP4's `input_scale` is left for the epilogue to multiply by.
"""

from typing import NamedTuple

import torch

from cute_lowbit.formats.fp4 import numbers
from cute_lowbit.formats.fp4.numbers import LARGEST_CODE, LARGEST_E4M3, MXFP4_BLOCK, NVFP4_BLOCK
from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch
from cute_lowbit.runtime.recipe import Recipe


class Arguments(NamedTuple):
    x: Pointer
    input_scale: Pointer
    out: Pointer
    m: Int
    blocks: Int
    """Per token."""
    pdl: Int


def reference(x: torch.Tensor, input_scale: torch.Tensor | None) -> torch.Tensor:
    """MXFP4 if there is no fp32 `input_scale`. A block that holds a NaN or an infinity becomes NaN."""
    block = MXFP4_BLOCK if input_scale is None else NVFP4_BLOCK
    blocks = x.float().unflatten(-1, (-1, block))
    largest = blocks.abs().amax(-1, keepdim=True)
    if input_scale is None:
        scales = divisors = numbers.scale_values(numbers.exponents(largest), block)
    else:
        wanted = largest / (LARGEST_CODE * input_scale)
        scales = wanted.clamp(max=LARGEST_E4M3).to(torch.float8_e4m3fn).float()
        divisors = (scales * input_scale).where(scales > 0, 1)
    rounded = numbers.nearest(blocks / divisors) * scales
    return rounded.where(largest.isfinite(), torch.nan).flatten(-2).to(x.dtype).contiguous()


def plan(choice: Choice, x: Buffer, input_scale: Buffer | None) -> Plan:
    out, block = torch.empty_like(x), MXFP4_BLOCK if input_scale is None else NVFP4_BLOCK
    if choice.for_kernels is None:
        return call(reference, (x, input_scale), out)
    checks.half_operand(x)
    m, blocks = x.shape[:-1].numel(), x.shape[-1] // block
    arguments = Arguments(x, input_scale, out, m, blocks, settings.switches.pdl)
    return launch(Recipe(f"{__name__}_kernel.RoundToFp4", (x.dtype, block)), arguments, out)
