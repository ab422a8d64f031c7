"""A stable sort of routes by expert, and the table of tiles that follows from it. It needs no atomics."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from cute_lowbit.device import pdl, ptx
from cute_lowbit.device.memory import read_id, shared_base
from cute_lowbit.ops.routing import SUMS_BYTES, Ids, SortArguments
from cute_lowbit.runtime.hardware import WARP, ceil_div

_LOADS_IN_FLIGHT = 8


def key_of(ids: Ids, route: Int32) -> Int32:
    """The route's expert. Dropped routes sort after all experts, and those past the last one after them."""
    exists = route < ids.routes
    low, is_kept = read_id(ids.values, ids.itemsize, route, ids.experts, when=exists)
    return ptx.either(exists, ptx.either(is_kept, low, ids.experts), ids.experts + 1)


def warp_sum(value: Int32) -> Int32:
    return ptx.emit("redux.sync.add.s32 $0, $1, 0xffffffff", [Int32], value)[0]


@cute.jit
def write_tiles(tiles: Int64, tile_rows: Int32, starts: Int32, experts: Int32, lane: Int32) -> None:
    """By one warp, from the first row of each expert and of the dropped routes, in shared memory."""
    used = Int32(0)
    for batch in cutlass.range(0, experts, WARP, unroll=1):
        expert = batch + lane
        first = ptx.load("shared", starts + 4 * expert, when=expert < experts)[0]
        end = ptx.load("shared", starts + 4 * expert + 4, when=expert < experts)[0]
        count = ptx.quotient(end - first + tile_rows - 1, tile_rows)
        through = count
        for step in cutlass.range_constexpr(WARP.bit_length() - 1):
            earlier = ptx.emit(f"shfl.sync.up.b32 $0, $1, {1 << step}, 0, 0xffffffff", [Int32], through)[0]
            through += ptx.either(lane >= 1 << step, earlier, 0)
        entry = tiles + Int64(1 + used + through - count) * 16
        used += warp_sum(count)
        for tile in cutlass.range(count, unroll=1):
            row = first + tile * tile_rows
            ptx.store(
                "global", entry + Int64(tile) * 16, [expert, row, cutlass.min(row + tile_rows, end), Int32(0)]
            )
    ptx.store("global", tiles, [used, Int32(0), Int32(0), Int32(0)], when=lane == 0)


class Sort:
    """A block for each expert, and one for the dropped routes. Each reads all the ids, twice.

    The ids stay in L2, and are a few bytes where a route's row is thousands.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads

    @cute.jit
    def __call__(self, arguments: SortArguments, stream: CUstream) -> None:
        kernel = self.kernel(arguments, WARP * ceil_div(arguments.ids.routes, self.threads))
        pdl.launch(
            kernel,
            arguments.pdl,
            stream,
            [arguments.ids.experts + 1],
            self.threads,
            SUMS_BYTES,
            min_blocks_per_mp=1,
        )

    @cute.kernel
    def kernel(self, arguments: SortArguments, span: Int32) -> None:
        """Each warp takes a `span` of consecutive routes."""
        pdl.launch_dependents()
        ids, expert = arguments.ids, Int32(cute.arch.block_idx()[0])
        thread = Int32(cute.arch.thread_idx()[0])
        warp, lane = thread >> 5, thread & 31
        begin = warp * span
        end = cutlass.min(begin + span, ids.routes)
        own = Ids(ids.values, ids.itemsize, end, ids.experts)
        pdl.wait()

        before, equal = Int32(0), Int32(0)
        for first in cutlass.range(begin, end, WARP * _LOADS_IN_FLIGHT, unroll=1):
            keys = self._keys(own, first + lane)
            before += sum([ptx.either(key < expert, 1, 0) for key in keys])
            equal += sum([ptx.either(key == expert, 1, 0) for key in keys])
        start = self._sum_of_warps(warp_sum(before), thread, Int32(WARP))
        cute.arch.sync_threads()
        row = start + self._sum_of_warps(warp_sum(equal), thread, warp)
        ptx.store("global", arguments.starts + Int64(expert) * 4, [start], when=thread == 0)

        for first in cutlass.range(begin, end, WARP * _LOADS_IN_FLIGHT, unroll=1):
            row = self._place(arguments, self._keys(own, first + lane), first + lane, expert, row)

    def _keys(self, ids: Ids, first: Int32) -> list[Int32]:
        return [key_of(ids, first + i * WARP) for i in range(_LOADS_IN_FLIGHT)]

    def _sum_of_warps(self, value: Int32, thread: Int32, count: Int32) -> Int32:
        """Over the first `count` of them."""
        lane, words = thread & 31, shared_base()
        ptx.store("shared", words + 4 * (thread >> 5), [value], when=lane == 0)
        cute.arch.sync_threads()
        return warp_sum(
            ptx.load("shared", words + 4 * lane, when=lane < cutlass.min(count, self.threads // WARP))[0]
        )

    def _place(
        self, arguments: SortArguments, keys: list[Int32], route: Int32, expert: Int32, row: Int32
    ) -> Int32:
        """Gives the expert's next free row."""
        lower_lanes = (Int32(1) << (route & 31)) - 1
        for i, key in enumerate(keys):
            is_mine = key == expert
            lanes = ptx.emit("vote.sync.ballot.b32 $0, $1, 0xffffffff", [Int32], is_mine)[0]
            place = row + ptx.compute("popc.b32", Int32, lanes & lower_lanes)
            record(arguments, route + i * WARP, expert, place, is_mine)
            row += ptx.compute("popc.b32", Int32, lanes)
        return row


def record(arguments: Any, route: Int32, key: Int32, row: Int32, when: Boolean) -> None:
    place = ptx.either(key < arguments.ids.experts, row, -1)
    ptx.store("global", arguments.places + Int64(route) * 4, [place], when=when)
    ptx.store("global", arguments.row_experts + Int64(row) * 4, [key], when=when)
