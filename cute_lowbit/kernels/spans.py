"""Loading and storing a power of two of aligned bytes, in as few instructions as can be."""

from collections.abc import Sequence
from typing import Any

from cutlass import BFloat16, Boolean, Float16, Float32, Int32

from cute_lowbit.kernels import ptx

WIDEST = 16
FLOAT_TYPES = {"float16": Float16, "bfloat16": BFloat16, "float32": Float32}


def read(space: str, address: Any, size: int, when: Boolean | None = None) -> list[Int32]:
    """The words at an address. One or two bytes fill the low end of a word."""
    if size < 4:
        return [ptx.load_narrow(space, address, 8 * size, when)]
    starts, count = range(0, size, WIDEST), min(size, WIDEST) // 4
    return [word for start in starts for word in ptx.load(space, address + start, count, when=when)]


def write(space: str, address: Any, words: Sequence[Any], size: int, when: Boolean | None = None) -> None:
    if size < 4:
        ptx.store_narrow(space, address, words[0], 8 * size, when)
        return
    for start in range(0, size, WIDEST):
        ptx.store(space, address + start, words[start // 4 : (start + WIDEST) // 4], when)


def to_floats(dtype: Any, words: Sequence[Int32]) -> list[Float32]:
    if dtype is Float32:
        return [ptx.bitcast(word, Float32) for word in words]
    return [value for word in words for value in ptx.unpack_pair(dtype, word)]


def to_words(dtype: Any, values: Sequence[Float32]) -> list[Int32]:
    """Round to `dtype`. A lone last value is doubled, to fill its word."""
    if dtype is Float32:
        return [ptx.bitcast(value, Int32) for value in values]
    pairs = [values[i : i + 2] for i in range(0, len(values), 2)]
    return [ptx.pack_pair(dtype, pair[0], pair[-1]) for pair in pairs]


def funnel(high: Int32, low: Int32, count: Int32 | int) -> Int32:
    """The word that starts `count % 32` bits below the top of `high` and runs on into `low`."""
    return ptx.compute("shf.l.wrap.b32", Int32, low, high, count)
