"""How a product looks to a kernel, whatever the format of its weights."""

from typing import Any, NamedTuple

import torch

from cute_lowbit.runtime.arguments import Int, Optional, Pointer

UNIT_ROWS = 16
UNIT_K = 128
STREAMED_TOKENS = 16
"""Up to here a product is a matter of reading the weights."""
BLOCK_SCALED = "blockscaled"
"""The backend that takes encodings with a `BlockScale`."""
TICKET_BYTES = 128
"""Of scratch, for each tile that is cut. Its pieces' sums follow."""

# Pointers of these element types are told apart at run time, so that one kernel serves them all.
ABSENT, BF16, FP16, FP32 = range(4)
_CODES = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: FP32}
_TYPED = ("out", "token_scales", "feature_scales", "bias")


class BlockScale(NamedTuple):
    """Both operands are 4-bit floats, and each block of them has a scale, which the MMA applies."""

    scale: str
    """Its type, as PTX spells it."""
    block: int
    quantiser: str
    """The dotted name of the kernel that makes such activations. It is given the product's `table`."""
    plain: "Encoding"
    """Reads the same weights, for activations that stay as they are."""


class Encoding(NamedTuple):
    """A weight layout and the decoder that reads it.

    Kernels see weights as a byte matrix with one row per tile of 16 output features. A row is a
    run of *units*, each holding everything needed to decode 16 x 128 weights, scales included.
    If units are at most 2 KiB, a row may stop short of its last one; the missing bytes read as zero and
    must decode to finite numbers, since they meet zero activations.
    """

    decoder: str
    """The dotted name of its class."""
    options: tuple[tuple[str, Any], ...]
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
    scales_features: bool = False
    """Whether float sums meet `feature_scales`. Integer ones always do, and `token_scales` too."""
    block_scale: BlockScale | None = None
    """With one, weights are not widened, and `operand` is only the type of x and the output."""

    @property
    def plain(self) -> "Encoding":
        return self.block_scale.plain if self.block_scale else self

    @property
    def is_integer(self) -> bool:
        return not self.operand.is_floating_point


class GemmSpec(NamedTuple):
    """A product, at any M."""

    encoding: Encoding
    n: int
    k: int


class Problem(NamedTuple):
    """`out[m, n] = sum(x[m] * weights[n]) / token_scales[m] * feature_scales[segment(n)] + bias[n]`."""

    x: Pointer
    weights: Pointer
    table: Pointer
    out: Pointer
    token_scales: Pointer
    feature_scales: Pointer
    bias: Pointer
    m: Int
    n: Int
    x_pitch: Int
    """Bytes per token, or per tile of tokens if they are block-scaled."""
    weight_pitch: Int
    """Bytes per tile of 16 features."""
    dtypes: Int
    """From `pack_dtypes`."""
    scale_width: Int
    scale_edges: tuple[Int, Int, Int]
    """`segment(n)` is `n // scale_width`, plus one for every edge that n has reached."""
    weights_static: Int
    """Whether all inputs but x and token_scales are older than the previous kernel, and may be read early."""
    source: Optional = ()
    steps: Optional = ()
    groups: Optional = ()
    """These are the arguments of the parts of a `Fusion`."""


class Schedule(NamedTuple):
    """Which worker takes which tiles. A worker is a block, or a cluster that shares a tile.

    All take one tile in each of the `whole_waves`. That leaves a `tail` of tiles, whose K may be cut so that
    no worker stands idle: each has `parts` workers that take `part_stages` of it, and the spare workers take
    turns at what those leave. Workers that run together so stay at the same K, and share their reads of L2.
    """

    workers: Int
    row_blocks: Int
    token_blocks: Int
    last_start: Int
    """The furthest token at which a tile may start."""
    k_stages: Int
    whole_waves: Int
    tail: Int
    parts: Int
    part_stages: Int
    lead: Int
    """Stages by which some of a block's warpgroups run ahead, so that the others hide their epilogues."""
    scratch: Pointer
    """Where the pieces of a cut tile meet. It may hold anything at first."""


class Placement(NamedTuple):
    """How a grid meets the GPU. The results don't depend on it."""

    pdl: Int
    shared_bytes: Int
    """More than a block needs, where that keeps a second one off its SM."""


class Arguments(NamedTuple):
    problem: Problem
    schedule: Schedule
    placement: Placement


def pack_dtypes(**buffers: torch.Tensor | None) -> int:
    return sum(_CODES[b.dtype] << 2 * _TYPED.index(name) for name, b in buffers.items() if b is not None)


def dtype_of(problem: Problem, name: str) -> Any:
    return (problem.dtypes >> 2 * _TYPED.index(name)) & 3
