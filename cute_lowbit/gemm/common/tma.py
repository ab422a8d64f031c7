"""The two warps that fill a ring of stages by TMA, one with weights and one with activations."""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.cute.nvgpu import cpasync

from cute_lowbit.device import pdl, ptx
from cute_lowbit.device.barriers import barrier_at
from cute_lowbit.device.memory import shared_pointer
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.pipeline import Pipeline, PipelineState
from cute_lowbit.gemm.common.smem import STRIP_TOKENS, SWIZZLE_BYTES
from cute_lowbit.gemm.spec import UNIT_ROWS, Problem, Schedule

# Weights travel as 8-byte words, because a TMA box is at most 256 elements wide.
_WORD_BYTES, _WIDEST_BOX = 8, 256


class Maps(NamedTuple):
    """Each is a copy atom and its coordinates."""

    weights: tuple
    x: tuple
    x_strips: tuple


class TmaProducer:
    """TMA pads ragged edges with zeros, but takes four times as long to pad a row as to fetch one.

    So a tile that is short of tokens fetches only the strips that hold some. Its other rows keep what they
    held, which reaches no sum that is stored.
    """

    def __init__(self, gemm: Gemm) -> None:
        self.gemm = gemm
        self.tile = gemm.tile
        self.unit_bytes = gemm.encoding.unit_bytes
        self.x_bytes = gemm.tile.x_bytes(gemm.encoding)
        self.weight_bytes = gemm.tile.weight_bytes(gemm.encoding)
        abreast = gemm.scheduler.abreast
        self.x_load = cpasync.CopyBulkTensorTileG2SOp()
        self.x_box = (self.tile.tokens // abreast, SWIZZLE_BYTES * 8 // gemm.operand.width)
        self.strip_box = (STRIP_TOKENS, self.x_box[1])
        words = self.unit_bytes // _WORD_BYTES
        self.is_gated, self.row_tiles = (
            gemm.fusion.gate is not None,
            self.tile.features // abreast // UNIT_ROWS,
        )
        rows = (self.row_tiles // 2, 2) if self.is_gated else (self.row_tiles,)
        self.weight_box = (*rows, min(words, _WIDEST_BOX))
        self.copy_unit = self._copy_unit_as_box if words <= _WIDEST_BOX else self._copy_unit_by_rows
        self.x_boxes = self.tile.depth * gemm.unit_x_bytes // SWIZZLE_BYTES

    def describe(self, problem: Problem) -> Maps:
        """On the host."""
        boxes = (self.x_box, self.strip_box)
        x_layouts = [cute.make_composed_layout(self._swizzle(), 0, self._box_layout(box)) for box in boxes]
        rows = problem.n // UNIT_ROWS * (problem.groups.count if problem.groups else 1)
        ups = problem.n // (2 * UNIT_ROWS) if self.is_gated else None
        weight_layout = self._box_layout(self.weight_box)
        return Maps(
            self._map(Int64, problem.weights, rows, problem.weight_pitch, weight_layout, twins=ups),
            *(
                self._map(self.gemm.operand, problem.x, problem.m, problem.x_pitch, each, self.x_load)
                for each in x_layouts
            ),
        )

    def x_options(self) -> dict:
        """What else a copy by `x_load` takes."""
        return {}

    def _map(
        self,
        dtype: Any,
        address: Int64,
        rows: Int32,
        pitch: Int32,
        box_layout: Any,
        load: Any = None,
        twins: Int32 | None = None,
    ) -> tuple:
        """With `twins`, each row is followed in the box by the one that lies so many rows further on."""
        columns = pitch // (dtype.width // 8)
        layout = cute.make_layout((rows, columns), stride=(Int64(columns), 1))
        if twins is not None:
            stride = (Int64(columns), Int64(twins) * Int64(columns), 1)
            layout = cute.make_layout((rows - twins, 2, columns), stride=stride)
        pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)
        matrix = cute.make_tensor(pointer, layout)
        load = load or cpasync.CopyBulkTensorTileG2SOp()
        atom, coordinates = cpasync.make_tiled_tma_atom(load, matrix, box_layout, box_layout.shape)
        return atom, coordinates

    def _swizzle(self) -> Any:
        return cute.make_swizzle(3, 4, 3)

    def _box_layout(self, box: tuple[int, ...]) -> Any:
        return cute.make_layout(box, stride=tuple(math.prod(box[mode + 1 :]) for mode in range(len(box))))

    def _x_pointer(self, address: Int32) -> cute.Pointer:
        return cute.recast_ptr(shared_pointer(self.gemm.operand, address, 1024), self._swizzle())

    def x_stages(self, pipeline: Pipeline) -> cute.Tensor:
        """The staged activations as (token, k, slot)."""
        tokens, k = self.x_box
        box = tokens * k
        shape = (tokens, (k, self.x_boxes), self.tile.stages)
        return cute.make_tensor(
            self._x_pointer(pipeline.x), cute.make_layout(shape, stride=(k, (1, box), box * self.x_boxes))
        )

    def unit_address(self, pipeline: Pipeline, slot: Int32, row_tile: Int32, unit: int) -> Int32:
        box_bytes = self.weight_bytes // self.tile.depth
        return pipeline.weights + slot * self.weight_bytes + row_tile * self.unit_bytes + unit * box_bytes

    @cute.jit
    def set_up(
        self, pipeline: Pipeline, maps: tuple, fillers: cutlass.Constexpr, releases: cutlass.Constexpr
    ) -> None:
        """By one warp, before a block barrier. A stage is free again after `releases` arrivals."""
        with cute.arch.elect_one():
            for slot in cutlass.range_constexpr(self.tile.stages):
                cute.arch.mbarrier_init(barrier_at(pipeline.full, slot), fillers)
                cute.arch.mbarrier_init(barrier_at(pipeline.free, slot), releases)
            for index in cutlass.range_constexpr(len(maps)):
                cpasync.prefetch_descriptor(maps[index][0])
        cute.arch.mbarrier_init_fence()

    @cute.jit
    def produce(
        self, warp: Int32, problem: Problem, schedule: Schedule, pipeline: Pipeline, maps: Maps
    ) -> None:
        """Warps 0 and 1 of the producers do the work; any others return."""
        if warp == 0:
            self._fill(problem, schedule, pipeline, maps, self._copy_weights, problem.weights_static == 0)
        elif warp == 1:
            self._fill(problem, schedule, pipeline, maps, self._copy_x, Boolean(True))

    @cute.jit
    def _fill(
        self,
        problem: Problem,
        schedule: Schedule,
        pipeline: Pipeline,
        maps: Maps,
        copy: cutlass.Constexpr,
        waits: Boolean,
    ) -> None:
        state = PipelineState.start()
        for turn in cutlass.range(self.gemm.scheduler.turns(problem, schedule), unroll=1):
            work = self.gemm.scheduler.work(problem, schedule, turn)
            seen = self.gemm.scheduler.within(problem, work)
            # Only now, so that the divisions above are done by the time the wait ends.
            if waits:
                pdl.wait()
            for stage in cutlass.range(work.first_stage, work.end_stage, unroll=1):
                cute.arch.mbarrier_wait(barrier_at(pipeline.free, state.slot), state.phase ^ 1)
                copy(seen, maps, pipeline, state.slot, (work.token, work.feature), stage)
                state = PipelineState.after(state, self.tile.stages)

    def _expect(self, pipeline: Pipeline, slot: Int32, size: Int32 | int) -> cute.Pointer:
        barrier = barrier_at(pipeline.full, slot)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, size)
        return barrier

    def _copy_weights(
        self, problem: Problem, maps: Maps, pipeline: Pipeline, slot: Int32, corner: tuple, stage: Int32
    ) -> None:
        barrier = self._expect(pipeline, slot, self.tile.depth * self.row_tiles * self.unit_bytes)
        for unit in range(self.tile.depth):
            target = self.unit_address(pipeline, slot, Int32(0), unit)
            self.copy_unit(problem, maps, (corner[1] >> 4, stage * self.tile.depth + unit), target, barrier)

    def _copy_unit_as_box(
        self, problem: Problem, maps: Maps, at: tuple, target: Int32, barrier: cute.Pointer
    ) -> None:
        origin = (self.gemm.stored_tile(problem, at[0]), *[0] * self.is_gated, at[1] * self.weight_box[-1])
        self._copy_box(maps.weights, origin, self.weight_box, shared_pointer(Int64, target, 128), barrier)

    @cute.jit
    def _copy_unit_by_rows(
        self, problem: Problem, maps: Maps, at: tuple, target: Int32, barrier: cute.Pointer
    ) -> None:
        """For units wider than any box. Nothing pads these copies, so the last row and unit stand in."""
        offset = cutlass.min(at[1] * self.unit_bytes, problem.weight_pitch - self.unit_bytes)
        with cute.arch.elect_one():
            for row in cutlass.range_constexpr(self.row_tiles):
                inside = self.gemm.stored_tile(problem, cutlass.min(at[0] + row, (problem.n >> 4) - 1))
                source = problem.weights + Int64(inside) * Int64(problem.weight_pitch) + Int64(offset)
                ptx.copy_bulk(target + row * self.unit_bytes, source, Int32(self.unit_bytes), barrier.toint())

    def _copy_x(
        self, problem: Problem, maps: Maps, pipeline: Pipeline, slot: Int32, corner: tuple, stage: Int32
    ) -> None:
        strips = ptx.quotient(problem.m - corner[0] + (STRIP_TOKENS - 1), STRIP_TOKENS)
        tokens = cutlass.min(strips, self.tile.tokens // STRIP_TOKENS) * STRIP_TOKENS
        barrier = self._expect(pipeline, slot, tokens * (self.x_boxes * SWIZZLE_BYTES))
        self._copy_share(maps, corner[0], tokens, stage, pipeline.x + slot * self.x_bytes, barrier)

    @cute.jit
    def _copy_share(
        self, maps: Maps, first: Int32, tokens: Int32, stage: Int32, target: Int32, barrier: cute.Pointer
    ) -> None:
        if tokens == self.x_box[0]:
            self._copy_tokens(maps.x, self.x_box, first, stage, target, barrier)
        else:
            for token in cutlass.range(0, tokens, self.strip_box[0], unroll=1):
                strip = target + token * SWIZZLE_BYTES
                self._copy_tokens(maps.x_strips, self.strip_box, first + token, stage, strip, barrier)

    def _copy_tokens(
        self, tensor_map: tuple, box: tuple, token: Int32, stage: Int32, target: Int32, barrier: cute.Pointer
    ) -> None:
        for index in range(self.x_boxes):
            pointer = self._x_pointer(target + index * self.x_bytes // self.x_boxes)
            origin = (token, (stage * self.x_boxes + index) * box[1])
            self._copy_box(tensor_map, origin, box, pointer, barrier, **self.x_options())

    def _copy_box(
        self, tensor_map: tuple, origin: tuple, box: tuple, target: Any, barrier: cute.Pointer, **options: Any
    ) -> None:
        atom, coordinates = tensor_map
        gBox = cute.local_tile(cute.domain_offset(origin, coordinates), box, (0,) * len(box))
        sBox = cute.make_tensor(target, self._box_layout(box))
        tS, tG = cpasync.tma_partition(
            atom, 0, cute.make_layout(1), *(cute.group_modes(each, 0, len(box)) for each in (sBox, gBox))
        )
        cute.copy(atom, tG, tS, tma_bar_ptr=barrier, **options)
