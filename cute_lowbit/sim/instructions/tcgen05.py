"""Blackwell's tensor memory: allocation, loads, stores, waits and fences."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ..decoding import Instruction, Step, decodes
from ..errors import SimulationError
from ..lanes import FULL, LANE, Array
from ..machine import Warp
from ..ordering import ORDERED, TMEM_FENCED, Access, join, stamp
from ..ptx import Operand
from ..tensor_memory import LANES
from ..work import Stream, Wait
from .barriers import barrier_address, meet
from .loads_stores import store_shared

ALL_BANDS = range(0, LANES, 16)

# The lane and column, relative to the address, of register j of thread t.
SHAPES: dict[str, Callable[[Array, Array], tuple[Array, Array]]] = {
    "32x32b": lambda t, j: (t, j),
    "16x64b": lambda t, j: (t // 4 + 8 * (t % 2), t // 2 % 2 + 2 * j),
    "16x128b": lambda t, j: (t // 4 + 8 * (j % 2), t % 4 + 4 * (j // 2)),
    "16x256b": lambda t, j: (t // 4 + 8 * (j // 2 % 2), 2 * (t % 4) + j % 2 + 8 * (j // 4)),
    "16x32bx2": lambda t, j: (t % 16, j),  # and the upper half of the warp adds an offset
}


def tmem_access(warp: Warp, at: int) -> Access:
    ordered = warp.clock[ORDERED]
    seen = ordered if "tcgen05-fence" in warp.device.waived else warp.tmem_seen
    return Access(at, ordered, seen, "tcgen05-fence")


def cta_group(instruction: Instruction) -> int:
    return int(instruction.require("cta_group::1", "cta_group::2")[-1])


def _complete(warp: Warp, stream: Stream) -> None:
    warp.await_stream(stream, stream.issued)
    warp.tmem_seen[stream.agent] = stamp(stream.agent, stream.issued)


def _claim(warp: Warp, start: int, count: int, line: int) -> None:
    """Allocating and freeing count as writes, so every use must be ordered between the two."""
    memory, stream = warp.block.tensor_memory, warp.stream("tcgen05 allocation")
    stream.issued += 1
    access = tmem_access(warp, stamp(stream.agent, stream.issued, line))
    memory.history.write(memory.region(ALL_BANDS, start, count), access)
    _complete(warp, stream)


def _meet_partner(warp: Warp) -> Wait:
    """One warp of each block of a pair allocates, and the two do it together."""
    leader, clock = warp.cluster.blocks[warp.block.rank & ~1], warp.release()
    return meet(warp, leader.barrier("the pair's tcgen05.alloc"), clock, 2)


@decodes("tcgen05.alloc")
def _allocate(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    instruction.blocks = paired = cta_group(instruction) == 2
    address, _ = barrier_address(instruction, instruction.operands[0])
    read_count = instruction.uniform(instruction.operands[1], "u32", "the column count")

    def run(warp: Warp, mask: int) -> Wait | None:
        count = read_count(warp, mask)
        start = warp.block.tensor_memory.allocate(count)
        _claim(warp, start, count, instruction.line)
        result = np.array([[start]], np.uint32).view(np.uint8)
        store_shared(warp, address(warp, mask)[:1], (result, None), instruction.line)
        return _meet_partner(warp) if paired else None

    return run


@decodes("tcgen05.dealloc")
def _free(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    cta_group(instruction)
    read_start, read_count = (
        instruction.uniform(each, "u32", "the allocation") for each in instruction.operands
    )

    def run(warp: Warp, mask: int) -> None:
        start, count = read_start(warp, mask), read_count(warp, mask)
        _claim(warp, start, count, instruction.line)
        warp.block.tensor_memory.free(start, count)

    return run


@decodes("tcgen05.relinquish_alloc_permit")
def _relinquish(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    cta_group(instruction)

    def run(warp: Warp, mask: int) -> None:
        warp.block.tensor_memory.largest_request = 0

    return run


@functools.cache
def _layout(shape: str, registers: int, half_offset: int) -> tuple[Array, Array]:
    lane, column = np.broadcast_arrays(*SHAPES[shape](LANE, np.arange(registers)[:, None]))
    return lane, column + LANE // 16 * half_offset


class _Transfer:
    """The operands that tcgen05.ld and tcgen05.st have in common."""

    def __init__(
        self, instruction: Instruction, registers: Operand, address: Operand, offset: Operand
    ) -> None:
        instruction.needs_whole_warp()
        instruction.match(r"x\d+")
        shape = instruction.require(*SHAPES)
        self.slots = instruction.slots(registers)
        half_offset = instruction.immediate(offset) if shape == "16x32bx2" else 0
        self._lanes, self._columns = _layout(shape, len(self.slots), half_offset)
        self._height = int(shape[:2])
        width = int(self._columns[:, :16].max()) + 1
        self._runs = {(0, width), (half_offset, width)}
        self._address = instruction.uniform(address, "b32", "the tensor-memory address")
        self._line = instruction.line

    def issue(self, warp: Warp, stream: Stream) -> tuple[tuple[Array, Array], Array, Access]:
        """The place of every register's cell, the same as the history counts them, and the access."""
        agreeing = 1 if "tcgen05-one-address" in warp.device.waived else FULL
        lane, column = divmod(self._address(warp, agreeing), 1 << 16)
        own = warp.index % 4 * 32
        if lane not in range(own, own + 33 - self._height, 16):
            raise SimulationError(
                "tmem-lanes", f"{self._height} lanes from {lane} are not among the warp's {own} to {own + 31}"
            )
        bands = range(lane, lane + self._height, 16)
        regions = [warp.block.tensor_memory.region(bands, column + start, n) for start, n in self._runs]
        stream.issued += 1
        access = tmem_access(warp, stamp(stream.agent, stream.issued, self._line))
        return (self._lanes + lane, self._columns + column), np.concatenate(regions), access


