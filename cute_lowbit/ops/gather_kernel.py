"""`out[m, j] = x[m, x_map[j]]` for 16-bit activations, with zero where the map holds -1.

The map is static, so both kernels read it while the previous kernel still runs.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx
from cute_lowbit.device.memory import shared_base
from cute_lowbit.ops.gather import Arguments
from cute_lowbit.runtime.hardware import ceil_div

PIECE_BYTES = 16
_PIECE_VALUES = 8


def _pair(low: Int32, high: Int32) -> Int32:
    return dtypes.pick_bytes(low, high, 0x5410)


def piece_inputs(x_map: Int64, piece: Int32) -> list[Int32]:
    """The map's entries for 16 bytes of output."""
    address = x_map + Int64(piece) * (4 * _PIECE_VALUES)
    return [index for half in (0, 16) for index in ptx.load("global", address + half, 4)]


def pick(row: Int32, inputs: list[Int32]) -> list[Int32]:
    """Those 16 bytes, from a row in shared memory."""
    values = [ptx.load_narrow("shared", row + 2 * index, 16) for index in inputs]
    return [_pair(*values[i : i + 2]) for i in range(0, _PIECE_VALUES, 2)]


class DirectGather:
    """For few tokens: two values per thread, straight from L2, so the wait is one trip to memory.

    It takes no shared memory, which leaves room for the product's blocks to start beside it.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        x, x_map, out, m, k, width, _, parts, _, requested = arguments
        kernel = self.kernel(x, x_map, out, k, width // 2, parts)
        pdl.launch(kernel, requested, stream, [m * parts], self.threads)

    @cute.kernel
    def kernel(self, x: Int64, x_map: Int64, out: Int64, k: Int32, pairs: Int32, token_blocks: Int32) -> None:
        pdl.launch_dependents()
        token, block = ptx.divide(Int32(cute.arch.block_idx()[0]), token_blocks)
        # Spare threads repeat the last pair's loads, and store nothing.
        pair = block * self.threads + Int32(cute.arch.thread_idx()[0])
        inputs = ptx.load("global", x_map + Int64(cutlass.min(pair, pairs - 1)) * 8, 2)
        row = x + Int64(token) * Int64(k) * 2
        target = out + (Int64(token) * Int64(pairs) + Int64(pair)) * 4
        pdl.wait()
        values = [ptx.load_narrow("global", row + Int64(index) * 2, 16, when=index >= 0) for index in inputs]
        ptx.store("global", target, [_pair(*values)], when=pair < pairs)


class _Rows(NamedTuple):
    """A block's tokens, and the ring that they pass through."""

    x: Int64
    m: Int32
    size: Int32
    """Bytes per token of x."""
    ring: Int32

    def slot(self, index: Int32 | int) -> Int32:
        """Each staged row follows a piece of zeros, which is where -1 points."""
        return self.ring + index * (self.size + PIECE_BYTES) + PIECE_BYTES


class StagedGather:
    """For many tokens: rows stream through shared memory, and global memory sees only 16-byte pieces.

    A thread keeps the map of its `pieces` in registers for all of the block's tokens, since the map is
    twice the size of a row.
    """

    def __init__(self, pieces: int, stages: int) -> None:
        self.pieces, self.stages = pieces, stages

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        x, x_map, out, m, k, width, workers, parts, threads, requested = arguments
        slots = cutlass.min(ceil_div(m, workers), self.stages)
        kernel = self.kernel(x, x_map, out, m, 2 * k, width // _PIECE_VALUES, slots)
        smem = slots * (2 * k + PIECE_BYTES)
        pdl.launch(
            kernel, requested, stream, [workers, parts], threads, smem, max_number_threads=[1024, 1, 1]
        )

    @cute.kernel
    def kernel(
        self, x: Int64, x_map: Int64, out: Int64, m: Int32, row_bytes: Int32, row_pieces: Int32, slots: Int32
    ) -> None:
        pdl.launch_dependents()
        thread, threads = Int32(cute.arch.thread_idx()[0]), Int32(cute.arch.block_dim()[0])
        worker, workers = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.grid_dim()[0])
        first_piece = Int32(cute.arch.block_idx()[1]) * self.pieces * threads + thread
        pieces = [first_piece + index * threads for index in range(self.pieces)]
        inputs = [piece_inputs(x_map, cutlass.min(piece, row_pieces - 1)) for piece in pieces]
        rows = _Rows(x, m, row_bytes, shared_base())
        ptx.store("shared", rows.slot(thread) - 4, [Int32(0)], when=thread < slots)
        pdl.wait()

        ahead = self.stages - 1
        for stage in cutlass.range_constexpr(ahead):
            self._fetch(rows, worker + stage * workers, Int32(stage))
        slot, free = Int32(0), Int32(ahead)
        for token in cutlass.range(worker, m, workers, unroll=1):
            cute.arch.cp_async_wait_group(ahead - 1)
            cute.arch.sync_threads()
            self._fetch(rows, token + ahead * workers, free)
            target = out + Int64(token) * Int64(row_pieces) * PIECE_BYTES
            for index in cutlass.range_constexpr(self.pieces):
                words = pick(_Rows.slot(rows, slot), inputs[index])
                address = target + Int64(pieces[index]) * PIECE_BYTES
                ptx.store("global", address, words, when=pieces[index] < row_pieces)
            slot, free = Int32(cutlass.select_(slot == ahead, 0, slot + 1)), slot

    @cute.jit
    def _fetch(self, rows: _Rows, token: Int32, slot: Int32) -> None:
        source, target = rows.x + Int64(token) * Int64(rows.size), _Rows.slot(rows, slot)
        first = Int32(cute.arch.thread_idx()[0]) * PIECE_BYTES
        step = Int32(cute.arch.block_dim()[0]) * PIECE_BYTES
        if token < rows.m:
            for offset in cutlass.range(first, rows.size, step, unroll=1):
                ptx.copy_async(target + offset, source + Int64(offset), Boolean(False))
        cute.arch.cp_async_commit_group()
