"""What a Llama block does between its projections, bar attention.

At batch 1 a block's four low-bit products take less time than twenty small launches would.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from cute_lowbit.runtime import settings
from cute_lowbit.runtime.arguments import Float, Int, Pointer
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch
from cute_lowbit.runtime.recipe import Recipe

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "relu2": lambda gate: gate.relu().square(),
}
_PIECE = 8  # Values in 16 bytes.
_NORM_THREADS, _GATE_THREADS = 512, 128


class Arguments(NamedTuple):
    first: Pointer
    second: Pointer
    weights: Pointer
    out: Pointer
    m: Int
    width: Int
    eps: Float
    pdl: Int


def rms_norm(x: torch.Tensor, weights: torch.Tensor, eps: float) -> torch.Tensor:
    return functional.rms_norm(x, weights.shape, None, eps) * weights


def _reference(
    how: str, first: torch.Tensor, second: torch.Tensor, weights: torch.Tensor | None, eps: float
) -> torch.Tensor:
    if how in ACTIVATIONS:
        gates, up = first.chunk(2, dim=-1)
        first = ACTIVATIONS[how](gates) * up
    elif how == "add":
        first.add_(second)
    return first if weights is None else rms_norm(first, weights, eps)


@operation(writes=["first"])
def norm_act(
    choice: Choice, how: str, first: Buffer, second: Buffer | None, weights: Buffer | None, eps: float
) -> Plan:
    """`norm(f(first, second))`, with an RMS norm if it has `weights`.

    `how` names f. "copy" is `first`, and "add" is `first + second`, which also replaces `first`. One of
    `ACTIVATIONS` acts on the first half of each row of `first`, and multiplies it by the second half.
    """
    width = first.shape[-1] // (2 if how in ACTIVATIONS else 1)
    out = first.new_empty((*first.shape[:-1], width))
    if choice.for_kernels is None or first.itemsize != 2 or width % _PIECE:
        return call(_reference, (how, first, second, weights, eps), out)
    normalises = weights is not None
    block = (_NORM_THREADS, ceil_div(width, _PIECE * _NORM_THREADS)) if normalises else (_GATE_THREADS, 1)
    arguments = Arguments(
        first, second, weights, out, out.numel() // width, width, eps, settings.switches.pdl
    )
    return launch(
        Recipe(f"{__name__}_kernel.NormAct", (how, first.dtype, normalises, *block)), arguments, out
    )
