"""The warps of the `tcgen05` mainloop that take sums out of tensor memory.

`tcgen05.ld.16x256b` yields the fragments that `mma.sync` leaves, so the other mainloops' epilogues serve.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import add
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cute_lowbit.device import ptx, tensor_memory
from cute_lowbit.device.barriers import Barriers
from cute_lowbit.device.tensor_memory import at_lane
from cute_lowbit.gemm.common.epilogue import Epilogue, EpilogueSmem
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.pipeline import PipelineState
from cute_lowbit.gemm.common.register_epilogue import RegisterEpilogue, take_first_fit
from cute_lowbit.gemm.common.stream_k import Meeting, StreamK
from cute_lowbit.gemm.spec import UNIT_ROWS, Problem, Schedule
from cute_lowbit.gemm.tcgen05.config import CELL_BYTES, LANES, ROUND_TOKENS
from cute_lowbit.runtime.hardware import WARP, WARPGROUP

_BARRIER = 1
_FRAGMENT_BYTES = 16


class _Job(NamedTuple):
    """One thread's view of a finished tile."""

    thread: Int32
    smem: EpilogueSmem
    sums: Int32
    """The accumulator, at the first lane of this thread's warp."""
    corner: tuple[Int32, Int32]
    tokens: Int32
    """How many of the tile's are inside the output."""
    is_cut: Boolean
    meeting: Meeting
    earlier_laps: Int32
    """Where this thread keeps their sums in shared memory."""
    has_lapped: Boolean


def _next_lap(job: _Job, sums: Int32) -> _Job:
    return job._replace(sums=sums, has_lapped=Boolean(True))


def _sync() -> None:
    cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=WARPGROUP)


