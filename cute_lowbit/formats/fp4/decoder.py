"""FP4 codes times their block's scale, in fp16 or bf16. `layout` describes the layout.

One paired multiplication applies the scale. A target that `converts` codes has their true values. Elsewhere
they are only placed, and the multiplier and the gain make up for the shortfall.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

from cutlass import BFloat16, Float16, Int32

from cute_lowbit.device import dtypes, memory, ptx, small_floats
from cute_lowbit.device.dtypes import both
from cute_lowbit.formats.fp4.layout import HALF_BYTES, Layout
from cute_lowbit.formats.fp4.numbers import MXFP4_BLOCK, NVFP4_BLOCK
from cute_lowbit.gemm.common.decoder import Decoder, ScaledDecoder
from cute_lowbit.gemm.spec import UNIT_ROWS

_STEP_K, _READ_BYTES = 16, 16
_WORD_OF_STEP = (0, 2, 1, 3, 4, 6, 5, 7)
# A lower exponent than fp16's by this much means the same in bf16, with three fewer bits of fraction.
_REBIAS = 127 - 15
# 2^-127, which is subnormal in bf16.
_LEAST_MXFP4_SCALE = 0x0040
# Codes reach 6, so fp16 holds some weights whose scale it holds only when that is 2^3 times as large.
_LIFT_OF_TRUE_CODES = 3
# For `prmt`: the bytes of row g and of row g + 8 in two words, and what swaps those words.
_ROW_SELECTORS, _OTHER_WORD = (0x6240, 0x7351), 0x4444


class _Share(NamedTuple):
    """A lane's part of a unit, as it is stored. Row g's scales come before those of row g + 8."""

    codes: list[Int32]
    scales: list[Int32]


class _Fp4Decoder(Decoder):
    layout: Layout

    def __init__(self, operand: Any, converts: bool) -> None:
        super().__init__(operand)
        self.converts = converts

    def load(self, unit: Int32, lane: Int32, table: Int32) -> _Share:
        codes, size = unit + lane * _READ_BYTES, self.layout.scale_bytes // 8
        halves = (codes, codes + (HALF_BYTES + self.layout.scale_bytes))
        return _Share(
            [word for half in halves for word in memory.read("shared", half, _READ_BYTES)],
            memory.read("shared", unit + HALF_BYTES + (lane >> 2) * size, size),
        )

    def fragment(self, loaded: _Share, step: int) -> list[Int32]:
        """Steps that share a pair of scales ask for the same instructions, which the compiler merges."""
        block, row_words = step * _STEP_K // self.layout.block, len(loaded.scales) // 2
        words = loaded.scales[block // 4 :: row_words]
        multipliers = [dtypes.spread(self._multipliers(word, block // 2 % 2))[block % 2] for word in words]
        return self._weights(loaded.codes[_WORD_OF_STEP[step]], multipliers * 2)

    def _weights(self, codes: Int32, multipliers: list[Int32]) -> list[Int32]:
        pairs = (small_floats.from_e2m1 if self.converts else small_floats.placed_e2m1)(self.operand, codes)
        return [dtypes.mul2(self.operand, *factors) for factors in zip(pairs, multipliers, strict=True)]

    @abstractmethod
    def _multipliers(self, scales: Int32, half: int) -> Int32:
        """For the two scales in that half of a word."""


class Nvfp4Decoder(_Fp4Decoder):
    """Every product is exact: even 2^-14 times the least of them is a multiple of fp16's last bit."""

    layout = Layout(NVFP4_BLOCK)

    def __init__(self, operand: Any, converts: bool) -> None:
        super().__init__(operand, converts)
        self.gain = 1 if converts else 2 ** -small_floats.E2M1_SHORTFALL[Float16]

    def _multipliers(self, scales: Int32, half: int) -> Int32:
        if self.operand is Float16 or self.converts:
            return small_floats.from_e4m3(self.operand, scales)[half]
        # In fp16 no scale is subnormal, so a shift makes it bf16, and a sum makes it 2^112 times as large.
        # That is wrong for zero, whose codes the format has zeroed.
        halves = small_floats.from_e4m3(Float16, scales)[half]
        return ptx.shift_right(halves, 3) + both(2 * _REBIAS << 7)


