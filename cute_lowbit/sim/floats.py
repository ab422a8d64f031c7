"""Floating-point formats. Arithmetic is done in float64 and rounded once, as the hardware does."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from .lanes import Array, any_of

ROUNDINGS = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}


@functools.cache
def _bf16_values() -> Array:
    with np.errstate(invalid="ignore"):  # Some are signalling NaNs.
        return (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)


@dataclass(frozen=True)
class Format:
    name: str
    size: int
    precision: int
    min_exponent: int  # of a normal number

    @property
    def largest(self) -> float:
        return (2 - 2.0 ** (1 - self.precision)) * 2.0 ** (1 - self.min_exponent)

    @functools.cached_property
    def _dtypes(self) -> tuple[np.dtype[np.floating], np.dtype[np.unsignedinteger]]:
        return np.dtype(f"f{self.size}"), np.dtype(f"u{self.size}")

    def decode(self, bits: Array) -> Array:
        """Float64 values; a register wider than the format gives several each."""
        if self.name == "bf16":
            return _bf16_values().take(bits.view(np.uint16))
        return bits.view(self._dtypes[0]).astype(np.float64)

    def encode(self, values: Array, rounding: str = "rn") -> Array:
        if rounding != "rn" or self.name == "bf16":
            values = self._round(values, rounding)
        if self.name == "bf16":
            bits = values.astype(np.float32, "C").view(np.uint16)[..., 1::2].copy()
        else:
            bits = values.astype(self._dtypes[0]).view(self._dtypes[1])
        if any_of(invalid := np.isnan(values)):
            bits[invalid] = (1 << 8 * self.size - 1) - 1  # the GPU's one NaN
        return bits

    def _round(self, values: Array, rounding: str) -> Array:
        last_place = np.maximum(np.frexp(values)[1], self.min_exponent + 1) - self.precision
        rounded = np.ldexp(ROUNDINGS[rounding](np.ldexp(values, -last_place)), last_place)
        if rounding == "rn":
            return rounded
        # Rounding towards zero never overflows to infinity.
        low = -np.inf if rounding == "rm" else -self.largest
        high = np.inf if rounding == "rp" else self.largest
        return np.where(np.isinf(values), values, rounded.clip(low, high))

    def flush(self, values: Array) -> Array:
        """Subnormal numbers become zeros of the same sign."""
        return np.where(np.abs(values) < 2.0**self.min_exponent, values * 0.0, values)


F16 = Format("f16", 2, 11, -14)
BF16 = Format("bf16", 2, 8, -126)
F32 = Format("f32", 4, 24, -126)
F64 = Format("f64", 8, 53, -1022)
FORMATS = {"f16": F16, "f16x2": F16, "bf16": BF16, "bf16x2": BF16, "f32": F32, "f32x2": F32, "f64": F64}


def _small_float_values(exponent_bits: int, fraction_bits: int) -> Array:
    """The value of each bit pattern. No exponent is set aside for infinities."""
    exponent, fraction = np.divmod(np.arange(2 ** (exponent_bits + fraction_bits)), 2**fraction_bits)
    significand, bias = (exponent > 0) + fraction / 2**fraction_bits, 2 ** (exponent_bits - 1) - 1
    sizes = np.ldexp(significand, np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes])


SMALL_FLOATS = {"e2m1x2": _small_float_values(2, 1), "e4m3x2": _small_float_values(4, 3)}
SMALL_FLOATS["e4m3x2"][[0x7F, 0xFF]] = np.nan
SCALES = {
    # The ISA wants the top bit clear, and doesn't say what happens otherwise.
    "ue4m3": np.where(np.arange(256) < 0x7F, SMALL_FLOATS["e4m3x2"], np.nan),
    "ue8m0": np.append(2.0 ** np.arange(-127, 128), np.nan),
}


@functools.cache
def _ties(name: str) -> Array:
    """The sizes that lie halfway between two finite numbers."""
    sizes = SMALL_FLOATS[name][: len(SMALL_FLOATS[name]) // 2]
    sizes = sizes[~np.isnan(sizes)]
    return (sizes[:-1] + sizes[1:]) / 2


def nearest_small_float(values: Array, name: str) -> Array:
    """The bits of the nearest finite number, the even ones at a tie. NaN gives all ones but the sign."""
    sign, sizes = len(SMALL_FLOATS[name]) // 2, abs(values)
    below, above = (_ties(name).searchsorted(sizes, side) for side in ("left", "right"))
    bits = np.where(below % 2, above, below) | np.signbit(values) * sign
    return np.where(np.isnan(values), sign - 1, bits)


def sticky_sum(a: Array, b: Array) -> Array:
    """`a + b` rounded to odd, which a second rounding to a narrower format cannot tell from the exact sum."""
    total = a + b
    if not any_of((total - a != b) | (total - b != a)):  # One of the differences is always exact.
        return total
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    nudge = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, error * np.inf), total)
