"""Weighing and summing each token's rows."""

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx
from cute_lowbit.device.dtypes import PIECE_BYTES
from cute_lowbit.ops.routing import CombineArguments
from cute_lowbit.ops.routing_sort_kernel import key_of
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
        # Left to save registers, the assembler puts each load just before its use.
        pdl.launch(self.kernel(arguments), arguments.pdl, stream, grid, self.threads, min_blocks_per_mp=1)

    @cute.kernel
    def kernel(self, arguments: CombineArguments) -> None:
        pdl.launch_dependents()
        token, part = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.block_idx()[1])
        thread = Int32(cute.arch.thread_idx()[0])
        wanted = (part * self.threads + thread) * PIECE_BYTES
        # Spare threads repeat the last piece, and store nothing.
        at = Int64(cutlass.min(wanted, arguments.row_bytes - PIECE_BYTES))
        offset, end = Int64(token) * Int64(arguments.row_bytes) + at, (token + 1) * arguments.slots
        pdl.wait()
        residual = ptx.load("global", arguments.residual + offset, 4, when=arguments.residual != 0)
        sums = [Float32(0)] * self.values
        for first in cutlass.range(end - arguments.slots, end, _SLOTS_IN_FLIGHT, unroll=1):
            sums = self._add(arguments, sums, first, end, at, thread % _SLOTS_IN_FLIGHT)
        ptx.store(
            "global", arguments.out + offset, self._rounded(sums, residual), when=wanted < arguments.row_bytes
        )

    def _add(
        self,
        arguments: CombineArguments,
        sums: list[Float32],
        first: Int32,
        end: Int32,
        at: Int64,
        slot: Int32,
    ) -> list[Float32]:
        """A lane looks up one slot for its warp. A token waits for memory once, or twice if sorted."""
        route, slots = first + slot, range(_SLOTS_IN_FLIGHT)

        def load(place: Int32, when: Boolean) -> list[Int32]:
            return ptx.load(
                "global", arguments.rows + Int64(place) * Int64(arguments.row_bytes) + at, 4, when=when
            )

        if not self.is_sorted:  # A dropped route's row holds anything, but is there to be read.
            rows = [load(first + i, first + i < end) for i in slots]
        wide, narrow = self._weight_bits(arguments, route, route < end)
        if self.is_sorted:
            place = ptx.load("global", arguments.places + Int64(route) * 4, when=route < end)[0]
        else:
            place = ptx.either(key_of(arguments.ids, route) < arguments.ids.experts, route, -1)
        place = ptx.either(route < end, place, -1)
        places = [cute.arch.shuffle_sync(place, i) for i in slots]
        if self.is_sorted:
            rows = [load(each, each >= 0) for each in places]
        share = ptx.either(
            place >= 0, wide | ptx.bitcast(dtypes.to_floats(self.dtype, [narrow])[0], Int32), 0
        )
        for i, words in enumerate(rows):
            kept = words if self.is_sorted else [ptx.either(places[i] >= 0, word, 0) for word in words]
            weight = ptx.bitcast(cute.arch.shuffle_sync(share, i), Float32)
            products = (
                ptx.compute("mul.rn.f32", Float32, v, weight) for v in dtypes.to_floats(self.dtype, kept)
            )
            sums = [total + product for total, product in zip(sums, products, strict=True)]
        return sums

    def _weight_bits(self, arguments: CombineArguments, route: Int32, exists: Boolean) -> tuple[Int32, Int32]:
        """As fp32 and as the rows' type. Only the one that it is gets loaded."""
        size = arguments.weight_itemsize
        address = arguments.weights + Int64(route) * Int64(size)
        wide = ptx.load("global", address, when=exists & (size == 4))[0]
        return wide, ptx.load_narrow("global", address, 16, when=exists & (size == 2))

    def _rounded(self, sums: list[Float32], residual: list[Int32]) -> list[Int32]:
        others = dtypes.to_floats(self.dtype, residual)
        return dtypes.to_words(self.dtype, [a + b for a, b in zip(sums, others, strict=True)])
