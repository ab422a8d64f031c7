"""A tile of the `mma` mainloop, and what it needs of an SM."""

from typing import NamedTuple

from cute_lowbit.gemm.common.smem import (
    BARRIER_BYTES,
    Regions,
    scale_buffer_bytes,
    staging_pitch,
    unit_x_bytes,
    whole_lines,
)
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding
from cute_lowbit.runtime.hardware import WARP


class MmaTile(NamedTuple):
    """A block of the `mma` mainloop: `row_warps` x `k_warps` warps."""

    tokens: int
    row_tiles: int
    """Tiles of 16 features per warp."""
    row_warps: int
    k_warps: int
    depth: int
    """Units of K per warp and stage."""
    stages: int
    """With 1, the stage has to cover all of K."""
    blocks: int = 1
    """How many should fit on an SM, which caps their registers."""
    least_bytes: int = 0
    """Of shared memory to ask for, so that no more than that fit."""
    folds_steps: bool = False
    """For one token: whether to spend registers on half as many reads of x."""

    @property
    def split_k(self) -> int:
        return 1

    def blocks_per_sm(self, encoding: Encoding) -> int:
        return self.blocks

    @property
    def features(self) -> int:
        return UNIT_ROWS * self.row_tiles * self.row_warps

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.k_warps

    def slot_bytes(self, encoding: Encoding) -> int:
        """One stage of the warps that share a part of K."""
        weights = self.row_warps * self.row_tiles * self.depth * encoding.unit_bytes
        return whole_lines(weights) + self.tokens * self.depth * unit_x_bytes(encoding)

    def part_bytes(self, encoding: Encoding) -> int:
        """Their ring of stages, which later takes their sums."""
        staging = whole_lines(self.tokens * staging_pitch(self.features))
        return max(self.stages * self.slot_bytes(encoding), staging)

    def regions(self, encoding: Encoding) -> Regions:
        return Regions(
            table=encoding.table_bytes,
            scale_buffer=scale_buffer_bytes(self.tokens, self.features),
            barriers=BARRIER_BYTES,
            parts=self.k_warps * self.part_bytes(encoding),
        )

    def shared_bytes(self, encoding: Encoding) -> int:
        return max(self.regions(encoding).total, self.least_bytes)