class TensorMemoryEpilogue:
    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.tile, self.scheduler = gemm, gemm.tile, gemm.scheduler
        self.stream_k = StreamK(gemm, self.scheduler.abreast, batches=self.tile.blocks_per_sm(gemm.encoding))
        tokens, split = self.tile.tokens, self.tile.split_k
        round_tokens, transforms = tokens if split > 1 else ROUND_TOKENS, gemm.fusion.transforms
        self.epilogue = Epilogue(gemm, WARPGROUP, tokens, LANES, round_tokens, split, transforms)
        self.in_registers = (
            [] if transforms else RegisterEpilogue.for_each_output(gemm, self.epilogue, ROUND_TOKENS)
        )

    @cute.jit
    def run(
        self,
        problem: Problem,
        schedule: Schedule,
        sums: Barriers,
        smem: EpilogueSmem,
        memory: Int32,
        thread: Int32,
        earlier_laps: Int32 | int = 0,
    ) -> None:
        """By the first warpgroup: store each of the block's tiles, or stage its part of one for `merge`."""
        tile = self.tile
        state = PipelineState.start()
        for turn in cutlass.range(self.scheduler.turns(problem, schedule), unroll=1):
            work = self.scheduler.work(problem, schedule, turn)
            corner = (work.token, work.feature)
            fetched = self.epilogue.fetch(self.scheduler.within(problem, work), thread, *corner)
            self.epilogue.publish(problem, fetched, smem.scale_buffer, thread)
            if cutlass.const_expr(tile.split_k == 1):
                _sync()
                fits = [
                    RegisterEpilogue.suffice(short, problem, smem.scale_buffer, thread)
                    for short in self.in_registers
                ]
            job = _Job(
                thread,
                smem,
                self._accumulator(memory, state, thread),
                corner,
                work.end_token - work.token,
                work.place >= 0,
                self.stream_k.meeting(
                    schedule, work, self.scheduler.rank() if tile.abreast > 1 else 0, thread
                ),
                earlier_laps + _FRAGMENT_BYTES * thread,
                Boolean(False),
            )
            if cutlass.const_expr(tile.lap > 0):
                for _end in cutlass.range(work.first_stage + tile.lap, work.end_stage, tile.lap, unroll=1):
                    tensor_memory.await_signal(sums.full, state.slot, state.phase)
                    self._keep_lap(job)
                    state = self._hand_back(sums, state)
                    job = _next_lap(job, self._accumulator(memory, state, thread))
            tensor_memory.await_signal(sums.full, state.slot, state.phase)
            if cutlass.const_expr(tile.split_k == 1):
                stores = Boolean(True)
                if job.is_cut:
                    stores = self.stream_k.is_last(job.meeting, thread, Int32(_BARRIER), self._save, (job,))
                if stores:
                    take_first_fit(
                        self.in_registers,
                        fits,
                        self._finish_in_registers,
                        self._finish_staged,
                        (self.scheduler.within(problem, work), job),
                    )
            else:
                self._stage_all(job)
            state = self._hand_back(sums, state)

    def leader(self) -> Int32 | None:
        """The rank of the block that multiplies for this one, if that can be another."""
        return self.scheduler.rank() & -2 if self.tile.abreast > 1 else None

    def _accumulator(self, memory: Int32, state: PipelineState, thread: Int32) -> Int32:
        return memory + state.slot * self.tile.tokens + at_lane(thread & -WARP)

    def _hand_back(self, sums: Barriers, state: PipelineState) -> PipelineState:
        tensor_memory.signal(sums.free, state.slot, block=self.leader())
        return state.after(self.tile.accumulators)

    def merge(self, problem: Problem, schedule: Schedule, smem: EpilogueSmem, thread: Int32) -> None:
        """By every thread of the cluster: add up the staged parts. Each block takes some of the tokens."""
        work, rank = self.scheduler.work(problem, schedule, 0), self.scheduler.rank()
        corner, extent = (work.token, work.feature), (work.end_token - work.token, problem.n - work.feature)
        parts = [ptx.address_in_block(smem.staging, block) for block in range(self.tile.split_k)]
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        # Threads beyond the first warpgroup find no share of the work.
        self.epilogue.drain(
            problem, parts, "shared::cluster", smem.scale_buffer, thread, corner, extent, 0, rank
        )
        # A block's shared memory has to outlive the others' reads of it.
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    def _load_round(self, job: _Job, start: Int32) -> list:
        """As [16 features][8 tokens][4 sums]."""
        held_as = Int32 if self.gemm.operand is cutlass.Int8 else Float32
        fragments = [
            tensor_memory.load_fragments(job.sums + start + at_lane(lane), ROUND_TOKENS, held_as)
            for lane in range(0, WARP, UNIT_ROWS)
        ]
        tensor_memory.await_loads()
        if held_as is not self.gemm.sum_type:
            whole = partial(ptx.compute, "cvt.rni.s32.f32", Int32)
            fragments = [[list(map(whole, sums)) for sums in row] for row in fragments]
        for sums, address in self._in_earlier_laps(job, start, fragments) if self.tile.lap else ():
            sums[:] = map(add, sums, ptx.load("shared", address, 4, when=job.has_lapped))
        return fragments

    def _in_earlier_laps(self, job: _Job, start: Int32, fragments: list) -> Iterator[tuple[list, Int32]]:
        first = job.earlier_laps + start * (CELL_BYTES * LANES)
        for index, sums in enumerate(chain(*fragments)):
            yield sums, first + index * (_FRAGMENT_BYTES * WARPGROUP)

    @cute.jit
    def _keep_lap(self, job: _Job) -> None:
        for start in cutlass.range(0, job.tokens, ROUND_TOKENS, unroll=1):
            self._keep_round(job, start)

    def _keep_round(self, job: _Job, start: Int32) -> None:
        for sums, address in self._in_earlier_laps(job, start, self._load_round(job, start)):
            ptx.store("shared", address, sums)

    @cute.jit
    def _save(self, job: _Job) -> None:
        for start in cutlass.range(0, job.tokens, ROUND_TOKENS, unroll=1):
            self.stream_k.save(job.meeting, self._load_round(job, start), start)

    @cute.jit
    def _whole_round(self, job: _Job, start: Int32) -> list:
        """With the other pieces of a tile that is cut."""
        sums = self._load_round(job, start)
        if cutlass.const_expr(self.tile.split_k == 1):  # noqa: SIM102
            if job.is_cut:
                sums = self.stream_k.add_up(job.meeting, sums, start)
        return sums

    def _stage_round(self, job: _Job, start: Int32, staging: Int32) -> None:
        self.epilogue.stage(
            staging + 4 * (job.thread & -WARP), job.thread & 31, self._whole_round(job, start)
        )

    @cute.jit
    def _finish_in_registers(self, short: cutlass.Constexpr, problem: Problem, job: _Job) -> None:
        for start in cutlass.range(0, job.tokens, ROUND_TOKENS, unroll=1):
            self._finish_round(short, problem, job, start)

    def _finish_round(self, short: RegisterEpilogue, problem: Problem, job: _Job, start: Int32) -> None:
        """The patch is opened anew each time, since adding up a cut tile takes the registers."""
        sums = self._whole_round(job, start)
        patch = short.open(problem, job.smem.scale_buffer, job.smem.staging, job.thread, job.corner)
        short.finish(problem, patch, sums, ptx.quotient(start, ROUND_TOKENS), _sync)

    @cute.jit
    def _finish_staged(self, problem: Problem, job: _Job) -> None:
        staging, scale_buffer = job.smem
        for start in cutlass.range(0, job.tokens, ROUND_TOKENS, unroll=1):
            self._stage_round(job, start, staging)
            _sync()
            extent = (cutlass.min(job.tokens - start, ROUND_TOKENS), problem.n - job.corner[1])
            self.epilogue.drain(
                problem, [staging], "shared", scale_buffer, job.thread, job.corner, extent, start
            )
            _sync()

    @cute.jit
    def _stage_all(self, job: _Job) -> None:
        """The last MMA is done, so nothing uses the rings that this overwrites."""
        for start in cutlass.range(0, job.tokens, ROUND_TOKENS, unroll=1):
            self._stage_round(job, start, job.smem.staging + start * self.epilogue.pitch)
