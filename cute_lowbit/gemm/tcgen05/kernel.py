"""The `tcgen05` mainloop, for sm_100a and its relatives.

Each kind of warp has one job, and passes its work to the next through a ring:

    weights by TMA -> [shared] -> decoders -> [tensor memory] -> MMA -> [tensor memory] -> epilogue
                           activations by TMA -> [shared] ------^

Weights don't wait for activations, so they are fetched while the previous kernel still runs.
Blocks are persistent, and store one tile while they multiply the next, or share one tile's K in a cluster.
In a pair, each block decodes its own weights and holds half the tokens, and the even one issues the MMAs.
"""

from dataclasses import replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_lowbit.device import pdl, ptx, tensor_memory
from cute_lowbit.device.barriers import Barriers, barrier_at
from cute_lowbit.device.memory import shared_base
from cute_lowbit.device.tensor_memory import at_lane
from cute_lowbit.gemm.common.epilogue import EpilogueSmem
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.pair_tma import PairTmaProducer
from cute_lowbit.gemm.common.pipeline import Pipeline, PipelineState
from cute_lowbit.gemm.common.smem import STEP_BYTES
from cute_lowbit.gemm.common.tma import Maps, TmaProducer
from cute_lowbit.gemm.fusion import PLAIN, Fusion
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, Encoding, Problem, Schedule
from cute_lowbit.gemm.tcgen05.config import CELL_BYTES, LANES, ROUND_TOKENS, Tcgen05Tile
from cute_lowbit.gemm.tcgen05.epilogue import TensorMemoryEpilogue
from cute_lowbit.runtime.hardware import WARP, WARPGROUP
from descriptors import InstrDescriptor, Tile, make_smem_desc_start_addr

_KINDS = {cutlass.Int8: ("i8", "s8"), cutlass.Float16: ("f16", "f16"), cutlass.BFloat16: ("f16", "bf16")}
_STEP_COLUMNS = STEP_BYTES // CELL_BYTES
_EPILOGUE_WARPS = WARPGROUP // WARP
_START_BARRIER = 2


class Pipelines(NamedTuple):
    weights: Pipeline
    activations: Pipeline
    """The same stages as `weights`, with barriers of its own."""
    operands: Barriers
    """Decoded weights, in the columns after the accumulators."""
    sums: Barriers


