"""A tile's swizzle and bank pattern, drawn for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from .swizzle import MODES, UNIT
from .tile import Tile

_LINE = 128  # Bytes across the 32 banks.
_GROUPS = _LINE // UNIT  # A 16-byte unit covers a group of four banks.
_BACKGROUNDS = (217, 223, 229, 157, 159, 153, 183, 252)  # Pale entries of the 256-colour palette.
_MOST_COLUMNS = 32


class Picture:
    """Sees a tile as lines of 16-byte pieces. A line runs along the contiguous mode."""

    def __init__(self, tile: Tile, start: int, most_lines: int, colour: bool) -> None:
        self.tile, self.start, self.most_lines, self.colour = tile, start, most_lines, colour
        self.lines, length = (tile.rows, tile.k) if tile.major == "K" else (tile.k, tile.rows)
        self.per_piece = 8 * UNIT // tile.elem_bits
        self.pieces = length // self.per_piece

    def draw(self) -> Iterator[str]:
        yield from (*self._facts(), "", *self._memory(), "", *self._banks(), "", self._conflicts())

    def _element(self, line: int, piece: int) -> tuple[int, int]:
        along = piece * self.per_piece
        return (line, along) if self.tile.major == "K" else (along, line)

    def _address(self, line: int, piece: int) -> int:
        return self.tile.address(*self._element(line, piece), self.start)

    def _paint(self, text: str, shade: int) -> str:
        return f"\x1b[38;5;16;48;5;{_BACKGROUNDS[shade % _GROUPS]}m{text}\x1b[0m" if self.colour else text

    def _facts(self) -> Iterator[str]:
        tile, d = self.tile, self.tile.descriptor(self.start)
        yield f"tile        {tile.rows} rows x {tile.k} elements of {tile.elem_bits} bits"
        yield f"stored      {tile.major}-major, swizzle {tile.swizzle}, atom order {tile.atom_order}"
        yield f"size        {tile.nbytes} bytes, aligned to {tile.alignment}"
        yield f"layout      {tile.layout} for one K slice, in 16-byte units"
        yield f"descriptor  {d.encode():#018x} ({d.arch}; start {d.start}, lbo {d.lbo}, sbo {d.sbo} bytes)"
        yield f"k_steps     {', '.join(map(str, tile.k_steps))} (a slice is {tile.slice_k} elements)"

    def _memory(self) -> Iterator[str]:
        stored = {self._address(ln, p): (ln, p) for ln in range(self.lines) for p in range(self.pieces)}
        addresses = range(self.start // _LINE * _LINE, self.start + self.tile.nbytes, _LINE)
        yield "Shared memory: the row,k at which each 16 bytes begin"
        yield (
            "  banks " + "".join(f"{f'{4 * group}-{4 * group + 3}':^9}" for group in range(_GROUPS)).rstrip()
        )
        for address in addresses[: self.most_lines]:
            cells = (self._cell(stored.get(address + UNIT * group)) for group in range(_GROUPS))
            yield f"{address:#07x} {''.join(cells)}".rstrip()
        yield from _left_out(len(addresses) - self.most_lines)

    def _cell(self, place: tuple[int, int] | None) -> str:
        if place is None:
            return " " * 9
        row, k = self._element(*place)
        return self._paint(f"{row:>4},{k:<4}", place[1])

    def _banks(self) -> Iterator[str]:
        down, across = ("row", "K") if self.tile.major == "K" else ("k", "the rows")
        yield f"The tile: the first of the four banks under each 16 bytes along {across}"
        for line in range(min(self.lines, self.most_lines)):
            groups = (_group(self._address(line, piece)) for piece in range(min(self.pieces, _MOST_COLUMNS)))
            cells = "".join(self._paint(f"{4 * group:>2} ", group) for group in groups)
            yield f"{down:>3} {line:<4}{cells}{'...' * (self.pieces > _MOST_COLUMNS)}".rstrip()
        yield from _left_out(self.lines - self.most_lines)

    def _conflicts(self) -> str:
        lines = MODES[self.tile.swizzle].lines
        column = [(line, piece) for line in range(lines) for piece in range(_GROUPS // lines)]
        here = _ways(self._address(line, piece) for line, piece in column)
        plain = _ways((line * self.pieces + piece) * UNIT for line, piece in column)
        return f"Reading a column of {lines} x {_LINE // lines} bytes: {here} (as a plain array: {plain})"


def _group(address: int) -> int:
    return address % _LINE // UNIT


def _ways(addresses: Iterable[int]) -> str:
    ways = max(Counter(map(_group, addresses)).values())
    return "no bank conflict" if ways == 1 else f"{ways}-way conflict"


def _left_out(count: int) -> Iterator[str]:
    if count > 0:
        yield f"... {count} more (--lines shows them)"
