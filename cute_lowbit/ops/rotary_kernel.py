"""A head's norm and rotation, by a team of lanes that take eight values each."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx
from cute_lowbit.device.dtypes import PIECE_VALUES
from cute_lowbit.device.memory import read_floats
from cute_lowbit.device.reduce import sum_over_lanes
from cute_lowbit.ops.attention_config import Heads
from cute_lowbit.ops.rotary import Arguments

_THREADS = 128


class Piece(NamedTuple):
    """Its values become `own * cos + partner * sin`. Those include the norm's gain."""

    head: Int32
    """Among the queries, the keys and the values, in that order."""
    column: Int32
    partner: Int32
    exists: Boolean
    is_value: Boolean
    turns: Boolean
    cos: list[Float32]
    sin: list[Float32]


class Rotation:
    """`arguments` have the tables, the gains and `eps`."""

    def __init__(self, heads: Heads) -> None:
        self.heads, self.dtype = heads, dtypes.OF[heads.dtype]
        self.team = 1 << (heads.width // PIECE_VALUES - 1).bit_length()

    def piece(self, arguments: Any, thread: Int32, queries: Any, keys: Any, angle: Int32) -> Piece:
        """That thread's, of so many query heads and key heads. `angle` is a row of the tables."""
        heads, half = self.heads, self.heads.rotated // 2
        head, member = ptx.divide(thread, self.team)
        column, is_value = member * PIECE_VALUES, head >= queries + keys
        exists = (head < queries + 2 * keys) & (column < heads.width)
        turns = ~is_value & (column < heads.rotated)
        partner = ptx.select(column < half, column + half, column - half)
        cos, sin = (
            read_floats(self.dtype, table, angle * heads.rotated + column, PIECE_VALUES, turns)
            for table in (arguments.cos, arguments.sin)
        )
        cos = [ptx.select(turns, each, 1) for each in cos]
        if heads.gains is not None:
            vector = Int64(cutlass.select_(head < queries, arguments.q_gain, arguments.k_gain))
            has_gain, dtype = exists & ~is_value, dtypes.OF[heads.gains]
            own = read_floats(dtype, vector, column, PIECE_VALUES, has_gain)
            other = read_floats(dtype, vector, partner, PIECE_VALUES, turns)
            cos = [each * ptx.select(has_gain, gain, 1) for each, gain in zip(cos, own, strict=True)]
            sin = [each * gain for each, gain in zip(sin, other, strict=True)]
        return Piece(head, column, partner, exists, is_value, turns, cos, sin)

    def load(self, piece: Piece, token: Int64, head: Int32) -> tuple[list[Float32], list[Float32]]:
        """Its own values and its partner's, from that head of the token."""
        first = head * self.heads.width
        own = read_floats(self.dtype, token, first + piece.column, PIECE_VALUES, piece.exists)
        return own, read_floats(self.dtype, token, first + piece.partner, PIECE_VALUES, piece.turns)

    def words(self, arguments: Any, piece: Piece, own: list[Float32], partner: list[Float32]) -> list[Int32]:
        """By whole warps."""
        terms = zip(own, piece.cos, partner, piece.sin, strict=True)
        values = [a * cos + b * sin for a, cos, b, sin in terms]
        if self.heads.gains is not None:
            mean = sum_over_lanes(sum(x * x for x in own), self.team) * (1 / self.heads.width)
            factor = ptx.select(~piece.is_value, ptx.rsqrt(mean + arguments.eps), 1)
            values = [x * factor for x in values]
        return dtypes.to_words(self.dtype, values)


class Rotate(Rotation):
    """See `ops.rotary.rotate`. A block takes some heads of one token."""

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        threads = (arguments.heads + 2 * arguments.key_heads) * self.team
        grid = [arguments.batch * arguments.tokens, (threads + (_THREADS - 1)) // _THREADS]
        pdl.launch(self.kernel(arguments), arguments.pdl, stream, grid, _THREADS)

    @cute.kernel(preprocess=False)
    def kernel(self, arguments: Arguments) -> None:
        pdl.wait()
        row, part = map(Int32, cute.arch.block_idx()[:2])
        thread, queries = part * _THREADS + Int32(cute.arch.thread_idx()[0]), arguments.heads
        sequence, slot = ptx.divide(row, arguments.tokens)
        [start] = ptx.load("global", arguments.starts + Int64(4 * sequence), when=arguments.starts != 0)
        angle = cutlass.max(slot - cutlass.max(start, 0), 0)
        piece = self.piece(arguments, thread, queries, arguments.key_heads, angle)

        cached_heads, head_bytes = 2 * arguments.key_heads, 2 * self.heads.width
        token = arguments.qkv + Int64(row) * Int64(queries + cached_heads) * head_bytes
        words = self.words(arguments, piece, *self.load(piece, token, piece.head))
        query = arguments.out + (Int64(row) * Int64(queries) + Int64(piece.head)) * head_bytes
        place = Int64(sequence * cached_heads + piece.head - queries) * Int64(arguments.capacity) + Int64(
            slot
        )
        target = Int64(cutlass.select_(piece.head < queries, query, arguments.cache + place * head_bytes))
        ptx.store("global", target + Int64(2 * piece.column), words, piece.exists)
