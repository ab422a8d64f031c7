"""What the TMA mainloops share: the order of tiles, and the ring of stages."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from cute_lowbit.kernels import ptx
from cute_lowbit.kernels.gemm import Gemm, Problem
from cute_lowbit.kernels.geometry import ceil_div

# Tiles that run together span this many token blocks, so that L2 holds both of their inputs.
_BAND = 8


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
        """This block's stages of K. Tiles are chosen to leave it at least one."""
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

    def unless(self, condition: Boolean, other: "Cursor") -> "Cursor":
        return Cursor(*(Int32(cutlass.select_(condition, *pair)) for pair in zip(other, self, strict=True)))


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
