"""The `wgmma` mainloop, for sm_90a.

Two producer warps fill a ring of stages by TMA, one with packed weights and one with activations,
so that weights can arrive before the previous kernel has ended. Consumer warpgroups decode into
registers while their last MMAs still run. Blocks are persistent, or share one tile's K in a cluster.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from cute_lowbit.formats.encoding import UNIT_ROWS, Encoding
from cute_lowbit.kernels import dependent, geometry, ptx
from cute_lowbit.kernels.epilogue import Epilogue
from cute_lowbit.kernels.gemm import Gemm, Placement, Problem, shared_base
from cute_lowbit.kernels.geometry import PRODUCER_REGISTERS, REGISTER_FILE, WARP, WARPGROUP, WgmmaTile
from cute_lowbit.kernels.pipeline import Cursor, Ring, Schedule, TmaFeed
from cute_lowbit.kernels.rounds import Rounds

_CONSUMER_BARRIER = 8
_BATCH_STEPS = 2


class _Consumer(NamedTuple):
    """Where one consumer thread works."""

    thread: Int32
    """Its index in the warpgroup."""
    group: Int32
    table: Int32
    side: Int32
    staging: Int32


class WgmmaGemm(Gemm):
    def __init__(self, encoding: Encoding, tile: WgmmaTile) -> None:
        super().__init__(encoding, tile)
        self.feed = TmaFeed(self)
        self.epilogue = Epilogue(
            self, WARPGROUP, tile.tokens, tile.group_features, tile.round_tokens, tile.split
        )
        self.rounds = Rounds.for_each_output(self, self.epilogue, tile.round_tokens)
        self.consumer_threads = WARPGROUP * tile.warpgroups
        self.shared_bytes = tile.shared_bytes(encoding)
        # Large accumulators need the producers' registers, which only a whole warpgroup can give up.
        even_share = REGISTER_FILE // (self.consumer_threads + WARPGROUP)
        self.moves_registers = tile.warpgroups > 1 and tile.registers_needed(encoding) > even_share - 24
        self.consumer_registers = tile.most_registers()
        self.threads = self.consumer_threads + (WARPGROUP if self.moves_registers else 2 * WARP)

    @cute.jit
    def launch(self, problem: Problem, placement: Placement, stream: CUstream) -> None:
        tile = self.tile
        k_major = OperandMajorMode.K
        mma = hopper_helpers.make_trivial_tiled_mma(
            self.operand,
            self.operand,
            k_major,
            k_major,
            self.sum_type,
            (1, 1, 1),
            (64, tile.tokens),
            warpgroup.OperandSource.RMEM,
        )
        resident_blocks = placement.sm_count * tile.blocks_per_sm(self.encoding)
        # Tiles overlap, since TMA takes four times as long to pad a row as to fetch one.
        schedule = Schedule.over(self, problem, resident_blocks, overlap=True)
        self.kernel(problem, schedule, self.feed.describe(problem), mma).launch(
            grid=[schedule.workers * tile.split],
            block=[self.threads],
            cluster=[tile.split, 1, 1] if tile.split > 1 else None,
            smem=self.shared_bytes,
            stream=stream,
            min_blocks_per_mp=tile.blocks_per_sm(self.encoding),
            **dependent.launch_options(placement.dependent_launch),
        )

    @cute.kernel
    def kernel(self, problem: Problem, schedule: Schedule, maps: tuple, mma: cute.TiledMma) -> None:
        tile = self.tile
        thread = Int32(cute.arch.thread_idx()[0])
        warp = Int32(cute.arch.make_warp_uniform(thread >> 5))
        work = shared_base() + self.encoding.table_bytes
        sides = work + tile.work_bytes(self.encoding)
        side_bytes = geometry.side_bytes(tile.tokens, tile.group_features)
        ring = Ring.at(self, work, sides + tile.warpgroups * side_bytes)
        # A step of unknown sign would have every loop over tiles compiled for both directions.
        schedule = schedule._replace(workers=cutlass.max(schedule.workers, 1))

        dependent.admit_next()
        if warp == 0:
            self.feed.set_up(ring, maps, releases=4 * tile.warpgroups)
        cute.arch.sync_threads()

        if warp >= 4 * tile.warpgroups:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            self.feed.produce(warp - 4 * tile.warpgroups, problem, schedule, ring, maps)
        else:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_increase(self.consumer_registers)
            group = warp >> 2
            staging = sides - (tile.warpgroups - group) * self.tile.staging_bytes()
            consumer = _Consumer(thread & 127, group, shared_base(), sides + group * side_bytes, staging)
            self._consume(problem, schedule, ring, mma, consumer)

    @cute.jit
    def _consume(
        self, problem: Problem, schedule: Schedule, ring: Ring, mma: cute.TiledMma, me: _Consumer
    ) -> None:
        tile = self.tile
        if problem.settled == 0:
            dependent.await_previous()
        corner = self._corner(schedule, Schedule.first(self), me)
        features = self.epilogue.fetch_features(problem, me.thread, corner[1])
        if cutlass.const_expr(self.encoding.table_bytes > 0):
            thread = me.group * WARPGROUP + me.thread
            self.decoder.fill_table(me.table, problem.table, thread, self.consumer_threads)
            cute.arch.barrier(barrier_id=_CONSUMER_BARRIER, number_of_threads=self.consumer_threads)
        dependent.await_previous()
        fetched = (self.epilogue.fetch_tokens(problem, me.thread, corner[0]), features)

        shape = mma.partition_shape_C((64, tile.tokens))
        sums = [cute.make_rmem_tensor(shape, self.sum_type) for _ in range(tile.row_tiles)]
        cursor = Cursor.start()
        for index in cutlass.range(Schedule.first(self), schedule.tiles, schedule.workers, unroll=1):
            self.epilogue.publish(problem, fetched, me.side, me.thread)
            cursor = self._multiply(sums, Schedule.k_range(schedule, self), ring, cursor, mma, me)
            if cutlass.const_expr(tile.split > 1):
                self._finish_in_cluster(problem, sums, corner, me)
            else:
                following = self._corner(
                    schedule, cutlass.min(index + schedule.workers, schedule.tiles - 1), me
                )
                fetched = self.epilogue.fetch(problem, me.thread, *following)
                self._sync_group(me)
                self._finish(self.rounds, problem, sums, corner, me)
                corner = following

    def _corner(self, schedule: Schedule, index: Int32, me: _Consumer) -> tuple[Int32, Int32]:
        first_token, first_feature = schedule.corner(self, index)
        return first_token, first_feature + me.group * self.tile.group_features

    @cute.jit
    def _multiply(
        self, sums: list, k_range: tuple, ring: Ring, cursor: Cursor, mma: cute.TiledMma, me: _Consumer
    ) -> Cursor:
        for row in cutlass.range_constexpr(len(sums)):
            sums[row].fill(0)
        mma.set(warpgroup.Field.ACCUMULATE, True)
        x_tiles = mma.make_fragment_B(mma.get_slice(0).partition_B(self.feed.x_stages(ring)))
        previous = Int32(-1)
        for _ in cutlass.range(*k_range, unroll=1):
            Ring.await_full(ring, cursor)
            self._multiply_stage(sums, x_tiles, ring, cursor.slot, previous, mma, me)
            previous = cursor.slot
            cursor = Cursor.after(cursor, self.tile.stages)
        warpgroup.wait_group(0)
        self._release(ring, previous, me)
        return cursor

    def _multiply_stage(
        self,
        sums: list,
        x_tiles: Any,
        ring: Ring,
        slot: Int32,
        previous: Int32,
        mma: cute.TiledMma,
        me: _Consumer,
    ) -> None:
        """Issue a stage in batches, decoding each while the one before it is still being multiplied."""
        tile = self.tile
        lane = me.thread & 31
        first_row = (4 * me.group + (me.thread >> 5)) * tile.row_tiles
        for unit in range(tile.depth):
            addresses = [
                self.feed.unit_address(ring, slot, first_row + row, unit) for row in range(tile.row_tiles)
            ]
            loaded = [self.decoder.load(address, lane, me.table) for address in addresses]
            for first in range(0, self.unit_steps, _BATCH_STEPS):
                steps = range(first, first + _BATCH_STEPS)
                fragments = [[self._fragment(mma, words, step) for words in loaded] for step in steps]
                warpgroup.fence()
                for step, rows in zip(steps, fragments, strict=True):
                    x = cute.append_ones(x_tiles[None, None, unit * self.unit_steps + step, slot], 3)
                    for fragment, row_sums in zip(rows, sums, strict=True):
                        cute.gemm(mma, row_sums, fragment, x, row_sums)
                warpgroup.commit_group()
                warpgroup.wait_group(1)
                if unit == 0 and first == 0:
                    self._release(ring, previous, me)

    def _fragment(self, mma: cute.TiledMma, loaded: Any, step: int) -> cute.Tensor:
        k = geometry.STEP_BYTES * 8 // self.operand.width
        fragment = mma.make_fragment_A(mma.partition_shape_A((64, k)))
        words = cute.recast_tensor(fragment, Int32)
        for index, word in enumerate(self.decoder.fragment(loaded, step)):
            words[index] = word
        return fragment

    def _release(self, ring: Ring, slot: Int32, me: _Consumer) -> None:
        Ring.release(ring, slot, when=(slot >= 0) & (me.thread & 31 == 0))

    def _round(self, sums: list, start: int) -> list:
        """A round's accumulator fragments, as [16 features][8 tokens][4 sums]."""
        tokens = range(start, start + self.tile.round_tokens, 8)
        return [[[row[token // 2 + i] for i in range(4)] for token in tokens] for row in sums]

    def _stage(self, sums: list, first_token: int, me: _Consumer) -> None:
        tile = self.tile
        row_bytes = 4 * UNIT_ROWS
        patch = me.staging + (me.thread >> 5) * (tile.row_tiles * row_bytes)
        for row, fragments in enumerate(self._round(sums, first_token)):
            for group, fragment in enumerate(fragments):
                corner = patch + (8 * group * self.epilogue.pitch + row * row_bytes)
                self.epilogue.stage(corner, me.thread & 31, fragment)

    def _sync_group(self, me: _Consumer) -> None:
        cute.arch.barrier(barrier_id=1 + me.group, number_of_threads=WARPGROUP)

    @cute.jit
    def _finish(
        self, ways: cutlass.Constexpr, problem: Problem, sums: list, corner: tuple, me: _Consumer
    ) -> None:
        """By the first of the short `ways` that will do."""
        if cutlass.const_expr(not ways):
            self._finish_staged(problem, sums, corner, me)
        elif Rounds.suffice(ways[0], problem, me.side, me.thread):
            self._finish_in_registers(ways[0], problem, sums, corner, me)
        else:
            self._finish(ways[1:], problem, sums, corner, me)

    def _finish_in_registers(
        self, rounds: Rounds, problem: Problem, sums: list, corner: tuple, me: _Consumer
    ) -> None:
        patch = rounds.open(problem, me.side, me.staging, me.thread, corner)
        for index, start in enumerate(range(0, self.tile.tokens, self.tile.round_tokens)):
            rounds.finish(problem, patch, self._round(sums, start), index, lambda: self._sync_group(me))

    @cute.jit
    def _finish_staged(self, problem: Problem, sums: list, corner: tuple, me: _Consumer) -> None:
        tile = self.tile
        tokens = cutlass.min(problem.m - corner[0], tile.tokens)
        for start in cutlass.range(0, tokens, tile.round_tokens, unroll=1):
            for first_token in cutlass.range_constexpr(0, tile.tokens, tile.round_tokens):
                if start == first_token:
                    self._stage(sums, first_token, me)
            self._sync_group(me)
            extent = (cutlass.min(tokens - start, tile.round_tokens), problem.n - corner[1])
            self.epilogue.drain(problem, [me.staging], "shared", me.side, me.thread, corner, extent, start)
            self._sync_group(me)

    def _finish_in_cluster(self, problem: Problem, sums: list, corner: tuple, me: _Consumer) -> None:
        """The producers have left by now or are about to, and a cluster barrier does not wait for those."""
        tile = self.tile
        cute.arch.barrier(barrier_id=_CONSUMER_BARRIER, number_of_threads=self.consumer_threads)
        self._stage(sums, 0, me)
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        parts = [ptx.address_in_block(me.staging, rank) for rank in range(tile.split)]
        extent = (cutlass.min(problem.m - corner[0], tile.tokens), problem.n - corner[1])
        rank = Schedule.rank(self)
        self.epilogue.drain(problem, parts, "shared::cluster", me.side, me.thread, corner, extent, 0, rank)
        # A block's shared memory has to outlive the others' reads of it.
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
