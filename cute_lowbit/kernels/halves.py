"""Arithmetic on two 16-bit floats in a word. Every operation rounds once and keeps subnormals."""

from typing import Any

import cutlass
from cutlass import Int32

from cute_lowbit.kernels import ptx

_BF16_ONES, _MINUS_ZEROS = 0x3F803F80, 0x80008000


def both(half: int) -> int:
    """A 16-bit pattern, twice."""
    return half * 0x10001


def fma(dtype: Any, first: Int32, second: Int32, addend: Int32) -> Int32:
    return ptx.compute(f"fma.rn.{ptx.FLOAT_SUFFIX[dtype]}x2", Int32, first, second, addend)


def add(dtype: Any, first: Int32, second: Int32) -> Int32:
    """Before sm_90, bf16 has no arithmetic but `fma`."""
    if dtype is cutlass.BFloat16:
        return fma(dtype, first, ptx.bits(_BF16_ONES), second)
    return ptx.compute("add.rn.f16x2", Int32, first, second)


def multiply(dtype: Any, first: Int32, second: Int32) -> Int32:
    if dtype is cutlass.BFloat16:
        return fma(dtype, first, second, ptx.bits(_MINUS_ZEROS))
    return ptx.compute("mul.rn.f16x2", Int32, first, second)


def spread(word: Int32) -> list[Int32]:
    """The low half twice, and the high half twice. ptxas folds this form into the operands that use it."""
    moves = "{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $2; mov.b32 $0, {lo, lo}; mov.b32 $1, {hi, hi}; }"
    return ptx.emit(moves, [Int32, Int32], word, pure=True)


def pick_bytes(first: Int32, second: Int32, selector: int) -> Int32:
    """Each nibble of `selector` names one of the eight bytes."""
    return ptx.compute("prmt.b32", Int32, first, second, selector)
