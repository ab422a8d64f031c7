"""Rounds activations to NVFP4 or MXFP4, with the very steps of `activations.reference`."""

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from cute_lowbit.device import dtypes, memory, pdl, ptx, small_floats
from cute_lowbit.formats.fp4 import numbers
from cute_lowbit.formats.fp4.activations import Arguments
from cute_lowbit.formats.fp4.layout import BYTE_ORDER
from cute_lowbit.formats.fp4.numbers import EXPONENT_BITS, FRACTION_BITS, LARGEST_CODE, LARGEST_E4M3
from cute_lowbit.gemm.common.image import PIECE_K, Image, QuantiserArguments

_THREADS = 128
_RUN = numbers.NVFP4_BLOCK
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
        scale, divisor = _scale_and_divisor(values, input_scale)
        codes = [_nearest(_exactly("div", value, divisor), LARGEST_CODE, 1, 1) for value in values]
        return dtypes.to_words(self.dtype, [code * scale for code in codes])


class QuantiseToFp4:
    """Makes the images that block-scaled MMAs read. A thread takes 32 inputs of one token."""

    def __init__(self, dtype: torch.dtype, image: Image) -> None:
        self.dtype, self.image = dtypes.OF[dtype], image

    @cute.jit
    def __call__(self, arguments: QuantiserArguments, stream: CUstream) -> None:
        image, (x, input_scale, images, m, k, requested) = self.image, arguments
        stages = cute.ceil_div(k, image.k)
        grid = [
            cute.ceil_div(m, image.tokens) * image.tokens,
            cute.ceil_div(stages * (image.k // PIECE_K), _THREADS),
        ]
        pdl.launch(self.kernel(x, input_scale, images, m, k, stages), requested, stream, grid, _THREADS)

    @cute.kernel
    def kernel(self, x: Int64, input_scale: Int64, images: Int64, m: Int32, k: Int32, stages: Int32) -> None:
        image, (token, run, _) = self.image, cute.arch.block_idx()
        index = Int32(run * _THREADS + cute.arch.thread_idx()[0])
        (tile, row), (stage, piece) = ptx.divide(token, image.tokens), ptx.divide(index, image.k // PIECE_K)
        pdl.launch_dependents()
        pdl.wait()
        if stage < stages:
            values = self._read(x + 2 * Int64(token) * Int64(k), index * PIECE_K, k, token < m)
            codes, scales = self._quantised(values, input_scale)
            start = images + (Int64(tile) * Int64(stages) + Int64(stage)) * self.image.bytes
            self._write(start, Uint32(row), Uint32(piece), codes, scales)

    def _read(self, line: Int64, first: Int32, k: Int32, exists: Boolean) -> list[Float32]:
        starts = [first + skipped for skipped in range(0, PIECE_K, _RUN)]
        runs = [memory.read("global", line + 2 * Int64(at), 2 * _RUN, exists & (at < k)) for at in starts]
        return dtypes.to_floats(self.dtype, [word for run in runs for word in run])

    def _quantised(self, values: list[Float32], input_scale: Int64) -> tuple[list[Int32], Int32]:
        """Four words of codes, and the one or two bytes of their scales."""
        block, quotients, scales = self.image.block, [], []
        for first in range(0, PIECE_K, block):
            scale, divisor = _scale_and_divisor(values[first : first + block], input_scale)
            quotients += _quotients(values[first : first + block], divisor)
            scales.append(scale)
        pairs = [
            quotients[run + 2 * byte :][:2] for run in range(0, PIECE_K, block) for byte in BYTE_ORDER[block]
        ]
        codes = [small_floats.to_e2m1(pairs[first : first + 4]) for first in range(0, len(pairs), 4)]
        if block == numbers.MXFP4_BLOCK:
            return codes, ptx.bitcast(scales[0], Int32) >> FRACTION_BITS
        return codes, small_floats.to_e4m3(*scales)

    def _write(self, start: Int64, row: Uint32, piece: Uint32, codes: list[Int32], scales: Int32) -> None:
        image, count = self.image, PIECE_K // self.image.block
        ptx.store("global", start + Int64(image.code_offset(row, piece)), codes)
        place = image.code_bytes + image.scale_offset(row, piece * count)
        memory.write("global", start + Int64(place), [scales], count)


def _scale_and_divisor(values: list[Float32], input_scale: Int64) -> tuple[Float32, Float32]:
    """For one block. Its scale is NaN if a value is not finite."""
    # As integers, magnitudes keep their order, with NaN above infinity.
    largest = cutlass.max(*(ptx.bitcast(value, Int32) & _NAN for value in values))
    if len(values) == numbers.MXFP4_BLOCK:
        exponent = cutlass.min(largest + numbers.CARRY_FROM_7, EXPONENT_BITS - 1) & EXPONENT_BITS
        scale = divisor = _float(cutlass.max(exponent - (2 << FRACTION_BITS), _LEAST_MXFP4_SCALE))
    else:
        [unit] = ptx.load("global", input_scale, 1, Float32)
        wanted = _exactly("div", _float(largest), unit * LARGEST_CODE)
        scale = _nearest(wanted, LARGEST_E4M3, least_normal=2.0**-6, fraction_bits=3)
        divisor = Float32(cutlass.select_(scale > 0, scale * unit, Float32(1)))
    return Float32(cutlass.select_(largest < EXPONENT_BITS, scale, _float(Int32(_NAN)))), divisor


def _quotients(values: list[Float32], divisor: Float32) -> list[Float32]:
    if len(values) == numbers.NVFP4_BLOCK:
        return [_exactly("div", value, divisor) for value in values]
    # A power of two has an exact reciprocal.
    reciprocal = ptx.compute("rcp.rn.f32", Float32, divisor)
    return [_exactly("mul", value, reciprocal) for value in values]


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
