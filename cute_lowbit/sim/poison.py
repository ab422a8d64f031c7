"""Which bytes of a register hold no defined value.

A register's poison is an integer whose bit `32 * byte + lane` is set for an undefined byte, so the
usual case, zero, costs one test. Above those bits is the number of the `wgmma` that is still writing
the register, if any; moves carry that number along and every other use refuses it.
"""

import functools
from collections.abc import Sequence

import numpy as np

from .errors import SimulationError
from .lanes import FULL, Array

IN_FLIGHT_SHIFT = 8 * 32
BYTES = (1 << IN_FLIGHT_SHIFT) - 1
_REPEAT = [sum(1 << 32 * byte for byte in range(size)) for size in range(9)]


def whole(lanes: int, size: int) -> int:
    """Every one of `size` bytes, in these lanes."""
    return lanes * _REPEAT[size]


@functools.lru_cache(maxsize=4096)
def outside(mask: int) -> int:
    """Every byte of the lanes that are not in `mask`."""
    return whole(FULL ^ mask, 8)


def settled(poison: int) -> int:
    if poison > BYTES:
        raise SimulationError("wgmma-wait", "an accumulator is used before wgmma.wait_group has covered it")
    return poison


def lanes_of(poison: int) -> int:
    """The lanes in which any byte is undefined."""
    poison = settled(poison) | poison >> 128
    poison |= poison >> 64
    return (poison | poison >> 32) & FULL


def part(poison: int, start: int, size: int) -> int:
    """The poison of `size` bytes from byte `start`."""
    return poison >> 32 * start & whole(FULL, size)


def refuse(poison: int, mask: int, use: str) -> None:
    if lanes := lanes_of(poison) & mask:
        raise SimulationError("poison", f"{use} depends on an undefined value in lanes {lanes:#010x}")


def to_flags(poisons: Sequence[int], size: int) -> Array:
    """Booleans indexed by register, lane and byte."""
    packed = b"".join(part(settled(poison), 0, size).to_bytes(4 * size, "little") for poison in poisons)
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    return bits.view(bool).reshape(-1, size, 32).transpose(0, 2, 1)


def any_along_last(flags: Array) -> Array:
    """For each row of bytes, whether any is undefined."""
    return np.logical_or.reduce(flags, axis=-1)


def from_flags(flags: Array) -> list[int]:
    """The inverse of `to_flags`."""
    packed = np.packbits(flags.transpose(0, 2, 1).reshape(len(flags), -1), axis=1, bitorder="little")
    return [int.from_bytes(row.tobytes(), "little") for row in packed]
