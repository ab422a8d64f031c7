"""Floats in words: converting them, and arithmetic on pairs that rounds once and keeps subnormals."""

from collections.abc import Sequence
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32

from cute_lowbit.device import ptx

OF = {
    torch.int8: cutlass.Int8,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float32: Float32,
}
PIECE_BYTES, PIECE_VALUES = 16, 8
"""The widest load, of 16-bit floats."""
_BF16_ONES, _MINUS_ZEROS = 0x3F803F80, 0x80008000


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


def both(half: int) -> int:
    """A 16-bit pattern, twice."""
    return half * 0x10001


def fma2(dtype: Any, first: Int32, second: Int32, addend: Int32) -> Int32:
    return ptx.compute(f"fma.rn.{ptx.FLOAT_SUFFIX[dtype]}x2", Int32, first, second, addend)


def add2(dtype: Any, first: Int32, second: Int32) -> Int32:
    """Before sm_90, bf16 has no arithmetic but `fma`."""
    if dtype is cutlass.BFloat16:
        return fma2(dtype, first, ptx.bits(_BF16_ONES), second)
    return ptx.compute("add.rn.f16x2", Int32, first, second)


def mul2(dtype: Any, first: Int32, second: Int32) -> Int32:
    if dtype is cutlass.BFloat16:
        return fma2(dtype, first, second, ptx.bits(_MINUS_ZEROS))
    return ptx.compute("mul.rn.f16x2", Int32, first, second)


def spread(word: Int32) -> list[Int32]:
    """The low half twice, and the high half twice. ptxas folds this form into the operands that use it."""
    moves = "{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $2; mov.b32 $0, {lo, lo}; mov.b32 $1, {hi, hi}; }"
    return ptx.emit(moves, [Int32, Int32], word, pure=True)


def pick_bytes(first: Int32, second: Int32, selector: int) -> Int32:
    """Each nibble of `selector` names one of the eight bytes."""
    return ptx.compute("prmt.b32", Int32, first, second, selector)
