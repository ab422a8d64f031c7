"""BitNet's 2-bit codes to int8, or to fp16 for MMAs without integers. `layout` describes the two layouts."""

import struct
from typing import Any

from cutlass import Float16, Int32

from cute_lowbit.device import dtypes, ptx
from cute_lowbit.formats.bitnet.layout import CODE_OFFSET
from cute_lowbit.gemm.common.decoder import Decoder


class BitNetDecoder(Decoder):
    """One shift and one logic operation per register.

    A code moved to the top of its byte, with the sign bit flipped, is 64 times its weight as an
    int8. So no offset has to be corrected afterwards, and the factor leaves in the epilogue.
    """

    def __init__(self, operand: Any, fragment_layout: bool, long_k: bool) -> None:
        super().__init__(operand)
        self.fragment_layout = fragment_layout
        self.long_k = long_k
        self.gain = 1 if long_k or operand is Float16 else 64

    def load(self, unit: Int32, lane: Int32, table: Int32) -> tuple[list[Int32], Int32]:
        """The words, and for the original layout the shift that lifts this lane's codes to the top."""
        lift = 6 - 2 * (lane & 3)
        if self.fragment_layout:
            return ptx.load("shared", unit + lane * 16, 4), lift
        # The four lanes of a row read the same words, and each takes its own quad from them.
        offsets = [128 * step + offset for step in range(4) for offset in (0, 64, 32, 96)]
        return [ptx.load("shared", unit + (lane & 28) + offset)[0] for offset in offsets], lift

    def fragment(self, loaded: tuple[list[Int32], Int32], step: int) -> list[Int32]:
        words, lift = loaded
        if self.operand is Float16:
            return self._half_fragment(words, lift, step)
        if self.fragment_layout:
            return [self._signed_bytes(words[step] << 6 - 2 * register) for register in range(4)]
        return [self._signed_bytes(word << lift) for word in words[4 * step : 4 * step + 4]]

    def _half_fragment(self, words: list[Int32], lift: Int32, step: int) -> list[Int32]:
        """From two of the int8 registers: their even bytes, and then their odd ones."""
        if self.fragment_layout:
            quads = [(words[step // 2], 2 * (2 * (step % 2) + row)) for row in range(2)]
            return [_halves(word >> shift, bit) for shift in (0, 8) for word, bit in quads]
        return [
            _halves(word >> shift - lift, 0) for shift in (6, 14) for word in words[2 * step : 2 * step + 2]
        ]

    def _signed_bytes(self, lifted: Int32) -> Int32:
        if not self.long_k:
            return ptx.mask_and_flip(lifted, 0xC0C0C0C0, 0x80808080)
        codes = ptx.shift_right(lifted, 6) & 0x03030303
        return (codes + 0x7E7E7E7E) ^ ptx.bits(0x80808080)


def _halves(word: Int32, bit: int) -> Int32:
    """The codes at that bit of both halves. Below the exponent of 2^(10 - bit), they count in ones."""
    base = 2.0 ** (10 - bit)
    raised = ptx.mask_and_flip(word, dtypes.both(3 << bit), _twice(base))
    return dtypes.add2(Float16, raised, _twice(-base - CODE_OFFSET))


def _twice(value: float) -> Int32:
    return ptx.bits(int.from_bytes(struct.pack("<ee", value, value), "little"))
