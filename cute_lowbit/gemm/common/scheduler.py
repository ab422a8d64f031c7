"""The order in which the blocks of a TMA mainloop take their tiles."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_lowbit.device import ptx
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.spec import Problem
from cute_lowbit.runtime.hardware import ceil_div

# Tiles that run together span this many token blocks, so that L2 holds both of their inputs.
_BAND = 8


class TileScheduler(NamedTuple):
    """Worker w (a block, or a cluster that splits K) takes tiles w, w + workers, and so on."""

    workers: Int32
    tiles: Int32
    row_blocks: Int32
    token_blocks: Int32
    k_stages: Int32
    last_start: Int32
    """The furthest token at which a tile may start."""

    @staticmethod
    def over(gemm: Gemm, problem: Problem, resident_blocks: Int32, overlap: bool = False) -> "TileScheduler":
        """With `overlap`, a ragged last tile moves back over its neighbour and repeats some results."""
        tile = gemm.tile
        row_blocks, token_blocks = ceil_div(problem.n, tile.features), ceil_div(problem.m, tile.tokens)
        tiles = row_blocks * token_blocks
        workers = tiles if tile.split_k > 1 else cutlass.min(tiles, resident_blocks)
        k_stages = ceil_div(problem.x_pitch, tile.depth * gemm.unit_x_bytes)
        last_start = cutlass.max(problem.m - tile.tokens, 0) if overlap else problem.m
        return TileScheduler(workers, tiles, row_blocks, token_blocks, k_stages, last_start)

    @staticmethod
    def first(gemm: Gemm) -> Int32:
        return ptx.quotient(Int32(cute.arch.block_idx()[0]), gemm.tile.split_k)

    @staticmethod
    def rank(gemm: Gemm) -> Int32:
        return ptx.divide(Int32(cute.arch.block_idx()[0]), gemm.tile.split_k)[1]

    def corner(self, gemm: Gemm, index: Int32) -> tuple[Int32, Int32]:
        """A tile's first token and first feature."""
        band, inside = ptx.divide(index, _BAND * self.row_blocks)
        row_block, token_block = ptx.divide(inside, cutlass.min(self.token_blocks - band * _BAND, _BAND))
        first_token = cutlass.min((band * _BAND + token_block) * gemm.tile.tokens, self.last_start)
        return first_token, row_block * gemm.tile.features

    def k_range(self, gemm: Gemm) -> tuple[Int32, Int32]:
        """This block's stages of K. Tiles are chosen to leave it at least one."""
        rank, split = TileScheduler.rank(gemm), gemm.tile.split_k
        return ptx.quotient(rank * self.k_stages, split), ptx.quotient((rank + 1) * self.k_stages, split)
