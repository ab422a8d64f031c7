"""What a block of the `tcgen05` mainloop needs of an SM. Free of the DSL, like `geometry`."""

from typing import NamedTuple

from cute_lowbit.formats.encoding import UNIT_ROWS, Encoding
from cute_lowbit.kernels import geometry

LANES, COLUMNS, CELL_BYTES = 128, 512, 4
"""Tensor memory. A lane holds one output feature."""
ROUND_TOKENS = 32
"""The epilogue takes this many tokens at a time, and MMAs cover a whole number of such rounds."""
BARRIER_PAIR_BYTES = 16
COSTLY_DECODE = 20
"""From this `decode_cost` on, a decoder sets the pace, and needs more than half an SM's registers."""

_MOST_OPERAND_SLOTS = 4
# Shared memory that leaves room for a second block.
_HALF_SM_BYTES = geometry.shared_room(geometry.LARGEST_SHARED_BYTES, 2)


class Tcgen05Tile(NamedTuple):
    tokens: int
    decoders: int
    """Warpgroups that decode: 2, or 4 if `depth` is even."""
    depth: int
    """Units of K per stage."""
    stages: int
    split: int
    """Blocks of a cluster that share K, each with at least one stage. With 1, blocks are persistent."""

    @property
    def features(self) -> int:
        return LANES

    @property
    def accumulators(self) -> int:
        """A persistent block multiplies into one while the other is being stored."""
        return 1 if self.split > 1 else 2

    def x_bytes(self, encoding: Encoding) -> int:
        return self.tokens * self.depth * geometry.unit_x_bytes(encoding)

    def weight_bytes(self, encoding: Encoding) -> int:
        return LANES // UNIT_ROWS * self.depth * encoding.unit_bytes

    def staging_bytes(self) -> int:
        if self.split > 1:
            return self.tokens * geometry.staging_pitch(LANES)
        return geometry.round_bytes(ROUND_TOKENS, LANES)

    def work_bytes(self, encoding: Encoding) -> int:
        """The stages, and the sums on their way out. A split tile stages those once the rings are idle."""
        rings = self.stages * (self.x_bytes(encoding) + self.weight_bytes(encoding))
        return max(rings, self.staging_bytes()) if self.split > 1 else rings + self.staging_bytes()

    def shared_bytes(self, encoding: Encoding) -> int:
        # One more pair's room holds the address of the block's tensor memory.
        barriers = BARRIER_PAIR_BYTES * (2 * self.stages + _MOST_OPERAND_SLOTS + self.accumulators + 1)
        side = geometry.side_bytes(self.tokens, LANES)
        return encoding.table_bytes + self.work_bytes(encoding) + side + barriers

    def operand_columns(self, encoding: Encoding) -> int:
        """One stage of decoded weights."""
        return self.depth * geometry.unit_x_bytes(encoding) // CELL_BYTES

    def blocks_per_sm(self, encoding: Encoding) -> int:
        """With 2, the next kernel can fetch and decode its first weights while this one finishes."""
        columns = self.accumulators * self.tokens + 2 * self.operand_columns(encoding)
        halves = self.shared_bytes(encoding) <= _HALF_SM_BYTES and 2 * columns <= COLUMNS
        return 2 if halves and encoding.decode_cost < COSTLY_DECODE else 1

    def columns(self, encoding: Encoding) -> int:
        return COLUMNS // self.blocks_per_sm(encoding)

    def operand_slots(self, encoding: Encoding) -> int:
        spare = self.columns(encoding) - self.accumulators * self.tokens
        return min(spare // self.operand_columns(encoding), self.stages, _MOST_OPERAND_SLOTS)
