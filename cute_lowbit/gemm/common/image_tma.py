"""The two warps that fill a ring of stages, where a quantiser has laid the activations out for it."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from cute_lowbit.device import ptx
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.pipeline import Pipeline
from cute_lowbit.gemm.common.tma import Maps, TmaProducer
from cute_lowbit.gemm.spec import UNIT_ROWS, Problem

_MULTICAST = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
_EVEN_BLOCKS = 0b0101


class ImageProducer(TmaProducer):
    """`problem.x_pitch` is the size of a whole tile of tokens.

    Blocks that stand abreast fetch equal parts of a stage. The even ones hold the first half of the codes,
    the odd ones the second, and all hold the scales. Each block's own barrier counts what it receives.
    """

    def __init__(self, gemm: Gemm) -> None:
        super().__init__(gemm)
        self.image, self.abreast = gemm.tile.image(gemm.encoding), gemm.scheduler.abreast
        self.code_bytes = self.image.code_bytes // min(self.abreast, 2)

    def describe(self, problem: Problem) -> Maps:
        box = self._box_layout(self.weight_box)
        return Maps(
            self._map(Int64, problem.weights, problem.n // UNIT_ROWS, problem.weight_pitch, box), (), ()
        )

    def set_up(self, pipeline: Pipeline, maps: tuple, fillers: int, releases: int) -> None:
        TmaProducer.set_up(self, pipeline, tuple(filter(None, maps)), fillers, releases)

    @cute.jit
    def _copy_x(
        self, problem: Problem, maps: Maps, pipeline: Pipeline, slot: Int32, corner: tuple, stage: Int32
    ) -> None:
        size, barrier = self.code_bytes + self.image.scale_bytes, pipeline.full + 8 * slot
        tile = Int64(ptx.quotient(corner[0], self.tile.tokens)) * Int64(problem.x_pitch)
        source, target = problem.x + tile + Int64(stage * self.image.bytes), pipeline.x + slot * self.x_bytes
        with cute.arch.elect_one():
            ptx.emit("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1", [], barrier, size)
            if cutlass.const_expr(self.abreast == 1):
                ptx.copy_bulk(target, source, Int32(size), barrier)
            else:
                self._copy_part(target, source, barrier)

    def _copy_part(self, target: Int32, source: Int64, barrier: Int32) -> None:
        image, rank = self.image, self.gemm.scheduler.rank()
        codes, scales = image.code_bytes // self.abreast, image.scale_bytes // self.abreast
        half = source + Int64((rank & 1) * self.code_bytes)
        if self.abreast == 2:
            ptx.copy_bulk(target, half, Int32(codes), barrier)
        else:
            _multicast(target, half, (rank >> 1) * codes, codes, barrier, Int32(_EVEN_BLOCKS) << (rank & 1))
        everyone = Int32(2**self.abreast - 1)
        _multicast(
            target + self.code_bytes, source + image.code_bytes, rank * scales, scales, barrier, everyone
        )


def _multicast(target: Int32, source: Int64, start: Int32, size: int, barrier: Int32, blocks: Int32) -> None:
    copy = f"{{ .reg .b16 mask; cvt.u16.u32 mask, $3; {_MULTICAST} [$0], [$1], {size}, [$2], mask; }}"
    ptx.emit(copy, [], target + start, source + Int64(start), barrier, blocks)
