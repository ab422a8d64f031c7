"""The arithmetic of tensor cores, and how they find a matrix in shared memory."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from .floats import F32, FORMATS, SCALES, SMALL_FLOATS, Format
from .lanes import Array
from .machine import Warp
from .memory import Pieces, SharedMemory, swizzle
from .poison import any_along_last

K_BYTES = 32  # What one instruction takes from each row of A and B.
INTEGER_TYPES = {"s8": np.int8, "u8": np.uint8}
_KEPT_BITS = 25  # below the largest exponent of a sum
# Of a float64.
_EXPONENT_FIELD, _F32_FIELDS = np.uint64(0x7FF << 52), np.uint64(2**64 - 2**29)


class Matrix(NamedTuple):
    """An operand: the bytes of each row along K, their type, and which rows hold anything undefined."""

    data: Array
    kind: str
    undefined: Array | None
    scales: Array | None = None
    """If it is block-scaled: the factor of each row's equal parts."""

    def scaled(self, scales: Matrix) -> Matrix:
        flags = [each.undefined for each in (self, scales) if each.undefined is not None]
        undefined = np.logical_or.reduce(flags) if flags else None
        return Matrix(self.data, self.kind, undefined, SCALES[scales.kind][scales.data])


def codes_of(data: Array) -> Array:
    """Each row's 4-bit numbers. A byte's low half comes first."""
    return np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)


def _values(matrix: Matrix) -> Array:
    if matrix.scales is None:
        return FORMATS[matrix.kind].decode(matrix.data)
    values = SMALL_FLOATS["e2m1x2"][codes_of(matrix.data)]
    return values * matrix.scales.repeat(values.shape[1] // matrix.scales.shape[1], axis=1)


def _leading_bits(values: Array, number: Format) -> Array:
    """The power of two that each value's exponent field stands for, or 0 for a zero."""
    powers = (values.view(np.uint64) & _EXPONENT_FIELD).view(np.float64)
    return np.minimum(np.maximum(powers, 2.0**number.min_exponent), 2.0**127) * (values != 0)


@functools.cache
def _table(kind: str) -> Array:
    """The value and the leading bit of every 16-bit float."""
    values = FORMATS[kind].decode(np.arange(1 << 16, dtype=np.uint16))
    return np.array([values, _leading_bits(values, FORMATS[kind])])


def _truncated_sum(a: Matrix, b: Matrix, c: Array) -> Array:
    """Lines the products and `c` up with the largest exponent, drops the bits beyond, and adds."""
    left, right = (_table(m.kind).take(m.data.view(np.uint16).T, axis=1) for m in (a, b))
    terms, leading = left[:, :, :, None] * right[:, :, None, :]
    largest = np.maximum(leading.max(axis=0, initial=2.0**-300), _leading_bits(c, F32))
    scale = 2.0**_KEPT_BITS / largest
    terms *= scale
    total = (np.trunc(terms, out=terms).sum(axis=0) + np.trunc(c * scale)) / scale
    # Rounding towards zero: first to 24 bits, and then to the last place of a subnormal number.
    total = (total.view(np.uint64) & _F32_FIELDS).view(np.float64)
    return F32.encode(np.trunc(total * 2.0**149) * 2.0**-149 + 0.0)


def multiply_add(a: Matrix, b: Matrix, c: Array, truncates: bool, saturate: bool = False) -> Array:
    """The bits of `a @ b.T + c`, with an s32 or f32 `c`.

    Floats are summed as an H100 sums them if `truncates`, and otherwise in float64, rounded once.
    """
    if a.kind in INTEGER_TYPES:
        # 32 products of bytes stay below 2^24, so float32 is exact, and has the fast matmul.
        left = a.data.view(INTEGER_TYPES[a.kind]).astype(np.float32)
        product = left.dot(b.data.view(INTEGER_TYPES[b.kind]).astype(np.float32).T).astype(np.int32)
        if saturate:
            total = product.astype(np.int64) + c.view(np.int32)
            return np.minimum(np.maximum(total, -(2**31)), 2**31 - 1).astype(np.uint32)
        return product.view(np.uint32) + c
    if truncates:
        return _truncated_sum(a, b, F32.decode(c))
    return F32.encode(_values(a) @ _values(b).T + F32.decode(c))


def undefined_outputs(a: Matrix, b: Matrix, c: Array | None) -> Array | None:
    """An undefined input spoils only its own row or column of the result."""
    if a.undefined is None and b.undefined is None:
        return c
    result = np.zeros((len(a.data), len(b.data)), bool) if c is None else c.copy()
    if a.undefined is not None:
        result |= a.undefined[:, None]
    if b.undefined is not None:
        result |= b.undefined
    return result


@functools.lru_cache(maxsize=1024)
def _unit_addresses(start: int, leading: int, stride: int, width: int, rows: int, item: int) -> Pieces:
    """The 16-byte units of an operand: by row and then K, or if `item` is not 0, by K and then row."""
    if not item:
        row, x = np.arange(rows)[:, None], np.arange(0, K_BYTES, 16)
        along_k = x // 16 * leading if width == 16 else x
        linear = row // 8 * stride + row % 8 * width + along_k
    else:
        k, x = np.arange(K_BYTES // item)[:, None], np.arange(0, rows * item, 16)
        next_k, next_rows = (leading, stride) if width == 16 else (stride, leading)
        linear = x // width * next_rows + x % width + k // 8 * next_k + k % 8 * width
    return Pieces(swizzle(start + linear, width).ravel(), 16)


class SharedOperand:
    """The matrix that a shared-memory descriptor names. `width` is its swizzle in bytes, 16 for none."""

    def __init__(
        self, memory: SharedMemory, descriptor: int, width: int, rows: int, kind: str, k_major: bool
    ) -> None:
        self._memory, self._rows, self._kind = memory, rows, kind
        self._item = 0 if k_major else 1 if kind in INTEGER_TYPES else 2
        start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
        self._units = _unit_addresses(start, leading, stride, width, rows, self._item)

    def announce(self, warp: Warp, at: int) -> None:
        self._memory.announce_read(self._units, warp.reading_by_proxy(at))

    def _by_row(self, units: Array) -> Array:
        if self._item:
            units = units.reshape(K_BYTES // self._item, self._rows, self._item).transpose(1, 0, 2)
        return np.ascontiguousarray(units).reshape(self._rows, K_BYTES)

    def read(self) -> Matrix:
        data, undefined = self._memory.get(self._units)
        bad_rows = None if undefined is None else any_along_last(self._by_row(undefined))
        return Matrix(self._by_row(data), self._kind, bad_rows)
