"""E4M3 and E2M1 to pairs of 16-bit floats and from fp32, with `cvt` where the target has it.

Elsewhere a number's bits are put at the low end of the wide exponent. That makes it too small by a power
of two, and keeps its subnormal values exact, so long as no instruction flushes them.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import cutlass
from cutlass import BFloat16, Float16, Float32, Int32
from cutlass.cutlass_dsl import BaseDSL

from cute_lowbit.device import dtypes, ptx

_FRACTION_BITS, _EXPONENT_BIAS = {Float16: 10, BFloat16: 7}, {Float16: 15, BFloat16: 127}
E2M1_SHORTFALL = {dtype: bias - 1 for dtype, bias in _EXPONENT_BIAS.items()}
_E4M3_BIAS = 7
_SIGN = 0x8000
# In a selector of `prmt`, this fills a byte with the top bit of the one that is named.
_TOP_BIT = 8


def _converts(dtype: Any, source: str) -> bool:
    arch, version = BaseDSL._get_dsl().get_arch_enum(), cutlass.CUDA_VERSION
    if dtype is BFloat16:
        return arch.major >= 10 and (version.major, version.minor) >= (13, 2)
    return (arch.major, arch.minor) >= ((8, 9) if source == "e4m3" else (10, 0))


def _power_of_two(dtype: Any, exponent: int) -> Int32:
    return ptx.bits(dtypes.both(exponent + _EXPONENT_BIAS[dtype] << _FRACTION_BITS[dtype]))


def _converted(dtype: Any, source: str, word: Int32, count: int) -> list[Int32]:
    """ptxas folds the choice of a word's part into the `cvt`."""
    parts, opcode = [f"p{i}" for i in range(count)], f"cvt.rn.{ptx.FLOAT_SUFFIX[dtype]}x2.{source}x2"
    split = f".reg .b{32 // count} {', '.join(parts)}; mov.b32 {{{', '.join(parts)}}}, ${count};"
    each = " ".join(f"{opcode} ${i}, {part};" for i, part in enumerate(parts))
    return ptx.emit(f"{{ {split} {each} }}", [Int32] * count, word, pure=True)


def _placed(dtype: Any, words: tuple[Int32, Int32], low: int, high: int, shape: tuple[int, int]) -> Int32:
    """From the tops of two of the eight bytes. Extending their signs lets one shift place all the bits."""
    exponent_bits, fraction_bits = shape
    selector = low | (low | _TOP_BIT) << 4 | high << 8 | (high | _TOP_BIT) << 12
    shifted = dtypes.pick_bytes(*words, selector) << _FRACTION_BITS[dtype] + exponent_bits - 7
    size = (1 << exponent_bits + fraction_bits) - 1 << _FRACTION_BITS[dtype] - fraction_bits
    return shifted & ptx.bits(dtypes.both(_SIGN | size))


def placed_e2m1(dtype: Any, word: Int32) -> list[Int32]:
    """A pair from each byte, low half first. They are too small by `2 ** E2M1_SHORTFALL[dtype]`."""
    return [_placed(dtype, (word << 4, word), byte, 4 + byte, (2, 1)) for byte in range(4)]


def from_e2m1(dtype: Any, word: Int32) -> list[Int32]:
    """A pair from each byte, low half first."""
    if _converts(dtype, "e2m1"):
        return _converted(dtype, "e2m1", word, 4)
    rest = _power_of_two(dtype, E2M1_SHORTFALL[dtype])
    return [dtypes.mul2(dtype, pair, rest) for pair in placed_e2m1(dtype, word)]


def from_e4m3(dtype: Any, word: Int32) -> list[Int32]:
    """A pair from the first two bytes, and one from the last two. None may be NaN."""
    if _converts(dtype, "e4m3"):
        return _converted(dtype, "e4m3", word, 2)
    rest = _power_of_two(dtype, _EXPONENT_BIAS[dtype] - _E4M3_BIAS)
    return [dtypes.mul2(dtype, _placed(dtype, (word, word), b, b + 1, (4, 3)), rest) for b in (0, 2)]


def to_e2m1(pairs: Sequence[Sequence[Float32]]) -> Int32:
    """From sm_100: four pairs, rounded to the nearest finite codes. Whatever comes first lies lowest."""
    each = " ".join(f"cvt.rn.satfinite.e2m1x2.f32 p{i}, ${2 * i + 2}, ${2 * i + 1};" for i in range(4))
    packed = f"{{ .reg .b8 p0, p1, p2, p3; {each} mov.b32 $0, {{p0, p1, p2, p3}}; }}"
    return ptx.emit(packed, [Int32], *chain(*pairs), pure=True)[0]


def to_e4m3(low: Float32, high: Float32) -> Int32:
    """From sm_89: two bytes, rounded likewise. NaN stays NaN."""
    packed = "{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, $2, $1; cvt.u32.u16 $0, pair; }"
    return ptx.emit(packed, [Int32], low, high, pure=True)[0]
