"""The warps of the `tcgen05` mainloop that take sums out of tensor memory.

`tcgen05.ld.16x256b` yields the fragments that `mma.sync` leaves, so the other mainloops' ways out serve.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_lowbit.formats.encoding import UNIT_ROWS
from cute_lowbit.kernels import dependent, ptx, tensor_memory
from cute_lowbit.kernels.epilogue import Epilogue, Outlet
from cute_lowbit.kernels.gemm import Gemm, Problem
from cute_lowbit.kernels.geometry import WARP, WARPGROUP
from cute_lowbit.kernels.pipeline import Cursor, Schedule
from cute_lowbit.kernels.rounds import Rounds, take_first_way
from cute_lowbit.kernels.tcgen05_geometry import LANES, ROUND_TOKENS
from cute_lowbit.kernels.tensor_memory import Barriers, at_lane

_BARRIER = 1


class _Job(NamedTuple):
    """One thread's view of a finished tile."""

    thread: Int32
    outlet: Outlet
    sums: Int32
    """The accumulator, at the first lane of this thread's warp."""
    corner: tuple[Int32, Int32]
    tokens: Int32
    """How many of the tile's are inside the output."""


def _sync() -> None:
    cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=WARPGROUP)


class TensorMemoryEpilogue:
    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.tile = gemm, gemm.tile
        tokens, split = self.tile.tokens, self.tile.split
        self.epilogue = Epilogue(gemm, WARPGROUP, tokens, LANES, tokens if split > 1 else ROUND_TOKENS, split)
        self.rounds = Rounds.for_each_output(gemm, self.epilogue, ROUND_TOKENS)

    @cute.jit
    def run(
        self,
        problem: Problem,
        schedule: Schedule,
        sums: Barriers,
        outlet: Outlet,
        memory: Int32,
        thread: Int32,
    ) -> None:
        """By the first warpgroup: store each of the block's tiles, or stage its part of one for `merge`."""
        tile = self.tile
        dependent.await_previous()
        cursor = Cursor.start()
        for index in cutlass.range(Schedule.first(self.gemm), schedule.tiles, schedule.workers, unroll=1):
            corner = Schedule.corner(schedule, self.gemm, index)
            self.epilogue.publish(problem, self.epilogue.fetch(problem, thread, *corner), outlet.side, thread)
            if cutlass.const_expr(tile.split == 1):
                _sync()
                fits = [Rounds.suffice(way, problem, outlet.side, thread) for way in self.rounds]
            address = memory + cursor.slot * tile.tokens + at_lane(thread & -WARP)
            job = _Job(thread, outlet, address, corner, self._tokens_inside(problem, corner))
            tensor_memory.await_signal(sums.full, cursor.slot, cursor.phase)
            if cutlass.const_expr(tile.split == 1):
                take_first_way(
                    self.rounds, fits, self._finish_in_registers, self._finish_staged, (problem, job)
                )
            else:
                self._stage_all(job)
            tensor_memory.signal(sums.free, cursor.slot)
            cursor = Cursor.after(cursor, tile.accumulators)

    def merge(self, problem: Problem, schedule: Schedule, outlet: Outlet, thread: Int32) -> None:
        """By every thread of the cluster: add up the staged parts. Each block takes some of the tokens."""
        corner = Schedule.corner(schedule, self.gemm, Schedule.first(self.gemm))
        extent, rank = (self._tokens_inside(problem, corner), problem.n - corner[1]), Schedule.rank(self.gemm)
        parts = [ptx.address_in_block(outlet.staging, block) for block in range(self.tile.split)]
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        # Threads beyond the first warpgroup find no share of the work.
        self.epilogue.drain(problem, parts, "shared::cluster", outlet.side, thread, corner, extent, 0, rank)
        # A block's shared memory has to outlive the others' reads of it.
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    def _tokens_inside(self, problem: Problem, corner: tuple[Int32, Int32]) -> Int32:
        return cutlass.min(problem.m - corner[0], self.tile.tokens)

    def _load_round(self, job: _Job, start: Int32) -> list:
        """As [16 features][8 tokens][4 sums]."""
        fragments = [
            tensor_memory.load_fragments(job.sums + start + at_lane(lane), ROUND_TOKENS, self.gemm.sum_type)
            for lane in range(0, WARP, UNIT_ROWS)
        ]
        tensor_memory.await_loads()
        return fragments

    def _stage_round(self, job: _Job, start: Int32, staging: Int32) -> None:
        self.epilogue.stage(staging + 4 * (job.thread & -WARP), job.thread & 31, self._load_round(job, start))

    @cute.jit
    def _finish_in_registers(self, rounds: cutlass.Constexpr, problem: Problem, job: _Job) -> None:
        patch = rounds.open(problem, job.outlet.side, job.outlet.staging, job.thread, job.corner)
        for start in cutlass.range(0, job.tokens, ROUND_TOKENS, unroll=1):
            index = ptx.quotient(start, ROUND_TOKENS)
            Rounds.finish(rounds, problem, patch, self._load_round(job, start), index, _sync)

    @cute.jit
    def _finish_staged(self, problem: Problem, job: _Job) -> None:
        staging, side = job.outlet
        for start in cutlass.range(0, job.tokens, ROUND_TOKENS, unroll=1):
            self._stage_round(job, start, staging)
            _sync()
            extent = (cutlass.min(job.tokens - start, ROUND_TOKENS), problem.n - job.corner[1])
            self.epilogue.drain(problem, [staging], "shared", side, job.thread, job.corner, extent, start)
            _sync()

    @cute.jit
    def _stage_all(self, job: _Job) -> None:
        """The last MMA is done, so nothing uses the rings that this overwrites."""
        for start in cutlass.range(0, job.tokens, ROUND_TOKENS, unroll=1):
            self._stage_round(job, start, job.outlet.staging + start * self.epilogue.pitch)
