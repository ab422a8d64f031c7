"""`tcgen05.mma`, `tcgen05.cp` and `tcgen05.commit`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from .. import lanes, poison
from ..decoding import Instruction, Step, decodes
from ..errors import SimulationError, unsupported
from ..lanes import Array
from ..machine import Block, Warp
from ..memory import Pieces
from ..ordering import TMEM_FENCED, Access, join, stamp
from ..products import K_BYTES, Matrix, multiply_add, undefined_outputs
from ..ptx import Address
from ..tcgen05_words import OPERAND_TYPES, SCALED_KINDS, Shape, copied_rows, decode_shape, shared_operand
from ..work import Stream
from .barriers import barrier_address
from .tcgen05 import ALL_BANDS, cta_group, tmem_access

_A_COLUMNS = K_BYTES // 4
# Inputs that share a scale, by the modifier that says so.
_BLOCKS = {"block16": 16, "scale_vec::4X": 16, "block32": 32, "scale_vec::2X": 32}
_QUARTER = 32


def half_height_lanes(first: int) -> Array:
    """The lanes of a matrix of 64 rows: 16 in each warp's quarter."""
    row = np.arange(64)
    return first + row // 16 * 32 + row % 16


def a_bytes(cells: Array) -> Array:
    """K runs through the bytes of a cell, lowest first, and then across the columns."""
    return np.ascontiguousarray(cells).view(np.uint8)


class _Tile:
    """A matrix in one block's tensor memory. If `folded`, the right half of it lies below the left."""

    def __init__(self, block: Block, address: int, rows: int, columns: int, folded: bool = False) -> None:
        lane, column = divmod(address, 1 << 16)
        full_height, columns = rows == 128 or folded, columns // 2 if folded else columns
        if lane not in ((0,) if full_height else (0, 16)):
            raise SimulationError("tmem-lanes", f"a matrix of {rows} rows cannot start at lane {lane}")
        self.memory, self._folded = block.tensor_memory, folded
        self.region = self.memory.region(ALL_BANDS if full_height else range(lane, 128, 32), column, columns)
        self._place = slice(None) if full_height else half_height_lanes(lane), slice(column, column + columns)

    def raw(self) -> tuple[Array, Array]:
        return self.memory.cells[self._place], self.memory.undefined[self._place]

    def get(self) -> tuple[Array, Array | None]:
        cells, undefined = self.raw()
        if self._folded:
            cells, undefined = (np.hstack(np.vsplit(each, 2)) for each in (cells, undefined))
        return cells, undefined != 0 if np.count_nonzero(undefined) else None

    def put(self, cells: Array, undefined: Array | None) -> None:
        def fold(matrix: Array) -> Array:
            return np.vstack(np.hsplit(matrix, 2)) if self._folded else matrix

        self.memory.cells[self._place] = fold(cells)
        self.memory.undefined[self._place] = 0 if undefined is None else fold(undefined) * 0x01010101

    def matrix(self, kind: str) -> Matrix:
        cells, undefined = self.get()
        return Matrix(a_bytes(cells), kind, None if undefined is None else poison.any_along_last(undefined))


def _stack(parts: list[Matrix]) -> Matrix:
    if len(parts) == 1:
        return parts[0]
    undefined = [
        np.zeros(len(part.data), bool) if part.undefined is None else part.undefined for part in parts
    ]
    return Matrix(np.vstack([part.data for part in parts]), parts[0].kind, np.concatenate(undefined))


def _stream(warp: Warp, mask: int) -> Stream:
    """A commit covers the MMAs of its own thread only, so each issuing thread has a stream."""
    if mask.bit_count() > 1:
        raise SimulationError("single-issuer", f"lanes {mask:#010x} all issue this; one thread should")
    return warp.stream(f"tcgen05.mma from lane {lanes.first(mask)}")


def _pipelined(access: Access, stream: Stream) -> Access:
    """One thread's MMAs on an accumulator run in order without any wait, and after its copies."""
    ordered, seen = access.ordered.copy(), access.seen.copy()
    ordered[stream.agent] = seen[stream.agent] = stamp(stream.agent, stream.issued)
    return Access(access.stamp, ordered, seen, access.rule)


def _pair(warp: Warp, group: int) -> list[Block]:
    if warp.block.rank % group:
        raise SimulationError("single-issuer", "only the even block of a pair may issue its MMAs")
    return [warp.peer(warp.block.rank + n) for n in range(group)]


