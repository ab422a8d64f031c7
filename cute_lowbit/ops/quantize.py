"""Activations to int8, with a scale for each token."""

from typing import NamedTuple

import torch

from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch, resized
from cute_lowbit.runtime.recipe import Recipe

MIN_AMAX = 1e-5


class Arguments(NamedTuple):
    x: Pointer
    codes: Pointer
    scales: Pointer
    m: Int
    k: Int
    pdl: Int


def work_dtype(dtype: torch.dtype, in_fp32: bool) -> torch.dtype:
    """Every step is rounded to it. In fp16 the scale of a small token would overflow."""
    return dtype if dtype == torch.bfloat16 and not in_fp32 else torch.float32


def reference(
    x: torch.Tensor, work: torch.dtype, amax: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    x = x.to(work)
    s = (x.abs().amax(dim=-1, keepdim=True) if amax is None else amax).clamp(min=MIN_AMAX).reciprocal() * 127
    # Casting NaN to an integer is undefined; the scale already carries it to the output.
    return (x * s).round().clamp(-128, 127).nan_to_num(0).to(torch.int8), s


def _check(x: torch.Tensor, in_fp32: bool) -> None:
    checks.tensor("x", x, checks.FLOATS)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x has shape {list(x.shape)}; wanted [..., K] with K at least 1")


@operation(check=_check, hint=lambda x, _: x.numel(), returns=2)
def quantize(choice: Choice, x: Buffer, in_fp32: bool) -> Plan:
    """Codes and scales."""
    work, k = work_dtype(x.dtype, in_fp32), x.shape[-1]
    scales = x.new_empty((*x.shape[:-1], 1), dtype=work)
    if choice.for_kernels is None or not x.numel():
        return call(reference, (x, work), x.new_empty(x.shape, dtype=torch.int8), scales)
    plan = resized(x, 8 * ceil_div(k, 8))
    codes = torch.empty_like(plan.result, dtype=torch.int8)
    arguments = Arguments(plan.result, codes, scales, scales.numel(), codes.shape[-1], settings.switches.pdl)
    plan += launch(Recipe(f"{__name__}_kernel.Quantize", (x.dtype, work)), arguments) + resized(codes, k)
    return plan + Plan(results=(plan.result, scales))
