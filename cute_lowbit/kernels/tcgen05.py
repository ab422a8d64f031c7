"""The `tcgen05` mainloop, for sm_100a and its relatives.

Each kind of warp has one job, and passes its work to the next through a ring:

    weights by TMA -> [shared] -> decoders -> [tensor memory] -> MMA -> [tensor memory] -> epilogue
                           activations by TMA -> [shared] ------^

Nothing on the weights' path waits for activations, so it runs while the previous kernel still does.
Blocks are persistent, and store one tile while they multiply the next, or share one tile's K in a cluster.
"""

from dataclasses import replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32

from cute_lowbit.formats.encoding import UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.kernels import dependent, geometry, ptx, tensor_memory
from cute_lowbit.kernels.epilogue import Outlet
from cute_lowbit.kernels.feed import Maps, TmaFeed
from cute_lowbit.kernels.gemm import Gemm, Placement, Problem, shared_base
from cute_lowbit.kernels.geometry import STEP_BYTES, WARP, WARPGROUP
from cute_lowbit.kernels.pipeline import Cursor, Ring, Schedule, barrier_at
from cute_lowbit.kernels.tcgen05_epilogue import TensorMemoryEpilogue
from cute_lowbit.kernels.tcgen05_geometry import (
    BARRIER_PAIR_BYTES,
    CELL_BYTES,
    LANES,
    ROUND_TOKENS,
    Tcgen05Tile,
)
from cute_lowbit.kernels.tensor_memory import Barriers, at_lane
from descriptors import InstrDescriptor, Tile, make_smem_desc_start_addr

_KINDS = {cutlass.Int8: ("i8", "s8"), cutlass.Float16: ("f16", "f16"), cutlass.BFloat16: ("f16", "bf16")}
_STEP_COLUMNS = STEP_BYTES // CELL_BYTES
_EPILOGUE_WARPS = WARPGROUP // WARP
_TABLE_BARRIER = 2


class _Rings(NamedTuple):
    weights: Ring
    activations: Ring
    """The same stages as `weights`, with barriers of its own."""
    operands: Barriers
    """Decoded weights, in the columns after the accumulators."""
    sums: Barriers


