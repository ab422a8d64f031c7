"""Moves, selection and address conversion."""

from __future__ import annotations

import numpy as np

from .. import lanes, poison
from ..decoding import Instruction, Step, decodes
from ..lanes import FULL, Array
from ..machine import Warp
from ..memory import RANK_SHIFT, WINDOW_SHIFT, WINDOWS
from ..registers import size_of, storage
from .elementwise import compute, elementwise
from .loads_stores import SPACES


def _pack(instruction: Instruction, kind: str, count: int) -> Step:
    size, dtype = size_of(kind) // count, storage(kind)
    parts = instruction.slots(instruction.operands[1], f"b{8 * size}")

    def pack(*values: Array) -> Array:
        return np.array(values).T.ravel().view(dtype)

    def taint(poisons: list[int], values: list[Array]) -> int:
        in_flight = max(poisons) & ~poison.BYTES
        return in_flight | sum((each & poison.BYTES) << 32 * size * n for n, each in enumerate(poisons))

    return compute(instruction, instruction.slot(instruction.operands[0]), parts, pack, taint)


def _unpack(instruction: Instruction, kind: str, count: int) -> Step:
    size = size_of(kind) // count
    parts = instruction.slots(instruction.operands[0], f"b{8 * size}")
    source, dtype = instruction.slot(instruction.operands[1], kind), storage(f"b{8 * size}")

    def run(warp: Warp, mask: int) -> None:
        pieces, undefined = warp.values[source].view(dtype), warp.poison[source]
        for n, part in enumerate(parts):
            bad = undefined and undefined & ~poison.BYTES | poison.part(undefined, size * n, size)
            warp.write(part, pieces[n::count].copy(), mask, bad)

    return run


@decodes("mov")
def _move(instruction: Instruction) -> Step:
    kind = instruction.types[0]
    to, source = instruction.operands
    if isinstance(source, list) and len(source) > 1:
        return _pack(instruction, kind, len(source))
    if isinstance(to, list) and len(to) > 1:
        return _unpack(instruction, kind, len(to))
    result, slot = instruction.slot(to, kind), instruction.slot(source, kind)

    def run(warp: Warp, mask: int) -> None:
        values, poisons = warp.values, warp.poison
        if mask != FULL:
            return warp.write(result, values[slot], mask, poisons[slot])
        values[result], poisons[result] = values[slot], poisons[slot]

    return run


@decodes("selp")
def _select(instruction: Instruction) -> Step:
    kind = instruction.types[0]
    size = size_of(kind)

    def taint(poisons: list[int], values: list[Array]) -> int:
        a, b, condition = map(poison.settled, poisons)
        first = lanes.mask_of(values[2])
        return (
            a & poison.whole(first, size)
            | b & poison.whole(FULL ^ first, size)
            | poison.whole(condition, size)
        )

    def select(a: Array, b: Array, condition: Array) -> Array:
        return np.where(condition, a, b)

    return elementwise(instruction, select, [kind, kind, "pred"], taint)


@decodes("cvta")
def _convert_address(instruction: Instruction) -> Step:
    window = np.full(32, WINDOWS[SPACES[instruction.require(*SPACES)]] << WINDOW_SHIFT, np.uint64)
    if instruction.types != ["u64"]:
        raise instruction.unknown()
    combine = np.subtract if instruction.take("to") else np.add
    return elementwise(instruction, lambda a: combine(a, window), ["u64"])


@decodes("mapa")
def _map_to_rank(instruction: Instruction) -> Step:
    kind = instruction.types[0]
    instruction.take("shared::cluster")
    others = ~np.full(32, 0xFF << RANK_SHIFT, storage(kind))
    return elementwise(instruction, lambda a, rank: a & others | rank << RANK_SHIFT, [kind, "u32"])
