"""TMA's bulk copies of a run of bytes or of a tensor's tile, and `st.async`, which ends as they do."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .. import lanes, tensor_map
from ..decoding import Instruction, Step, decodes
from ..errors import SimulationError
from ..lanes import Array
from ..machine import Block, Warp
from ..mbarrier import MBarrier
from ..memory import (
    WINDOW_SHIFT,
    WINDOWS,
    Loaded,
    Pieces,
    by_rank,
    check_alignment,
    refuse_undefined,
    swizzle,
)
from ..ordering import stamp
from ..ptx import Address
from ..work import Stream
from .barriers import SHARED_SPACES
from .loads_stores import stored_value


class _Tile(NamedTuple):
    """The global side of a copy."""

    shape: tuple[int, ...]  # in bytes
    inside: tuple[tuple[slice, ...], Array] | None  # the part within the tensor, and a view of it
    swizzle: int
    alignment: int  # that its place in shared memory needs

    def units(self, start: int) -> Pieces:
        """Where each 16 bytes lie in shared memory."""
        check_alignment(start, self.alignment, "shared")
        return _units(start, math.prod(self.shape), self.swizzle)


@functools.lru_cache(maxsize=256)
def _units(start: int, size: int, width: int) -> Pieces:
    return Pieces(swizzle(np.arange(start, start + size, 16), width), 16)


_TileReader = Callable[[Warp, int], _Tile]


def _read_map(warp: Warp, address: int) -> tensor_map.TensorMap:
    check_alignment(address, 64, "tensor map")
    if address >> WINDOW_SHIFT == WINDOWS["param"]:
        units = _units(address - (WINDOWS["param"] << WINDOW_SHIFT), tensor_map.MEANINGFUL_BYTES, 16)
        warp.device.parameters.check(units)
        return tensor_map.decode(warp.device.parameters.get(units)[0].tobytes())
    return tensor_map.decode(warp.memory.view(address, [tensor_map.MEANINGFUL_BYTES], [1]).tobytes())


def _tensor_tile(instruction: Instruction, operand: int) -> _TileReader:
    instruction.match(r"[1-5]d")
    instruction.take("tile")
    where = instruction.operands[operand]
    if not isinstance(where, Address):
        raise instruction.unknown()
    address = instruction.uniform(where, "b64", "the tensor map")
    coordinates = [instruction.defined(each, "s32", "a coordinate") for each in where.coordinates]

    def read(warp: Warp, lane_mask: int) -> _Tile:
        layout, lane = _read_map(warp, address(warp, lane_mask)), lanes.first(lane_mask)
        corner = [each(warp, lane_mask).view(np.int32).item(lane) for each in coordinates]
        return _Tile(layout.tile_shape, layout.clip(warp.memory, corner), layout.swizzle, 128)

    return read


def _run_of_bytes(instruction: Instruction, operand: int, size_operand: int = 2) -> _TileReader:
    address = instruction.uniform(instruction.operands[operand], "b64", "the address")
    read_size = instruction.uniform(instruction.operands[size_operand], "u32", "the size")

    def read(warp: Warp, lane_mask: int) -> _Tile:
        start, size = address(warp, lane_mask), read_size(warp, lane_mask)
        check_alignment(start, 16, "global")
        if size % 16 or not size:
            raise SimulationError("shape", f"a bulk copy of {size} bytes is not a positive multiple of 16")
        return _Tile((size,), ((slice(None),), warp.memory.view(start, [size], [1])), 16, 16)

    return read


def _issuers(warp: Warp, mask: int, addresses: Array, rule: str) -> Iterator[tuple[int, int]]:
    """Each lane makes a copy of its own. Yields its shared address and its mask."""
    for (address,), team in lanes.group(mask, addresses).items():
        if team.bit_count() > 1 and rule not in warp.device.waived:
            raise SimulationError(rule, f"lanes {team:#010x} all issue the same copy")
        yield address, team & -team


def _deliver(
    warp: Warp, barrier: MBarrier, block: Block, pieces: Pieces, read: Callable[[], Loaded], line: int
) -> None:
    """Starts writing the pieces, which count towards the barrier when they land."""
    time = barrier.time
    block.shared.announce_write(pieces, warp.writing(stamp(barrier.agent, time, line)))

    def land() -> None:
        if barrier.time != time:
            raise SimulationError("mbarrier", f"the copy of line {line} outlasts its phase of {barrier.name}")
        block.shared.put(pieces, *read())
        barrier.expect_bytes(-pieces.size * len(pieces.rows))

    warp.submit(Stream(barrier.agent), line, land)  # Deliveries keep no order among themselves.


def _start_load(
    warp: Warp, tile: _Tile, block: Block, start: int, signal: tuple[Block, int], line: int
) -> None:
    def read() -> Loaded:
        data = np.zeros(tile.shape, np.uint8)
        if tile.inside:
            data[tile.inside[0]] = tile.inside[1]
        return data.reshape(-1, 16), None

    barrier = warp.mbarrier(*signal, asynchronous=True)
    barrier.record(warp.release())
    _deliver(warp, barrier, block, tile.units(start), read, line)


def _load(instruction: Instruction, read_tile: _TileReader, operands: int) -> Step:
    instruction.require("mbarrier::complete_tx::bytes")
    paired = instruction.take("cta_group::1", "cta_group::2") == "cta_group::2"
    destination = instruction.address(instruction.operands[0])
    read_barrier = instruction.uniform(instruction.operands[operands], "b32", "the mbarrier")
    multicast = instruction.take("multicast::cluster")
    read_ranks = instruction.uniform(
        instruction.operands[operands + 1] if multicast else "0", "b16", "the mask"
    )

    def run(warp: Warp, mask: int) -> None:
        for address, lane in _issuers(warp, mask, destination(warp, mask), "single-issuer"):
            tile, chosen = read_tile(warp, lane), read_ranks(warp, lane)
            block, start = warp.locate(address, remote=True)
            signalled, offset = warp.locate(read_barrier(warp, lane), remote=True)
            for target in (
                [warp.peer(rank) for rank in lanes.indices(chosen).tolist()] if multicast else [block]
            ):
                # In a pair, the barrier's address says which of the two blocks is signalled.
                owner = warp.peer(target.rank & ~1 | signalled.rank & 1) if paired else target
                if not multicast and owner is not signalled:
                    raise SimulationError(
                        "mbarrier", "the mbarrier is not in the block that receives the copy"
                    )
                _start_load(warp, tile, target, start, (owner, offset), instruction.line)

    return run


def _start_store(warp: Warp, tile: _Tile, address: int, line: int) -> None:
    (block, start), stream = warp.locate(address), warp.stream("bulk store")
    units = tile.units(start)
    stream.issued += 1
    block.shared.announce_read(units, warp.reading_by_proxy(stamp(stream.agent, stream.issued, line)))

    def land() -> None:
        if tile.inside:
            (data, undefined), (part, view) = block.shared.get(units), tile.inside
            refuse_undefined(None if undefined is None else undefined.reshape(tile.shape)[part])
            view[...] = data.reshape(tile.shape)[part]

    warp.submit(stream, line, land)


def _store(instruction: Instruction, read_tile: _TileReader) -> Step:
    instruction.require("bulk_group")
    source = instruction.address(instruction.operands[1])

    def run(warp: Warp, mask: int) -> None:
        for address, lane in _issuers(warp, mask, source(warp, mask), "single-store-issuer"):
            _start_store(warp, read_tile(warp, lane), address, instruction.line)

    return run


@decodes("cp.async.bulk", "cp.async.bulk.tensor")
def _bulk_copy(instruction: Instruction) -> Step:
    loads = instruction.require("global", *SHARED_SPACES) != "global"
    instruction.require(*(["global"] if loads else SHARED_SPACES))
    instruction.take("L2::cache_hint")
    tiled = instruction.name.endswith("tensor")
    read_tile = _tensor_tile(instruction, loads) if tiled else _run_of_bytes(instruction, loads)
    return _load(instruction, read_tile, 2 if tiled else 3) if loads else _store(instruction, read_tile)


@decodes("cp.async.bulk.prefetch", "cp.async.bulk.prefetch.tensor")
def _prefetch(instruction: Instruction) -> Step:
    instruction.ignore(("L2", "global", "L2::cache_hint"))
    tiled = instruction.name.endswith("tensor")
    read_tile = _tensor_tile(instruction, 0) if tiled else _run_of_bytes(instruction, 0, size_operand=1)

    def run(warp: Warp, mask: int) -> None:
        for lane in lanes.indices(mask).tolist():
            read_tile(warp, 1 << lane)  # It moves nothing, but its operands must be legal.

    return run


@decodes("st.async")
def _send(instruction: Instruction) -> Step:
    """Unlike an arrival, it makes nothing but its own bytes visible to whoever waits."""
    instruction.require("mbarrier::complete_tx::bytes")
    instruction.require("shared::cluster")
    instruction.take("weak")
    read_value, size = stored_value(instruction)
    destination = instruction.address(instruction.operands[0])
    read_barrier = instruction.uniform(instruction.operands[2], "b32", "the mbarrier")

    def run(warp: Warp, mask: int) -> None:
        signalled, offset = warp.locate(read_barrier(warp, mask), remote=True)
        barrier, value = warp.mbarrier(signalled, offset, asynchronous=True), read_value(warp, mask)
        for rank, _, pieces in by_rank(lanes.active(destination(warp, mask), mask), size):
            if warp.peer(rank) is not signalled:
                raise SimulationError("mbarrier", "the mbarrier is not in the block that receives the store")
            _deliver(warp, barrier, signalled, pieces, lambda: value, instruction.line)

    return run