class Tcgen05Gemm(Gemm):
    """Warps in order: four for the epilogue, the decoders, the two that load, and the one that multiplies."""

    def __init__(self, encoding: Encoding, tile: Tcgen05Tile, fusion: Fusion = PLAIN) -> None:
        super().__init__(tile.multiplied(encoding), tile, fusion)
        if tile.widens:
            self.sum_type = Int32
        self.tma = (PairTmaProducer if tile.group == 2 else TmaProducer)(self)
        self.epilogue = TensorMemoryEpilogue(self)
        self.slots = tile.operand_slots(encoding)
        self.decode_warps = tile.decoders * WARPGROUP // WARP
        self.signallers, self.issuers = tile.group * self.decode_warps, tile.abreast // tile.group
        self.weight_warp = _EPILOGUE_WARPS + self.decode_warps
        self.x_warp, self.mma_warp = self.weight_warp + 1, self.weight_warp + 2
        self.threads = WARP * (self.mma_warp + 1)

        kind, operand = _KINDS[self.operand]
        self.instruction = InstrDescriptor(
            kind, operand, operand, m=LANES * tile.group, n=ROUND_TOKENS, cta_group=tile.group, a_in_tmem=True
        )
        self.x_tile = Tile(self.operand.width, tile.tokens // tile.group, tile.depth * UNIT_K, "K", "128B")

    def describe(self, problem: Problem) -> tuple[Maps]:
        return (self.tma.describe(problem),)

    @cute.kernel
    def kernel(self, problem: Problem, schedule: Schedule, maps: Maps) -> None:
        thread = Int32(cute.arch.thread_idx()[0])
        warp = Int32(cute.arch.make_warp_uniform(thread >> 5))
        at = self.tile.regions(self.encoding).at(shared_base())
        pipelines, smem = self._pipelines(at), EpilogueSmem(at["staging"], at["scale_buffer"])
        allocation, earlier_laps = at["tensor_memory_address"], at["earlier_laps"]

        self.scheduler.start(problem, schedule)
        self._set_up(pipelines, maps, warp)
        if cutlass.const_expr(self.tile.group == 2):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

        if warp == self.weight_warp:
            self.tma.produce(Int32(0), problem, schedule, pipelines.weights, maps)
        elif warp == self.x_warp:
            self.tma.produce(Int32(1), problem, schedule, pipelines.activations, maps)
        else:
            memory = self._start(problem, allocation, warp, thread)
            if warp < _EPILOGUE_WARPS:
                self.epilogue.run(problem, schedule, pipelines.sums, smem, memory, thread, earlier_laps)
            elif warp < self.weight_warp:
                self._decode(problem, schedule, pipelines, memory, warp - _EPILOGUE_WARPS, thread & 31)
            elif self._leads():
                self._multiply(problem, schedule, pipelines, memory)
        if cutlass.const_expr(self.tile.split_k > 1):
            # Tensor memory is free by now, so no block holds any while it waits for the others.
            self.epilogue.merge(problem, schedule, smem, thread)
        elif cutlass.const_expr(self.tile.group == 2):
            # A pair frees together, and no block may leave while another can still signal it.
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
            if warp == self.mma_warp:
                tensor_memory.fence_after_barrier()
                tensor_memory.free(ptx.load("shared", allocation)[0], self.tile.columns(self.encoding), 2)

    def _leads(self) -> Boolean:
        return self.scheduler.rank() & 1 == 0 if self.tile.group == 2 else Boolean(True)

    def _pipelines(self, at: dict[str, Int32]) -> Pipelines:
        tile = self.tile
        return Pipelines(
            Pipeline.at(at["x"], at["weights"], at["weight_barriers"], tile.stages),
            Pipeline.at(at["x"], at["weights"], at["x_barriers"], tile.stages),
            Barriers.at(at["operand_barriers"], self.slots),
            Barriers.at(at["sum_barriers"], tile.accumulators),
        )

    @cute.jit
    def _set_up(self, pipelines: Pipelines, maps: Maps, warp: Int32) -> None:
        if warp == self.weight_warp:
            self.tma.set_up(pipelines.weights, (maps.weights,), fillers=1, releases=self.decode_warps)
        elif warp == self.x_warp:
            self.tma.set_up(pipelines.activations, (maps.x, maps.x_strips), fillers=1, releases=self.issuers)
        elif warp == self.mma_warp:
            with cute.arch.elect_one():
                Barriers.set_up(pipelines.operands, self.slots, fillers=self.signallers, emptiers=1)
                self._set_up_sums(pipelines.sums)
            cute.arch.mbarrier_init_fence()

    def _set_up_sums(self, sums: Barriers) -> None:
        sums.set_up(self.tile.accumulators, fillers=1, emptiers=self.tile.group * WARPGROUP)

    @cute.jit
    def _start(self, problem: Problem, allocation: Int32, warp: Int32, thread: Int32) -> Int32:
        """By all but the loaders. Gives the address of tensor memory, once the previous kernel has ended."""
        if warp == self.mma_warp:
            tensor_memory.allocate(allocation, self.tile.columns(self.encoding), self.tile.group)
        elif cutlass.const_expr(self.encoding.table_bytes > 0):  # noqa: SIM102
            if warp >= _EPILOGUE_WARPS:
                if problem.weights_static == 0:
                    pdl.wait()
                self.decoder.fill_table(
                    shared_base(), problem.table, thread - WARPGROUP, WARP * self.decode_warps
                )
        cute.arch.barrier(barrier_id=_START_BARRIER, number_of_threads=self.threads - 2 * WARP)
        return ptx.load("shared", allocation)[0]

    def _operand_address(self, memory: Int32, slot: Int32) -> Int32:
        tile = self.tile
        return memory + tile.accumulators * tile.tokens + slot * tile.operand_columns(self.encoding)

    @cute.jit
    def _decode(
        self,
        problem: Problem,
        schedule: Schedule,
        pipelines: Pipelines,
        memory: Int32,
        warp: Int32,
        lane: Int32,
    ) -> None:
        """A warp decodes one of the two row tiles that it can reach. Pairs of warpgroups share the units."""
        row_tile = 2 * (warp & 3) + (warp >> 2 & 1)
        first_unit = warp >> 3 if self.tile.decoders > 2 else Int32(0)
        stage, operand = PipelineState.start(), PipelineState.start()
        for turn in cutlass.range(self.scheduler.turns(problem, schedule), unroll=1):
            work = self.scheduler.work(problem, schedule, turn)
            for _stage in cutlass.range(work.first_stage, work.end_stage, unroll=1):
                self._decode_stage(pipelines, memory, stage, operand, row_tile, first_unit, lane)
                stage, operand = (
                    PipelineState.after(stage, self.tile.stages),
                    PipelineState.after(operand, self.slots),
                )

    def _decode_stage(
        self,
        pipelines: Pipelines,
        memory: Int32,
        stage: PipelineState,
        operand: PipelineState,
        row_tile: Int32,
        first_unit: Int32,
        lane: Int32,
    ) -> None:
        units = [first_unit + skipped for skipped in range(0, self.tile.depth, self.tile.decoders // 2)]
        pipelines.weights.await_full(stage)
        addresses = [self.tma.unit_address(pipelines.weights, stage.slot, row_tile, unit) for unit in units]
        loaded = [self.decoder.load(address, lane, shared_base()) for address in addresses]
        decoded = [[self.decoder.fragment(each, step) for step in range(self.unit_steps)] for each in loaded]

        # Only the stores need a slot, so decoding can overlap the MMAs that still read it.
        tensor_memory.await_signal(pipelines.operands.free, operand.slot, operand.phase ^ 1)
        rows = self._operand_address(memory, operand.slot) + at_lane(UNIT_ROWS * row_tile)
        for unit, fragments in zip(units, decoded, strict=True):
            tensor_memory.store_fragments(rows + unit * (self.unit_steps * _STEP_COLUMNS), fragments)
        tensor_memory.await_stores()
        tensor_memory.signal(pipelines.operands.full, operand.slot, lane, self.epilogue.leader())
        pipelines.weights.release(stage.slot, when=lane == 0)

    @cute.jit
    def _multiply(self, problem: Problem, schedule: Schedule, pipelines: Pipelines, memory: Int32) -> None:
        tile = self.tile
        stage = operand = sums = last = PipelineState.start()
        for turn in cutlass.range(self.scheduler.turns(problem, schedule), unroll=1):
            work = self.scheduler.work(problem, schedule, turn)
            shape = self._instruction_for(work.end_token - work.token)
            if cutlass.const_expr(tile.lap > 0):
                for first in cutlass.range(work.first_stage, work.end_stage, tile.lap, unroll=1):
                    count = cutlass.min(work.end_stage - first, tile.lap)
                    stage, operand = self._accumulate(pipelines, memory, stage, operand, sums, shape, count)
                    last, sums = sums, PipelineState.after(sums, tile.accumulators)
            else:
                count = work.end_stage - work.first_stage
                stage, operand = self._accumulate(pipelines, memory, stage, operand, sums, shape, count)
                last, sums = sums, PipelineState.after(sums, tile.accumulators)
        if cutlass.const_expr(tile.group == 1):
            tensor_memory.await_signal(pipelines.sums.free, last.slot, last.phase)
            tensor_memory.free(memory, tile.columns(self.encoding))

    @cute.jit
    def _accumulate(
        self,
        pipelines: Pipelines,
        memory: Int32,
        stage: PipelineState,
        operand: PipelineState,
        sums: PipelineState,
        shape: Int32,
        count: Int32,
    ) -> tuple[PipelineState, PipelineState]:
        """Fill one accumulator from `count` stages."""
        pair, _ = self._listeners()
        if cutlass.const_expr(self.tile.split_k == 1):
            # The fence after the first stage's waits serves this one too.
            cute.arch.mbarrier_wait(barrier_at(pipelines.sums.free, sums.slot), sums.phase ^ 1)
        for k in cutlass.range(count, unroll=1):
            stage, operand = self._issue(pipelines, memory, stage, operand, sums, shape, k > 0)
        with cute.arch.elect_one():
            tensor_memory.signal_after_mmas(pipelines.sums.full, sums.slot, pair)
        return stage, operand

    @cute.jit
    def _issue(
        self,
        pipelines: Pipelines,
        memory: Int32,
        stage: PipelineState,
        operand: PipelineState,
        sums: PipelineState,
        shape: Int32,
        add: Boolean,
    ) -> tuple[PipelineState, PipelineState]:
        """Start one stage's MMAs, and move on in both rings."""
        pair, cluster = self._listeners()
        Pipeline.await_full(pipelines.activations, stage)
        tensor_memory.await_signal(pipelines.operands.full, operand.slot, operand.phase)
        with cute.arch.elect_one():
            a = self._operand_address(memory, operand.slot)
            x = pipelines.activations.x + stage.slot * self.tma.x_bytes
            self._multiply_stage(memory + sums.slot * self.tile.tokens, a, x, shape, add)
            tensor_memory.signal_after_mmas(pipelines.operands.free, operand.slot, pair)
            tensor_memory.signal_after_mmas(pipelines.activations.free, stage.slot, cluster)
        return PipelineState.after(stage, self.tile.stages), PipelineState.after(operand, self.slots)

    def _listeners(self) -> tuple[Int32 | None, int | None]:
        """Masks of the blocks that this one multiplies for, and of those that fetch its activations."""
        if self.tile.group == 1:
            return None, None
        return Int32(0b11) << self.scheduler.rank(), 2**self.tile.abreast - 1

    def _instruction_for(self, tokens: Int32) -> Int32:
        """An MMA takes time in proportion to its tokens, so a ragged tile asks for no idle rounds."""
        one_round, two_rounds = self.instruction, replace(self.instruction, n=2 * ROUND_TOKENS)
        further_rounds = ptx.quotient(tokens - 1, ROUND_TOKENS)
        return one_round.encode() + further_rounds * (two_rounds.encode() - one_round.encode())

    def _multiply_stage(self, sums: Int32, a: Int32, x: Int32, shape: Int32, add: Boolean) -> None:
        high, low = divmod(self.x_tile.descriptor().encode(), 2**32)
        start = low + make_smem_desc_start_addr(x)
        for step, offset in enumerate(self.x_tile.k_steps):
            b, adds = (start + offset, ptx.bits(high)), add if step == 0 else Boolean(True)
            tensor_memory.multiply(self.instruction.opcode, sums, a + step * _STEP_COLUMNS, b, shape, adds)
