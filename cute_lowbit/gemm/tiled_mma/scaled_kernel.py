"""The block-scaled `mma.sync` mainloop, for sm_120a and sm_121a.

Two warps fill a ring of stages by TMA. The others lie side by side along the features, and each multiplies
its weights by all of the tile's tokens. Blocks are persistent.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_lowbit.device import pdl, ptx
from cute_lowbit.device.memory import shared_base
from cute_lowbit.gemm.common.decoder import ScaledDecoder
from cute_lowbit.gemm.common.image import ATOM_BYTES, ATOM_COLUMNS, PIECE_BYTES, STEP_K, scaling
from cute_lowbit.gemm.common.image_tma import ImageProducer
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.pipeline import Pipeline, PipelineState
from cute_lowbit.gemm.common.stream_k import Sums
from cute_lowbit.gemm.common.tma import Maps
from cute_lowbit.gemm.common.warpgroup_epilogue import Consumer, WarpgroupEpilogue
from cute_lowbit.gemm.spec import Encoding, Problem, Schedule
from cute_lowbit.gemm.tiled_mma.scaled_mainloop import ScaledMmaTile
from cute_lowbit.runtime.hardware import WARP, WARPGROUP

# Only a whole warpgroup can give up registers, so two of the producers' warps have no other job.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


class ScaledMmaGemm(Gemm):
    decoder: ScaledDecoder

    def __init__(self, encoding: Encoding, tile: ScaledMmaTile) -> None:
        super().__init__(encoding, tile)
        self.tma, self.epilogue = ImageProducer(self), WarpgroupEpilogue(self, batches=tile.row_tiles)
        self.consumers = 4 * tile.warpgroups
        self.threads = WARPGROUP * (tile.warpgroups + 1)
        scale, block, *_ = scaling(encoding)
        kind = f"kind::mxf4nvf4.block_scale.scale_vec::{STEP_K // block}X"
        self.opcode = f"mma.sync.aligned.m16n8k64.row.col.{kind}.f32.e2m1.e2m1.f32.{scale}"

    def describe(self, problem: Problem) -> tuple[Maps]:
        return (self.tma.describe(problem),)

    @cute.kernel
    def kernel(self, problem: Problem, schedule: Schedule, maps: Maps) -> None:
        thread = Int32(cute.arch.thread_idx()[0])
        warp = Int32(cute.arch.make_warp_uniform(thread >> 5))
        at = self.tile.regions(self.encoding).at(Int32(cute.arch.make_warp_uniform(shared_base())))
        pipeline = Pipeline.at(at["x"], at["weights"], at["barriers"], self.tile.stages)
        me = self.epilogue.consumer(at, thread, warp >> 2)

        pdl.launch_dependents()
        if warp == 0:
            self.tma.set_up(pipeline, maps, fillers=2, releases=self.consumers)
        cute.arch.sync_threads()
        if warp < self.consumers:
            cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
            self._consume(problem, schedule, pipeline, warp, me)
        else:
            cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            self.tma.produce(warp - self.consumers, problem, schedule, pipeline, maps)

    @cute.jit
    def _consume(
        self, problem: Problem, schedule: Schedule, pipeline: Pipeline, warp: Int32, me: Consumer
    ) -> None:
        tile, state = self.tile, PipelineState.start()
        pdl.wait()
        for turn in cutlass.range(self.scheduler.turns(problem, schedule), unroll=1):
            work = self.scheduler.work(problem, schedule, turn)
            fetched = self.epilogue.fetch(problem, me.thread, *self.epilogue.corner(work, me))
            fits = self.epilogue.prepare(problem, fetched, me)
            sums = [[[Float32(0)] * 4 for _ in range(tile.tokens // 8)] for _ in range(tile.row_tiles)]
            for _stage in cutlass.range(work.first_stage, work.end_stage, unroll=1):
                sums = self._multiply_stage(sums, pipeline, state, warp, me.thread & 31)
                state = PipelineState.after(state, tile.stages)
            self.epilogue.finish_piece(problem, schedule, work, fits, sums, me)

    def _multiply_stage(
        self, sums: Sums, pipeline: Pipeline, state: PipelineState, warp: Int32, lane: Int32
    ) -> Sums:
        tile, image, sums = self.tile, self.tma.image, [list(row) for row in sums]
        x = pipeline.x + state.slot * self.tma.x_bytes
        rows = [warp * tile.row_tiles + row for row in range(tile.row_tiles)]
        units = [self.tma.unit_address(pipeline, state.slot, row, 0) for row in rows]
        pipeline.await_full(state)
        loaded = [self.decoder.load(unit, lane, shared_base()) for unit in units]
        # Lanes 4g and 4g + 1 give the scales of rows g and g + 8, and lane 4g those of token g.
        scales = [self.decoder.scales(unit, lane >> 2 | (lane & 1) << 3) for unit in units]
        x_scales = [self._columns(x + image.code_bytes, token + (lane >> 2)) for token in range(0, WARP, 8)]
        for step in range(self.unit_steps):
            word, byte = divmod(step * STEP_K // image.block, 4)
            fragments = [self.decoder.fragment(each, step) for each in loaded]
            a_scales = [ptx.shift_right(each[word], 8 * byte) for each in scales]
            line = x + image.code_offset(lane & 7 | lane >> 1 & 8, 2 * step + (lane >> 3 & 1))
            for token in range(0, tile.tokens, 8):
                if token % 16 == 0:
                    codes = ptx.load_matrices(line + token * image.line_bytes)
                b, b_scales = (
                    codes[token % 16 // 4 :][:2],
                    x_scales[token % WARP // 8][image.column(token, step)],
                )
                for row, a, its_scales in zip(sums, fragments, a_scales, strict=True):
                    row[token // 8] = self._mma(a, b, row[token // 8], its_scales, b_scales)
        cute.arch.sync_warp()
        pipeline.release(state.slot, when=lane == 0)
        return sums

    def _columns(self, atoms: Int32, row: Int32) -> list[Int32]:
        """A word of every column of the tokens' scales."""
        starts = range(0, self.tma.image.scale_bytes, ATOM_BYTES)
        return [
            word for at in starts for word in ptx.load("shared", atoms + row * PIECE_BYTES + at, ATOM_COLUMNS)
        ]

    def _mma(self, a: list[Int32], b: list[Int32], sums: list[Float32], *scales: Int32) -> list[Float32]:
        vectors = ", ".join(ptx.registers(*each) for each in ((0, 4), (4, 4), (8, 2), (10, 4)))
        return ptx.emit(
            f"{self.opcode} {vectors}, $14, {{0, 0}}, $15, {{0, 0}}", [Float32] * 4, *a, *b, *sums, *scales
        )
