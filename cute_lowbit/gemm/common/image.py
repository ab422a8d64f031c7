"""Quantised activations, which lie in global memory exactly as the tensor cores want them in shared memory.

So a stage is one run of bytes and needs no tensor map. Stages follow each other along K, and then the next
tile's tokens begin. Tokens and inputs past the end are zeros.
"""

from typing import Any, NamedTuple

from cute_lowbit.gemm.spec import UNIT_K, BlockScale, Encoding
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.hardware import WARP, ceil_div

STEP_K = 64
PIECE_BYTES, PIECE_K = 16, 32
"""What a swizzle keeps together."""
ATOM_COLUMNS, ATOM_BYTES = 4, 512
"""Scales lie in words, and a *column* has a word for each of 32 tokens. An *atom* interleaves four."""
_ALIGNMENT = 1024


def scaling(encoding: Encoding) -> BlockScale:
    assert encoding.block_scale
    return encoding.block_scale


class Image(NamedTuple):
    """One stage: each token's codes, swizzled, and then the atoms of their scales."""

    tokens: int
    depth: int
    block: int
    word_scales: int
    """How many bytes of a word are in use."""

    @property
    def k(self) -> int:
        return self.depth * UNIT_K

    @property
    def line_bytes(self) -> int:
        """Of one token, which is also the width of the swizzle."""
        return self.k // 2

    @property
    def code_bytes(self) -> int:
        return self.tokens * self.line_bytes

    @property
    def words(self) -> int:
        """Of one token's scales."""
        return self.k // (self.block * self.word_scales)

    @property
    def atoms(self) -> int:
        return ceil_div(self.column(0, self.words), ATOM_COLUMNS)

    @property
    def scale_bytes(self) -> int:
        return self.atoms * ATOM_BYTES

    @property
    def bytes(self) -> int:
        return self.code_bytes + self.scale_bytes

    def slot_bytes(self, sharers: int) -> int:
        """In shared memory. Blocks that share the tokens each need all of the scales."""
        return ceil_div(self.code_bytes // sharers + self.scale_bytes, _ALIGNMENT) * _ALIGNMENT

    def code_offset(self, token: Any, piece: Any) -> Any:
        plain = token * self.line_bytes + piece * PIECE_BYTES
        return plain ^ (plain >> 3 & self.line_bytes - PIECE_BYTES)

    def column(self, token: Any, word: Any) -> Any:
        return word * (self.tokens // WARP) + token // WARP

    def scale_offset(self, token: Any, index: Any) -> Any:
        """From the first atom."""
        column = self.column(token, index // self.word_scales)
        cell = token % WARP * ATOM_COLUMNS + column % ATOM_COLUMNS
        return column // ATOM_COLUMNS * ATOM_BYTES + 4 * cell + index % self.word_scales


class QuantiserArguments(NamedTuple):
    """What a format's quantiser takes. Its constructor takes x's dtype and the `Image`."""

    x: Pointer
    table: Pointer
    images: Pointer
    m: Int
    k: Int
    pdl: Int
