"""`cp.async`, and the groups by which it and bulk stores are awaited."""

from __future__ import annotations

import numpy as np

from .. import lanes
from ..decoding import Instruction, Reader, Step, decodes
from ..errors import SimulationError
from ..lanes import Array
from ..machine import Warp
from ..memory import GlobalMemory, by_rank, check_alignment
from ..ordering import PROXY_FENCED, stamp
from .barriers import barrier_address
from .loads_stores import CACHE_HINTS


def _source_sizes(instruction: Instruction, size: int) -> Reader | None:
    """Reads how many bytes each lane takes from global memory, if not all. The rest are zeros."""
    extras = instruction.operands[3 : len(instruction.operands) - bool(instruction.take("L2::cache_hint"))]
    if not extras:
        return None
    read = instruction.defined(extras[0], "u32", "the source size")
    if instruction.dtype(instruction.slot(extras[0])) == np.bool_:
        return lambda warp, mask: ~read(warp, mask) * size
    return lambda warp, mask: read(warp, mask).astype(np.int64)


def _load_prefixes(memory: GlobalMemory, addresses: Array, sizes: Array, size: int) -> Array:
    whole = sizes == size
    if not lanes.any_of(~whole):
        return memory.load(addresses, size)[0]
    if lanes.any_of(sizes > size):
        raise SimulationError("shape", f"a source size of {sizes.max()} exceeds the copy's {size} bytes")
    data = np.zeros((len(addresses), size), np.uint8)
    data[whole] = memory.load(addresses[whole], size)[0]
    for row in (sizes % size).nonzero()[0].tolist():
        check_alignment(addresses[row], size, "global")
        data[row, : sizes[row]] = memory.view(int(addresses[row]), [int(sizes[row])], [1])
    return data


@decodes("cp.async.ca", "cp.async.cg")
def _copy(instruction: Instruction) -> Step:
    instruction.require("shared", "shared::cta")
    instruction.require("global")
    destination, source = (instruction.address(operand) for operand in instruction.operands[:2])
    size = instruction.immediate(instruction.operands[2])
    source_sizes = _source_sizes(instruction, size)
    instruction.ignore(CACHE_HINTS)

    def run(warp: Warp, mask: int) -> None:
        memory, sources = warp.memory, lanes.active(source(warp, mask), mask)
        if source_sizes:
            data = _load_prefixes(memory, sources, lanes.active(source_sizes(warp, mask), mask), size)
        else:
            data = memory.load(sources, size)[0]
        stream = warp.stream("cp.async")
        stream.issued += 1
        parts = by_rank(lanes.active(destination(warp, mask), mask), size)
        ((block, pieces),) = [(warp.peer(rank, remote=False), pieces) for rank, _, pieces in parts]
        at = stamp(stream.agent, stream.issued, instruction.line)
        block.shared.announce_write(pieces, warp.writing(at))
        warp.submit(stream, instruction.line, lambda: block.shared.put(pieces, data, None))

    return run


def _stream_kind(instruction: Instruction) -> str:
    return "bulk store" if "bulk" in instruction.name else "cp.async"


@decodes("cp.async.commit_group", "cp.async.bulk.commit_group")
def _commit(instruction: Instruction) -> Step:
    kind = _stream_kind(instruction)
    return lambda warp, mask: warp.stream(kind).commit(mask)


@decodes("cp.async.wait_group", "cp.async.bulk.wait_group", "cp.async.wait_all")
def _wait(instruction: Instruction) -> Step:
    instruction.take("read")
    kind = _stream_kind(instruction)
    allowed = instruction.immediate(instruction.operands[0]) if instruction.operands else None

    def run(warp: Warp, mask: int) -> None:
        stream = warp.stream(kind)
        warp.await_stream(stream, stream.issued if allowed is None else stream.awaited(mask, allowed))

    return run


@decodes("cp.async.mbarrier.arrive")
def _arrive_when_copied(instruction: Instruction) -> Step:
    already_expected = instruction.take("noinc")
    address, _ = barrier_address(instruction, instruction.operands[0])

    def arrive_later(warp: Warp, place: int, threads: int) -> None:
        barrier, stream = warp.mbarrier(*warp.locate(place)), warp.stream("cp.async")
        clock = warp.release()
        clock[:PROXY_FENCED, stream.agent] = stamp(stream.agent, stream.issued)
        if not already_expected:
            barrier.expect_arrivals(threads)
        warp.submit(stream, instruction.line, lambda: barrier.arrive(threads, clock))

    def run(warp: Warp, mask: int) -> None:
        for (place,), team in lanes.group(mask, address(warp, mask)).items():
            arrive_later(warp, place, team.bit_count())

    return run
