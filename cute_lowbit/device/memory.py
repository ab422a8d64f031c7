"""Shared addresses, and loading and storing a power of two of aligned bytes in few instructions."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from cute_lowbit.device import dtypes, ptx

WIDEST = 16


def read(space: str, address: Any, size: int, when: Boolean | None = None) -> list[Int32]:
    """The words at an address. One or two bytes fill the low end of a word."""
    if size < 4:
        return [ptx.load_narrow(space, address, 8 * size, when)]
    starts, count = range(0, size, WIDEST), min(size, WIDEST) // 4
    return [word for start in starts for word in ptx.load(space, address + start, count, when=when)]


def read_floats(
    dtype: Any, vector: Int64, first: Int32, count: int, when: Boolean | None = None
) -> list[Float32]:
    """Of a vector in global memory, from its value `first` on."""
    size = dtype.width // 8
    return dtypes.to_floats(dtype, read("global", vector + Int64(first * size), count * size, when))[:count]


def write(space: str, address: Any, words: Sequence[Any], size: int, when: Boolean | None = None) -> None:
    if size < 4:
        ptx.store_narrow(space, address, words[0], 8 * size, when)
        return
    for start in range(0, size, WIDEST):
        ptx.store(space, address + start, words[start // 4 : (start + WIDEST) // 4], when)


def shared_base() -> Int32:
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint())


def shared_pointer(dtype: Any, address: Int32, alignment: int) -> cute.Pointer:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=alignment)


def read_id(
    ids: Int64, itemsize: Int32, index: Int32, count: Int32, when: Any = None
) -> tuple[Int32, Boolean]:
    """One of a vector of int32 or int64, and whether it lies from 0 to below `count`."""
    address, is_wide = ids + Int64(index) * Int64(itemsize), itemsize > 4
    [low] = ptx.load("global", address, when=when)
    [high] = ptx.load("global", address + 4, when=is_wide if when is None else is_wide & when)
    return low, (high == 0) & (Uint32(low) < Uint32(count))
