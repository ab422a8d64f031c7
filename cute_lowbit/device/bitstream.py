"""What the packing kernels share: a block turns a run of elements into a string of bits in shared memory.

Elements are always loaded from aligned addresses. Wherever a run really starts, that is put right
afterwards, by shifting the bits, which are an eighth of the data or less.
"""

from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from cute_lowbit.device import memory, pdl, ptx
from cute_lowbit.runtime.hardware import WARP

VECTOR = 16
"""Bytes in the widest load or store."""
WORD_BITS = 32
# Shared memory holds seven words of zeros, the head, the body and more zeros, so reads may overhang.
_BODY, _MARGIN = 32, VECTOR
# Vectors are not wanted again, and so should not push the offsets out of L1.
_READ_ONCE = "global.L1::no_allocate"
# Every load in flight holds a line of L1, so these kernels don't give L1 up for shared memory.
launch = partial(pdl.launch, preferred_smem_carveout=None)


def shared(offset: Int32 | int) -> Int32:
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=VECTOR).toint()) + offset


def clamp(value: Any, low: Any, high: Any) -> Any:
    return cutlass.min(cutlass.max(value, type(value)(low)), type(value)(high))


def in_order(word: Int32, big: Int32) -> Int32:
    """Between the kernels' order, lowest bit first, and the caller's."""
    mirrored = ptx.compute("prmt.b32", Int32, ptx.compute("brev.b32", Int32, word), 0, 0x0123)
    return Int32(cutlass.select_(big != 0, mirrored, word))


