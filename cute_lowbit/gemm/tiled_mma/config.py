"""A tile of the tiled `mma` mainloop, and what it needs of an SM."""

from typing import NamedTuple

from cute_lowbit.gemm.common.smem import SWIZZLE_BYTES, Regions, round_bytes, scale_buffer_bytes, unit_x_bytes
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding
from cute_lowbit.runtime.hardware import ceil_div


class TiledMmaTile(NamedTuple):
    """Its warps lie side by side along the features, so each weight is decoded once."""

    tokens: int
    row_tiles: int
    """Tiles of 16 features per warp."""
    warpgroups: int
    stages: int
    """Each holds a *slice*: 128 bytes of every token."""
    blocks: int
    """How many fit on an SM."""
    ahead: int = 2

    @property
    def depth(self) -> int:
        return 1

    @property
    def split_k(self) -> int:
        return 1

    def round_tokens(self, encoding: Encoding) -> int:
        return 16

    @property
    def share(self) -> int:
        return self.tokens

    @property
    def group_features(self) -> int:
        return 4 * UNIT_ROWS * self.row_tiles

    @property
    def features(self) -> int:
        return self.group_features * self.warpgroups

    def weight_slots(self, encoding: Encoding) -> int:
        """A unit moves to registers whole, so its slot is free a unit sooner than its slices' are."""
        return ceil_div((self.stages - 1) * SWIZZLE_BYTES, unit_x_bytes(encoding))

    def regions(self, encoding: Encoding) -> Regions:
        return Regions(
            table=encoding.table_bytes,
            x=self.stages * self.tokens * SWIZZLE_BYTES,
            weights=self.weight_slots(encoding) * self.features // UNIT_ROWS * encoding.unit_bytes,
            staging=self.warpgroups * round_bytes(self.round_tokens(encoding), self.group_features),
            scale_buffer=self.warpgroups * scale_buffer_bytes(self.tokens, self.group_features),
        )

    def shared_bytes(self, encoding: Encoding) -> int:
        return self.regions(encoding).total

    def blocks_per_sm(self, encoding: Encoding) -> int:
        return self.blocks
