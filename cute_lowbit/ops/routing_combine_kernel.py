"""Weighing and summing each token's rows."""

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx
from cute_lowbit.device.dtypes import PIECE_BYTES
from cute_lowbit.ops.routing import CombineArguments
from cute_lowbit.ops.routing_sort_kernel import choose, key_of
from cute_lowbit.runtime.hardware import ceil_div

_SLOTS_IN_FLIGHT = 8


class Combine:
    """A thread takes 16 bytes of one token. With no shared memory, the next kernel fits beside it."""

    def __init__(self, dtype: torch.dtype, is_sorted: bool, threads: int) -> None:
        self.dtype, self.is_sorted, self.threads = dtypes.OF[dtype], is_sorted, threads
        self.values = PIECE_BYTES // dtype.itemsize

    @cute.jit
    def __call__(self, arguments: CombineArguments, stream: CUstream) -> None:
        grid = [arguments.m, ceil_div(arguments.row_bytes, PIECE_BYTES * self.threads)]
        pdl.launch(self.kernel(arguments), arguments.pdl, stream, grid, self.threads)

    @cute.kernel
    def kernel(self, arguments: CombineArguments) -> None:
        pdl.launch_dependents()
        token, part = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.block_idx()[1])
        at = (part * self.threads + Int32(cute.arch.thread_idx()[0])) * PIECE_BYTES
        offset = Int64(token) * Int64(arguments.row_bytes) + Int64(at)
        end = (token + 1) * arguments.slots
        pdl.wait()
        if at < arguments.row_bytes:
            residual = ptx.load("global", arguments.residual + offset, 4, when=arguments.residual != 0)
            sums = [Float32(0)] * self.values
            for first in cutlass.range(end - arguments.slots, end, _SLOTS_IN_FLIGHT, unroll=1):
                sums = self._add(arguments, sums, first, end, at)
            ptx.store("global", arguments.out + offset, self._rounded(sums, residual))

    def _add(
        self, arguments: CombineArguments, sums: list[Float32], first: Int32, end: Int32, at: Int32
    ) -> list[Float32]:
        """All loads come before any use, so a token waits for memory once, or twice if it is sorted."""
        routes = [first + i for i in range(_SLOTS_IN_FLIGHT)]
        shares = [self._weight_bits(arguments, route, route < end) for route in routes]

        def load(place: Int32, when: Boolean) -> list[Int32]:
            return ptx.load(
                "global", arguments.rows + Int64(place) * Int64(arguments.row_bytes) + Int64(at), 4, when=when
            )

        if self.is_sorted:
            places = [ptx.load("global", arguments.places + Int64(r) * 4, when=r < end)[0] for r in routes]
            kept = [(route < end) & (place >= 0) for route, place in zip(routes, places, strict=True)]
            rows = list(map(load, places, kept))
        else:  # A dropped route's row holds anything, but is there to be read.
            rows = [load(route, route < end) for route in routes]
            kept = [(r < end) & (key_of(arguments.ids, r) < arguments.ids.experts) for r in routes]
        for words, bits, is_kept in zip(rows, shares, kept, strict=True):
            share = ptx.bitcast(choose(is_kept, self._widened(*bits), 0), Float32)
            if not self.is_sorted:
                words = [choose(is_kept, word, 0) for word in words]
            products = (
                ptx.compute("mul.rn.f32", Float32, v, share) for v in dtypes.to_floats(self.dtype, words)
            )
            sums = [total + product for total, product in zip(sums, products, strict=True)]
        return sums

    def _weight_bits(self, arguments: CombineArguments, route: Int32, exists: Boolean) -> tuple[Int32, Int32]:
        """As fp32 and as the rows' type. Only the one that it is gets loaded."""
        size = arguments.weight_itemsize
        address = arguments.weights + Int64(route) * Int64(size)
        wide = ptx.load("global", address, when=exists & (size == 4))[0]
        return wide, ptx.load_narrow("global", address, 16, when=exists & (size == 2))

    def _widened(self, wide: Int32, narrow: Int32) -> Int32:
        return wide | ptx.bitcast(dtypes.to_floats(self.dtype, [narrow])[0], Int32)

    def _rounded(self, sums: list[Float32], residual: list[Int32]) -> list[Int32]:
        others = dtypes.to_floats(self.dtype, residual)
        return dtypes.to_words(self.dtype, [a + b for a, b in zip(sums, others, strict=True)])