@cute.jit
def store_packed(address: Int64, words: list, start: Int32, end: Int32, big: Int32) -> None:
    """Store those bytes of `words` that lie from `start` up to `end`."""
    ordered = [in_order(word, big) for word in words]
    if (start <= 0) & (end >= 4 * len(ordered)):
        ptx.store("global", address, ordered)
    else:
        for i in cutlass.range_constexpr(4 * len(ordered)):
            byte = ordered[i // 4] >> 8 * (i % 4)
            ptx.store_narrow("global", address + i, byte, 8, when=(start <= i) & (i < end))


class BitStream:
    """Each of `threads` threads has `loads` vectors in flight. Elements are `itemsize` bytes wide.

    The *body* starts at the first multiple of 32 elements in memory and is loaded by vectors. The
    word before it, and the word in which the run ends, are loaded an element per lane, so that
    nothing outside the run is read.
    """

    def __init__(self, itemsize: int, threads: int, loads: int) -> None:
        self.itemsize, self.threads, self.loads = itemsize, threads, loads
        self.per_vector = VECTOR // itemsize
        self.elements = threads * loads * self.per_vector
        self.packed_bytes = self.elements // 8
        self.shared_bytes = _BODY + self.packed_bytes + _MARGIN

    def prefetch(self, x: Int64, first: Int64, end: Int64) -> None:
        """Ask L2 for elements of `x`. It is coherent, so the previous kernel may still be writing them."""
        if pdl.supported():
            start = (x + first * self.itemsize + VECTOR - 1) & -VECTOR
            size = (x + end * self.itemsize - start) & -VECTOR
            is_leader = cute.arch.thread_idx()[0] == 0
            template = "cp.async.bulk.prefetch.L2.global [$0], $1"
            ptx.emit(template, [], start, Int32(size), when=is_leader & (size > 0))

    def fill(self, first: Int64, count: Int32, is_float: Int32) -> Int32:
        """Pack `count` elements from address `first`, then zeros. Returns where `read` finds the first.

        The block must synchronise before it reads.
        """
        thread = Int32(cute.arch.thread_idx()[0])
        head = ptx.quotient(Int32(-first) & (WORD_BITS * self.itemsize - 1), self.itemsize)
        body, in_body = first + Int64(head * self.itemsize), count - head
        whole_words = cutlass.max(in_body, 0) >> 5
        words_per_step = self.threads * self.per_vector // WORD_BITS
        words_left = whole_words - ptx.quotient(thread, WORD_BITS // self.per_vector)
        mine = body + Int64(thread * VECTOR)
        vectors = [
            ptx.load(
                _READ_ONCE, mine + step * self.threads * VECTOR, 4, when=words_left > step * words_per_step
            )
            for step in range(self.loads)
        ]
        magnitude = Int32(cutlass.select_(is_float != 0, self._all_but_signs(), Int32(-1)))
        self._fill_ends(body, head, in_body, whole_words, magnitude)
        for step, vector in enumerate(vectors):
            self._put(self._flags(vector, magnitude), thread, step, words_left != step * words_per_step)
        return 8 * _BODY - head

    def read(self, position: Int32, count: int) -> list[Int32]:
        """`count` words, four at most, from any bit on. A wild position gives wrong bits but no fault."""
        position = clamp(position, 0, 8 * (_BODY + self.packed_bytes) - WORD_BITS * count)
        address = shared(4 * (position >> 5))
        words = [ptx.load("shared", address + 4 * i)[0] for i in range(count + 1)]
        return [ptx.compute("shf.r.wrap.b32", Int32, *words[i : i + 2], position) for i in range(count)]

    @cute.jit
    def _fill_ends(self, body: Int64, head: Int32, in_body: Int32, last: Int32, magnitude: Int32) -> None:
        thread = Int32(cute.arch.thread_idx()[0])
        lane = thread & (WARP - 1)
        if thread < 2 * WARP:
            word = Int32(cutlass.select_(thread < WARP, Int32(-1), last))
            index = WORD_BITS * word + lane
            element = self._load_element(body, index, (index >= -head) & (index < in_body))
            flags = Int32(cute.arch.vote_ballot_sync(self._flags(element, magnitude) != 0))
            ptx.store("shared", shared(_BODY + 4 * word), [flags], when=lane == 0)
            ptx.store("shared", shared(4 * lane), [0], when=thread < _BODY // 4 - 1)
            needs_margin = (thread == 0) & (WORD_BITS * last < self.elements)
            ptx.store("shared", shared(_BODY + self.packed_bytes), [0], when=needs_margin)

    def _load_element(self, body: Int64, index: Int32, when: Boolean) -> list[Int32]:
        """As a vector whose other elements are zero."""
        words = memory.read("global", body + Int64(index * self.itemsize), self.itemsize, when)
        return words + [Int32(0)] * (4 - len(words))

    def _all_but_signs(self) -> Int32:
        return Int32(0x7FFF7FFF if self.itemsize == 2 else 0x7FFFFFFF)

    def _flags(self, vector: list[Int32], magnitude: Int32) -> Int32:
        """A bit for each element that is not zero. Floats are tested as integers without their sign."""
        if self.itemsize == 1:
            tops = [_tops_of_nonzero(word, 0x7F7F7F7F) for word in vector]
            low, high = (_weigh(tops[i : i + 2], [0x08040201, 0x80402010]) for i in (0, 2))
            return (low + (high << 8)) >> 7
        if self.itemsize == 2:
            tops = [_tops_of_nonzero(word & magnitude, 0x7FFF7FFF) for word in vector]
            return _weigh(tops, [0x02000100 << 2 * i for i in range(4)]) >> 7
        if self.itemsize == 4:
            values = [word & magnitude for word in vector]
        else:
            values = [vector[i] | vector[i + 1] & magnitude for i in (0, 2)]
        return sum(ptx.compute("min.u32", Int32, value, 1) << i for i, value in enumerate(values))

    def _put(self, flags: Int32, thread: Int32, step: int, when: Boolean) -> None:
        """Store a vector's flags. Where they are less than a byte, neighbouring lanes pool theirs."""
        lanes = 1
        while lanes * self.per_vector < 8:
            flags += Int32(cute.arch.shuffle_sync_bfly(flags, lanes)) << lanes * self.per_vector
            lanes *= 2
        address = shared(_BODY + (thread * self.per_vector >> 3)) + step * self.threads * self.per_vector // 8
        ptx.store_narrow("shared", address, flags, lanes * self.per_vector, when & (thread & lanes - 1 == 0))


def _tops_of_nonzero(word: Int32, below_tops: int) -> Int32:
    """The top bit of each field that is not zero: a field's lower bits carry into it, never beyond."""
    carried = (word & below_tops) + below_tops
    return ptx.emit("lop3.b32 $0, $1, $2, $3, 0x54", [Int32], carried, word, below_tops, pure=True)[0]


def _weigh(words: list[Int32], weights: list[int]) -> Int32:
    """The sum of all bytes, each times the matching byte of `weights`."""
    total = Int32(0)
    for word, weight in zip(words, weights, strict=True):
        total = ptx.compute("dp4a.u32.u32", Int32, word, ptx.bits(weight), total)
    return total
