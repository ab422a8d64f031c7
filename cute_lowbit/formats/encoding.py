"""How packed weights look to a kernel, whatever their format."""

from typing import NamedTuple

import torch

UNIT_ROWS = 16
UNIT_K = 128


class Encoding(NamedTuple):
    """A weight layout and the decoder that reads it.

    Kernels see weights as a byte matrix with one row per tile of 16 output features. A row is a
    run of *units*, each holding everything needed to decode 16 x 128 weights, scales included.
    A row may stop short of its last unit; the missing bytes read as zero and must decode to
    finite numbers, since they meet zero activations.
    """

    decoder: str
    """The class, as "module.Class" under `kernels.decoders`."""
    options: tuple[tuple[str, int | str], ...]
    """Its keyword arguments."""
    operand: torch.dtype
    """What weights decode to, and what activations are: int8, float16 or bfloat16."""
    unit_bytes: int
    """A multiple of 16."""
    decode_cost: int
    """Issue slots that a warp spends on one MMA fragment. Only steers the choice of tiles."""
    table_bytes: int = 0
    """Shared memory that the decoder keeps for a whole block."""
    extra_registers: int = 0
    """What the decoder needs beyond a simple one. Tiles are chosen to leave it that, and so not spill."""
    streamed: "Encoding | None" = None
    """Another decoder of the same bytes, for the tiles that serve a few tokens."""
