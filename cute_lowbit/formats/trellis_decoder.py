"""What the decoders of QTIP and EXL3 share."""

from typing import Any

from cutlass import Float16, Int32

from cute_lowbit.device import dtypes, ptx
from cute_lowbit.device.dtypes import pick_bytes
from cute_lowbit.formats.trellises import HALVES_FLIP, HALVES_MASK


def multiply_add(first: Int32, second: Int32 | int, addend: Int32 | int) -> Int32:
    """Spelled out, so that it stays one instruction on the pipe that shifts and masks don't use."""
    return ptx.compute("mad.lo.s32", Int32, first, second, addend)


def add_halves(operand: Any, words: list[Int32]) -> Int32:
    """Two weights of `3inst`. Spreading a half is free, which spares the busiest pipe a permute."""
    masked = [ptx.mask_and_flip(word, HALVES_MASK, HALVES_FLIP) for word in words]
    sums = [dtypes.add2(Float16, *dtypes.spread(word)) for word in masked]
    if operand is Float16:
        return pick_bytes(sums[0], sums[1], 0x5410)
    return ptx.pack_pair(operand, *(ptx.unpack_pair(Float16, each)[0] for each in sums))
