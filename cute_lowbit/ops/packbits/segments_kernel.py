"""Packing many segments, each from a new byte.

A block owns a fixed tile of the output, so the segments' lengths don't affect the balance. Segments
follow each other in `x`, which makes a tile's input one run of at most eight elements per byte. The
block finds where that run starts, packs it as if it were one segment, and then cuts up the bits.

No offset is trusted: whatever is computed from one is clamped before it becomes an address.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from cute_lowbit.device import bitstream, pdl, ptx
from cute_lowbit.device.bitstream import VECTOR, WORD_BITS, BitStream, clamp, shared
from cute_lowbit.ops.packbits.plans import SegmentArguments
from cute_lowbit.runtime.hardware import ceil_div

_FRACTION_BITS = 24
"""Of `density`, the number of segments per tile."""


class Offsets(NamedTuple):
    """An array of int32, or of int64 if `wide` is 1."""

    address: Int64
    wide: Int32

    def at(self, index: Int32) -> Int64:
        either = "{ @$2 ld.global.s64 $0, [$1]; @!$2 ld.global.s32 $0, [$1]; }"
        return ptx.emit(either, [Int64], self._place(index), self.wide != 0)[0]

    def prefetch(self, index: Int32) -> None:
        ptx.emit("prefetch.global.L2 [$0]", [], self._place(index))

    def _place(self, index: Int32) -> Int64:
        return self.address + Int64(index) * Int64(4 << self.wide)


class Window(NamedTuple):
    """Some consecutive offsets, as int64 in shared memory."""

    address: Int32

    def at(self, index: Int32) -> Int64:
        return ptx.emit("ld.shared.b64 $0, [$1]", [Int64], self.address + 8 * index)[0]


class Table(NamedTuple):
    """Where each segment starts in `x`, and in `y`."""

    elements: Offsets | Window
    bytes: Offsets | Window


class Tile(NamedTuple):
    """Bytes `first + skip` to `first + size` of `y`. Element i of `x` is bit `i + shift` of the stream."""

    y: Int64
    first: Int64
    skip: Int32
    size: Int32
    shift: Int32
    big: Int32


def _element(table: Table, segment: Int32) -> Int64:
    return table.elements.at(segment)


def _byte(table: Table, segment: Int32) -> Int64:
    return table.bytes.at(segment)


def _count_in_block(vote: Boolean) -> Int32:
    """Also a barrier."""
    return ptx.emit("barrier.red.popc.aligned.u32 $0, 0, $1", [Int32], vote)[0]


def _ones_from(bit: Int32) -> Int32:
    return ptx.compute("shl.b32", Int32, -1, cutlass.max(bit, 0))


@cute.jit
def _segment_of(table: Table, byte: Int64, low: Int32, high: Int32) -> Int32:
    """One thread's search for the last segment of `low..high` that starts by `byte`: mostly `low`."""
    if _byte(table, low + 1) > byte:
        high = low
    while low < high:
        middle = high - ((high - low) >> 1)
        if _byte(table, middle) <= byte:
            low = middle
        else:
            high = middle - 1
    return low


