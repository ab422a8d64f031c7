"""Copying each route's token to its row, in its expert's order of inputs or as int8."""

from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cute_lowbit.device import memory, pdl, ptx, reduce
from cute_lowbit.device.dtypes import PIECE_BYTES
from cute_lowbit.ops.gather_kernel import pick, piece_inputs
from cute_lowbit.ops.quantize_kernel import Quantiser
from cute_lowbit.ops.routing import MOST_RANKED_ROUTES, SUMS_BYTES, DispatchArguments
from cute_lowbit.ops.routing_sort_kernel import key_of, record, warp_sum, write_tiles
from cute_lowbit.runtime.hardware import WARP

_THREADS = 256
_KEYS_PER_THREAD = MOST_RANKED_ROUTES // _THREADS


class Dispatch:
    """A block stages one token in shared memory, and writes it for one or all of its routes.

    Where there is a table of tiles to write, the first block does only that.
    """

    def __init__(self, gathers: bool, dtype: torch.dtype | None, work_dtype: torch.dtype | None) -> None:
        self.gathers = gathers
        self.quantiser: Any = dtype and work_dtype and Quantiser(dtype, work_dtype)
        self.piece_bytes = PIECE_BYTES // (dtype.itemsize if dtype else 1)
        """Of the output, for 16 bytes of x."""

    @cute.jit
    def __call__(self, arguments: DispatchArguments, stream: CUstream) -> None:
        tables = ptx.either(arguments.tiles != 0, 1, 0)
        grid = [tables + arguments.ids.routes // arguments.block_routes]
        pdl.launch(
            self.kernel(arguments, tables), arguments.pdl, stream, grid, _THREADS, arguments.shared_bytes
        )

    @cute.kernel
    def kernel(self, arguments: DispatchArguments, tables: Int32) -> None:
        pdl.launch_dependents()
        thread, block = Int32(cute.arch.thread_idx()[0]), Int32(cute.arch.block_idx()[0]) - tables
        pdl.wait()
        if block < 0:
            self._tabulate(arguments, thread)
        else:
            self._copy(arguments, block * arguments.block_routes, thread)

    @cute.jit
    def _tabulate(self, arguments: DispatchArguments, thread: Int32) -> None:
        ids, keys = arguments.ids, memory.shared_base() + SUMS_BYTES
        starts = keys + 4 * MOST_RANKED_ROUTES * arguments.ranks
        if arguments.ranks != 0:
            own = self._keys(arguments, thread)
            for i in cutlass.range_constexpr(_KEYS_PER_THREAD):
                ptx.store("shared", keys + 4 * (thread + i * _THREADS), [own[i]])
            cute.arch.sync_threads()
            for expert in cutlass.range(thread, ids.experts + 1, _THREADS, unroll=1):
                start = Int32(0)
                for route in cutlass.range(0, ids.routes, 16, unroll=1):
                    start += sum(
                        [
                            ptx.either(key < expert, 1, 0)
                            for key in memory.read("shared", keys + 4 * route, 64)
                        ]
                    )
                ptx.store("shared", starts + 4 * expert, [start])
        else:
            for expert in cutlass.range(thread, ids.experts + 1, _THREADS, unroll=1):
                ptx.store(
                    "shared", starts + 4 * expert, ptx.load("global", arguments.starts + Int64(expert) * 4)
                )
        cute.arch.sync_threads()
        if thread < WARP:
            write_tiles(arguments.tiles, arguments.tile_rows, starts, ids.experts, thread)

    def _keys(self, arguments: DispatchArguments, thread: Int32) -> list[Int32]:
        return [key_of(arguments.ids, thread + i * _THREADS) for i in range(_KEYS_PER_THREAD)]

    @cute.jit
    def _copy(self, arguments: DispatchArguments, first: Int32, thread: Int32) -> None:
        # A word of zeros comes before the row, which is where a map's -1 points.
        row, size = memory.shared_base() + SUMS_BYTES + PIECE_BYTES, arguments.row_bytes
        source = arguments.x + Int64(ptx.quotient(first, arguments.fan_out)) * Int64(size)
        for at in cutlass.range(thread * PIECE_BYTES, size, _THREADS * PIECE_BYTES, unroll=1):
            ptx.copy_async(row + at, source + Int64(at), Boolean(False))
        cute.arch.cp_async_commit_group()
        ptx.store("shared", row - 4, [Int32(0)], when=thread == 0)
        expert, place = key_of(arguments.ids, first), first
        if arguments.ranks != 0:
            place = self._rank(arguments, first, expert, thread)
        else:
            place = self._place(arguments, first)
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
        scale = Float32(0)
        if cutlass.const_expr(self.quantiser is not None):
            scale = self._scale(row, size, thread)

        end = first + arguments.block_routes
        for route in cutlass.range(first + 1, end + 1, unroll=1):
            # The next route's numbers are on their way while this one's row is written.
            following = cutlass.min(route, end - 1)
            next_expert, next_place = key_of(arguments.ids, following), self._place(arguments, following)
            if expert < arguments.ids.experts:
                self._write(arguments, row, expert, place, scale, thread)
            expert, place = next_expert, next_place

    def _place(self, arguments: DispatchArguments, route: Int32) -> Int32:
        is_given = (arguments.places != 0) & (arguments.ranks == 0)
        return ptx.either(
            is_given, ptx.load("global", arguments.places + Int64(route) * 4, when=is_given)[0], route
        )

    def _rank(self, arguments: DispatchArguments, route: Int32, expert: Int32, thread: Int32) -> Int32:
        """A route's row is the count of those that sort before it."""
        keys = enumerate(self._keys(arguments, thread))
        before = sum(
            ptx.either(key < expert + ptx.either(thread + i * _THREADS < route, 1, 0), 1, 0)
            for i, key in keys
        )
        place = sum(reduce.of_each_warp(warp_sum(before), thread, _THREADS))
        record(arguments, route, expert, place, thread == 0)
        return place

    @cute.jit
    def _scale(self, row: Int32, size: Int32, thread: Int32) -> Float32:
        largest = Int32(0)
        for at in cutlass.range(thread * PIECE_BYTES, size, _THREADS * PIECE_BYTES, unroll=1):
            largest = self.quantiser.largest([ptx.load("shared", row + at, 4)], largest)
        return self.quantiser.scale(largest, thread, _THREADS, memory.shared_base())

    @cute.jit
    def _write(
        self,
        arguments: DispatchArguments,
        row: Int32,
        expert: Int32,
        place: Int32,
        scale: Float32,
        thread: Int32,
    ) -> None:
        size = arguments.out_bytes
        target = arguments.out + Int64(place) * Int64(size)
        for piece in cutlass.range(thread, ptx.quotient(size, self.piece_bytes), _THREADS, unroll=1):
            ptx.store(
                "global",
                target + Int64(piece * self.piece_bytes),
                self._piece(arguments, row, expert, piece, scale),
            )
        if cutlass.const_expr(self.quantiser is not None):
            self.quantiser.store_scale(arguments.scales, place, scale, when=thread == 0)

    def _piece(
        self, arguments: DispatchArguments, row: Int32, expert: Int32, piece: Int32, scale: Float32
    ) -> list[Int32]:
        if self.gathers:  # An entry of the map is twice the size of a value.
            return pick(
                row, piece_inputs(arguments.x_map + Int64(expert) * Int64(2 * arguments.out_bytes), piece)
            )
        words = ptx.load("shared", row + piece * PIECE_BYTES, 4)
        return self.quantiser.codes(words, scale) if self.quantiser else words
