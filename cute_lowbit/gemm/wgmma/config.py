"""A tile of the `wgmma` mainloop, and what it needs of an SM."""

from typing import NamedTuple

from cute_lowbit.gemm.common.smem import (
    BARRIER_BYTES,
    Regions,
    round_bytes,
    scale_buffer_bytes,
    unit_x_bytes,
    whole_lines,
)
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding
from cute_lowbit.runtime.hardware import LARGEST_SHARED_BYTES, REGISTER_FILE, WARPGROUP, ceil_div, shared_room

PRODUCER_REGISTERS = 24
GATE_REGISTERS = 4
"""What a gate in the epilogue adds to a tile's `registers_needed`."""


class WgmmaTile(NamedTuple):
    """A block of the `wgmma` mainloop."""

    tokens: int
    row_tiles: int
    """Tiles of 16 features per warp, which is also MMAs per step and warpgroup."""
    warpgroups: int
    depth: int
    """Units of K per stage."""
    stages: int
    split_k: int
    """Blocks of a cluster that share K, which needs `row_tiles` of 1. With 1, blocks are persistent."""

    @property
    def group_features(self) -> int:
        return 4 * UNIT_ROWS * self.row_tiles

    @property
    def features(self) -> int:
        return self.group_features * self.warpgroups

    @property
    def share(self) -> int:
        """The most tokens that one block finishes."""
        return 16 * ceil_div(self.tokens, 16 * self.split_k)

    def round_tokens(self, encoding: Encoding) -> int:
        """Tokens whose sums are staged at once. The largest stages need the room for a third."""
        has_room = self.row_tiles == 1 and self.x_bytes(encoding) < 2**16
        return 32 if self.share % 32 == 0 and has_room else 16

    def reads_ahead(self, encoding: Encoding) -> bool:
        """Narrow MMAs don't hide the wait for a unit if it has few of them, or if look-ups queue with it."""
        waits = encoding.operand.itemsize == 1 or (encoding.table_bytes > 0 and self.warpgroups > 1)
        return waits and self.row_tiles * self.tokens * self.warpgroups < 192 and self.stages > 2

    def batches_in_flight(self, encoding: Encoding) -> int:
        """Fewer than a unit has, or a batch would be decoded into registers that are still being read."""
        small = self.row_tiles == 1 and self.tokens <= 128
        return 2 if small and encoding.operand.itemsize == 2 and not self.reads_ahead(encoding) else 1

    def x_bytes(self, encoding: Encoding) -> int:
        return self.tokens * self.depth * unit_x_bytes(encoding)

    def weight_bytes(self, encoding: Encoding) -> int:
        """Each unit of K is a TMA box, which has to start on a line."""
        return self.depth * whole_lines(self.features // UNIT_ROWS * encoding.unit_bytes)

    def stage_bytes(self, encoding: Encoding) -> int:
        return self.x_bytes(encoding) + self.weight_bytes(encoding)

    def regions(self, encoding: Encoding) -> Regions:
        return Regions(
            table=encoding.table_bytes,
            x=self.stages * self.x_bytes(encoding),
            weights=self.stages * self.weight_bytes(encoding),
            partial_sums=4 * (self.split_k - 1) * self.share * self.features,
            staging=self.warpgroups * round_bytes(self.round_tokens(encoding), self.group_features),
            scale_buffer=self.warpgroups
            * scale_buffer_bytes(self.share * encoding.is_integer, self.group_features),
            barriers=BARRIER_BYTES - 8,
            split_k_barrier=8,
        )

    def shared_bytes(self, encoding: Encoding) -> int:
        return self.regions(encoding).total

    def blocks_per_sm(self, encoding: Encoding) -> int:
        """Only blocks of one warpgroup have registers enough to share an SM."""
        fits_twice = self.shared_bytes(encoding) <= shared_room(LARGEST_SHARED_BYTES, 2)
        return 2 if fits_twice and self.warpgroups == 1 and self.registers_needed(encoding) <= 160 else 1

    def registers_needed(self, encoding: Encoding) -> int:
        """By a consumer thread: for sums, fragments and the decoder, and for the epilogue."""
        return self.row_tiles * (self.tokens // 2 + 20 + encoding.extra_registers) + 42

    def most_registers(self) -> int:
        """What a consumer thread can have once a whole warpgroup of producers has given up theirs."""
        threads = WARPGROUP * (self.warpgroups + 1)
        pool = REGISTER_FILE // threads // 8 * 8 * threads - WARPGROUP * PRODUCER_REGISTERS
        return min(pool // (WARPGROUP * self.warpgroups) // 8 * 8, 248)
