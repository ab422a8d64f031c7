"""How a warpgroup that holds its sums in registers takes them to the output."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_lowbit.gemm.common.epilogue import Epilogue, EpilogueSmem
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.register_epilogue import RegisterEpilogue, take_first_fit
from cute_lowbit.gemm.common.scheduler import Work
from cute_lowbit.gemm.common.smem import round_bytes, scale_buffer_bytes
from cute_lowbit.gemm.common.stream_k import StreamK
from cute_lowbit.gemm.spec import UNIT_ROWS, Problem, Schedule
from cute_lowbit.runtime.hardware import WARPGROUP


class Consumer(NamedTuple):
    """Where one consumer thread works."""

    thread: Int32
    """Its index in the warpgroup."""
    group: Int32
    smem: EpilogueSmem


def _sync(me: Consumer) -> None:
    cute.arch.barrier(barrier_id=1 + me.group, number_of_threads=WARPGROUP)


class WarpgroupEpilogue(Epilogue):
    """Sums are given as [16 features][8 tokens][4 sums], for a tile's `share` of tokens."""

    def __init__(self, gemm: Gemm, batches: int = 1) -> None:
        self.tile = tile = gemm.tile
        self.scheduler, self.round_tokens = gemm.scheduler, tile.round_tokens(gemm.encoding)
        super().__init__(gemm, WARPGROUP, tile.share, tile.group_features, self.round_tokens)
        self.in_registers = RegisterEpilogue.for_each_output(gemm, self, self.round_tokens)
        self.stream_k = StreamK(gemm, tile.warpgroups, batches)

    def consumer(self, at: dict[str, Int32], thread: Int32, group: Int32) -> Consumer:
        """Each warpgroup has its own part of the regions `staging` and `scale_buffer`."""
        staging = at["staging"] + group * round_bytes(self.round_tokens, self.features)
        scale_buffer = at["scale_buffer"] + group * scale_buffer_bytes(
            self.tokens * self.divided, self.features
        )
        return Consumer(thread & 127, group, EpilogueSmem(staging, scale_buffer))

    def corner(self, work: Work, me: Consumer) -> tuple[Int32, Int32]:
        """Of the outputs that this warpgroup stores."""
        token = work.token + self.scheduler.rank() * self.tile.share
        return token, work.feature + me.group * self.tile.group_features

    def fetch_for(self, problem: Problem, work: Work, me: Consumer) -> tuple:
        return self.fetch(self.scheduler.within(problem, work), me.thread, *self.corner(work, me))

    def prepare(self, problem: Problem, fetched: tuple, me: Consumer) -> list[Boolean]:
        """Before the mainloop: share the scales, and say which register epilogues they allow."""
        self.publish(problem, fetched, me.smem.scale_buffer, me.thread)
        _sync(me)
        return [short.suffice(problem, me.smem.scale_buffer, me.thread) for short in self.in_registers]

    @cute.jit
    def finish_piece(
        self, problem: Problem, schedule: Schedule, work: Work, fits: list[Boolean], sums: list, me: Consumer
    ) -> None:
        """Of a tile that is cut, only the last piece to end is stored."""
        stores = Boolean(True)
        if work.place >= 0:
            meeting = self.stream_k.meeting(schedule, work, me.group, me.thread)
            stores = self.stream_k.is_last(
                meeting, me.thread, 1 + me.group, self.stream_k.save, (meeting, sums)
            )
            if stores:
                sums = self.stream_k.add_up(meeting, sums)
        if stores:
            self.finish(problem._replace(m=work.end_token), fits, sums, self.corner(work, me), me)

    def finish(self, problem: Problem, fits: list[Boolean], sums: list, corner: tuple, me: Consumer) -> None:
        take_first_fit(self.in_registers, fits, self._in_registers, self._staged, (problem, sums, corner, me))

    def _round(self, sums: list, start: int) -> list:
        return [row[start // 8 : (start + self.round_tokens) // 8] for row in sums]

    def _in_registers(
        self, short: RegisterEpilogue, problem: Problem, sums: list, corner: tuple, me: Consumer
    ) -> None:
        patch = short.open(problem, me.smem.scale_buffer, me.smem.staging, me.thread, corner)
        for index, start in enumerate(range(0, self.tile.share, self.round_tokens)):
            short.finish(problem, patch, self._round(sums, start), index, lambda: _sync(me))

    @cute.jit
    def _staged(self, problem: Problem, sums: list, corner: tuple, me: Consumer) -> None:
        tile, (staging, scale_buffer) = self.tile, me.smem
        patch = staging + (me.thread >> 5) * (4 * UNIT_ROWS * tile.row_tiles)
        tokens = cutlass.min(problem.m - corner[0], tile.share)
        for start in cutlass.range(0, tokens, self.round_tokens, unroll=1):
            for first_token in cutlass.range_constexpr(0, tile.share, self.round_tokens):
                if start == first_token:
                    self.stage(patch, me.thread & 31, self._round(sums, first_token))
            _sync(me)
            extent = (cutlass.min(tokens - start, self.round_tokens), problem.n - corner[1])
            self.drain(problem, [staging], "shared", scale_buffer, me.thread, corner, extent, start)
            _sync(me)
