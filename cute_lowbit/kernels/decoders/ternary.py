"""BitNet's 2-bit codes to int8. `formats.bitnet` describes the two layouts."""

from typing import Any

from cutlass import Int32

from cute_lowbit.kernels import ptx
from cute_lowbit.kernels.decoders import Decoder


class TernaryDecoder(Decoder):
    """One shift and one logic operation per register.

    A code moved to the top of its byte, with the sign bit flipped, is 64 times its weight as an
    int8. So no offset has to be corrected afterwards, and the factor leaves in the epilogue.
    """

    def __init__(self, operand: Any, fragment_layout: bool, long_k: bool) -> None:
        super().__init__(operand)
        self.fragment_layout = fragment_layout
        self.long_k = long_k
        self.gain = 1 if long_k else 64

    def load(self, unit: Int32, lane: Int32, table: Int32) -> list[list[tuple[Int32, Any]]]:
        """For each step and register: its word, and the shift that lifts its codes to the top."""
        if self.fragment_layout:
            words = ptx.load("shared", unit + lane * 16, 4)
            return [[(word, 6 - 2 * register) for register in range(4)] for word in words]
        # The four lanes of a row read the same words, and each takes its own quad from them.
        row, lift = unit + (lane & 28), 6 - 2 * (lane & 3)
        return [
            [(ptx.load("shared", row + 128 * step + offset)[0], lift) for offset in (0, 64, 32, 96)]
            for step in range(4)
        ]

    def fragment(self, loaded: list[list[tuple[Int32, Any]]], step: int) -> list[Int32]:
        return [self._signed_bytes(word << lift) for word, lift in loaded[step]]

    def _signed_bytes(self, lifted: Int32) -> Int32:
        if not self.long_k:
            return ptx.mask_and_flip(lifted, 0xC0C0C0C0, 0x80808080)
        codes = ptx.shift_right(lifted, 6) & 0x03030303
        return (codes + 0x7E7E7E7E) ^ ptx.bits(0x80808080)
