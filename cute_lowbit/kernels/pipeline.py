"""What the TMA mainloops share: the order of tiles, the ring of stages, and the warps that fill it."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.cute.nvgpu import cpasync

from cute_lowbit.formats.encoding import UNIT_ROWS
from cute_lowbit.kernels import dependent, ptx
from cute_lowbit.kernels.gemm import Gemm, Problem
from cute_lowbit.kernels.geometry import SWIZZLE_BYTES, ceil_div

# Tiles that run together span this many token blocks, so that L2 holds both of their inputs.
_BAND = 8
# Weights travel as 8-byte words, because a TMA box is at most 256 elements wide.
_WORD_BYTES = 8


class Schedule(NamedTuple):
    """Worker w (a block, or a cluster that splits K) takes tiles w, w + workers, and so on."""

    workers: Int32
    tiles: Int32
    row_blocks: Int32
    token_blocks: Int32
    k_stages: Int32
    last_start: Int32
    """The furthest token at which a tile may start."""

    @staticmethod
    def over(gemm: Gemm, problem: Problem, resident_blocks: Int32, overlap: bool = False) -> "Schedule":
        """With `overlap`, a ragged last tile moves back over its neighbour and repeats some results."""
        tile = gemm.tile
        row_blocks, token_blocks = ceil_div(problem.n, tile.features), ceil_div(problem.m, tile.tokens)
        tiles = row_blocks * token_blocks
        workers = tiles if tile.split > 1 else cutlass.min(tiles, resident_blocks)
        k_stages = ceil_div(problem.x_pitch, tile.depth * gemm.unit_x_bytes)
        last_start = cutlass.max(problem.m - tile.tokens, 0) if overlap else problem.m
        return Schedule(workers, tiles, row_blocks, token_blocks, k_stages, last_start)

    @staticmethod
    def first(gemm: Gemm) -> Int32:
        return ptx.quotient(Int32(cute.arch.block_idx()[0]), gemm.tile.split)

    @staticmethod
    def rank(gemm: Gemm) -> Int32:
        return ptx.divide(Int32(cute.arch.block_idx()[0]), gemm.tile.split)[1]

    def corner(self, gemm: Gemm, index: Int32) -> tuple[Int32, Int32]:
        """A tile's first token and first feature."""
        band, inside = ptx.divide(index, _BAND * self.row_blocks)
        row_block, token_block = ptx.divide(inside, cutlass.min(self.token_blocks - band * _BAND, _BAND))
        first_token = cutlass.min((band * _BAND + token_block) * gemm.tile.tokens, self.last_start)
        return first_token, row_block * gemm.tile.features

    def k_range(self, gemm: Gemm) -> tuple[Int32, Int32]:
        """This block's stages of K; none, if K is shorter than the split."""
        rank, split = Schedule.rank(gemm), gemm.tile.split
        return ptx.quotient(rank * self.k_stages, split), ptx.quotient((rank + 1) * self.k_stages, split)


class Cursor(NamedTuple):
    """A position in a ring of barriers."""

    slot: Int32
    phase: Int32

    @staticmethod
    def start() -> "Cursor":
        return Cursor(Int32(0), Int32(0))

    def after(self, slots: int) -> "Cursor":
        wraps = self.slot == slots - 1
        return Cursor(Int32(cutlass.select_(wraps, 0, self.slot + 1)), self.phase ^ Int32(wraps))


def shared_pointer(dtype: Any, address: Int32, alignment: int) -> cute.Pointer:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=alignment)


def barrier_at(barriers: Int32, slot: Int32 | int) -> cute.Pointer:
    return shared_pointer(Int64, barriers + 8 * slot, 8)


class Ring(NamedTuple):
    """Shared addresses of the stages, and of the barriers that say when each is full or free."""

    x: Int32
    weights: Int32
    full: Int32
    free: Int32

    @staticmethod
    def at(gemm: Gemm, stages: Int32, barriers: Int32) -> "Ring":
        """`stages` has to be aligned to 1024 bytes, for the swizzle."""
        count = gemm.tile.stages
        return Ring(stages, stages + count * gemm.tile.x_bytes(gemm.encoding), barriers, barriers + 8 * count)

    def await_full(self, cursor: Cursor) -> None:
        cute.arch.mbarrier_wait(barrier_at(self.full, cursor.slot), cursor.phase)

    def release(self, slot: Int32, when: Boolean) -> None:
        ptx.emit("mbarrier.arrive.shared::cta.b64 _, [$0]", [], self.free + 8 * slot, when=when)


