"""The steps between products, in one launch, where the products can't take them in."""

from typing import NamedTuple

import torch

from cute_lowbit.ops.gather import gather
from cute_lowbit.ops.quantize import quantize
from cute_lowbit.ops.steps import Gate, Norm, Source, SourceArguments
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch
from cute_lowbit.runtime.recipe import Recipe

_PIECE = 8  # Values in 16 bytes.
_SOURCE_THREADS, _PLAIN_THREADS = 512, 128
# A source keeps the whole token in registers.
_MOST_PIECES = 6


class Arguments(NamedTuple):
    x: Pointer
    residual: Pointer
    out: Pointer
    scales: Pointer
    source: SourceArguments
    m: Int
    width: Int
    pdl: Int


@operation()
def rowwise(
    choice: Choice,
    x: Buffer,
    gate: Gate | None,
    residual: Buffer | None,
    weight: Buffer | None,
    eps: float,
    offset: float,
) -> Plan:
    """`residual + norm(gate(x))`, with those that are given. The last three make a `Norm`."""
    return plan(choice, x, Source(None if weight is None else Norm(weight, eps, offset)), gate, residual)


def plan(
    choice: Choice, x: Buffer, source: Source, gate: Gate | None = None, residual: Buffer | None = None
) -> Plan:
    """`source(gate(x))`, which for a quantiser is codes and scales. A `residual` is added after the norm."""
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // (2 if gate else 1)))
    m, width = out.shape[:-1].numel(), out.shape[-1]
    if not (gate or source.norm or residual is not None):
        return _reordered(choice, x, source)
    count = ceil_div(width, _PIECE * _SOURCE_THREADS) if source else 1
    if choice.for_kernels and m and source.fits_kernels(out) and count <= _MOST_PIECES:
        made = [out]
        if source.quantiser:
            made = [out.to(torch.int8), out.new_empty((*out.shape[:-1], 1), dtype=source.quantiser)]
        threads = _SOURCE_THREADS if source else _PLAIN_THREADS
        kind = (source.kind(x.dtype), gate, residual is not None, threads, count)
        scales = made[1] if source.quantiser else None
        arguments = Arguments(
            x, residual, made[0], scales, source.arguments(), m, width, settings.switches.pdl
        )
        return launch(Recipe(f"{__name__}_kernel.Rowwise", kind), arguments, *made, static=source.static)
    if source.x_map is not None or source.quantiser:
        first = plan(choice, x, Source(source.norm), gate, residual)
        return first + _reordered(choice, first.result, source)
    return call(_reference, (x, gate, residual, *(source.norm or ())), out)


def _reordered(choice: Choice, x: Buffer, source: Source) -> Plan:
    """Only the source's last step, by the kernel that is made for it."""
    if source.quantiser:
        return quantize.plan(choice, x, source.quantiser == torch.float32)
    return Plan(results=(x,)) if source.x_map is None else gather.plan(choice, x, source.x_map)


def _reference(
    x: torch.Tensor, gate: Gate | None, residual: torch.Tensor | None, *norm: object
) -> torch.Tensor:
    x = gate.reference(*x.chunk(2, dim=-1)) if gate else x
    x = Norm._make(norm).reference(x) if norm else x
    return x if residual is None else x + residual
