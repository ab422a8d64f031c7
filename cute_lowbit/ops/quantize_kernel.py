"""The per-token int8 quantiser."""

from functools import partial

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cute_lowbit.device import dtypes, memory, pdl, ptx, reduce
from cute_lowbit.ops.quantize import MIN_AMAX, Arguments
from cute_lowbit.runtime.hardware import WARP

_THREADS = 256
_LOADS_IN_FLIGHT = 4


class Quantiser:
    """Its arithmetic, on words of `dtype`. Each step is rounded to `work_dtype`."""

    def __init__(self, dtype: torch.dtype, work_dtype: torch.dtype) -> None:
        self.dtype, self.work_dtype = dtypes.OF[dtype], dtypes.OF[work_dtype]

    def largest(self, loaded: list[list[Int32]], largest: Int32) -> Int32:
        """The bits of the largest magnitude. As integers they sort alike, with NaN above infinity."""
        words = [word for vector in loaded for word in vector]
        if self.dtype is not Float32:
            pair = words[0]
            for word in words[1:]:
                pair = self._larger_halves(pair, word)
            words = [ptx.bitcast(value, Int32) for value in dtypes.to_floats(self.dtype, [pair])]
        for word in words:
            largest = cutlass.max(largest, word & 0x7FFFFFFF)
        return largest

    def scale(self, largest: Int32, thread: Int32, threads: int, scratch: Int32) -> Float32:
        """Of the token, from each thread's `largest`. The whole block takes part."""
        largest = ptx.emit("redux.sync.max.s32 $0, $1, 0xffffffff", [Int32], largest)[0]
        largest = cutlass.max(largest, *reduce.of_each_warp(largest, thread, threads, scratch))
        amax = self._round(
            ptx.compute("max.NaN.f32", Float32, ptx.bitcast(largest, Float32), Float32(MIN_AMAX))
        )
        reciprocal = self._round(ptx.compute("rcp.rn.f32", Float32, amax[0]))[0]
        return self._round(reciprocal * 127)[0]

    def codes(self, words: list[Int32], scale: Float32) -> list[Int32]:
        """Both conversions saturate, and NaN becomes 0."""
        products = self._round(*(value * scale for value in dtypes.to_floats(self.dtype, words)))
        whole = [ptx.compute("cvt.rni.s32.f32", Int32, product) for product in products]
        pack = partial(ptx.compute, "cvt.pack.sat.s8.s32.b32", Int32)
        quads = (whole[i : i + 4] for i in range(0, len(whole), 4))
        return [pack(b, a, pack(d, c, 0)) for a, b, c, d in quads]

    def store_scale(self, scales: Int64, token: Int32, scale: Float32, when: Boolean) -> None:
        words, size = dtypes.to_words(self.work_dtype, [scale]), self.work_dtype.width // 8
        memory.write("global", scales + Int64(token) * size, words, size, when)

    def _larger_halves(self, first: Int32, second: Int32) -> Int32:
        opcode = f"max.NaN.{ptx.FLOAT_SUFFIX[self.dtype]}x2"
        return ptx.compute(opcode, Int32, first & 0x7FFF7FFF, second & 0x7FFF7FFF)

    def _round(self, *values: Float32) -> list[Float32]:
        return dtypes.to_floats(self.work_dtype, dtypes.to_words(self.work_dtype, values))


class Quantize:
    """A block per token. Rows are multiples of 16 bytes."""

    def __init__(self, dtype: torch.dtype, work_dtype: torch.dtype) -> None:
        self.quantiser, self.per_load = Quantiser(dtype, work_dtype), 16 // dtype.itemsize

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        kernel = self.kernel(arguments.x, arguments.codes, arguments.scales, arguments.k // self.per_load)
        pdl.launch(kernel, arguments.pdl, stream, [arguments.m], _THREADS, 4 * _THREADS // WARP)

    @cute.kernel
    def kernel(self, x: Int64, codes: Int64, scales: Int64, loads: Int32) -> None:
        thread, token = Int32(cute.arch.thread_idx()[0]), Int32(cute.arch.block_idx()[0])
        x = x + Int64(token) * Int64(loads) * 16
        codes = codes + Int64(token) * Int64(loads) * self.per_load
        span = _THREADS * _LOADS_IN_FLIGHT
        pdl.launch_dependents()
        pdl.wait()

        # The first span, which is all of most rows, stays in registers; the rest is read twice.
        head = self._load(x, thread, loads)
        largest = self.quantiser.largest(head, Int32(0))
        for first in cutlass.range(thread + span, loads, span, unroll=1):
            largest = self.quantiser.largest(self._load(x, first, loads), largest)
        scale = self.quantiser.scale(largest, thread, _THREADS, memory.shared_base())

        self._store_codes(codes, head, scale, thread, loads)
        for first in cutlass.range(thread + span, loads, span, unroll=1):
            self._store_codes(codes, self._load(x, first, loads), scale, first, loads)
        self.quantiser.store_scale(scales, token, scale, when=thread == 0)

    def _load(self, x: Int64, first: Int32, loads: Int32) -> list[list[Int32]]:
        indices = [first + i * _THREADS for i in range(_LOADS_IN_FLIGHT)]
        return [ptx.load("global", x + Int64(index) * 16, 4, when=index < loads) for index in indices]

    @cute.jit
    def _store_codes(self, codes: Int64, loaded: list, scale: Float32, first: Int32, loads: Int32) -> None:
        for i in cutlass.range_constexpr(_LOADS_IN_FLIGHT):
            index = first + i * _THREADS
            if index < loads:
                ptx.store(
                    "global", codes + Int64(index) * self.per_load, self.quantiser.codes(loaded[i], scale)
                )
