"""The `wgmma` mainloop, for sm_90a.

Two producer warps fill a ring of stages by TMA, one with packed weights and one with activations,
so that weights can arrive before the previous kernel has ended. Consumer warpgroups decode into
registers while their last MMAs still run. Blocks are persistent, or share one tile's K in a cluster.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from cute_lowbit.device import pdl, ptx
from cute_lowbit.device.memory import shared_base
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.pipeline import Pipeline, PipelineState
from cute_lowbit.gemm.common.scheduler import Work
from cute_lowbit.gemm.common.smem import STEP_BYTES
from cute_lowbit.gemm.common.split_k import PartialSums, SplitK
from cute_lowbit.gemm.common.tma import Maps, TmaProducer
from cute_lowbit.gemm.common.warpgroup_epilogue import Consumer, WarpgroupEpilogue
from cute_lowbit.gemm.fusion import PLAIN, Fusion
from cute_lowbit.gemm.spec import Encoding, Problem, Schedule
from cute_lowbit.gemm.wgmma.config import GATE_REGISTERS, PRODUCER_REGISTERS, WgmmaTile
from cute_lowbit.gemm.wgmma.transform_kernel import hadamard_signs, stage_sums
from cute_lowbit.runtime.hardware import REGISTER_FILE, WARP, WARPGROUP

_CONSUMERS_BARRIER, _LEAD_BARRIER = 8, 9
_BATCH_STEPS, _STEPS_AHEAD = 2, 4


class WgmmaGemm(Gemm):
    def __init__(self, encoding: Encoding, tile: WgmmaTile, fusion: Fusion = PLAIN) -> None:
        super().__init__(encoding, tile, fusion)
        self.tma = TmaProducer(self)
        self.epilogue = WarpgroupEpilogue(self)
        self.split_k = SplitK(self)
        self.consumer_threads = WARPGROUP * tile.warpgroups
        self.reads_ahead, self.in_flight = tile.reads_ahead(encoding), tile.batches_in_flight(encoding)
        # Large accumulators need the producers' registers, which only a whole warpgroup can give up.
        even_share = REGISTER_FILE // (self.consumer_threads + WARPGROUP)
        # Experts' tiles take a gate without spilling as they are.
        is_tight = fusion.gate is not None and fusion.scheduler is None
        needed = tile.registers_needed(encoding) + GATE_REGISTERS * is_tight
        self.moves_registers = tile.warpgroups > 1 and needed > even_share - 24
        self.consumer_registers = tile.most_registers()
        self.threads = self.consumer_threads + (WARPGROUP if self.moves_registers else 2 * WARP)

    def describe(self, problem: Problem) -> tuple[Maps, cute.TiledMma]:
        types, majors = [self.operand] * 2, [OperandMajorMode.K] * 2
        shape, source = (64, self.tile.tokens), warpgroup.OperandSource.RMEM
        mma = hopper_helpers.make_trivial_tiled_mma(*types, *majors, self.sum_type, (1, 1, 1), shape, source)
        return self.tma.describe(problem), mma

    @cute.kernel
    def kernel(self, problem: Problem, schedule: Schedule, maps: Maps, mma: cute.TiledMma) -> None:
        tile = self.tile
        thread = Int32(cute.arch.thread_idx()[0])
        warp = Int32(cute.arch.make_warp_uniform(thread >> 5))
        pipeline, partial_sums, me = self._divide_shared_memory(thread, warp >> 2)

        self.scheduler.start(problem, schedule)
        pdl.launch_dependents()
        if warp == 0:
            self.tma.set_up(pipeline, maps, fillers=2, releases=4 * tile.warpgroups)
        if cutlass.const_expr(tile.split_k > 1):
            self.split_k.set_up(partial_sums, thread)
        cute.arch.sync_threads()
        if cutlass.const_expr(tile.split_k > 1):
            self.split_k.open(partial_sums, thread)

        if warp >= 4 * tile.warpgroups:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            self.tma.produce(warp - 4 * tile.warpgroups, problem, schedule, pipeline, maps)
        else:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_increase(self.consumer_registers)
            self._consume(problem, schedule, pipeline, partial_sums, mma, me)

    def _divide_shared_memory(self, thread: Int32, group: Int32) -> tuple[Pipeline, PartialSums, Consumer]:
        tile = self.tile
        # Or the assembler would work the base out anew, slowly, at every stage.
        at = tile.regions(self.encoding).at(Int32(cute.arch.make_warp_uniform(shared_base())))
        pipeline = Pipeline.at(at["x"], at["weights"], at["barriers"], tile.stages)
        partial_sums = PartialSums(at["partial_sums"], at["split_k_barrier"])
        return pipeline, partial_sums, self.epilogue.consumer(at, thread, group)

    @cute.jit
    def _consume(
        self,
        problem: Problem,
        schedule: Schedule,
        pipeline: Pipeline,
        partial_sums: PartialSums,
        mma: cute.TiledMma,
        me: Consumer,
    ) -> None:
        tile, epilogue = self.tile, self.epilogue
        if problem.weights_static == 0:
            pdl.wait()
        work = self.scheduler.work(problem, schedule, 0)
        corner, at_first = epilogue.corner(work, me), self.scheduler.within(problem, work)
        features = epilogue.fetch_features(at_first, me.thread, corner[1])
        thread = me.group * WARPGROUP + me.thread
        if cutlass.const_expr(self.encoding.table_bytes > 0):
            self.decoder.fill_table(shared_base(), problem.table, thread, self.consumer_threads)
            self._sync_consumers()
        pdl.wait()
        fetched = (epilogue.fetch_tokens(at_first, me.thread, corner[0]), features)

        state = PipelineState.start()
        if cutlass.const_expr(tile.split_k > 1):
            fits = epilogue.prepare(problem, fetched, me)
            [sums], _ = self._multiply(work, None, pipeline, state, mma, me)
            share = self.split_k.add_up(partial_sums, thread, sums)
            end = cutlass.min(work.end_token, corner[0] + self.split_k.own_tokens())
            epilogue.finish(problem._replace(m=end), fits, [share], corner, me)
        else:
            turns = self.scheduler.turns(problem, schedule)
            for turn in cutlass.range(turns, unroll=1):
                fits = self.epilogue.prepare(problem, fetched, me)
                work = self.scheduler.work(problem, schedule, turn)
                # Ahead of the MMAs, so that nothing comes between them and their results' way out.
                if turn + 1 < turns:
                    following = self.scheduler.work(problem, schedule, turn + 1)
                    fetched = self.epilogue.fetch_for(problem, following, me)
                signal = self._stagger(schedule, work, turn, me)
                rows, state = self._multiply(work, signal, pipeline, state, mma, me)
                self.epilogue.finish_piece(problem, schedule, work, fits, rows, me)

    def _stagger(self, schedule: Schedule, work: Work, turn: Int32, me: Consumer) -> Int32 | None:
        """At first, half of the warpgroups wait here until the others have passed the stage returned.

        The lead lasts, so each half has the tensor cores to itself while the other stores its results.
        """
        if self.tile.warpgroups == 1:
            return None
        starts, leads = (turn == 0) & (schedule.lead > 0), me.group < self.tile.warpgroups // 2
        ptx.emit(f"bar.sync {_LEAD_BARRIER}, {self.consumer_threads}", [], when=starts & ~leads)
        stage = cutlass.min(work.first_stage + schedule.lead, work.end_stage) - 1
        return Int32(cutlass.select_(starts & leads, stage, -1))

    @cute.jit
    def _multiply(
        self,
        work: Work,
        signal: Any,
        pipeline: Pipeline,
        state: PipelineState,
        mma: cute.TiledMma,
        me: Consumer,
    ) -> tuple:
        """A tile's sums, as [16 features][8 tokens][4 sums], and the cursor after it."""
        tile = self.tile
        shape = mma.partition_shape_C((64, tile.tokens))
        sums = [cute.make_rmem_tensor(shape, self.sum_type) for _ in range(tile.row_tiles)]
        for row in cutlass.range_constexpr(len(sums)):
            sums[row].fill(0)
        mma.set(warpgroup.Field.ACCUMULATE, True)
        x_tiles = mma.make_fragment_B(mma.get_slice(0).partition_B(self.tma.x_stages(pipeline)))
        previous, ready = Int32(-1), []
        if cutlass.const_expr(self.reads_ahead):
            ready = self._load(pipeline, state, 0, me)
        for stage in cutlass.range(work.first_stage, work.end_stage, unroll=1):
            following = PipelineState.after(state, self.tile.stages)
            # The last stage reads itself again, rather than wait for one that may never come.
            ahead = PipelineState.unless(following, stage + 1 == work.end_stage, state)
            ready = self._multiply_stage(sums, x_tiles, pipeline, (previous, state, ahead), ready, mma, me)
            if cutlass.const_expr(signal is not None):
                ptx.emit(f"bar.arrive {_LEAD_BARRIER}, {self.consumer_threads}", [], when=stage == signal)
            previous, state = state.slot, following
        warpgroup.wait_group(0)
        if cutlass.const_expr(self.fusion.transforms):
            self._transform(sums[0], x_tiles, pipeline, previous, mma, me)
        self._release(pipeline, previous, me)
        return [_by_tokens(row) for row in sums], state

    def _transform(
        self,
        sums: cute.Tensor,
        x_tiles: Any,
        pipeline: Pipeline,
        slot: Int32,
        mma: cute.TiledMma,
        me: Consumer,
    ) -> None:
        self._sync_consumers()  # The other warpgroup may still be reading the stage.
        stage = pipeline.x + slot * self.tma.x_bytes
        stage_sums(self.operand, _by_tokens(sums), stage, me.group, me.thread)
        sums.fill(0)
        steps = range(self.unit_steps)
        signs = [
            self._fragment(mma, hadamard_signs(self.operand, me.group, me.thread, step)) for step in steps
        ]
        self._sync_consumers()
        warpgroup.fence()
        for step, fragment in enumerate(signs):
            cute.gemm(mma, sums, fragment, cute.append_ones(x_tiles[None, None, step, slot], 3), sums)
        warpgroup.commit_group()
        warpgroup.wait_group(0)

    def _multiply_stage(
        self,
        sums: list,
        x_tiles: Any,
        pipeline: Pipeline,
        stages: tuple[Int32, PipelineState, PipelineState],
        ready: list,
        mma: cute.TiledMma,
        me: Consumer,
    ) -> list:
        """Issue a stage in batches, decoding each while those before it are still being multiplied.

        A tile that reads ahead is given its first unit `ready`, and returns that of the next stage.
        """
        tile, (previous, state, ahead) = self.tile, stages
        for unit in range(tile.depth):
            loaded = ready or self._load(pipeline, state, unit, me)
            next_unit = (state, unit + 1) if unit + 1 < tile.depth else (ahead, 0)
            for first in range(0, self.unit_steps, _BATCH_STEPS):
                steps = range(first, first + _BATCH_STEPS)
                fragments = [
                    [self._fragment(mma, self.decoder.fragment(words, step)) for words in loaded]
                    for step in steps
                ]
                if self.reads_ahead and first == self.unit_steps - _STEPS_AHEAD:
                    ready = self._load(pipeline, *next_unit, me)
                warpgroup.fence()
                for step, rows in zip(steps, fragments, strict=True):
                    x = cute.append_ones(x_tiles[None, None, unit * self.unit_steps + step, state.slot], 3)
                    for fragment, row_sums in zip(rows, sums, strict=True):
                        cute.gemm(mma, row_sums, fragment, x, row_sums)
                warpgroup.commit_group()
                warpgroup.wait_group(self.in_flight)
                if unit == 0 and first == _BATCH_STEPS * (self.in_flight - 1):
                    self._release(pipeline, previous, me)
        return ready

    def _load(self, pipeline: Pipeline, state: PipelineState, unit: int, me: Consumer) -> list:
        """One unit of each row tile. A stage's first unit waits for the stage."""
        if unit == 0:
            pipeline.await_full(state)
        first_row = (4 * me.group + (me.thread >> 5)) * self.tile.row_tiles
        rows = [first_row + row for row in range(self.tile.row_tiles)]
        addresses = [self.tma.unit_address(pipeline, state.slot, row, unit) for row in rows]
        return [self.decoder.load(address, me.thread & 31, shared_base()) for address in addresses]

    def _fragment(self, mma: cute.TiledMma, decoded: list[Int32]) -> cute.Tensor:
        k = STEP_BYTES * 8 // self.operand.width
        fragment = mma.make_fragment_A(mma.partition_shape_A((64, k)))
        words = cute.recast_tensor(fragment, Int32)
        for index, word in enumerate(decoded):
            words[index] = word
        return fragment

    def _release(self, pipeline: Pipeline, slot: Int32, me: Consumer) -> None:
        Pipeline.release(pipeline, slot, when=(slot >= 0) & (me.thread & 31 == 0))

    def _sync_consumers(self) -> None:
        cute.arch.barrier(barrier_id=_CONSUMERS_BARRIER, number_of_threads=self.consumer_threads)


def _by_tokens(sums: cute.Tensor) -> list[list[Any]]:
    """[8 tokens][4 sums]"""
    return [[sums[start + i] for i in range(4)] for start in range(0, cute.size(sums), 4)]