def _a_reader(
    warp: Warp, block: Block, a: int, shape: Shape, rows: int, in_tmem: bool, at: int
) -> Callable[[], Matrix]:
    if not in_tmem:
        operand = shared_operand(block, a, rows, shape.a_type, shape.a_k_major)
        operand.announce(warp, at)
        return operand.read
    tile = _Tile(block, a, rows, _A_COLUMNS)
    tile.memory.history.read(tile.region, tmem_access(warp, at))
    return lambda: tile.matrix(shape.a_type)


def scale_rows(cells: Array) -> Array:
    """[lane quarter][row][byte]. Rows run down a quarter's lanes, and then on into the next column."""
    by_row = cells.reshape(4, _QUARTER, -1).transpose(0, 2, 1)
    return np.ascontiguousarray(by_row).view(np.uint8).reshape(4, -1, 4)


def _scale_reader(
    block: Block, address: int, rows: int, kind: str, used: slice, access: Access
) -> Callable[[], Matrix]:
    # Some compilers repeat the scale id in the address's top two bits.
    tile = _Tile(block, address % 2**30, 128, -(-rows // _QUARTER))
    tile.memory.history.read(tile.region, access)

    def read() -> Matrix:
        copies, undefined = (scale_rows(each)[:, :rows, used] for each in tile.raw())
        bad_rows = np.count_nonzero(undefined, axis=(0, 2)) > 0
        if np.count_nonzero((copies != copies[0])[:, ~bad_rows]):
            raise SimulationError("scale-copies", "the four lane quarters hold different scales")
        return Matrix(copies[0], kind, bad_rows if bad_rows.any() else None)

    return read


def _scaler(
    block: Block, addresses: list[int], shape: Shape, kind: str, size: int, rows: int, access: Access
) -> Callable[[Matrix, Matrix], list[Matrix]]:
    """Gives A and B their scales, one for each `size` inputs. A block of a pair has those of all B."""
    count = 2 * K_BYTES // size
    if (shape.scale_type, size) not in SCALED_KINDS[kind] or any(id % count for id in shape.scale_ids):
        raise SimulationError("descriptor", f"kind::{kind} with blocks of {size} can't have {shape}")
    if rows != 128:
        raise unsupported("a block-scaled pair with M = 128")
    readers = [
        _scale_reader(block, address, height, shape.scale_type, slice(id, id + count), access)
        for address, height, id in zip(addresses, (rows, shape.n), shape.scale_ids, strict=True)
    ]
    return lambda *operands: [each.scaled(read()) for each, read in zip(operands, readers, strict=True)]


def _multiply(a: Matrix, b: Matrix, accumulator: _Tile, adds: bool, saturate: bool) -> None:
    c, undefined = accumulator.get() if adds else (np.zeros((len(a.data), len(b.data)), np.uint32), None)
    d = multiply_add(a, b, c, truncates=False, saturate=saturate)
    accumulator.put(d, undefined_outputs(a, b, undefined))


@decodes("tcgen05.mma")
def _mma(instruction: Instruction) -> Step:
    kinds = SCALED_KINDS if instruction.take("block_scale") else OPERAND_TYPES
    group, kind = cta_group(instruction), instruction.match(f"kind::({'|'.join(kinds)})")[1]
    instruction.take("collector::a::discard")
    d, a, b, word, *disabled, adds = instruction.operands
    a_in_tmem = isinstance(a, Address)
    size, scales = 0, []
    if kind in SCALED_KINDS:
        size, (a_scales, b_scales), disabled = _BLOCKS[instruction.require(*_BLOCKS)], disabled, []
        scales = [instruction.uniform(each, "b32", "an address of scales") for each in (a_scales, b_scales)]
    lane_masks = disabled[0] if disabled else []
    if len(disabled) > 1 or not isinstance(lane_masks, list):
        raise instruction.unknown()
    typed = zip((d, a, b, word, adds), ("b32", "b64", "b64", "b32", "pred"), strict=True)
    readers = [instruction.uniform(operand, width, "an MMA operand") for operand, width in typed]
    masks = [instruction.uniform(each, "b32", "a lane mask") for each in lane_masks]

    def run(warp: Warp, mask: int) -> None:
        stream, blocks = _stream(warp, mask), _pair(warp, group)
        d, a, b, word, adds = (read(warp, mask) for read in readers)
        shape = decode_shape(word, kind, group, a_in_tmem)
        rows = shape.m // group
        folded = group == 2 and rows == 64
        if any(read(warp, mask) for read in masks) or (folded and a_in_tmem):
            raise unsupported("disabled output lanes, or a pair's 128 rows of A in tensor memory")
        stream.issued += 1
        at = stamp(stream.agent, stream.issued, instruction.line)
        a_parts = [_a_reader(warp, block, a, shape, rows, a_in_tmem, at) for block in blocks]
        b_parts = [
            shared_operand(block, b, shape.n // group, shape.b_type, shape.b_k_major) for block in blocks
        ]
        accumulators = [_Tile(block, d, rows, shape.n, folded) for block in blocks]
        in_order, addresses = _pipelined(tmem_access(warp, at), stream), [read(warp, mask) for read in scales]
        scalers = [_scaler(block, addresses, shape, kind, size, rows, in_order) for block in blocks if size]
        for b_part, accumulator in zip(b_parts, accumulators, strict=True):
            b_part.announce(warp, at)
            accumulator.memory.history.write(accumulator.region, in_order)

        def execute() -> None:
            b_matrix = _stack([part.read() for part in b_parts])
            for rank, (read_a, accumulator) in enumerate(zip(a_parts, accumulators, strict=True)):
                left, right = scalers[rank](read_a(), b_matrix) if size else (read_a(), b_matrix)
                _multiply(left, right, accumulator, bool(adds), shape.saturate)

        warp.submit(stream, instruction.line, execute)

    return run


def _land_copy(block: Block, rows: Pieces, tile: _Tile) -> None:
    data, undefined = block.shared.get(rows)
    for place, part in zip(tile.raw(), (data, undefined), strict=True):
        place[:] = 0 if part is None else np.tile(part.view(np.uint32), (4, 1))


@decodes("tcgen05.cp")
def _copy(instruction: Instruction) -> Step:
    """Four columns, the same in every lane quarter. Each block of a pair copies its own."""
    group = cta_group(instruction)
    instruction.require("32x128b")
    instruction.require("warpx4")
    read_address = instruction.uniform(instruction.operands[0], "b32", "the tensor-memory address")
    read_descriptor = instruction.uniform(instruction.operands[1], "b64", "the descriptor")

    def run(warp: Warp, mask: int) -> None:
        stream, rows = _stream(warp, mask), Pieces(copied_rows(read_descriptor(warp, mask)), 16)
        stream.issued += 1
        at = stamp(stream.agent, stream.issued, instruction.line)
        access = tmem_access(warp, at)
        # The ISA orders an MMA after a copy, but not a copy after an MMA.
        if "copy-after-mma" in warp.device.waived:
            access = _pipelined(access, stream)
        for block in _pair(warp, group):
            tile = _Tile(block, read_address(warp, mask), 128, 4)
            block.shared.announce_read(rows, warp.reading_by_proxy(at))
            tile.memory.history.write(tile.region, access)
            warp.submit(stream, instruction.line, functools.partial(_land_copy, block, rows, tile))

    return run


@decodes("tcgen05.commit")
def _commit(instruction: Instruction) -> Step:
    cta_group(instruction)
    instruction.require("mbarrier::arrive::one")
    address, _ = barrier_address(instruction, instruction.operands[0])
    multicast = instruction.take("multicast::cluster")
    read_ranks = instruction.uniform(instruction.operands[1] if multicast else "0", "b16", "the block mask")

    def run(warp: Warp, mask: int) -> None:
        stream = _stream(warp, mask)
        block, offset = warp.locate(address(warp, mask).item(lanes.first(mask)), remote=True)
        ranks = lanes.indices(read_ranks(warp, mask)).tolist() if multicast else [block.rank]
        stream.issued += 1
        clock = warp.release()
        join(clock[TMEM_FENCED], warp.tmem_seen)  # A commit includes fence::before_thread_sync.
        clock[:, stream.agent] = stamp(stream.agent, stream.issued)
        for target in map(warp.peer, ranks):
            barrier = warp.mbarrier(target, offset, asynchronous=True)
            # The block may not exit before the arrival has landed.
            target.shared.history.latest[stream.agent] = stamp(stream.agent, stream.issued, instruction.line)
            warp.submit(stream, instruction.line, functools.partial(barrier.arrive, 1, clock))

    return run