class Mxfp4Decoder(_Fp4Decoder):
    """For scales up to `MOST_PLAIN_EXPONENT`. They become powers of two in bf16, which has their range."""

    layout = Layout(MXFP4_BLOCK)

    def __init__(self, operand: Any, converts: bool) -> None:
        super().__init__(operand, converts)
        self.lift = _LIFT_OF_TRUE_CODES if converts else small_floats.E2M1_SHORTFALL[operand]
        self.gain = 2**self.lift if converts else 1

    def _multipliers(self, scales: Int32, half: int) -> Int32:
        return _narrowed(self.operand, _as_exponents(scales, half) + both(self.lift << 7))


class LargeMxfp4Decoder(_Fp4Decoder):
    """For any scale. Weights are worked out in bf16, and then rounded to the operand's type."""

    layout = Layout(MXFP4_BLOCK)

    def _multipliers(self, scales: Int32, half: int) -> Int32:
        return ptx.compute("max.bf16x2", Int32, _as_exponents(scales, half), both(_LEAST_MXFP4_SCALE))

    def _weights(self, codes: Int32, multipliers: list[Int32]) -> list[Int32]:
        factors = zip(small_floats.from_e2m1(BFloat16, codes), multipliers, strict=True)
        return [_narrowed(self.operand, dtypes.mul2(BFloat16, *each)) for each in factors]


class CodesDecoder(ScaledDecoder):
    """Gathers each row's codes from the fragments that they are stored as, in `layout.BYTE_ORDER`."""

    def __init__(self, operand: Any, block: int) -> None:
        super().__init__(operand)
        self.layout = Layout(block)

    def load(self, unit: Int32, lane: Int32, table: Int32) -> tuple[list, list[Int32]]:
        halves = (0, HALF_BYTES + self.layout.scale_bytes)
        if self.layout.block == MXFP4_BLOCK:
            own = [memory.read("shared", unit + lane * _READ_BYTES + half, _READ_BYTES) for half in halves]
            return [(words[:2], words[2:]) for words in own], list(map(Int32, _ROW_SELECTORS))
        # Rows g and g + 2 lie in the same banks, so one of them reads its two shares the other way round.
        swaps = lane >> 3 & 1
        shares = [unit + ((lane & 28 | (lane & 1) << 1 | swaps ^ i) << 4 | (lane & 2) << 2) for i in (0, 1)]
        codes = [[ptx.load("shared", share + half, 2) for share in shares] for half in halves]
        return codes, [Int32(selector) ^ swaps * _OTHER_WORD for selector in _ROW_SELECTORS]

    def fragment(self, loaded: tuple[list, list[Int32]], step: int) -> list[Int32]:
        codes, selectors = loaded
        pairs = zip(*codes[step], strict=True)
        return [ptx.compute("prmt.b32", Int32, *pair, selector) for pair in pairs for selector in selectors]

    def scales(self, unit: Int32, row: Int32) -> list[Int32]:
        size = self.layout.scale_bytes // UNIT_ROWS
        return memory.read("shared", unit + HALF_BYTES + (2 * (row & 7) + (row >> 3)) * size, size)


def _as_exponents(scales: Int32, half: int) -> Int32:
    return dtypes.pick_bytes(scales, Int32(0), (0x4140, 0x4342)[half]) << 7


def _narrowed(operand: Any, pair: Int32) -> Int32:
    """From bf16."""
    return pair if operand is BFloat16 else ptx.pack_pair(Float16, *ptx.unpack_pair(BFloat16, pair))
