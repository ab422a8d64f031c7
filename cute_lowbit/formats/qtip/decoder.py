"""QTIP's strings of bits to fp16 or bf16. `layout` describes the two layouts."""

from itertools import chain
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64

from cute_lowbit.device import dtypes, memory, ptx
from cute_lowbit.device.dtypes import pick_bytes
from cute_lowbit.device.ptx import funnel
from cute_lowbit.formats.qtip import trellis
from cute_lowbit.formats.qtip.layout import HEAD_BYTES, LANES, UNIT_TILES
from cute_lowbit.formats.qtip.trellis import HASH_BITS, PUBLISHED_TABLE_BITS, TILE, Code
from cute_lowbit.formats.trellis_decoder import add_halves, multiply_add
from cute_lowbit.gemm.common.decoder import Decoder

_SIGN = 0x8000
_ENTRIES = 2**PUBLISHED_TABLE_BITS
# Adding a small integer to the bits of this float adds it to the value.
_ANCHOR, _ANCHOR_BITS = 1.5 * 2**23, 0x4B400000


def _half(word: Int32, which: int) -> Int32:
    """One half of a word at its low end, under bits that may be anything."""
    return ptx.shift_right(word, 16) if which else word


class _TrellisDecoder(Decoder):
    """A step is one tile. The table's rows, where there is one, have dtype `stored`."""

    def __init__(self, operand: Any, bits: int, group: int, stored: Any) -> None:
        super().__init__(operand)
        self.bits, self.group, self.stored = bits, group, dtypes.OF[stored]
        self.stored_bytes = self.stored.width // 8

    def _read_fields(self, address: Int32, size: int) -> list[list[Int32]]:
        """For each group of a unit, the words that hold its tiles' fields of `size` bytes."""
        starts = [address + first * LANES * self.bits for first in range(0, UNIT_TILES, self.group)]
        return [memory.read("shared", start, self.group * size) for start in starts]

    def _field(self, groups: list[list[Int32]], size: int, tile: int) -> tuple[Int32, int]:
        """The word with a tile's field, and the field's place in it."""
        word, place = divmod(tile % self.group, 4 // size)
        return groups[tile // self.group][word], place

    def _as_operands(self, words: list[Int32]) -> Int32:
        """Two of the table's values, as one register of a fragment."""
        if self.stored is self.operand:
            return words[0]
        return ptx.pack_pair(self.operand, *dtypes.to_floats(self.stored, words))


class _Bytes(NamedTuple):
    """A lane's part of a unit in the kernel layout. Words are indexed [group][word]."""

    heads: list[list[Int32]]
    rests: list[list[Int32]]
    next_heads: list[list[Int32]]
    table: Int32
    copy: Int32
    """The offset of this lane's copy in an entry of the table."""


class HybridDecoder(_TrellisDecoder):
    """The published code: a 16-bit state is hashed to a row of the table and a sign, giving two weights.

    A register costs at most one shift or permute to cut the state, a multiply-add to hash it, a mask and a
    load; 32 `copies` add a multiply-add, and a table that is not `signed` one more logic operation.
    The bits above a state are never cleared, since they can't reach the low half of its hash.
    """

    def __init__(self, operand: Any, bits: int, group: int, stored: Any, copies: int, signed: bool) -> None:
        super().__init__(operand, bits, group, stored)
        self.copies, self.signed = copies, signed
        self.entry_bytes = 4 * copies

    def fill_table(self, table: Int32, source: Int64, thread: Int32, threads: int) -> None:
        """A thread writes all copies of a row, in an order that keeps it out of its neighbours' banks."""
        firsts, row_bytes = range(0, _ENTRIES, threads), 2 * self.stored_bytes
        wanted = [thread < _ENTRIES - first if first + threads > _ENTRIES else None for first in firsts]
        source += Int64(thread * row_bytes)
        rows = [
            memory.read("global", source + first * row_bytes, row_bytes, when)
            for first, when in zip(firsts, wanted, strict=True)
        ]
        own = thread * self.entry_bytes + (thread * (self.copies // 2) & (self.entry_bytes - memory.WIDEST))
        places = [table + (own ^ offset) for offset in range(0, self.entry_bytes, memory.WIDEST)]
        for first, when, row in zip(firsts, wanted, rows, strict=True):
            for sign in range(1 + self.signed):
                copies = [self._as_operands(row) ^ sign * _SIGN] * 4
                for place in places:
                    ptx.store("shared", place + (first + sign * _ENTRIES) * self.entry_bytes, copies, when)

    def load(self, unit: Int32, lane: Int32, table: Int32) -> _Bytes:
        pitch, rest = self.group * HEAD_BYTES, self.bits - HEAD_BYTES
        rests = unit + lane * (self.group * rest) + LANES * pitch
        return _Bytes(
            heads=self._read_fields(unit + lane * pitch, HEAD_BYTES),
            rests=self._read_fields(rests, rest) if rest else [],
            next_heads=self._read_fields(unit + (lane + 1 & LANES - 1) * pitch, HEAD_BYTES),
            table=table,
            copy=4 * (lane & self.copies - 1),
        )

    def fragment(self, loaded: _Bytes, step: int) -> list[Int32]:
        return [self._pair(state, loaded) for state in self._states(loaded, step)]

    def _states(self, loaded: _Bytes, tile: int) -> list[Int32]:
        """Call the lane's own bytes a, b, c, d and the next lane's head y, z."""
        head, half = self._field(loaded.heads, HEAD_BYTES, tile)
        following, _ = self._field(loaded.next_heads, HEAD_BYTES, tile)
        ab, skip = _half(head, half), 2 * half
        if self.bits == 2:
            zaby = pick_bytes(head, following, 0x4105 + 0x1111 * skip)
            return [ab, ptx.shift_right(zaby, 4), zaby, funnel(zaby, zaby, 4)]
        rest, place = self._field(loaded.rests, self.bits - HEAD_BYTES, tile)
        if self.bits == 3:
            cyz = pick_bytes(rest, following, (place << 12) + 0x540 + 0x110 * skip)
            return [ab, funnel(ab, cyz, 6), funnel(ab, cyz, 12), ptx.shift_right(cyz, 14)]
        across = 0x05 + 0x11 * skip
        return [ab, pick_bytes(head, rest, across), _half(rest, half), pick_bytes(rest, following, across)]

    def _pair(self, state: Int32, loaded: _Bytes) -> Int32:
        hashed = multiply_add(state, state, state)
        # Where the hash holds the row number, it is already the row's offset among 16 copies.
        row_mask = (_ENTRIES << self.signed) - 1 << HASH_BITS - 1 - PUBLISHED_TABLE_BITS
        if self.copies == LANES:
            address = multiply_add(hashed & row_mask, 2, loaded.table + loaded.copy)
        else:
            address = loaded.table + ptx.mask_and_flip(hashed, row_mask, loaded.copy)
        pair = ptx.load("shared", address)[0]
        return pair if self.signed else ptx.mask_and_flip(hashed, _SIGN, pair)


class _Windows(NamedTuple):
    """A lane's part of a unit in the plain layout."""

    words: list[tuple[Int32, ...]]
    """For each tile and register, the string from the first weight's state on."""
    columns: list[Int32]
    """For each register, which of that state's weights it starts with."""
    tlut: Int64 | None


class PlainDecoder(_TrellisDecoder):
    """Any codebook over the plain layout. A table stays in global memory, and is read through the cache."""

    def __init__(self, operand: Any, code: Code, group: int, stored: Any) -> None:
        super().__init__(operand, code.bits, group, stored)
        self.code = code

    def fill_table(self, table: Int32, source: Int64, thread: Int32, threads: int) -> None:
        ptx.emit("st.shared.b64 [$0], $1", [], table, source, when=thread == 0)

    def load(self, unit: Int32, lane: Int32, table: Int32) -> _Windows:
        corner = (lane >> 2) * TILE + 2 * (lane & 3)
        positions = [corner + column + row * TILE for column in (0, 8) for row in (0, 8)]
        columns = [position & self.code.per_state - 1 for position in positions]
        starts = [(position & -self.code.per_state) * self.bits for position in positions]
        has_table = self.code.mode in trellis.TABLE_MODES
        return _Windows(
            list(zip(*(self._windows(unit, start) for start in starts), strict=True)),
            columns,
            ptx.emit("ld.shared.b64 $0, [$1]", [Int64], table)[0] if has_table else None,
        )

    def _windows(self, unit: Int32, start: Int32) -> list[Int32]:
        """32 bits of every tile's string."""
        word = start >> 5
        following = Int32(cutlass.select_(word == 8 * self.bits - 1, 0, word + 1))
        starts = [unit + index * (4 * self.group) for index in (word, following)]
        highs, lows = (chain.from_iterable(self._read_fields(address, 4)) for address in starts)
        return [funnel(high, low, start) for high, low in zip(highs, lows, strict=True)]

    def fragment(self, loaded: _Windows, step: int) -> list[Int32]:
        return [
            self._pair(window, column, loaded.tlut)
            for window, column in zip(loaded.words[step], loaded.columns, strict=True)
        ]

    def _pair(self, window: Int32, column: Int32, tlut: Int64 | None) -> Int32:
        windows = [window, window << self.bits] if self.code.per_state == 1 else [window]
        states = [ptx.shift_right(each, 32 - self.code.state_bits) for each in windows]
        if tlut is not None:
            return self._look_up(states, column, tlut)
        multiplier, increment = trellis.GENERATORS[self.code.mode]
        words = [multiply_add(state, multiplier, increment) for state in states]
        if self.code.mode == "3inst":
            return add_halves(self.operand, words)
        if self.code.mode == "2mad":
            words = [
                ptx.compute("mad.hi.u32", Int32, word, trellis.SECOND_MULTIPLIER, word) for word in words
            ]
        return ptx.pack_pair(self.operand, *map(self._add_bytes, words))

    def _look_up(self, states: list[Int32], column: Int32, tlut: Int64) -> Int32:
        code = self.code
        hashes = [multiply_add(state, state, state) for state in states]
        rows = [ptx.shift_right(h, code.index_shift) & 2**code.table_bits - 1 for h in hashes]
        addresses = [
            tlut + (Int64(row) * code.per_state + Int64(column)) * self.stored_bytes
            for row in (states if code.mode == "lut" else rows)
        ]
        size = 2 * self.stored_bytes // len(states)
        words = [word for address in addresses for word in memory.read("global", address, size)]
        pair = self._as_operands([pick_bytes(words[0], words[1], 0x5410)] if size == 2 else words)
        return ptx.mask_and_flip(hashes[0], _SIGN, pair) if code.mode == "quantlut_sym" else pair

    def _add_bytes(self, word: Int32) -> Float32:
        raised = ptx.compute("dp4a.u32.u32", Int32, word, 0x01010101, _ANCHOR_BITS - trellis.BYTE_SUM_MEAN)
        factor, offset = Float32(trellis.BYTE_SUM_RECIPROCAL), Float32(-_ANCHOR * trellis.BYTE_SUM_RECIPROCAL)
        return ptx.compute("fma.rn.f32", Float32, ptx.bitcast(raised, Float32), factor, offset)
