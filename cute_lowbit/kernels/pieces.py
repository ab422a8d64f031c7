"""Sixteen bytes of 16-bit floats, and the fp32 arithmetic that the decode loop's kernels do on them."""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32

from cute_lowbit.kernels import ptx

BYTES, VALUES = 16, 8
DTYPES = {torch.float16: cutlass.Float16, torch.bfloat16: cutlass.BFloat16}


def widen(dtype: type, words: Sequence[Int32]) -> list[Float32]:
    return [value for word in words for value in ptx.unpack_pair(dtype, word)]


def narrow(dtype: type, values: Sequence[Float32]) -> list[Int32]:
    return [ptx.pack_pair(dtype, *values[i : i + 2]) for i in range(0, len(values), 2)]


def exp2(value: Float32) -> Float32:
    return ptx.compute("ex2.approx.ftz.f32", Float32, value)


def sum_over_lanes(value: Float32, lanes: int) -> Float32:
    """Each run of `lanes`, a power of two, gets its own sum. The whole warp must take part."""
    for step in range(lanes.bit_length() - 1):
        value += cute.arch.shuffle_sync_bfly(value, 1 << step)
    return value