class TmaFeed:
    """Fills a ring with one warp for weights and one for activations. TMA pads ragged edges with zeros."""

    def __init__(self, gemm: Gemm) -> None:
        self.gemm = gemm
        self.tile = gemm.tile
        self.unit_bytes = gemm.encoding.unit_bytes
        self.x_bytes = gemm.tile.x_bytes(gemm.encoding)
        self.weight_bytes = gemm.tile.weight_bytes(gemm.encoding)
        self.x_box = (self.tile.tokens, SWIZZLE_BYTES * 8 // gemm.operand.width)
        self.weight_box = (self.tile.features // UNIT_ROWS, self.unit_bytes // _WORD_BYTES)
        self.x_boxes = self.tile.depth * gemm.unit_x_bytes // SWIZZLE_BYTES

    def describe(self, problem: Problem) -> tuple:
        """On the host: the two tensor maps."""
        x_layout = cute.make_composed_layout(self._swizzle(), 0, self._box_layout(self.x_box))
        weight_layout = self._box_layout(self.weight_box)
        return (
            self._map(Int64, problem.weights, problem.n // UNIT_ROWS, problem.weight_pitch, weight_layout),
            self._map(self.gemm.operand, problem.x, problem.m, problem.x_pitch, x_layout),
        )

    def _map(self, dtype: Any, address: Int64, rows: Int32, pitch: Int32, box_layout: Any) -> tuple:
        columns = pitch // (dtype.width // 8)
        pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)
        matrix = cute.make_tensor(pointer, cute.make_layout((rows, columns), stride=(Int64(columns), 1)))
        load = cpasync.CopyBulkTensorTileG2SOp()
        atom, coordinates = cpasync.make_tiled_tma_atom(load, matrix, box_layout, box_layout.shape)
        return atom, coordinates

    def _swizzle(self) -> Any:
        return cute.make_swizzle(3, 4, 3)

    def _box_layout(self, box: tuple[int, int]) -> Any:
        return cute.make_layout(box, stride=(box[1], 1))

    def _x_pointer(self, address: Int32) -> cute.Pointer:
        return cute.recast_ptr(shared_pointer(self.gemm.operand, address, 1024), self._swizzle())

    def x_stages(self, ring: Ring) -> cute.Tensor:
        """The staged activations as (token, k, slot)."""
        tokens, k = self.x_box
        box = tokens * k
        shape = (tokens, (k, self.x_boxes), self.tile.stages)
        return cute.make_tensor(
            self._x_pointer(ring.x), cute.make_layout(shape, stride=(k, (1, box), box * self.x_boxes))
        )

    def unit_address(self, ring: Ring, slot: Int32, row_tile: Int32, unit: int) -> Int32:
        box_bytes = self.weight_bytes // self.tile.depth
        return ring.weights + slot * self.weight_bytes + row_tile * self.unit_bytes + unit * box_bytes

    @cute.jit
    def set_up(self, ring: Ring, maps: tuple, releases: cutlass.Constexpr[int]) -> None:
        """By one warp, before a block barrier. A stage is free again after `releases` arrivals."""
        with cute.arch.elect_one():
            for slot in cutlass.range_constexpr(self.tile.stages):
                cute.arch.mbarrier_init(barrier_at(ring.full, slot), len(maps))
                cute.arch.mbarrier_init(barrier_at(ring.free, slot), releases)
            for index in cutlass.range_constexpr(len(maps)):
                cpasync.prefetch_descriptor(maps[index][0])
        cute.arch.mbarrier_init_fence()

    @cute.jit
    def produce(self, warp: Int32, problem: Problem, schedule: Schedule, ring: Ring, maps: tuple) -> None:
        """Warps 0 and 1 of the producers do the work; any others return."""
        if warp == 0:
            if problem.settled == 0:
                dependent.await_previous()
            unpadded = self.tile.depth * self.weight_box[0] * self.unit_bytes
            self._fill(schedule, ring, maps[0], self._copy_weights, unpadded)
        elif warp == 1:
            dependent.await_previous()
            self._fill(schedule, ring, maps[1], self._copy_x, self.x_bytes)

    @cute.jit
    def _fill(
        self,
        schedule: Schedule,
        ring: Ring,
        tensor_map: tuple,
        copy: cutlass.Constexpr,
        size: cutlass.Constexpr,
    ) -> None:
        cursor = Cursor.start()
        for index in cutlass.range(Schedule.first(self.gemm), schedule.tiles, schedule.workers, unroll=1):
            corner = Schedule.corner(schedule, self.gemm, index)
            first, end = Schedule.k_range(schedule, self.gemm)
            for stage in cutlass.range(first, end, unroll=1):
                cute.arch.mbarrier_wait(barrier_at(ring.free, cursor.slot), cursor.phase ^ 1)
                with cute.arch.elect_one():
                    cute.arch.mbarrier_arrive_and_expect_tx(barrier_at(ring.full, cursor.slot), size)
                copy(tensor_map, ring, cursor.slot, corner, stage)
                cursor = Cursor.after(cursor, self.tile.stages)

    def _copy_weights(self, tensor_map: tuple, ring: Ring, slot: Int32, corner: tuple, stage: Int32) -> None:
        for unit in range(self.tile.depth):
            target = shared_pointer(Int64, self.unit_address(ring, slot, Int32(0), unit), 128)
            origin = (corner[1] >> 4, (stage * self.tile.depth + unit) * self.weight_box[1])
            self._copy_box(tensor_map, origin, self.weight_box, target, barrier_at(ring.full, slot))

    def _copy_x(self, tensor_map: tuple, ring: Ring, slot: Int32, corner: tuple, stage: Int32) -> None:
        for box in range(self.x_boxes):
            target = self._x_pointer(ring.x + slot * self.x_bytes + box * self.x_bytes // self.x_boxes)
            origin = (corner[0], (stage * self.x_boxes + box) * self.x_box[1])
            self._copy_box(tensor_map, origin, self.x_box, target, barrier_at(ring.full, slot))

    def _copy_box(
        self, tensor_map: tuple, origin: tuple, box: tuple, target: Any, barrier: cute.Pointer
    ) -> None:
        atom, coordinates = tensor_map
        gBox = cute.local_tile(cute.domain_offset(origin, coordinates), box, (0, 0))
        sBox = cute.make_tensor(target, self._box_layout(box))
        tS, tG = cpasync.tma_partition(
            atom, 0, cute.make_layout(1), cute.group_modes(sBox, 0, 2), cute.group_modes(gBox, 0, 2)
        )
        cute.copy(atom, tG, tS, tma_bar_ptr=barrier)
