"""TMA descriptors, in the 128-byte layout that the CuTe DSL's host code writes."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from .errors import SimulationError, unsupported
from .lanes import Array
from .memory import GlobalMemory

SIZE = 128
MEANINGFUL_BYTES = 64  # The host code leaves the rest uninitialised.
_TYPES = {0: "u8", 1: "u16", 2: "u32", 3: "s32", 4: "u64", 5: "s64", 6: "f16", 7: "f32", 9: "f64"}
_TYPES |= {10: "bf16", 11: "u4"}
_DECODED_BITS = 0b111 << 4 | 0b1111 << 7 | 0b11 << 13
_IRRELEVANT_BITS = 1 << 1 | 1 << 18 | 1 << 21


@dataclass(frozen=True)
class TensorMap:
    """Dimension 0 is the contiguous one. `shape` and `box` count elements, `strides` bytes."""

    address: int
    element_type: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # of dimensions 1 and up
    box: tuple[int, ...]
    swizzle: int  # in bytes; 16 for none

    def _bytes(self, elements: int) -> int:
        return elements * int(self.element_type.lstrip("bfsu")) // 8

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The box as an array of bytes, slowest dimension first."""
        return (*self.box[:0:-1], self._bytes(self.box[0]))

    def clip(self, memory: GlobalMemory, corner: Sequence[int]) -> tuple[tuple[slice, ...], Array] | None:
        """The part of the tile at `corner` that lies inside the tensor, and a view of it there."""
        if len(corner) != len(self.shape):
            raise SimulationError(
                "tensor-map", f"{len(corner)} coordinates for a map of rank {len(self.shape)}"
            )
        corner, shape, box = ((self._bytes(each[0]), *each[1:]) for each in (corner, self.shape, self.box))
        if corner[0] % 16:
            raise SimulationError(
                "alignment", f"the tile starts {corner[0]} bytes into a row, not 16 times n"
            )
        strides = (1, *self.strides)
        address, inside = self.address, []
        for start, extent, length, stride in zip(corner, shape, box, strides, strict=True):
            low, high = max(start, 0), min(start + length, extent)
            if low >= high:
                return None
            address += low * stride
            inside.append(slice(low - start, high - start))
        inside.reverse()
        return tuple(inside), memory.view(address, [each.stop - each.start for each in inside], strides[::-1])


@functools.lru_cache(maxsize=256)
def decode(raw: bytes) -> TensorMap:
    address, control, *words = struct.unpack_from("<QI10I", raw)
    rank, element = (control >> 4 & 7) + 1, control >> 7 & 15
    if control & ~(_DECODED_BITS | _IRRELEVANT_BITS) or element not in _TYPES or rank > 5:
        raise unsupported(f"a tensor map with the control word {control:#x}")
    strides = tuple(16 * (words[i] | (words[4] >> 4 * i & 15) << 32) for i in range(rank - 1))
    shape = tuple(word + 1 for word in words[5 : 5 + rank])
    box = tuple(byte + 1 for byte in raw[55 : 55 + rank])
    result = TensorMap(address, _TYPES[element], shape, strides, box, 16 << (control >> 13 & 3))
    row = result.tile_shape[-1]
    if row % 16 or result.swizzle not in (16, row):
        raise SimulationError("tensor-map", f"a box row of {row} bytes does not suit its swizzle: {result}")
    return result