class Tcgen05Gemm(Gemm):
    """Warps in order: four for the epilogue, the decoders, the two that load, and the one that multiplies."""

    def __init__(self, encoding: Encoding, tile: Tcgen05Tile) -> None:
        super().__init__(encoding, tile)
        self.feed = TmaFeed(self)
        self.epilogue = TensorMemoryEpilogue(self)
        self.slots = tile.operand_slots(encoding)
        self.decode_warps = tile.decoders * WARPGROUP // WARP
        self.weight_warp = _EPILOGUE_WARPS + self.decode_warps
        self.x_warp, self.mma_warp = self.weight_warp + 1, self.weight_warp + 2

        kind, operand = _KINDS[self.operand]
        self.instruction = InstrDescriptor(kind, operand, operand, m=LANES, n=ROUND_TOKENS, a_in_tmem=True)
        self.x_tile = Tile(self.operand.width, tile.tokens, tile.depth * UNIT_K, "K", "128B")

    @cute.jit
    def launch(self, problem: Problem, placement: Placement, stream: CUstream) -> None:
        tile = self.tile
        schedule = Schedule.over(self, problem, placement.sm_count)
        self.kernel(problem, schedule, self.feed.describe(problem)).launch(
            grid=[schedule.workers * tile.split],
            block=[WARP * (self.mma_warp + 1)],
            cluster=[tile.split, 1, 1] if tile.split > 1 else None,
            smem=tile.shared_bytes(self.encoding),
            stream=stream,
            min_blocks_per_mp=tile.blocks_per_sm(self.encoding),
            **dependent.launch_options(placement.dependent_launch),
        )

    @cute.kernel
    def kernel(self, problem: Problem, schedule: Schedule, maps: Maps) -> None:
        thread = Int32(cute.arch.thread_idx()[0])
        warp = Int32(cute.arch.make_warp_uniform(thread >> 5))
        rings, outlet, allocation = self._divide_shared_memory()
        # A step of unknown sign would have every loop over tiles compiled for both directions.
        schedule = schedule._replace(workers=cutlass.max(schedule.workers, 1))

        if warp == self.weight_warp:
            self.feed.set_up(rings.weights, (maps.weights,), fillers=1, releases=self.decode_warps)
        elif warp == self.x_warp:
            self.feed.set_up(rings.activations, (maps.x, maps.x_strips), fillers=1, releases=1)
        elif warp == self.mma_warp:
            self._set_up_tensor_memory(rings, allocation)
        cute.arch.sync_threads()
        # No sooner: the next kernel could take the tensor memory, and keep it while it waits for this one.
        dependent.admit_next()
        [memory] = ptx.load("shared", allocation)

        if warp < _EPILOGUE_WARPS:
            self.epilogue.run(problem, schedule, rings.sums, outlet, memory, thread)
        elif warp < self.weight_warp:
            self._decode(problem, schedule, rings, memory, warp - _EPILOGUE_WARPS, thread & 31)
        elif warp == self.weight_warp:
            self.feed.produce(Int32(0), problem, schedule, rings.weights, maps)
        elif warp == self.x_warp:
            self.feed.produce(Int32(1), problem, schedule, rings.activations, maps)
        else:
            self._multiply(problem, schedule, rings, memory)
        if cutlass.const_expr(self.tile.split > 1):
            # Tensor memory is free by now, so no block holds any while it waits for the others.
            self.epilogue.merge(problem, schedule, outlet, thread)

    def _divide_shared_memory(self) -> tuple[_Rings, Outlet, Int32]:
        """The decoder's table comes first, and the word that `allocate` writes comes last."""
        tile = self.tile
        work = shared_base() + self.encoding.table_bytes
        side = work + tile.work_bytes(self.encoding)
        starts = [side + geometry.side_bytes(tile.tokens, LANES)]
        for slots in (tile.stages, tile.stages, self.slots, tile.accumulators):
            starts.append(starts[-1] + BARRIER_PAIR_BYTES * slots)
        weights, x, operands, sums, allocation = starts
        rings = _Rings(
            Ring.at(self, work, weights),
            Ring.at(self, work, x),
            Barriers.at(operands, self.slots),
            Barriers.at(sums, tile.accumulators),
        )
        return rings, Outlet(side - tile.staging_bytes(), side), allocation

    @cute.jit
    def _set_up_tensor_memory(self, rings: _Rings, allocation: Int32) -> None:
        with cute.arch.elect_one():
            Barriers.set_up(rings.operands, self.slots, fillers=self.decode_warps, emptiers=1)
            Barriers.set_up(rings.sums, self.tile.accumulators, fillers=1, emptiers=WARPGROUP)
        cute.arch.mbarrier_init_fence()
        tensor_memory.allocate(allocation, self.tile.columns(self.encoding))

    def _operand_address(self, memory: Int32, slot: Int32) -> Int32:
        tile = self.tile
        return memory + tile.accumulators * tile.tokens + slot * tile.operand_columns(self.encoding)

    @cute.jit
    def _decode(
        self, problem: Problem, schedule: Schedule, rings: _Rings, memory: Int32, warp: Int32, lane: Int32
    ) -> None:
        """A warp decodes one of the two row tiles that it can reach. Pairs of warpgroups share the units."""
        if cutlass.const_expr(self.encoding.table_bytes > 0):
            self._fill_table(problem, warp * WARP + lane)
        row_tile, first_unit = 2 * (warp & 3) + (warp >> 2 & 1), warp >> 3
        stage, operand = Cursor.start(), Cursor.start()
        for _tile in cutlass.range(Schedule.first(self), schedule.tiles, schedule.workers, unroll=1):
            first, last = Schedule.k_range(schedule, self)
            for _stage in cutlass.range(first, last, unroll=1):
                self._decode_stage(rings, memory, stage, operand, row_tile, first_unit, lane)
                stage, operand = Cursor.after(stage, self.tile.stages), Cursor.after(operand, self.slots)

    @cute.jit
    def _fill_table(self, problem: Problem, thread: Int32) -> None:
        if problem.settled == 0:
            dependent.await_previous()
        self.decoder.fill_table(shared_base(), problem.table, thread, WARP * self.decode_warps)
        cute.arch.barrier(barrier_id=_TABLE_BARRIER, number_of_threads=WARP * self.decode_warps)

    def _decode_stage(
        self,
        rings: _Rings,
        memory: Int32,
        stage: Cursor,
        operand: Cursor,
        row_tile: Int32,
        first_unit: Int32,
        lane: Int32,
    ) -> None:
        units = [first_unit + skipped for skipped in range(0, self.tile.depth, self.tile.decoders // 2)]
        rings.weights.await_full(stage)
        addresses = [self.feed.unit_address(rings.weights, stage.slot, row_tile, unit) for unit in units]
        loaded = [self.decoder.load(address, lane, shared_base()) for address in addresses]
        decoded = [[self.decoder.fragment(each, step) for step in range(self.unit_steps)] for each in loaded]

        # Only the stores need a slot, so decoding can overlap the MMAs that still read it.
        tensor_memory.await_signal(rings.operands.free, operand.slot, operand.phase ^ 1)
        rows = self._operand_address(memory, operand.slot) + at_lane(UNIT_ROWS * row_tile)
        for unit, fragments in zip(units, decoded, strict=True):
            tensor_memory.store_fragments(rows + unit * (self.unit_steps * _STEP_COLUMNS), fragments)
        tensor_memory.await_stores()
        tensor_memory.signal(rings.operands.full, operand.slot, lane)
        rings.weights.release(stage.slot, when=lane == 0)

    @cute.jit
    def _multiply(self, problem: Problem, schedule: Schedule, rings: _Rings, memory: Int32) -> None:
        tile = self.tile
        first, end = Schedule.k_range(schedule, self)
        stage, operand, sums, last = Cursor.start(), Cursor.start(), Cursor.start(), Cursor.start()
        for index in cutlass.range(Schedule.first(self), schedule.tiles, schedule.workers, unroll=1):
            shape = self._instruction_for(problem.m - Schedule.corner(schedule, self, index)[0])
            if cutlass.const_expr(tile.split == 1):
                # The fence after the first stage's waits serves this one too.
                cute.arch.mbarrier_wait(barrier_at(rings.sums.free, sums.slot), sums.phase ^ 1)
            for k in cutlass.range(first, end, unroll=1):
                Ring.await_full(rings.activations, stage)
                tensor_memory.await_signal(rings.operands.full, operand.slot, operand.phase)
                with cute.arch.elect_one():
                    a = self._operand_address(memory, operand.slot)
                    x = rings.activations.x + stage.slot * self.feed.x_bytes
                    self._multiply_stage(memory + sums.slot * tile.tokens, a, x, shape, add=k > first)
                    tensor_memory.signal_after_mmas(rings.operands.free, operand.slot)
                    tensor_memory.signal_after_mmas(rings.activations.free, stage.slot)
                stage, operand = Cursor.after(stage, tile.stages), Cursor.after(operand, self.slots)
            with cute.arch.elect_one():
                tensor_memory.signal_after_mmas(rings.sums.full, sums.slot)
            last, sums = sums, Cursor.after(sums, tile.accumulators)
        tensor_memory.await_signal(rings.sums.free, last.slot, last.phase)
        tensor_memory.free(memory, tile.columns(self.encoding))

    def _instruction_for(self, tokens_left: Int32) -> Int32:
        """An MMA takes time in proportion to its tokens, so a ragged tile asks for no idle rounds."""
        one_round, two_rounds = self.instruction, replace(self.instruction, n=2 * ROUND_TOKENS)
        further_rounds = ptx.quotient(cutlass.min(tokens_left, self.tile.tokens) - 1, ROUND_TOKENS)
        return one_round.encode() + further_rounds * (two_rounds.encode() - one_round.encode())

    def _multiply_stage(self, sums: Int32, a: Int32, x: Int32, shape: Int32, add: Boolean) -> None:
        high, low = divmod(self.x_tile.descriptor().encode(), 2**32)
        start = low + make_smem_desc_start_addr(x)
        for step, offset in enumerate(self.x_tile.k_steps):
            b, adds = (start + offset, ptx.bits(high)), add if step == 0 else Boolean(True)
            tensor_memory.multiply(self.instruction.opcode, sums, a + step * _STEP_COLUMNS, b, shape, adds)
