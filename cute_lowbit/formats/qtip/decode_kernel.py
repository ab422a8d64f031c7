"""`decode_compressed`: QTIP's kernel layout to a dense matrix, through any table.

A warp expands a square of four tiles at a time. Lane `4 * g + q` makes the q-th eight columns of rows g,
g + 8, g + 16 and g + 24, so that stores fill whole sectors. Look-ups are random, and shared memory serves
those several times faster than the cache, so it keeps as much of the table as the caller allows.
"""

import math

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from cute_lowbit.device import memory, pdl, ptx
from cute_lowbit.device.dtypes import pick_bytes
from cute_lowbit.device.memory import shared_base
from cute_lowbit.formats.qtip.decode import Arguments
from cute_lowbit.formats.qtip.trellis import TILE
from cute_lowbit.runtime.hardware import WARP, ceil_div

_SIDE = 2 * TILE
_COLUMNS = 8

Byte = tuple[Int32, int]
"""A word, and which of its bytes is meant."""


class Decode:
    """Table entries are `itemsize` bytes of anything, and the first `resident` bytes go to shared memory."""

    def __init__(
        self, state_bits: int, bits: int, per_state: int, itemsize: int, resident: int, threads: int
    ) -> None:
        self.state_bits, self.bits, self.per_state, self.itemsize = state_bits, bits, per_state, itemsize
        self.resident, self.threads = resident, threads
        self.row_bytes = per_state * itemsize
        # Two weights that lie side by side in the output do so in the table too, if a state has two.
        self.per_load = min(per_state, 2)
        # A row's weights are in four lanes' bytes, and its last state runs on into those of others.
        self.sources = 4 + ceil_div(max(state_bits - bits * per_state, 0), 8 * bits)

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        words, lut, out, squares, across, most_blocks, requested = arguments
        kernel = self.kernel(words, lut, out, squares, across)
        grid = [cutlass.min(ceil_div(squares, self.threads // WARP), most_blocks)]
        # The split of L1 is left to the driver, so that the cache gets all that the table does not take.
        pdl.launch(kernel, requested, stream, grid, self.threads, self.resident, preferred_smem_carveout=None)

    @cute.kernel
    def kernel(self, words: Int64, lut: Int64, out: Int64, squares: Int32, across: Int32) -> None:
        thread, warps = Int32(cute.arch.thread_idx()[0]), self.threads // WARP
        lane, first = thread & 31, Int32(cute.arch.block_idx()[0]) * warps + (thread >> 5)
        step = Int32(cute.arch.grid_dim()[0]) * warps
        pdl.launch_dependents()
        pdl.wait()
        self._start_table(lut, thread)
        loaded = self._load(words, cutlass.min(first, squares - 1), lane)
        if cutlass.const_expr(self.resident > 0):
            cute.arch.cp_async_commit_group()
            cute.arch.cp_async_wait_group(0)
            cute.arch.sync_threads()
        for square in cutlass.range(first, squares, step, unroll=1):
            following = self._load(words, cutlass.min(square + step, squares - 1), lane)
            self._store(out, square, across, lane, self._rows(loaded, lut, lane))
            loaded = following

    def _start_table(self, lut: Int64, thread: Int32) -> None:
        span = self.threads * memory.WIDEST
        for start in range(0, self.resident, span):
            offset = thread * memory.WIDEST + start
            when = offset < self.resident if start + span > self.resident else None
            ptx.copy_async(shared_base() + offset, lut + Int64(offset), Boolean(False), when)

    def _load(self, words: Int64, square: Int32, lane: Int32) -> list[list[Int32]]:
        """For each source lane, its bytes of the upper and the lower tile that hold this lane's columns."""
        size = 2 * self.bits
        piece = math.gcd(size, memory.WIDEST)
        start = words + Int64(square) * (2 * WARP * size) + Int64((lane >> 1 & 1) * size)
        sources = [start + Int64(((lane & 28) + i & 31) * (2 * size)) for i in range(self.sources)]
        offsets = range(0, size, piece)
        return [[w for at in offsets for w in memory.read("global", own + at, piece)] for own in sources]

    def _string(self, loaded: list[list[Int32]], tile: int) -> list[Byte]:
        """A tile's string, from the first state of row g on."""
        per_word = math.gcd(2 * self.bits, 4)
        order = range((tile + 1) * self.bits - 1, tile * self.bits - 1, -1)
        return [(words[index // per_word], index % per_word) for words in loaded for index in order]

    def _rows(self, loaded: list[list[Int32]], lut: Int64, lane: Int32) -> list[list[Int32]]:
        """The lane's four rows. In a tile's sequence, a row has two weights out of every eight."""
        is_right = lane & 1 == 1
        rows = []
        for string in (self._string(loaded, tile) for tile in range(2)):
            for lower in (0, 2):
                firsts = [
                    8 * source + lower + odd for source in range(4) for odd in range(0, 2, self.per_load)
                ]
                offsets = [self._offset(string, first, is_right) for first in firsts]
                rows.append(self._joined([word for offset in offsets for word in self._look_up(lut, offset)]))
        return rows

    def _offset(self, string: list[Byte], position: int, is_right: Boolean) -> Int32:
        """Where the table has a weight of a tile's left half, or the weight eight columns to its right."""

        def choose(right: Int32 | int, left: Int32 | int) -> Int32:
            return Int32(cutlass.select_(is_right, right, left))

        row = choose(self._row(string, position + 4), self._row(string, position))
        columns = [(position + skip) % self.per_state * self.itemsize for skip in (4, 0)]
        return ptx.mask_and_flip(row, (2**self.state_bits - 1) * self.row_bytes, choose(*columns))

    def _row(self, string: list[Byte], position: int) -> Int32:
        """The state of a weight times `row_bytes`, between bits that may be anything."""
        start = position // self.per_state * self.per_state * self.bits
        (word, place), *others = string[start // 8 : ceil_div(start + self.state_bits, 8)]
        (second, second_place), *third = others or [(word, place)]
        word = pick_bytes(word, second, place << 12 | 4 + second_place << 8)
        for last, last_place in third:
            word = pick_bytes(word, last, 0x3200 | 4 + last_place << 4)
        return ptx.shift_right(word, 32 - start % 8 - self.state_bits - (self.row_bytes.bit_length() - 1))

    def _look_up(self, lut: Int64, offset: Int32) -> list[Int32]:
        size = self.per_load * self.itemsize
        if self.resident == self.row_bytes << self.state_bits:
            return memory.read("shared", shared_base() + offset, size)
        if not self.resident:
            return memory.read("global", lut + Int64(offset), size)
        near = memory.read("shared", shared_base() + offset, size, offset < self.resident)
        far = memory.read("global", lut + Int64(offset), size, offset >= self.resident)
        return [first | second for first, second in zip(near, far, strict=True)]

    def _joined(self, pieces: list[Int32]) -> list[Int32]:
        """Whole words, from loads that may each have filled only part of one."""
        size = self.per_load * self.itemsize
        while size < 4:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces, size = [low | high << 8 * size for low, high in pairs], 2 * size
        return pieces

    def _store(self, out: Int64, square: Int32, across: Int32, lane: Int32, rows: list[list[Int32]]) -> None:
        down, right = ptx.divide(square, across)
        pitch, size = Int64(across) * (_SIDE * self.itemsize), _COLUMNS * self.itemsize
        address = out + Int64(down * _SIDE + (lane >> 2)) * pitch + Int64(4 * right + (lane & 3)) * size
        for index, row in enumerate(rows):
            memory.write("global", address + pitch * (8 * index), row, size)