class PackSegments:
    """`x` may start anywhere and `y` starts on 16 bytes. Its bytes outside the offsets are left alone."""

    def __init__(self, itemsize: int, threads: int, loads: int) -> None:
        self.bits = BitStream(itemsize, threads, loads)
        self.threads = threads

    @cute.jit
    def __call__(self, arguments: SegmentArguments, stream: CUstream) -> None:
        tiles = ceil_div(arguments.size, self.bits.packed_bytes)
        share = cutlass.min(arguments.length // tiles + 1, Int64(self.bits.elements))
        density = (Int64(arguments.segments) << _FRACTION_BITS) // tiles
        kernel, smem = self.kernel(arguments, share, density), self.bits.shared_bytes + 2 * 8 * self.threads
        bitstream.launch(kernel, arguments.pdl, stream, [Int32(tiles)], self.threads, smem)

    @cute.kernel
    def kernel(self, arguments: SegmentArguments, share: Int64, density: Int64) -> None:
        x, indptr, output_indptr, y, length, size, segments, wide, output_wide, is_float, big, _ = arguments
        thread, block = Int32(cute.arch.thread_idx()[0]), Int64(cute.arch.block_idx()[0])
        arrays = Offsets(indptr, wide), Offsets(output_indptr, output_wide)
        table = Table(*arrays)
        window = Table(*(Window(shared(self.bits.shared_bytes + 8 * self.threads * i)) for i in range(2)))
        first = block * self.bits.packed_bytes
        # Were the segments all alike, the tile's first would be three eighths of the way into this window.
        base = cutlass.max(Int32(block * density >> _FRACTION_BITS) - 3 * self.threads // 8, 0)
        pdl.launch_dependents()
        arrays[0].prefetch(cutlass.min(base + thread, segments))
        arrays[1].prefetch(cutlass.min(base + thread, segments))
        # Keep memory busy during the search: the block's even share of `x` is nearly its tile's input.
        self.bits.prefetch(x, block * share, cutlass.min((block + 1) * share, length))
        pdl.wait()

        begin, total = _byte(table, Int32(0)), _byte(table, segments)
        my_byte, started = self._load_window(table, window, base, segments, first)
        if (started == 0) & (base > 0) | (started > 3 * self.threads // 4):
            base = self._narrow_down(table, first, Int32(0), segments, self.threads // 2)
            my_byte, started = self._load_window(table, window, base, segments, first)
        low, begin = clamp(started - 1, 0, self.threads - 2), cutlass.max(begin, first)
        end = cutlass.min(total, size, first + self.bits.packed_bytes)
        if begin < end:
            start = clamp(self._first_element(window, low, first), 0, length)
            count = Int32(cutlass.min(length - start, 8 * (end - first)))
            origin = self.bits.fill(x + start * self.bits.itemsize, count, is_float)
            tile = Tile(y, first, Int32(begin - first), Int32(end - first), origin - Int32(start), big)
            begun = _count_in_block((base + thread < segments) & (my_byte < end))
            if begun < self.threads:
                self._write(tile, window, low, cutlass.max(begun - 1, low), VECTOR // 4)
            else:
                # More segments than the window holds. A word per thread keeps a warp's searches close.
                high = self._narrow_down(table, end - 1, base + low, segments, 1)
                self._write(tile, table, base + low, high, 1)

    @cute.jit
    def _narrow_down(
        self, table: Table, byte: Int64, low: Int32, end: Int32, span: cutlass.Constexpr
    ) -> Int32:
        """The first of `span` segments, among which is the last of `low..end - 1` that starts by `byte`.

        Each trip to memory divides the candidates by the number of threads.
        """
        thread = Int32(cute.arch.thread_idx()[0])
        while end - low > span:
            stride = ptx.quotient(end - low + self.threads - 1, self.threads)
            probe = low + thread * stride
            started = _byte(table, cutlass.min(probe, end)) <= byte
            low += stride * _count_in_block((thread > 0) & (probe < end) & started)
            end = cutlass.min(low + stride, end)
        return low

    def _load_window(
        self, table: Table, window: Table, base: Int32, segments: Int32, byte: Int64
    ) -> tuple[Int64, Int32]:
        """Each thread copies one segment's offsets, from `base` on, to shared memory.

        Returns the thread's offset into `y`, and how many of these segments start by `byte`.
        """
        thread = Int32(cute.arch.thread_idx()[0])
        segment = cutlass.min(base + thread, segments)
        my_element, my_byte = _element(table, segment), _byte(table, segment)
        for copy, offset in zip(window, (my_element, my_byte), strict=True):
            ptx.emit("st.shared.b64 [$0], $1", [], copy.address + 8 * thread, offset)
        return my_byte, _count_in_block((segment < segments) & (my_byte <= byte))

    def _first_element(self, table: Table, segment: Int32, byte: Int64) -> Int64:
        """The first element of `x` that goes to `byte` or later."""
        start = _element(table, segment)
        return clamp(start + 8 * (byte - _byte(table, segment)), start, _element(table, segment + 1))

    @cute.jit
    def _write(self, tile: Tile, table: Table, low: Int32, high: Int32, width: cutlass.Constexpr) -> None:
        """Each thread builds `width` words at a time from those of segments `low..high` that reach them."""
        thread = Int32(cute.arch.thread_idx()[0])
        for offset in cutlass.range(4 * width * thread, tile.size, 4 * width * self.threads, unroll=1):
            first = tile.first + Int64(offset)
            room = cutlass.min(tile.size - offset, 4 * width)
            words = [Int32(0)] * width
            segment, byte = low, first
            while byte < first + Int64(room):
                segment = _segment_of(table, byte, segment, high)
                words = self._add_segment(words, tile, table, segment, first)
                byte = cutlass.max(_byte(table, segment + 1), byte + 1)
                segment = cutlass.min(segment + 1, high)
            bitstream.store_packed(tile.y + first, words, tile.skip - offset, room, tile.big)

    def _add_segment(
        self, words: list[Int32], tile: Tile, table: Table, segment: Int32, first: Int64
    ) -> list[Int32]:
        """Add a segment's bits to the words that start at byte `first` of `y`."""
        lead = 8 * (_byte(table, segment) - first)
        element = _element(table, segment) - lead
        start, end = (
            Int32(clamp(bit, 0, WORD_BITS * len(words)))
            for bit in (lead, _element(table, segment + 1) - element)
        )
        found = self.bits.read(Int32(element) + tile.shift, len(words))
        return [
            word | found[i] & _ones_from(start - WORD_BITS * i) & ~_ones_from(end - WORD_BITS * i)
            for i, word in enumerate(words)
        ]
