"""How a warpgroup of the `wgmma` mainloop takes its sums from registers to the output."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_lowbit.gemm.common.epilogue import Epilogue, EpilogueSmem
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.register_epilogue import RegisterEpilogue, take_first_fit
from cute_lowbit.gemm.spec import UNIT_ROWS, Problem
from cute_lowbit.runtime.hardware import WARPGROUP


class Consumer(NamedTuple):
    """Where one consumer thread works."""

    thread: Int32
    """Its index in the warpgroup."""
    group: Int32
    smem: EpilogueSmem


def _sync(me: Consumer) -> None:
    cute.arch.barrier(barrier_id=1 + me.group, number_of_threads=WARPGROUP)


class WgmmaEpilogue(Epilogue):
    """Sums are given as [16 features][8 tokens][4 sums], for a tile's `share` of tokens."""

    def __init__(self, gemm: Gemm) -> None:
        self.tile = tile = gemm.tile
        super().__init__(gemm, WARPGROUP, tile.share, tile.group_features, tile.round_tokens)
        self.in_registers = RegisterEpilogue.for_each_output(gemm, self, tile.round_tokens)

    def prepare(self, problem: Problem, fetched: tuple, me: Consumer) -> list[Boolean]:
        """Before the mainloop: share the scales, and say which register epilogues they allow."""
        self.publish(problem, fetched, me.smem.scale_buffer, me.thread)
        _sync(me)
        return [short.suffice(problem, me.smem.scale_buffer, me.thread) for short in self.in_registers]

    def finish(self, problem: Problem, fits: list[Boolean], sums: list, corner: tuple, me: Consumer) -> None:
        take_first_fit(self.in_registers, fits, self._in_registers, self._staged, (problem, sums, corner, me))

    def _round(self, sums: list, start: int) -> list:
        return [row[start // 8 : (start + self.tile.round_tokens) // 8] for row in sums]

    def _in_registers(
        self, short: RegisterEpilogue, problem: Problem, sums: list, corner: tuple, me: Consumer
    ) -> None:
        patch = short.open(problem, me.smem.scale_buffer, me.smem.staging, me.thread, corner)
        for index, start in enumerate(range(0, self.tile.share, self.tile.round_tokens)):
            short.finish(problem, patch, self._round(sums, start), index, lambda: _sync(me))

    @cute.jit
    def _staged(self, problem: Problem, sums: list, corner: tuple, me: Consumer) -> None:
        tile, (staging, scale_buffer) = self.tile, me.smem
        patch = staging + (me.thread >> 5) * (4 * UNIT_ROWS * tile.row_tiles)
        tokens = cutlass.min(problem.m - corner[0], tile.share)
        for start in cutlass.range(0, tokens, tile.round_tokens, unroll=1):
            for first_token in cutlass.range_constexpr(0, tile.share, tile.round_tokens):
                if start == first_token:
                    self.stage(patch, me.thread & 31, self._round(sums, first_token))
            _sync(me)
            extent = (cutlass.min(tokens - start, tile.round_tokens), problem.n - corner[1])
            self.drain(problem, [staging], "shared", scale_buffer, me.thread, corner, extent, start)
            _sync(me)
