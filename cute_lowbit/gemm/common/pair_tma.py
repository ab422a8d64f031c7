"""Loading activations for pairs of blocks that multiply together."""

import cutlass
import cutlass.cute as cute
from cutlass import Int16, Int32
from cutlass.cute.nvgpu import cpasync, tcgen05

from cute_lowbit.device import ptx
from cute_lowbit.device.barriers import barrier_at
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.pipeline import Pipeline
from cute_lowbit.gemm.common.smem import STRIP_TOKENS, SWIZZLE_BYTES
from cute_lowbit.gemm.common.tma import Maps, TmaProducer
from cute_lowbit.gemm.spec import Problem

_ROUND_TOKENS = 2 * STRIP_TOKENS
_EVEN_BLOCKS = 0b0101


class PairTmaProducer(TmaProducer):
    """The even block holds the first half of an MMA's tokens and the odd one the second.

    Both halves count towards the even block's barrier. In a cluster of two pairs, each block fetches a
    quarter, and multicasts it to its like in the other pair. A block has something to fetch for every stage,
    however ragged the tile, so the ring can't turn without it.
    """

    def __init__(self, gemm: Gemm) -> None:
        super().__init__(gemm)
        self.blocks = gemm.scheduler.abreast
        self.strip_box = (_ROUND_TOKENS // self.blocks, self.x_box[1])
        multicasts = self.blocks > 2
        load = cpasync.CopyBulkTensorTileG2SMulticastOp if multicasts else cpasync.CopyBulkTensorTileG2SOp
        self.x_load = load(tcgen05.CtaGroup.TWO)

    def x_options(self) -> dict:
        if self.blocks == 2:
            return {}
        return {"mcast_mask": Int16(Int32(_EVEN_BLOCKS) << (self.gemm.scheduler.rank() & 1))}

    @cute.jit
    def _copy_x(
        self, problem: Problem, maps: Maps, pipeline: Pipeline, slot: Int32, corner: tuple, stage: Int32
    ) -> None:
        rounds = ptx.quotient(problem.m - corner[0] + (_ROUND_TOKENS - 1), _ROUND_TOKENS)
        share = cutlass.min(rounds * self.strip_box[0], self.x_box[0])
        pair, half = ptx.divide(self.gemm.scheduler.rank(), 2)
        if half == 0:
            self._expect(pipeline, slot, share * (self.blocks * self.x_boxes * SWIZZLE_BYTES))
        token = corner[0] + (half * (self.blocks // 2) + pair) * share
        target = pipeline.x + slot * self.x_bytes + pair * share * SWIZZLE_BYTES
        self._copy_share(maps, token, share, stage, target, barrier_at(pipeline.full, slot))
