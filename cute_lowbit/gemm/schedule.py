"""Dealing a product's tiles to workers, on the host. `Schedule` says how the device reads the result."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from cute_lowbit.gemm.spec import TICKET_BYTES, UNIT_K, GemmSpec, Schedule
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import buffer

_MOST_PARTS = 8


class Cut(NamedTuple):
    """Of K, in the tiles of the last wave."""

    parts: int
    part_stages: int


class Grid(NamedTuple):
    """A product in tiles, and how many workers the GPU holds at once."""

    row_blocks: int
    token_blocks: int
    k_stages: int
    resident: int

    @staticmethod
    def over(tile: Any, spec: GemmSpec, m: int, resident: int) -> "Grid":
        blocks = ceil_div(spec.n, tile.features), ceil_div(m, tile.tokens)
        return Grid(*blocks, ceil_div(spec.k, UNIT_K * tile.depth), resident)

    @property
    def tiles(self) -> int:
        return self.row_blocks * self.token_blocks

    @property
    def whole_waves(self) -> int:
        return (self.tiles - 1) // self.resident

    @property
    def tail(self) -> int:
        return self.tiles - self.whole_waves * self.resident

    @property
    def uncut(self) -> Cut:
        return Cut(1, self.k_stages)

    def rest(self, cut: Cut) -> int:
        """The stages of each tile that are left to the spare workers."""
        return max(self.k_stages - cut.parts * cut.part_stages, 0)

    def pieces(self, cut: Cut) -> int:
        return cut.parts + (self.rest(cut) > 0)

    def workers(self, cut: Cut) -> int:
        """None is left without work."""
        return self.resident if self.whole_waves else min(self.tail * self.pieces(cut), self.resident)

    def turns(self, parts: int) -> int:
        """The most tiles whose rest one spare worker has to take."""
        return ceil_div(self.tail, self.resident - parts * self.tail)

    def cuts(self, handover: float = 0) -> Iterator[Cut]:
        """Those worth weighing, if handing over a piece takes as long as `handover` stages."""
        most = min(self.resident // self.tail, self.k_stages, _MOST_PARTS)
        for parts in range(1, most + 1):
            if (parts - 1) * (length := ceil_div(self.k_stages, parts)) < self.k_stages:
                yield Cut(parts, length)
        if most * self.tail < self.resident:
            # The spare workers should be done when the others are.
            turns = self.turns(most)
            length = ceil_div(turns * (self.k_stages + round(handover)), most * turns + 1)
            if most * length < self.k_stages:
                yield Cut(most, length)

    def schedule(self, tile: Any, cut: Cut, last_start: int) -> Schedule:
        scratch = None
        if self.pieces(cut) > 1:
            sums = 4 * self.pieces(cut) * tile.tokens * tile.features
            scratch = buffer(self.tail * (TICKET_BYTES + sums), dtype=torch.uint8)
        return Schedule(
            workers=self.workers(cut),
            row_blocks=self.row_blocks,
            token_blocks=self.token_blocks,
            last_start=last_start,
            k_stages=self.k_stages,
            whole_waves=self.whole_waves,
            tail=self.tail,
            parts=cut.parts,
            part_stages=cut.part_stages,
            lead=0,
            scratch=scratch,
        )
