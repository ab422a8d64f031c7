"""The elementwise work between a transformer's projections, with the RMS norm that follows it."""

import math
from collections.abc import Callable

import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx, reduce
from cute_lowbit.ops.norm_act import Arguments
from cute_lowbit.runtime.hardware import WARP, ceil_div


class NormAct:
    """Each thread keeps `count` pieces of a row in registers. With a norm, one block must span a row."""

    def __init__(self, how: str, dtype: torch.dtype, normalises: bool, threads: int, count: int) -> None:
        self.how, self.dtype, self.normalises = how, dtypes.OF[dtype], normalises
        self.threads, self.count = threads, count

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        kernel = self.kernel(arguments, 2 * arguments.width, 1 / Float32(arguments.width))
        grid = [arguments.m, ceil_div(arguments.width, dtypes.PIECE_VALUES * self.count * self.threads)]
        pdl.launch(kernel, arguments.pdl, stream, grid, self.threads, 4 * self.threads // WARP)

    @cute.kernel(preprocess=False)
    def kernel(self, arguments: Arguments, row_bytes: Int32, share: Float32) -> None:
        first, second, weights, out, *_ = arguments
        pdl.launch_dependents()
        thread = Int32(cute.arch.thread_idx()[0])
        token, part = (Int32(index) for index in cute.arch.block_idx()[:2])
        row = Int64(token) * Int64(row_bytes)
        offsets = [
            ((part * self.count + i) * self.threads + thread) * dtypes.PIECE_BYTES for i in range(self.count)
        ]

        def load(start: Int64) -> list[list[Int32]]:
            return [ptx.load("global", start + Int64(at), 4, when=at < row_bytes) for at in offsets]

        def store(start: Int64, loaded: list[list[Int32]]) -> None:
            for at, words in zip(offsets, loaded, strict=True):
                ptx.store("global", start + Int64(at), words, when=at < row_bytes)

        gains = load(weights) if self.normalises else []
        pdl.wait()
        if self.how == "copy":
            values = load(first + row)
        elif self.how == "add":
            values = self._each(lambda a, b: a + b, load(first + row), load(second + row))
            store(first + row, values)
        else:
            values = self._each(self._gate, load(first + 2 * row), load(first + 2 * row + Int64(row_bytes)))
        if self.normalises:
            squares = sum(x * x for words in values for x in dtypes.to_floats(self.dtype, words))
            total = sum(reduce.of_each_warp(reduce.sum_over_lanes(squares, WARP), thread, self.threads))
            factor = ptx.compute("rsqrt.approx.f32", Float32, total * share + arguments.eps)
            values = self._each(lambda x, gain: x * factor * gain, values, gains)
        store(out + row, values)

    def _each(self, function: Callable[..., Float32], *operands: list[list[Int32]]) -> list[list[Int32]]:
        """Apply it value by value, and round."""
        pieces = ([dtypes.to_floats(self.dtype, w) for w in words] for words in zip(*operands, strict=True))
        return [dtypes.to_words(self.dtype, list(map(function, *floats))) for floats in pieces]

    def _gate(self, gate: Float32, up: Float32) -> Float32:
        if self.how == "relu2":
            positive = ptx.compute("max.NaN.f32", Float32, gate, Float32(0))
            return positive * positive * up
        decay = ptx.exp2(gate * -math.log2(math.e))
        return gate * ptx.compute("rcp.approx.ftz.f32", Float32, 1 + decay) * up
