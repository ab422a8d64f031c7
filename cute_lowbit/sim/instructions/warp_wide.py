"""Instructions in which the lanes of one warp exchange values."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from .. import lanes, poison
from ..decoding import Instruction, Step, decodes, do_nothing
from ..errors import SimulationError
from ..lanes import FULL, LANE, Array
from ..machine import Warp
from .elementwise import dtype_of


@functools.lru_cache(maxsize=1024)
def _shuffle_sources(mode: str, operand: bytes, control: bytes) -> tuple[Array, Array]:
    """The lane that each lane reads, and whether the one that it asked for was in range."""
    b, c = (np.frombuffer(each, np.uint32).astype(np.int64) for each in (operand, control))
    b, segment = b & 31, c >> 8 & 31
    bound = LANE & segment | c & 31 & ~segment
    wanted = {"up": LANE - b, "down": LANE + b, "bfly": LANE ^ b, "idx": LANE & segment | b & ~segment}[mode]
    in_range = wanted >= bound if mode == "up" else wanted <= bound
    return np.where(in_range, wanted, LANE), in_range


@decodes("shfl")
def _shuffle(instruction: Instruction) -> Step:
    mode = instruction.require("up", "down", "bfly", "idx")
    results, source, operand, control, members = instruction.operands
    instruction.needs_lanes(members)
    (result, *predicate), slot = instruction.slots(results), instruction.slot(source)
    read_operand, read_control = (instruction.defined(each, "b32", "the lane") for each in (operand, control))

    def run(warp: Warp, mask: int) -> None:
        controls = read_operand(warp, mask).tobytes(), read_control(warp, mask).tobytes()
        sources, in_range = _shuffle_sources(mode, *controls)
        undefined = warp.poison[slot] | poison.whole(FULL ^ mask, 4)
        if undefined:
            undefined = poison.from_flags(poison.to_flags([undefined], 4)[:, sources])[0]
        warp.write(result, warp.values[slot].take(sources), mask, undefined)
        if predicate:
            warp.write(predicate[0], in_range, mask)

    return run


def _collective(instruction: Instruction, source: int, combine: Callable[[Array, int], int]) -> Step:
    """Each team of lanes that names one member mask gets `combine(values, team)`."""
    result = instruction.slot(instruction.operands[0])
    dtype, members = instruction.dtype(result), instruction.slot(instruction.operands[-1])
    instruction.needs_lanes(instruction.operands[-1])

    def run(warp: Warp, mask: int) -> None:
        values, undefined = warp.values[source], poison.lanes_of(warp.poison[source])
        for team in lanes.group(mask, warp.values[members]).values():
            bad = poison.whole(team, dtype.itemsize) if undefined & team else 0
            warp.write(result, lanes.broadcast(combine(values, team), dtype), team, bad)

    return run


@decodes("vote")
def _vote(instruction: Instruction) -> Step:
    mode = instruction.require("all", "any", "uni", "ballot")
    source, negated = instruction.predicate(instruction.operands[1])

    def count(values: Array, team: int) -> int:
        ayes = lanes.mask_of(values ^ negated) & team
        return {"all": ayes == team, "any": ayes != 0, "uni": ayes in (0, team), "ballot": ayes}[mode]

    return _collective(instruction, source, count)


_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@decodes("redux")
def _reduce(instruction: Instruction) -> Step:
    operation, kind = _REDUCTIONS[instruction.require(*_REDUCTIONS)], instruction.types[0]
    if kind == "f32":
        raise instruction.unknown()
    source, dtype = instruction.slot(instruction.operands[1]), dtype_of(kind)
    return _collective(
        instruction, source, lambda a, team: int(operation.reduce(lanes.active(a.view(dtype), team)))
    )


@decodes("elect")
def _elect(instruction: Instruction) -> Step:
    instruction.needs_lanes(instruction.operands[1])
    leader, elected = instruction.slots(instruction.operands[0])

    def run(warp: Warp, mask: int) -> None:
        warp.write(leader, lanes.broadcast(lanes.first(mask), instruction.dtype(leader)), mask)
        warp.write(elected, lanes.flags(mask & -mask), mask)

    return run


@decodes("activemask")
def _active_mask(instruction: Instruction) -> Step:
    result = instruction.slot(instruction.operands[0])
    return lambda warp, mask: warp.write(result, np.full(32, mask, np.uint32), mask)


@decodes("bar.warp")
def _synchronise_warp(instruction: Instruction) -> Step:
    instruction.needs_lanes(instruction.operands[0])

    def run(warp: Warp, mask: int) -> None:
        warp.unreleased &= ~mask

    return run


@decodes("setmaxnreg")
def _set_register_count(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    instruction.require("inc", "dec")
    count = instruction.immediate(instruction.operands[0])
    if count % 8 or not 24 <= count <= 256:
        raise SimulationError("shape", f"{count} registers is not a multiple of 8 from 24 to 256")
    return do_nothing


@decodes("trap")
def _trap(instruction: Instruction) -> Step:
    def run(warp: Warp, mask: int) -> None:
        raise SimulationError("trap", "the kernel aborted")

    return run
