"""A tile of the `tcgen05` mainloop, and what it needs of an SM."""

from typing import NamedTuple

import torch

from cute_lowbit.gemm.common.smem import (
    STEP_BYTES,
    Regions,
    round_bytes,
    scale_buffer_bytes,
    staging_pitch,
    unit_x_bytes,
)
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding
from cute_lowbit.runtime.hardware import LARGEST_SHARED_BYTES, shared_room

LANES, COLUMNS, CELL_BYTES = 128, 512, 4
"""Tensor memory. A lane holds one output feature."""
ROUND_TOKENS = 32
"""The epilogue takes this many tokens at a time, and MMAs cover a whole number of such rounds."""
COSTLY_DECODE = 20
"""From this `decode_cost` on, a decoder sets the pace, and needs more than half an SM's registers."""

_BARRIER_PAIR_BYTES = 16
_MOST_OPERAND_SLOTS = 4
# Shared memory that leaves room for a second block.
_HALF_SM_BYTES = shared_room(LARGEST_SHARED_BYTES, 2)


class Tcgen05Tile(NamedTuple):
    tokens: int
    decoders: int
    """Warpgroups that decode: 2, or 4 if `depth` is even."""
    depth: int
    """Units of K per stage."""
    stages: int
    split_k: int
    """Blocks of a cluster that share K, each with at least one stage. With 1, blocks are persistent."""
    abreast: int = 1
    """Persistent blocks of a cluster that share the tokens: one alone, a pair, or two pairs."""
    widens: bool = False
    """Whether int8 operands are multiplied as fp16."""
    lap: int = 0
    """If set, sums move out of tensor memory after so many stages, while floats still hold them exactly."""

    @property
    def features(self) -> int:
        return LANES * self.abreast

    @property
    def group(self) -> int:
        """The blocks that one MMA spans."""
        return min(self.abreast, 2)

    @property
    def accumulators(self) -> int:
        """A persistent block multiplies into one while the other is being stored."""
        return 1 if self.split_k > 1 else 2

    def multiplied(self, encoding: Encoding) -> Encoding:
        """As the tensor cores see it."""
        return encoding._replace(operand=torch.float16) if self.widens else encoding

    def x_bytes(self, encoding: Encoding) -> int:
        return self.tokens // self.group * self.depth * unit_x_bytes(self.multiplied(encoding))

    def weight_bytes(self, encoding: Encoding) -> int:
        return LANES // UNIT_ROWS * self.depth * encoding.unit_bytes

    def fetched_bytes(self, encoding: Encoding) -> int:
        """What a block asks of L2 for a stage."""
        return self.x_bytes(encoding) * self.group // self.abreast + self.weight_bytes(encoding)

    def steps(self, encoding: Encoding) -> int:
        """MMAs in a stage."""
        return self.depth * unit_x_bytes(self.multiplied(encoding)) // STEP_BYTES

    def atom_bytes(self, encoding: Encoding) -> int:
        """For the weights' block scales, on their way to tensor memory."""
        return 0

    def staging_bytes(self) -> int:
        if self.split_k > 1:
            return self.tokens * staging_pitch(LANES)
        return round_bytes(ROUND_TOKENS, LANES)

    def regions(self, encoding: Encoding) -> Regions:
        """A split tile stages its sums once the rings are idle, so its `staging` starts inside them."""
        x, weights = self.stages * self.x_bytes(encoding), self.stages * self.weight_bytes(encoding)
        overlap = min(x + weights, self.staging_bytes()) if self.split_k > 1 else 0
        return Regions(
            table=encoding.table_bytes,
            x=x,
            weights=weights - overlap,
            staging=self.staging_bytes(),
            atoms=self.atom_bytes(encoding),
            scale_buffer=scale_buffer_bytes(self.tokens, LANES),
            earlier_laps=CELL_BYTES * LANES * self.tokens * bool(self.lap),
            weight_barriers=_BARRIER_PAIR_BYTES * self.stages,
            x_barriers=_BARRIER_PAIR_BYTES * self.stages,
            operand_barriers=_BARRIER_PAIR_BYTES * _MOST_OPERAND_SLOTS,
            sum_barriers=_BARRIER_PAIR_BYTES * self.accumulators,
            tensor_memory_address=_BARRIER_PAIR_BYTES,
        )

    def shared_bytes(self, encoding: Encoding) -> int:
        return self.regions(encoding).total

    def operand_columns(self, encoding: Encoding) -> int:
        """One stage of decoded weights."""
        return self.steps(encoding) * STEP_BYTES // CELL_BYTES

    def blocks_per_sm(self, encoding: Encoding) -> int:
        """With 2, the next kernel can fetch its first weights while this one finishes."""
        columns = self.accumulators * self.tokens + 2 * self.operand_columns(encoding)
        halves = self.shared_bytes(encoding) <= _HALF_SM_BYTES and 2 * columns <= COLUMNS
        return 2 if halves and self.abreast == 1 and encoding.decode_cost < COSTLY_DECODE else 1

    def columns(self, encoding: Encoding) -> int:
        return COLUMNS // self.blocks_per_sm(encoding)

    def operand_slots(self, encoding: Encoding) -> int:
        spare = self.columns(encoding) - self.accumulators * self.tokens
        return min(spare // self.operand_columns(encoding), self.stages, _MOST_OPERAND_SLOTS)
