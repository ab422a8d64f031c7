"""GPTQ's grouped integer codes to fp16 or bf16. `layout` describes the layout.

A code that is ORed into the significand of a power of two, at the bit that is worth 1, makes the
float `power + code`. Adding `-(power + zero)` is then exact, and only the scale's product rounds.
"""

from typing import Any, NamedTuple

from cutlass import BFloat16, Float16, Float32, Int32

from cute_lowbit.device import dtypes, memory, ptx
from cute_lowbit.device.dtypes import both
from cute_lowbit.gemm.common.decoder import Decoder
from cute_lowbit.runtime.hardware import WARP

_STEPS = 8
_READ_BYTES = 16
_SIGN = 0x8000
# The powers whose bit 0 is worth 1: 1024 and 128.
_POWER = {Float16: 0x6400, BFloat16: 0x4300}
# Bit 4 of fp16's 64 is worth 1, so a high nibble needs no shift.
_HIGH_NIBBLE_POWER = 0x5400
_FP16_960 = 0x6380


class _Share(NamedTuple):
    """A lane's part of a unit. Offsets and scales are indexed [set][row g or g + 8]."""

    words: list[Int32]
    offsets: list[list[Int32]]
    scales: list[list[Any]]


class GptqDecoder(Decoder):
    """`route` says how `code - zero` meets its scale.

    - "narrow": the operand type holds the scale, so one paired multiply does.
    - "split": an fp16 scale is a bf16 head plus a tail of three bits. The tail's product fits bf16, and
      an `fma` adds the head's.
    - "fp32": each weight is multiplied on its own.
    """

    def __init__(
        self, operand: Any, bits: int, sets: int, zero_points: bool, scale_type: Any, route: str
    ) -> None:
        super().__init__(operand)
        self.bits, self.sets, self.zero_points, self.route = bits, sets, zero_points, route
        self.scale_type = dtypes.OF[scale_type]
        self.code_type = Float16 if route == "fp32" else operand
        self.high_nibbles_in_place = bits == 4 and self.code_type is Float16

    def load(self, unit: Int32, lane: Int32, table: Int32) -> _Share:
        reads, g = self.bits // 2, lane >> 2
        codes = [unit + lane * _READ_BYTES + read * WARP * _READ_BYTES for read in range(reads)]
        scales = unit + reads * WARP * _READ_BYTES
        scale_bytes = 2 * self.sets * self.scale_type.width // 8
        return _Share(
            [word for address in codes for word in memory.read("shared", address, _READ_BYTES)],
            self._offsets(scales + 8 * scale_bytes + g * (2 * self.sets)),
            self._scales(memory.read("shared", scales + g * scale_bytes, scale_bytes)),
        )

    def fragment(self, loaded: _Share, step: int) -> list[Int32]:
        which = step * self.sets // _STEPS
        offsets, scales = loaded.offsets[which], loaded.scales[which]
        return [
            self._scaled(dtypes.add2(self.code_type, raised, offsets[register % 2]), scales[register % 2])
            for register, raised in enumerate(self._raised(loaded.words, step))
        ]

    def _raised(self, words: list[Int32], step: int) -> list[Int32]:
        """`power + code` for the four registers of a step."""
        power = both(_POWER[self.code_type])
        if self.bits == 8:
            rows = words[2 * step : 2 * step + 2]
            return [
                dtypes.pick_bytes(row, ptx.bits(power), pick) for pick in (0x5250, 0x5351) for row in rows
            ]
        if self.high_nibbles_in_place:
            nibbles = ((both(0x0F), power), (both(0xF0), both(_HIGH_NIBBLE_POWER)))
            shifted = (words[step], ptx.shift_right(words[step], 8))
            return [ptx.mask_and_flip(word, *nibble) for word in shifted for nibble in nibbles]
        return [ptx.mask_and_flip(ptx.shift_right(words[step], s), both(0x0F), power) for s in (0, 4, 8, 12)]

    def _offsets(self, zeros: Int32) -> list[list[Int32]]:
        """`-(power + zero)` for each set and row."""
        minus_power = _SIGN | _POWER[self.code_type]
        if not self.zero_points:
            middle = 2 ** (self.bits - 1)
            low = minus_power | middle
            high = _SIGN | _HIGH_NIBBLE_POWER | middle << 4 if self.high_nibbles_in_place else low
            return [[ptx.bits(both(low)), ptx.bits(both(high))]] * self.sets
        pairs = [
            dtypes.pick_bytes(word, Int32(minus_power), pick)
            for word in memory.read("shared", zeros, 2 * self.sets)
            for pick in (0x5150, 0x5352)[: self.sets]
        ]
        if self.high_nibbles_in_place:
            pairs = [dtypes.add2(Float16, pair, Int32(_FP16_960 << 16)) for pair in pairs]
        return [dtypes.spread(pair) for pair in pairs]

    def _scales(self, words: list[Int32]) -> list[list[Any]]:
        """For each set and row, its scale as `_scaled` takes it."""
        if self.route == "narrow" and self.scale_type is self.operand:
            return [dtypes.spread(word) for word in words]
        values = dtypes.to_floats(self.scale_type, words)
        pairs = [values[i : i + 2] for i in range(0, len(values), 2)]
        if self.route == "narrow":
            return [dtypes.spread(ptx.pack_pair(self.operand, *pair)) for pair in pairs]
        return [_heads_and_tails(pair) for pair in pairs] if self.route == "split" else pairs

    def _scaled(self, difference: Int32, scale: Any) -> Int32:
        if self.route == "narrow":
            return dtypes.mul2(self.operand, difference, scale)
        if self.route == "split":
            head, tail = scale
            return dtypes.fma2(BFloat16, difference, head, dtypes.mul2(BFloat16, difference, tail))
        return ptx.pack_pair(self.operand, *(value * scale for value in ptx.unpack_pair(Float16, difference)))


def _heads_and_tails(scales: list[Float32]) -> list[tuple[Int32, Int32]]:
    """bf16 has fp32's range, so even the tail of a subnormal fp16 scale is a normal number."""
    heads = ptx.pack_pair(BFloat16, *scales)
    tails = [scale - head for scale, head in zip(scales, ptx.unpack_pair(BFloat16, heads), strict=True)]
    return list(zip(dtypes.spread(heads), dtypes.spread(ptx.pack_pair(BFloat16, *tails)), strict=True))
