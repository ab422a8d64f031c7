"""Builds the step of an instruction that computes one register from others, lane by lane."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import poison
from ..decoding import Instruction, Step
from ..lanes import FULL, Array
from ..machine import Warp
from ..registers import size_of, storage

Function = Callable[..., Array]
# Gives the result's poison from the sources' poisons and values. Only called if some source is poisoned.
Taint = Callable[[list[int], list[Array]], int]


@functools.cache
def dtype_of(kind: str) -> np.dtype[Any]:
    return np.dtype(f"i{size_of(kind)}") if kind[0] == "s" else storage(kind)


def signed_if(kind: str, function: Function) -> Function:
    """Lets `function` see signed values if `kind` is signed. Registers are stored unsigned."""
    if kind[0] != "s":
        return function
    signed, unsigned = dtype_of(kind), storage(kind)

    def on_signed(a: Array, b: Array | None = None) -> Array:
        result = function(a.view(signed)) if b is None else function(a.view(signed), b.view(signed))
        return result.view(unsigned)

    return on_signed


def bytewise(poisons: list[int], values: list[Array] | None = None) -> int:
    """Each byte of the result depends on the same byte of the sources."""
    result = 0
    for each in poisons:
        result |= each
    return poison.settled(result)


@functools.cache
def in_parts(size: int, parts: int = 1) -> Taint:
    """The result is `parts` numbers of `size` bytes, each depending on all of that part of the sources."""

    def taint(poisons: list[int], values: list[Array]) -> int:
        merged = bytewise(poisons)
        if parts == 1:
            return poison.whole(poison.lanes_of(merged), size)
        starts = range(0, size * parts, size)
        return sum(
            poison.whole(poison.lanes_of(poison.part(merged, n, size)), size) << 32 * n for n in starts
        )

    return taint


def elementwise(
    instruction: Instruction,
    function: Function,
    kinds: Sequence[str],
    taint: Taint | None = None,
    constants: int = 0,
) -> Step:
    """`kinds` has the type of each source operand. `constants` more follow, which `function` has built in."""
    if len(instruction.operands) != 1 + len(kinds) + constants:
        raise instruction.unknown()
    sources = [
        instruction.slot(each, kind) for each, kind in zip(instruction.operands[1:], kinds, strict=False)
    ]
    return compute(instruction, instruction.slot(instruction.operands[0]), sources, function, taint)


def compute(
    instruction: Instruction, result: int, sources: list[int], function: Function, taint: Taint | None = None
) -> Step:
    spread = taint or in_parts(instruction.dtype(result).itemsize)

    def general(warp: Warp, mask: int) -> None:
        values, undefined = [], 0
        for source in sources:
            values.append(warp.values[source])
            undefined |= warp.poison[source]
        # Under a branch, most registers are undefined in the other lanes, and only there.
        if undefined := undefined & ~poison.outside(mask):
            undefined = spread([warp.poison[source] for source in sources], values)
        warp.write(result, function(*values), mask, undefined)

    # Most of a simulation is spent in these three, so they are spelled out.
    a, b, c = (*sources, 0, 0)[:3]

    def unary(warp: Warp, mask: int) -> None:
        values, poisons = warp.values, warp.poison
        if mask != FULL or poisons[a]:
            return general(warp, mask)
        values[result], poisons[result] = function(values[a]), 0

    def binary(warp: Warp, mask: int) -> None:
        values, poisons = warp.values, warp.poison
        if mask != FULL or poisons[a] or poisons[b]:
            return general(warp, mask)
        values[result], poisons[result] = function(values[a], values[b]), 0

    def ternary(warp: Warp, mask: int) -> None:
        values, poisons = warp.values, warp.poison
        if mask != FULL or poisons[a] or poisons[b] or poisons[c]:
            return general(warp, mask)
        values[result], poisons[result] = function(values[a], values[b], values[c]), 0

    return {1: unary, 2: binary, 3: ternary}.get(len(sources), general)
