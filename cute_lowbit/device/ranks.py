"""Unsigned integers that sort as `torch.argmax` sorts floats: NaN is above all else, and -0 equals 0.

No float's rank is 0, which can thus stand for none.
"""

from typing import Any

from cutlass import Float32, Int32

from cute_lowbit.device import ptx

NAN = -1
_MIDDLE, _LAST_PLACE = 0x8000, 0xFFFF


def of_float(value: Float32) -> Int32:
    word = ptx.bitcast(value, Int32)
    size = word & 0x7FFFFFFF
    return ptx.select(size <= 0x7F800000, ptx.select(word < 0, -size, size) ^ ptx.bits(1 << 31), NAN)


def with_place(half: Int32, place: Int32) -> Int32:
    """A 16-bit float's rank in the upper half, and below it a `place` of up to 16 bits. The first wins a tie.

    The float comes from `ptx.pack_pair`, whose only NaN has every bit but the sign.
    """
    size = half & 0x7FFF
    return ptx.select(half & 0x8000 != 0, _MIDDLE - size, _MIDDLE + size) << 16 | _LAST_PLACE - place


def place_of(rank: Int32) -> Int32:
    return ~rank & _LAST_PLACE


def without_place(rank: Int32) -> Int32:
    """Ranks that compare as before, bar ties. That of NaN is `NAN`."""
    return rank | _LAST_PLACE


def value_of(dtype: Any, rank: Int32) -> Float32:
    signed = ptx.shift_right(rank, 16) - _MIDDLE
    return ptx.unpack_pair(dtype, ptx.select(signed < 0, _MIDDLE - signed, signed))[0]


def higher(first: Int32, second: Int32) -> Int32:
    return ptx.compute("max.u32", Int32, first, second)


def over_warp(operation: str, value: Int32) -> Int32:
    """The unsigned "min" or "max"."""
    return ptx.emit(f"redux.sync.{operation}.u32 $0, $1, 0xffffffff", [Int32], value)[0]
