"""Global, shared, local and parameter memory.

Data moves as a matrix of bytes with a row for each address. Beside it goes a matrix of booleans that
marks the undefined bytes, or None when there are none.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from .errors import SimulationError
from .lanes import Array, any_of
from .ordering import Access, Agents, History

# A generic address is a global one, or an offset into one of these windows.
WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "const": 0, "shared": 1, "param": 2, "local": 3}
RANK_SHIFT = 24  # A shared address holds its block's rank in the cluster from this bit.
SHARED_START = 1024  # The hardware reserves what lies below.
_WIDEST = 32
_GARBAGE = 0xCD

Loaded = tuple[Array, Array | None]


def check_alignment(addresses: Array | int, size: int, space: str) -> None:
    misaligned = addresses & (size - 1)
    if np.count_nonzero(misaligned):
        address = np.ravel(addresses)[np.flatnonzero(misaligned)[0]]
        raise SimulationError("alignment", f"{space} address {address:#x} is not a multiple of {size}")


def swizzle(addresses: Array, width: int) -> Array:
    """Where the swizzle of `width` bytes (16 for none) puts these shared addresses."""
    return addresses ^ (addresses >> 3) & (width - 16)


class GlobalMemory:
    """This process's own memory, restricted to the spans of the launch's tensors."""

    def __init__(self, spans: Sequence[tuple[int, int]], unsettled: Sequence[tuple[int, int]] = ()) -> None:
        self._unsettled = unsettled
        self._spans = sorted(spans)
        self._starts = np.array([start for start, _ in self._spans], np.int64)
        # Indexed by the number of spans that start at or below an address.
        self._limits = np.maximum.accumulate(np.array([-(2**62)] + [end for _, end in self._spans]))
        self._base = self._spans[0][0] // _WIDEST * _WIDEST if spans else 0
        length = max(0, int(self._limits[-1]) - self._base) // _WIDEST * _WIDEST + _WIDEST
        # Mostly unmapped: index it only with checked addresses, and never copy or print it.
        self._bytes = np.frombuffer(memoryview((ctypes.c_char * length).from_address(self._base)), np.uint8)

    def check_range(self, addresses: Array, sizes: Array | int) -> None:
        outside = addresses > self._limits.take(self._starts.searchsorted(addresses, "right")) - sizes
        if any_of(outside):
            address = int(addresses[outside][0])
            message = f"the global access at {address:#x} is not inside any tensor"
            if self._spans:
                start, end = min(self._spans, key=lambda span: min(abs(edge - address) for edge in span))
                message += f"; it is at byte {address - start} of the nearest, which spans {end - start}"
            raise SimulationError("bounds", message)
        if self._unsettled and any(
            any_of((addresses < end) & (addresses + sizes > start)) for start, end in self._unsettled
        ):
            raise SimulationError(
                "dependent-launch",
                "the previous kernel may still use this, as no griddepcontrol.wait comes first",
            )

    def _rows(self, addresses: Array, size: int) -> Array:
        self.check_range(addresses, size)
        check_alignment(addresses, size, "global")
        return (addresses - self._base) // size

    def load(self, addresses: Array, size: int) -> tuple[Array, None]:
        return self._bytes.reshape(-1, size).take(self._rows(addresses, size), axis=0), None

    def store(self, addresses: Array, data: Array, undefined: Array | None) -> None:
        refuse_undefined(undefined)
        size = data.shape[1]
        self._bytes.reshape(-1, size)[self._rows(addresses, size)] = data

    def view(self, address: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
        """A writable, strided view of bytes that all lie in one tensor."""
        extent = 1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
        self.check_range(np.array([address]), extent)
        start = address - self._base
        return np.ndarray(shape, np.uint8, self._bytes[start : start + extent].data, 0, strides)


def refuse_undefined(undefined: Array | None) -> None:
    if undefined is not None and any_of(undefined):
        raise SimulationError(
            "poison", "a value stored to global memory depends on a register or memory that was never written"
        )


class Pieces:
    """So many bytes at each of some on-chip addresses, with all that follows from those alone."""

    def __init__(self, addresses: Array, size: int) -> None:
        self.addresses, self.size, self.rows = addresses, size, addresses // size
        self.start, self.end = int(np.minimum.reduce(addresses)), int(np.maximum.reduce(addresses)) + size
        self.are_aligned = not np.count_nonzero(addresses & (size - 1))
        self._cells = {size: self.rows}

    def cells(self, cell: int) -> Array:
        """The numbers of the cells of that size which they touch."""
        if cell not in self._cells:
            parts = np.arange(max(1, self.size // cell))
            self._cells[cell] = (parts[:, None] + self.addresses // cell).ravel()
        return self._cells[cell]


def by_rank(addresses: Array, size: int) -> list[tuple[int, Array | slice, Pieces]]:
    """For each block that shared addresses name: its rank, which of them, and their pieces there."""
    return _by_rank(addresses.tobytes(), size)


@functools.lru_cache(maxsize=8192)
def _by_rank(packed: bytes, size: int) -> list[tuple[int, Array | slice, Pieces]]:
    """Every block, and every lap of a ring, comes to the same addresses again."""
    ranks, offsets = np.divmod(np.frombuffer(packed, np.int64), 1 << RANK_SHIFT)
    distinct = set(ranks.tolist())
    choices = {rank: slice(None) if len(distinct) == 1 else ranks == rank for rank in distinct}
    return [(rank, chosen, Pieces(offsets[chosen], size)) for rank, chosen in choices.items()]


@functools.cache
def _opaque(size: int) -> np.dtype[np.void]:
    """NumPy assigns items of this type several times as fast as rows of so many bytes."""
    return np.dtype(f"V{size}")


class Memory:
    """On-chip memory for the addresses from `start` up to `end`. It begins undefined."""

    def __init__(self, space: str, start: int, end: int) -> None:
        self._space, self._start, self._end = space, start, end
        self.bytes = np.full(end // _WIDEST * _WIDEST + _WIDEST, _GARBAGE, np.uint8)
        self.undefined = np.ones(len(self.bytes), bool)

    def check(self, pieces: Pieces) -> None:
        addresses, size = pieces.addresses, pieces.size
        if pieces.start < self._start or pieces.end > self._end:
            outside = (addresses < self._start) | (addresses > self._end - size)
            raise SimulationError(
                "bounds",
                f"{size} bytes at {self._space} address {addresses[outside][0]:#x} "
                f"are not inside {self._start:#x} to {self._end:#x}",
            )
        if not pieces.are_aligned:
            check_alignment(addresses, size, self._space)

    def get(self, pieces: Pieces) -> Loaded:
        """Reads checked pieces."""
        rows, size = pieces.rows, pieces.size
        undefined = self.undefined.reshape(-1, size).take(rows, 0)
        return self.bytes.reshape(-1, size).take(rows, 0), undefined if any_of(undefined) else None

    def put(self, pieces: Pieces, data: Array, undefined: Array | None) -> None:
        """Writes checked pieces."""
        rows, item = pieces.rows, _opaque(pieces.size)
        self.bytes.view(item)[rows] = data.ravel().view(item)
        flags = np.zeros(1, item) if undefined is None else undefined.ravel().view(item)
        self.undefined.view(item)[rows] = flags


class SharedMemory(Memory):
    """One block's shared memory. Announce an access, which checks it for races, and then get or put."""

    def __init__(self, size: int, agents: Agents) -> None:
        super().__init__("shared", SHARED_START, SHARED_START + size)
        # Tracking words is four times quicker, and exact until something writes less than a word.
        self._cell = 4
        self.history = History(agents, "shared memory", len(self.bytes) // self._cell)

    def announce_read(self, pieces: Pieces, access: Access) -> None:
        self.check(pieces)
        self.history.read(pieces.cells(self._cell), access)

    def announce_write(self, pieces: Pieces, access: Access) -> None:
        self.check(pieces)
        if pieces.size < self._cell:
            self.history.subdivide(self._cell // pieces.size)
            self._cell = pieces.size
        self.history.write(pieces.cells(self._cell), access)

    def reserve(self, offset: int, line: int | None) -> None:
        """Gives eight bytes to the mbarrier that `line` initialises, or with None takes them back."""
        ((_, _, pieces),) = by_rank(np.array([offset]), 8)
        self.check(pieces)
        self.history.reserve(pieces.cells(self._cell), line)
        self.undefined[offset : offset + 8] = True
