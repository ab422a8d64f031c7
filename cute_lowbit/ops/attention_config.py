"""What the host and the device share of attention for one token. Sizes were compared on an H100."""

from typing import NamedTuple

import torch

from cute_lowbit.runtime.arguments import Float, Int, Pointer
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import LARGEST_SHARED_BYTES, ceil_div, shared_room

STEP = 16
"""The positions that a warp takes at a time."""
_MOST_SPLITS = 64  # One block merges them all.


class Arguments(NamedTuple):
    qkv: Pointer
    cache: Pointer
    cos: Pointer
    sin: Pointer
    position: Pointer
    starts: Pointer
    sinks: Pointer
    q_gain: Pointer
    k_gain: Pointer
    places: Pointer
    tickets: Pointer
    records: Pointer
    out: Pointer
    heads: Int
    key_heads: Int
    capacity: Int
    window: Int
    rows: Int
    """Groups of query heads, in the whole batch."""
    splits: Int
    """The most blocks that may share one."""
    blocks: Int
    alone: Int
    linger_ns: Int
    scale: Float
    """Of the scores, to powers of two."""
    eps: Float
    settled: Int
    pdl: Int


class Heads(NamedTuple):
    """What a kernel is compiled for."""

    dtype: torch.dtype
    width: int
    rotated: int
    group: int
    """The query heads of one block, which share a key head."""
    gains: torch.dtype | None
    sinks: torch.dtype | None
    permutes: bool

    @property
    def has_kernel(self) -> bool:
        return self.dtype.itemsize == 2 and self.width <= 256 and self.width % 16 == self.rotated % 16 == 0

    @property
    def pitch(self) -> int:
        """Of a head in shared memory. The padding spares `ldmatrix` bank conflicts."""
        return 2 * self.width + 16

    @property
    def record_bytes(self) -> int:
        """Of one head's softmax so far: the weighted values, the largest score and the sum of the weights."""
        return 4 * (self.width + 4)

    def shared_bytes(self, slots: int) -> int:
        """The new token's queries, key and value, and so many slots in all."""
        return (self.group + 2 + slots * STEP) * self.pitch


class Tile(NamedTuple):
    warps: int
    slots: int
    """In each warp's ring, where a step's keys and its values take one each. At least 2."""
    alone: int = 320
    """The most positions for one block to take alone. Meeting others costs three trips to L2."""
    blocks_per_sm: int = 1
    """To aim for, by splitting."""
    linger_ns: int = 500
    """Unless it is 0, every SM gets a block, and one without work stays so long after the wait.

    An SM with nothing on it would take two blocks of the next product, and leave another with none.
    """

    def splits(self, rows: int, positions: int, sm_count: int) -> int:
        """For the longest text. The kernel uses as many of them as the text at hand is worth."""
        blocks = self.blocks_per_sm * sm_count
        if 4 * (blocks // rows * rows) < 3 * sm_count:  # Too few SMs would be reading.
            blocks *= 2
        useful = ceil_div(positions, STEP * self.warps) if positions > self.alone else 1
        return max(1, min(blocks // rows, useful, _MOST_SPLITS))


def tile_for(heads: Heads, device: Device) -> Tile:
    """At most half of a large SM, so that the products before and after it can be resident too."""
    room = min(device.shared_bytes, shared_room(LARGEST_SHARED_BYTES, 2))
    warps = 8 if heads.width <= 128 else 4
    slots = max(count for count in range(2, 7) if heads.shared_bytes(warps * count) <= room)
    return Tile(warps, slots)
