"""GPTQ's grouped integer codes to fp16 or bf16. `layout` describes the layout.

A code that is ORed into the significand of a power of two, at the bit that is worth 1, makes the
float `power + code`. Adding `-(power + zero)` is then exact, and only the scale's product rounds.
Codes are masked where they lie, each with the power that suits its place, so few words need a shift.
"""

from typing import Any, NamedTuple

from cutlass import BFloat16, Float16, Float32, Int32

from cute_lowbit.device import dtypes, memory, ptx
from cute_lowbit.device.dtypes import both
from cute_lowbit.formats.gptq.layout import Layout
from cute_lowbit.gemm.common.decoder import Decoder
from cute_lowbit.runtime.hardware import WARP

_STEPS = 8
_SIGN = 0x8000
# The powers whose bit 0 is worth 1: 1024 and 128.
_POWER = {Float16: 0x6400, BFloat16: 0x4300}
_ONE = {Float16: 0x3C00, BFloat16: 0x3F80}
_SIGNIFICAND_BITS = {Float16: 10, BFloat16: 7}
# A significand holds any code that starts within so many bits.
_VIEW_BITS = {Float16: 8, BFloat16: 4}


class _Share(NamedTuple):
    """A lane's part of a unit. Scales are indexed [set][row g or g + 8]."""

    words: list[Int32]
    offsets: list[Int32]
    """For each set, `-(power + zero)` of its two rows at place 0. Empty if they are constants."""
    scales: list[list[Any]]


class GptqDecoder(Decoder):
    """`route` says how `code - zero` meets its scale.

    - "narrow": the operand type holds the scale, so one paired multiply does.
    - "split": an fp16 scale is a bf16 head plus a tail of three bits. The tail's product fits bf16, and
      an `fma` adds the head's.
    - "fp32": each weight is multiplied on its own.
    """

    def __init__(self, operand: Any, layout: Layout, route: str) -> None:
        super().__init__(operand)
        self.bits, self.sets, self.zero_points = layout.bits, layout.sets, layout.zero_points
        self.scale_type, self.route = dtypes.OF[layout.scale_dtype], route
        self.code_type = Float16 if route == "fp32" else operand

    def load(self, unit: Int32, lane: Int32, table: Int32) -> _Share:
        g, code_bytes, scale_bytes = lane >> 2, 8 * self.bits, 2 * self.sets * self.scale_type.width // 8
        words, scales = [], unit + WARP * code_bytes
        for start in range(0, code_bytes, memory.WIDEST):
            size = min(memory.WIDEST, code_bytes - start)
            words += memory.read("shared", unit + lane * size + WARP * start, size)
        return _Share(
            words,
            self._offsets(scales + 8 * scale_bytes + g * (2 * self.sets)) if self.zero_points else [],
            self._scales(memory.read("shared", scales + g * scale_bytes, scale_bytes)),
        )

    def fragment(self, loaded: _Share, step: int) -> list[Int32]:
        which = step * self.sets // _STEPS
        return [
            self._scaled(self._difference(loaded, which, field), loaded.scales[which][field % 2])
            for field in range(4 * step, 4 * step + 4)
        ]

    def _difference(self, loaded: _Share, which: int, field: int) -> Int32:
        """`code - zero`, for a field of that set."""
        kind, offset = self.code_type, self._offset(loaded.offsets, which, field)
        if self.bits == 3 and self.zero_points:
            # Eight powers would crowd the offsets out of the registers. A factor is an immediate.
            factor = ptx.bits(both(self._lowered(_ONE[kind], field)))
            return dtypes.fma2(kind, self._raised(loaded.words, field, _POWER[kind]), factor, offset)
        power = self._lowered(_POWER[kind], field)
        return dtypes.add2(kind, self._raised(loaded.words, field, power), offset)

    def _place(self, field: int) -> int:
        """The bit of the significand at which a field's code starts."""
        return field * self.bits % _VIEW_BITS[self.code_type]

    def _lowered(self, power: int, field: int) -> int:
        """A power of two, halved for each bit of the field's place."""
        return power - (self._place(field) << _SIGNIFICAND_BITS[self.code_type])

    def _raised(self, words: list[Int32], field: int, power: int) -> Int32:
        """A field's codes, at their place in `power`. The compiler merges the shifts that fields share."""
        (index, start), place = divmod(field * self.bits, 16), self._place(field)
        word, mask = words[index], both(2**self.bits - 1 << place)
        if self.bits == 8:
            return dtypes.pick_bytes(word, ptx.bits(both(power)), 0x5351 if start else 0x5250)
        if start >= 8 and 16 * (index + 1) % self.bits:  # A code of this byte runs on into the next word.
            word, start = dtypes.pick_bytes(word, words[index + 1], 0x6341), start - 8
        return ptx.mask_and_flip(ptx.shift_right(word, start - place), mask, both(power))

    def _offsets(self, zeros: Int32) -> list[Int32]:
        return [
            dtypes.pick_bytes(word, Int32(_SIGN | _POWER[self.code_type]), pick)
            for word in memory.read("shared", zeros, 2 * self.sets)
            for pick in (0x5150, 0x5352)[: self.sets]
        ]

    def _offset(self, offsets: list[Int32], which: int, field: int) -> Int32:
        """`-(power + zero)`. One addition moves both rows' offsets to their places."""
        if not self.zero_points:
            middle = 2 ** (self.bits - 1) << self._place(field)
            return ptx.bits(both(_SIGN | self._lowered(_POWER[self.code_type], field) | middle))
        pair, (low, high) = offsets[which], (self._power_gap(field & ~1 | row) for row in range(2))
        if low or high:
            pair = dtypes.add2(self.code_type, pair, ptx.bits(high << 16 | low))
        return dtypes.spread(pair)[field % 2]

    def _power_gap(self, field: int) -> int:
        """The power of place 0 less the field's. It lies in the binade below the former."""
        place, width = self._place(field), _SIGNIFICAND_BITS[self.code_type]
        return place and _POWER[self.code_type] - (2 << width >> place)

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
