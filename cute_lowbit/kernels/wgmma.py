"""The `wgmma` mainloop, for sm_90a.

Two producer warps fill a ring of stages by TMA, one with packed weights and one with activations,
so that weights can arrive before the previous kernel has ended. Consumer warpgroups decode into
registers while their last MMAs still run. Blocks are persistent, or share one tile's K in a cluster.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from cute_lowbit.formats.encoding import Encoding
from cute_lowbit.kernels import dependent, geometry
from cute_lowbit.kernels.epilogue import Outlet
from cute_lowbit.kernels.exchange import Exchange, Inbox
from cute_lowbit.kernels.feed import Maps, TmaFeed
from cute_lowbit.kernels.gemm import Gemm, Placement, Problem, shared_base
from cute_lowbit.kernels.geometry import (
    LARGEST_SHARED_BYTES,
    PRODUCER_REGISTERS,
    REGISTER_FILE,
    WARP,
    WARPGROUP,
    WgmmaTile,
)
from cute_lowbit.kernels.pipeline import Cursor, Ring, Schedule
from cute_lowbit.kernels.wgmma_epilogue import Consumer, RegisterEpilogue

_TABLE_BARRIER = 8
_BATCH_STEPS, _STEPS_AHEAD = 2, 4


class WgmmaGemm(Gemm):
    def __init__(self, encoding: Encoding, tile: WgmmaTile) -> None:
        super().__init__(encoding, tile)
        self.feed = TmaFeed(self)
        self.epilogue = RegisterEpilogue(self)
        self.exchange = Exchange(self)
        self.consumer_threads = WARPGROUP * tile.warpgroups
        self.reads_ahead, self.in_flight = tile.reads_ahead(encoding), tile.batches_in_flight(encoding)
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
        # A ragged last tile would take as long as a whole one, and its padding longer.
        schedule = Schedule.over(self, problem, resident_blocks, overlap=True)
        blocks, shared_bytes = schedule.workers * tile.split, Int32(self.shared_bytes)
        # With room for two, blocks would double up on some SMs while others stand idle.
        if blocks <= self.tile.usable_sms(placement.sm_count):
            shared_bytes = Int32(max(self.shared_bytes, geometry.crowding_bytes(LARGEST_SHARED_BYTES, 1)))
        self.kernel(problem, schedule, self.feed.describe(problem), mma).launch(
            grid=[blocks],
            block=[self.threads],
            cluster=[tile.split, 1, 1] if tile.split > 1 else None,
            smem=shared_bytes,
            stream=stream,
            min_blocks_per_mp=tile.blocks_per_sm(self.encoding),
            **dependent.launch_options(placement.dependent_launch),
        )

    @cute.kernel
    def kernel(self, problem: Problem, schedule: Schedule, maps: Maps, mma: cute.TiledMma) -> None:
        tile = self.tile
        thread = Int32(cute.arch.thread_idx()[0])
        warp = Int32(cute.arch.make_warp_uniform(thread >> 5))
        ring, inbox, me = self._divide_shared_memory(thread, warp >> 2)
        # A step of unknown sign would have every loop over tiles compiled for both directions.
        schedule = schedule._replace(workers=cutlass.max(schedule.workers, 1))

        dependent.admit_next()
        if warp == 0:
            self.feed.set_up(ring, maps, fillers=2, releases=4 * tile.warpgroups)
        if cutlass.const_expr(tile.split > 1):
            self.exchange.set_up(inbox, thread)
        cute.arch.sync_threads()
        if cutlass.const_expr(tile.split > 1):
            self.exchange.open(inbox, thread)

        if warp >= 4 * tile.warpgroups:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            self.feed.produce(warp - 4 * tile.warpgroups, problem, schedule, ring, maps)
        else:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_increase(self.consumer_registers)
            self._consume(problem, schedule, ring, inbox, mma, me)

    def _divide_shared_memory(self, thread: Int32, group: Int32) -> tuple[Ring, Inbox, Consumer]:
        """In order: the decoder's table, the ring, the inbox, staging, scales, barriers."""
        tile = self.tile
        # Or the assembler would work the base out anew, slowly, at every stage.
        work = Int32(cute.arch.make_warp_uniform(shared_base())) + self.encoding.table_bytes
        sides = work + tile.work_bytes(self.encoding)
        staging = sides - tile.warpgroups * tile.staging_bytes()
        side_bytes = geometry.side_bytes(tile.share, tile.group_features)
        barriers = sides + tile.warpgroups * side_bytes
        outlet = Outlet(staging + group * tile.staging_bytes(), sides + group * side_bytes)
        inbox = Inbox(staging - tile.inbox_bytes(), barriers + geometry.BARRIER_BYTES - 8)
        return Ring.at(self, work, barriers), inbox, Consumer(thread & 127, group, outlet)

    @cute.jit
    def _consume(
        self, problem: Problem, schedule: Schedule, ring: Ring, inbox: Inbox, mma: cute.TiledMma, me: Consumer
    ) -> None:
        tile, epilogue = self.tile, self.epilogue
        if problem.settled == 0:
            dependent.await_previous()
        corner = self._corner(schedule, Schedule.first(self), me)
        features = epilogue.fetch_features(problem, me.thread, corner[1])
        thread = me.group * WARPGROUP + me.thread
        if cutlass.const_expr(self.encoding.table_bytes > 0):
            self.decoder.fill_table(shared_base(), problem.table, thread, self.consumer_threads)
            cute.arch.barrier(barrier_id=_TABLE_BARRIER, number_of_threads=self.consumer_threads)
        dependent.await_previous()
        fetched = (epilogue.fetch_tokens(problem, me.thread, corner[0]), features)

        cursor = Cursor.start()
        if cutlass.const_expr(tile.split > 1):
            fits = epilogue.prepare(problem, fetched, me)
            [sums], _ = self._multiply(Schedule.k_range(schedule, self), ring, cursor, mma, me)
            share = self.exchange.add_up(inbox, thread, sums)
            end = cutlass.min(problem.m, corner[0] + self.exchange.own_tokens())
            epilogue.finish(problem._replace(m=end), fits, [share], corner, me)
        else:
            for index in cutlass.range(Schedule.first(self), schedule.tiles, schedule.workers, unroll=1):
                fits = self.epilogue.prepare(problem, fetched, me)
                following = corner
                # Ahead of the MMAs, so that nothing comes between them and their results' way out.
                if index + schedule.workers < schedule.tiles:
                    following = self._corner(schedule, index + schedule.workers, me)
                    fetched = self.epilogue.fetch(problem, me.thread, *following)
                rows, cursor = self._multiply(Schedule.k_range(schedule, self), ring, cursor, mma, me)
                self.epilogue.finish(problem, fits, rows, corner, me)
                corner = following

    def _corner(self, schedule: Schedule, index: Int32, me: Consumer) -> tuple[Int32, Int32]:
        """Of the outputs that this warpgroup stores."""
        token, feature = schedule.corner(self, index)
        return token + Schedule.rank(self) * self.tile.share, feature + me.group * self.tile.group_features

    @cute.jit
    def _multiply(
        self, k_range: tuple, ring: Ring, cursor: Cursor, mma: cute.TiledMma, me: Consumer
    ) -> tuple:
        """A tile's sums, as [16 features][8 tokens][4 sums], and the cursor after it."""
        tile = self.tile
        shape = mma.partition_shape_C((64, tile.tokens))
        sums = [cute.make_rmem_tensor(shape, self.sum_type) for _ in range(tile.row_tiles)]
        for row in cutlass.range_constexpr(len(sums)):
            sums[row].fill(0)
        mma.set(warpgroup.Field.ACCUMULATE, True)
        x_tiles = mma.make_fragment_B(mma.get_slice(0).partition_B(self.feed.x_stages(ring)))
        previous, ready = Int32(-1), []
        if cutlass.const_expr(self.reads_ahead):
            ready = self._load(ring, cursor, 0, me)
        for stage in cutlass.range(k_range[0], k_range[1], unroll=1):
            following = Cursor.after(cursor, self.tile.stages)
            # The last stage reads itself again, rather than wait for one that may never come.
            ahead = Cursor.unless(following, stage + 1 == k_range[1], cursor)
            ready = self._multiply_stage(sums, x_tiles, ring, (previous, cursor, ahead), ready, mma, me)
            previous, cursor = cursor.slot, following
        warpgroup.wait_group(0)
        self._release(ring, previous, me)
        starts = range(0, tile.tokens // 2, 4)
        return [[[row[start + i] for i in range(4)] for start in starts] for row in sums], cursor

    def _multiply_stage(
        self,
        sums: list,
        x_tiles: Any,
        ring: Ring,
        stages: tuple[Int32, Cursor, Cursor],
        ready: list,
        mma: cute.TiledMma,
        me: Consumer,
    ) -> list:
        """Issue a stage in batches, decoding each while those before it are still being multiplied.

        A tile that reads ahead is given its first unit `ready`, and returns that of the next stage.
        """
        tile, (previous, cursor, ahead) = self.tile, stages
        for unit in range(tile.depth):
            loaded = ready or self._load(ring, cursor, unit, me)
            next_unit = (cursor, unit + 1) if unit + 1 < tile.depth else (ahead, 0)
            for first in range(0, self.unit_steps, _BATCH_STEPS):
                steps = range(first, first + _BATCH_STEPS)
                fragments = [[self._fragment(mma, words, step) for words in loaded] for step in steps]
                if self.reads_ahead and first == self.unit_steps - _STEPS_AHEAD:
                    ready = self._load(ring, *next_unit, me)
                warpgroup.fence()
                for step, rows in zip(steps, fragments, strict=True):
                    x = cute.append_ones(x_tiles[None, None, unit * self.unit_steps + step, cursor.slot], 3)
                    for fragment, row_sums in zip(rows, sums, strict=True):
                        cute.gemm(mma, row_sums, fragment, x, row_sums)
                warpgroup.commit_group()
                warpgroup.wait_group(self.in_flight)
                if unit == 0 and first == _BATCH_STEPS * (self.in_flight - 1):
                    self._release(ring, previous, me)
        return ready

    def _load(self, ring: Ring, cursor: Cursor, unit: int, me: Consumer) -> list:
        """One unit of each row tile. A stage's first unit waits for the stage."""
        if unit == 0:
            ring.await_full(cursor)
        first_row = (4 * me.group + (me.thread >> 5)) * self.tile.row_tiles
        rows = [first_row + row for row in range(self.tile.row_tiles)]
        addresses = [self.feed.unit_address(ring, cursor.slot, row, unit) for row in rows]
        return [self.decoder.load(address, me.thread & 31, shared_base()) for address in addresses]

    def _fragment(self, mma: cute.TiledMma, loaded: Any, step: int) -> cute.Tensor:
        k = geometry.STEP_BYTES * 8 // self.operand.width
        fragment = mma.make_fragment_A(mma.partition_shape_A((64, k)))
        words = cute.recast_tensor(fragment, Int32)
        for index, word in enumerate(self.decoder.fragment(loaded, step)):
            words[index] = word
        return fragment

    def _release(self, ring: Ring, slot: Int32, me: Consumer) -> None:
        Ring.release(ring, slot, when=(slot >= 0) & (me.thread & 31 == 0))
