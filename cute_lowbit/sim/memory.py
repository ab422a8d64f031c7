"""Global, shared, local and parameter memory.

Data moves as a matrix of bytes with a row for each address. Beside it goes a matrix of booleans that
marks the undefined bytes, or None when there are none.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from .errors import SimulationError
from .lanes import Array
from .ordering import Access, Agents, History

# A generic address is a global one, or an offset into one of these windows.
WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "const": 0, "shared": 1, "param": 2, "local": 3}
RANK_SHIFT = 24  # A shared address holds its block's rank in the cluster from this bit.
SHARED_START = 1024  # The hardware reserves what lies below.
_WIDEST = 32
_GARBAGE = 0xCD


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
        if np.count_nonzero(outside):
            address = int(addresses[outside][0])
            message = f"the global access at {address:#x} is not inside any tensor"
            if self._spans:
                start, end = min(self._spans, key=lambda span: min(abs(edge - address) for edge in span))
                message += f"; it is at byte {address - start} of the nearest, which spans {end - start}"
            raise SimulationError("bounds", message)
        if any(
            np.count_nonzero((addresses < end) & (addresses + sizes > start))
            for start, end in self._unsettled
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
    if undefined is not None and np.count_nonzero(undefined):
        raise SimulationError(
            "poison", "a value stored to global memory depends on a register or memory that was never written"
        )


class Memory:
    """On-chip memory for the addresses from `start` up to `end`. It begins undefined."""

    def __init__(self, space: str, start: int, end: int) -> None:
        self._space, self._start, self._end = space, start, end
        self.bytes = np.full(end // _WIDEST * _WIDEST + _WIDEST, _GARBAGE, np.uint8)
        self.undefined = np.ones(len(self.bytes), bool)

    def check(self, addresses: Array, size: int) -> None:
        outside = (addresses < self._start) | (addresses > self._end - size)
        if np.count_nonzero(outside):
            raise SimulationError(
                "bounds",
                f"{size} bytes at {self._space} address {addresses[outside][0]:#x} "
                f"are not inside {self._start:#x} to {self._end:#x}",
            )
        check_alignment(addresses, size, self._space)

    def get(self, addresses: Array, size: int) -> tuple[Array, Array | None]:
        """Reads checked addresses."""
        rows = addresses // size
        undefined = self.undefined.reshape(-1, size).take(rows, axis=0)
        data = self.bytes.reshape(-1, size).take(rows, axis=0)
        return data, undefined if np.count_nonzero(undefined) else None

    def put(self, addresses: Array, data: Array, undefined: Array | None) -> None:
        """Writes checked addresses."""
        size = data.shape[1]
        rows = addresses // size
        self.bytes.reshape(-1, size)[rows] = data
        self.undefined.reshape(-1, size)[rows] = False if undefined is None else undefined


class SharedMemory(Memory):
    """One block's shared memory. Announce an access, which checks it for races, and then get or put."""

    def __init__(self, size: int, agents: Agents) -> None:
        super().__init__("shared", SHARED_START, SHARED_START + size)
        # Tracking words is four times quicker, and exact until something writes less than a word.
        self._cell = 4
        self.history = History(agents, "shared memory", len(self.bytes) // self._cell)

    def _cells(self, addresses: Array, size: int) -> Array:
        self.check(addresses, size)
        starts = addresses // self._cell
        return starts if size <= self._cell else (np.arange(size // self._cell)[:, None] + starts).ravel()

    def announce_read(self, addresses: Array, size: int, access: Access) -> None:
        self.history.read(self._cells(addresses, size), access)

    def reserve(self, offset: int, line: int | None) -> None:
        """Gives eight bytes to the mbarrier that `line` initialises, or with None takes them back."""
        self.history.reserve(self._cells(np.array([offset]), 8), line)
        self.undefined[offset : offset + 8] = True

    def announce_write(self, addresses: Array, size: int, access: Access) -> None:
        if size < self._cell:
            self.history.subdivide(self._cell // size)
            self._cell = size
        self.history.write(self._cells(addresses, size), access)
