"""Rounds activations to NVFP4 or MXFP4, with the very steps of `activations.reference`."""

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cute_lowbit.device import dtypes, memory, pdl, ptx
from cute_lowbit.formats.fp4 import numbers
from cute_lowbit.formats.fp4.activations import Arguments
from cute_lowbit.formats.fp4.numbers import EXPONENT_BITS, FRACTION_BITS, LARGEST_CODE, LARGEST_E4M3

_THREADS = 128
_NAN = 0x7FFFFFFF
# 2^-127, which is subnormal in fp32.
_LEAST_MXFP4_SCALE = 1 << FRACTION_BITS - 1


class RoundToFp4:
    """A thread for each block of values that share a scale."""

    def __init__(self, dtype: torch.dtype, block: int) -> None:
        self.dtype, self.block, self.block_bytes = dtypes.OF[dtype], block, block * dtype.itemsize

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        blocks = Int64(arguments.m) * Int64(arguments.blocks)
        self.kernel(arguments.x, arguments.input_scale, arguments.out, blocks).launch(
            grid=[Int32((blocks + (_THREADS - 1)) // _THREADS)],
            block=[_THREADS],
            stream=stream,
            **pdl.launch_options(arguments.pdl),
        )

    @cute.kernel
    def kernel(self, x: Int64, input_scale: Int64, out: Int64, blocks: Int64) -> None:
        index = Int64(cute.arch.block_idx()[0]) * _THREADS + Int64(cute.arch.thread_idx()[0])
        pdl.launch_dependents()
        pdl.wait()
        if index < blocks:
            words = memory.read("global", x + index * self.block_bytes, self.block_bytes)
            rounded = self._rounded(dtypes.to_floats(self.dtype, words), input_scale)
            memory.write("global", out + index * self.block_bytes, rounded, self.block_bytes)

    def _rounded(self, values: list[Float32], input_scale: Int64) -> list[Int32]:
        # As integers, magnitudes keep their order, with NaN above infinity.
        largest = cutlass.max(*(ptx.bitcast(value, Int32) & _NAN for value in values))
        if self.block == numbers.MXFP4_BLOCK:
            exponent = cutlass.min(largest + numbers.CARRY_FROM_7, EXPONENT_BITS - 1) & EXPONENT_BITS
            scale = divisor = _float(cutlass.max(exponent - (2 << FRACTION_BITS), _LEAST_MXFP4_SCALE))
        else:
            [unit] = ptx.load("global", input_scale, 1, Float32)
            wanted = _exactly("div", _float(largest), unit * LARGEST_CODE)
            scale = _nearest(wanted, LARGEST_E4M3, least_normal=2.0**-6, fraction_bits=3)
            divisor = Float32(cutlass.select_(scale > 0, scale * unit, Float32(1)))
        scale = Float32(cutlass.select_(largest < EXPONENT_BITS, scale, _float(Int32(_NAN))))
        codes = [_nearest(_exactly("div", value, divisor), LARGEST_CODE, 1, 1) for value in values]
        return dtypes.to_words(self.dtype, [code * scale for code in codes])


def _float(bits: Int32) -> Float32:
    return ptx.bitcast(bits, Float32)


def _exactly(operation: str, first: Float32, second: Float32) -> Float32:
    return ptx.compute(f"{operation}.rn.f32", Float32, first, second)


def _nearest(value: Float32, largest: float, least_normal: float, fraction_bits: int) -> Float32:
    """Adding a number whose last bit is worth the small format's rounds to that format, ties to even."""
    size = ptx.compute("min.f32", Float32, _float(ptx.bitcast(value, Int32) & _NAN), Float32(largest))
    power = ptx.compute(
        "max.f32", Float32, _float(ptx.bitcast(size, Int32) & EXPONENT_BITS), Float32(least_normal)
    )
    large = power * 2.0 ** (FRACTION_BITS - fraction_bits)
    return ptx.compute("copysign.f32", Float32, value, _exactly("sub", _exactly("add", size, large), large))
