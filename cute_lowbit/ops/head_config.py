"""What the host and the device share of the dense head. Sizes were compared on an H100."""

from typing import NamedTuple

from cute_lowbit.runtime.arguments import Float, Int, Pointer
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import WARP

MOST_TOKENS = 64
MOST_BLOCKS = 255
"""That can meet at a ticket."""
MOST_ROWS = 2**16
"""Of one block, since a row and its logit share a word."""
PADDING = 16
"""After each row in shared memory, which spares `ldmatrix` bank conflicts."""


class Contest(NamedTuple):
    """Where blocks meet to find each token's largest score."""

    tickets: Pointer
    entries: Pointer
    """For each token and block, the rank and the index of its best."""
    ids: Pointer
    blocks: Int
    marks_nan: Int


class HeadArguments(NamedTuple):
    x: Pointer
    weight: Pointer
    gain: Pointer
    logits: Pointer
    contest: Contest
    m: Int
    k: Int
    vocabulary: Int
    passes: Int
    panel_runs: Int
    shared_bytes: Int
    eps: Float
    pdl: Int


class LikeliestArguments(NamedTuple):
    scores: Pointer
    contest: Contest
    m: Int
    vocabulary: Int
    pdl: Int


class Tile(NamedTuple):
    tokens: int
    warps: int
    row_tiles: int
    """Of 16 rows, that a warp multiplies in one pass over K. They share its reads of x."""
    run_bytes: int
    """What a stage holds of each row."""
    stages: int

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles

    @property
    def stage_bytes(self) -> int:
        return self.rows * (self.run_bytes + PADDING)

    @property
    def fixed_bytes(self) -> int:
        """The warps' rings, and a word for each token's norm. The panel of x has the rest."""
        return self.warps * self.stages * self.stage_bytes + 4 * MOST_TOKENS

    def most_runs(self, m: int, device: Device) -> int:
        """Of each token that the panel has room for."""
        return ((device.shared_bytes - self.fixed_bytes) // m - PADDING) // self.run_bytes


def tile_for(m: int, device: Device) -> Tile:
    """Few tokens stay in shared memory, which leaves the weights long runs. More want few passes."""
    tokens = max(8, 1 << (m - 1).bit_length())
    row_tiles, run_bytes = {8: (1, 512), 16: (2, 256)}.get(tokens, (4, 128))
    warps = 8 if device.shared_bytes > 200 * 1024 else 4
    return Tile(
        tokens, warps, row_tiles, run_bytes, 3 if 100 * 1024 < device.shared_bytes < 200 * 1024 else 2
    )
