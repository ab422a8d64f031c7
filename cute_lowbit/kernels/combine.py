"""The elementwise work between a transformer's projections, with the RMS norm that follows it."""

import math
from collections.abc import Callable

import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cute_lowbit.kernels import dependent, pieces, ptx
from cute_lowbit.kernels.gemm import shared_base
from cute_lowbit.kernels.geometry import WARP, ceil_div


class Combine:
    """`out = norm(f(first, second))` on 16-bit rows, of which each thread keeps `count` pieces in registers.

    `how` names f. "copy" is `first`, and "add" is `first + second`, which also replaces `first`. "silu"
    and "relu2" activate the first half of each row of `first`, and multiply it by the second half.
    With a norm, one block must span a row. The norm's weights are settled.
    """

    def __init__(self, how: str, dtype: torch.dtype, normalises: bool, threads: int, count: int) -> None:
        self.how, self.dtype, self.normalises = how, pieces.DTYPES[dtype], normalises
        self.threads, self.count = threads, count

    @cute.jit
    def __call__(
        self,
        first: Int64,
        second: Int64,
        weights: Int64,
        out: Int64,
        m: Int32,
        width: Int32,
        eps: Float32,
        dependent_launch: Int32,
        stream: CUstream,
    ) -> None:
        self.kernel(first, second, weights, out, 2 * width, 1 / Float32(width), eps).launch(
            grid=[m, ceil_div(width, pieces.VALUES * self.count * self.threads)],
            block=[self.threads],
            smem=4 * self.threads // WARP,
            stream=stream,
            **dependent.launch_options(dependent_launch),
        )

    @cute.kernel
    def kernel(
        self,
        first: Int64,
        second: Int64,
        weights: Int64,
        out: Int64,
        row_bytes: Int32,
        share: Float32,
        eps: Float32,
    ) -> None:
        self._run(first, second, weights, out, row_bytes, share, eps)

    def _run(
        self,
        first: Int64,
        second: Int64,
        weights: Int64,
        out: Int64,
        row_bytes: Int32,
        share: Float32,
        eps: Float32,
    ) -> None:
        dependent.admit_next()
        thread = Int32(cute.arch.thread_idx()[0])
        token, part = (Int32(index) for index in cute.arch.block_idx()[:2])
        row = Int64(token) * Int64(row_bytes)
        offsets = [
            ((part * self.count + i) * self.threads + thread) * pieces.BYTES for i in range(self.count)
        ]

        def load(start: Int64) -> list[list[Int32]]:
            return [ptx.load("global", start + Int64(at), 4, when=at < row_bytes) for at in offsets]

        def store(start: Int64, loaded: list[list[Int32]]) -> None:
            for at, words in zip(offsets, loaded, strict=True):
                ptx.store("global", start + Int64(at), words, when=at < row_bytes)

        gains = load(weights) if self.normalises else []
        dependent.await_previous()
        if self.how == "copy":
            values = load(first + row)
        elif self.how == "add":
            values = self._each(lambda a, b: a + b, load(first + row), load(second + row))
            store(first + row, values)
        else:
            values = self._each(self._gate, load(first + 2 * row), load(first + 2 * row + Int64(row_bytes)))
        if self.normalises:
            squares = sum(x * x for words in values for x in pieces.widen(self.dtype, words))
            factor = ptx.compute("rsqrt.approx.f32", Float32, self._block_sum(squares, thread) * share + eps)
            values = self._each(lambda x, gain: x * factor * gain, values, gains)
        store(out + row, values)

    def _each(self, function: Callable[..., Float32], *operands: list[list[Int32]]) -> list[list[Int32]]:
        """Apply it value by value, and round."""
        return [
            pieces.narrow(self.dtype, list(map(function, *(pieces.widen(self.dtype, w) for w in words))))
            for words in zip(*operands, strict=True)
        ]

    def _gate(self, gate: Float32, up: Float32) -> Float32:
        if self.how == "relu2":
            positive = ptx.compute("max.NaN.f32", Float32, gate, Float32(0))
            return positive * positive * up
        decay = pieces.exp2(gate * -math.log2(math.e))
        return gate * ptx.compute("rcp.approx.ftz.f32", Float32, 1 + decay) * up

    def _block_sum(self, value: Float32, thread: Int32) -> Float32:
        value = pieces.sum_over_lanes(value, WARP)
        ptx.store("shared", shared_base() + 4 * (thread >> 5), [value], when=thread & 31 == 0)
        cute.arch.sync_threads()
        offsets = range(0, 4 * self.threads // WARP, 16)
        return sum(total for at in offsets for total in ptx.load("shared", shared_base() + at, 4, Float32))
