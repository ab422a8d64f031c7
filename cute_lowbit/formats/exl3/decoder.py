"""EXL3's runs of bits to fp16 or bf16. `layout` describes a unit."""

import struct
from abc import abstractmethod
from itertools import accumulate
from typing import Any, NamedTuple

import cutlass
from cutlass import Float16, Float32, Int32

from cute_lowbit.device import dtypes, memory, ptx
from cute_lowbit.device.dtypes import pick_bytes
from cute_lowbit.formats.exl3 import layout
from cute_lowbit.formats.exl3.layout import WORD_BITS
from cute_lowbit.formats.exl3.trellis import BYTE_SUM_FACTOR, BYTE_SUM_OFFSET, GENERATORS
from cute_lowbit.formats.trellis_decoder import add_halves, multiply_add
from cute_lowbit.gemm.common.decoder import Decoder
from cute_lowbit.runtime.hardware import WARP

# Twice a sum of bytes is below 2048, and such bits are that many times 2**-24 as an fp16.
_TWICE, _FP16_UNIT = 0x02020202, 2.0**-23
# Adding a small integer to the bits of this float adds it to the value.
_ANCHOR, _ANCHOR_BITS = 2.0**23, 0x4B000000


def _fp16_pair(value: float) -> Int32:
    return ptx.bits(dtypes.both(int.from_bytes(struct.pack("<e", value), "little")))


class _Runs(NamedTuple):
    """A lane's part of a unit."""

    words: list[Int32]
    tails: list[Int32]
    """For each run, the last 16 bits of the one before it in the ring."""
    lane: Int32


class _RunDecoder(Decoder):
    """Steps take turns at the lane's two runs, eight weights at a time."""

    def __init__(self, operand: Any, codebook: str, bits: float) -> None:
        super().__init__(operand)
        self.codebook, self.bits, self.run_halves = codebook, bits, int(2 * bits)
        sizes = layout.planes(bits)
        self.planes = [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def load(self, unit: Int32, lane: Int32, table: Int32) -> _Runs:
        def address(lane: Int32, word: int) -> Int32:
            plane = next(each for each in self.planes if word in each)
            return unit + lane * (4 * len(plane)) + 4 * (WARP * plane.start + word - plane.start)

        parts = [memory.read("shared", address(lane, each.start), 4 * len(each)) for each in self.planes]
        before, lasts = lane - 4 & WARP - 1, (self.run_halves - 1, 2 * self.run_halves - 1)
        tails = [ptx.load_narrow("shared", address(before, h // 2) + 2 * (1 - h % 2), 16) for h in lasts]
        return _Runs([word for part in parts for word in part], tails, lane)

    def fragment(self, loaded: _Runs, step: int) -> list[Int32]:
        quarter, run = divmod(step, 2)
        words, origin = self._string(loaded, run)
        multiplier, increment = GENERATORS[self.codebook]
        places = layout.windows(self.bits, origin)[8 * quarter : 8 * quarter + 8]
        hashes = [multiply_add(_state(words, *place), ptx.bits(multiplier), increment) for place in places]
        top, top_right, bottom, bottom_right = self._pairs(hashes, loaded.lane)
        return [top, bottom, top_right, bottom_right]

    def _string(self, loaded: _Runs, run: int) -> tuple[list[Int32], int]:
        """Words that hold a run and the tail before it, and the bit at which the run starts."""
        first, is_inside = divmod(run * self.run_halves, 2)
        tail, words = loaded.tails[run], loaded.words[first:]
        if is_inside:
            return [pick_bytes(words[0], tail, 0x5410), *words[1:]], WORD_BITS // 2
        return [tail, *words], WORD_BITS

    @abstractmethod
    def _pairs(self, hashes: list[Int32], lane: Int32) -> list[Int32]:
        """The weights of eight hashed states, two to a word."""


def _state(words: list[Int32], window: int, byte: int) -> Int32:
    """The compiler merges the shifts of states that share a window."""
    index, skipped = divmod(window, WORD_BITS)
    word = (
        ptx.funnel(words[index], words[min(index + 1, len(words) - 1)], skipped) if skipped else words[index]
    )
    return pick_bytes(word, Int32(0), 0x4432 - 0x11 * byte)


class HalfSums(_RunDecoder):
    """`3inst` and `mcg`."""

    def _pairs(self, hashes: list[Int32], lane: Int32) -> list[Int32]:
        return [add_halves(self.operand, hashes[i : i + 2]) for i in range(0, 8, 2)]


class ByteSums(_RunDecoder):
    """`mul1`. Its dot products share a pipe with the hashes, which so takes four clocks for each weight."""

    def _pairs(self, hashes: list[Int32], lane: Int32) -> list[Int32]:
        if self.operand is Float16:
            sums = self._add_bytes(hashes, _TWICE, 0, lane)
            factor, offset = _fp16_pair(BYTE_SUM_FACTOR / _FP16_UNIT), _fp16_pair(BYTE_SUM_OFFSET)
            return [
                dtypes.fma2(Float16, self._join(*sums[i : i + 2]), factor, offset) for i in range(0, 8, 2)
            ]
        factor, offset = Float32(BYTE_SUM_FACTOR), Float32(BYTE_SUM_OFFSET - _ANCHOR * BYTE_SUM_FACTOR)
        sums = [
            ptx.bitcast(each, Float32) for each in self._add_bytes(hashes, _TWICE // 2, _ANCHOR_BITS, lane)
        ]
        exact = [ptx.compute("fma.rn.f32", Float32, each, factor, offset) for each in sums]
        return dtypes.to_words(self.operand, exact)

    def _add_bytes(self, hashes: list[Int32], factors: int, start: int, lane: Int32) -> list[Int32]:
        return [ptx.compute("dp4a.u32.u32", Int32, word, factors, start) for word in hashes]

    def _join(self, low: Int32, high: Int32) -> Int32:
        return pick_bytes(low, high, 0x5410)


class TensorByteSums(ByteSums):
    """For few tokens, which leave tensor cores idle: one integer MMA adds up the bytes of four hashes.

    Column 2t of its second operand picks lane t's left words, and column 2t + 1 its right ones, so that
    each sum comes out in the lane that its word went in from.
    """

    def _add_bytes(self, hashes: list[Int32], factors: int, start: int, lane: Int32) -> list[Int32]:
        picks = [Int32(cutlass.select_(lane >> 2 == 2 * (lane & 3) + side, factors, 0)) for side in (0, 1)]
        fragments = [[hashes[first + i] for i in (0, 2, 1, 3)] for first in (0, 4)]
        return [
            each for words in fragments for each in ptx.mma(cutlass.Uint8, words, picks, [Int32(start)] * 4)
        ]

    def _join(self, low: Int32, high: Int32) -> Int32:
        """The multiplier's pipe has room now."""
        return multiply_add(high, 1 << 16, low)