@decodes("tcgen05.ld")
def _load(instruction: Instruction) -> Step:
    operands = instruction.operands
    transfer = _Transfer(instruction, operands[0], operands[1], operands[-1])

    def run(warp: Warp, mask: int) -> None:
        memory, stream = warp.block.tensor_memory, warp.stream("tcgen05.ld")
        place, region, access = transfer.issue(warp, stream)
        memory.history.read(region, access)
        undefined = np.ascontiguousarray(memory.undefined[place])
        flags = undefined.view(bool).reshape(-1, 32, 4) if np.count_nonzero(undefined) else None
        warp.write_all(transfer.slots, memory.cells[place], mask, flags)
        if "tcgen05-wait-ld" in warp.device.waived:
            _complete(warp, stream)

    return run


@decodes("tcgen05.st")
def _store(instruction: Instruction) -> Step:
    operands = instruction.operands
    transfer = _Transfer(instruction, operands[-1], operands[0], operands[1])

    def run(warp: Warp, mask: int) -> None:
        memory, stream = warp.block.tensor_memory, warp.stream("tcgen05.st")
        place, region, access = transfer.issue(warp, stream)
        memory.history.write(region, access)
        values, flags = warp.read_all(transfer.slots)

        def land() -> None:
            memory.cells[place] = values
            memory.undefined[place] = (
                0 if flags is None else np.ascontiguousarray(flags).view(np.uint32)[..., 0]
            )

        warp.submit(stream, instruction.line, land)

    return run


@decodes("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    kind = instruction.name.replace("wait::", "")
    return lambda warp, mask: _complete(warp, warp.stream(kind))


@decodes("tcgen05.fence::before_thread_sync")
def _fence_before(instruction: Instruction) -> Step:
    return lambda warp, mask: join(warp.clock[TMEM_FENCED], warp.tmem_seen)


@decodes("tcgen05.fence::after_thread_sync")
def _fence_after(instruction: Instruction) -> Step:
    return lambda warp, mask: join(warp.tmem_seen, warp.clock[TMEM_FENCED])
