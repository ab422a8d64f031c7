"""Blackwell's tensor memory: 128 lanes by 512 columns of 32-bit cells."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from .errors import SimulationError
from .lanes import Array
from .ordering import Agents, History

LANES, COLUMNS = 128, 512
_BAND = 16  # Every instruction touches whole bands of this many lanes, so races are tracked by band.


class TensorMemory:
    def __init__(self, agents: Agents) -> None:
        self.cells = np.full((LANES, COLUMNS), 0xCDCDCDCD, np.uint32)
        self.undefined = np.ones((LANES, COLUMNS), np.uint32)  # a nonzero byte for each undefined one
        self.history = History(agents, "tensor memory", LANES // _BAND * COLUMNS)
        self.allocations: dict[int, int] = {}  # first column to column count
        self.largest_request = COLUMNS  # 0 once the permit is relinquished

    def allocate(self, count: int) -> int:
        if count not in (32, 64, 128, 256, 512):
            raise SimulationError("tmem-allocation", f"{count} columns is not a power of two from 32 to 512")
        if count > self.largest_request:
            reason = "a smaller request" if self.largest_request else "tcgen05.relinquish_alloc_permit"
            raise SimulationError("tmem-allocation", f"a request for {count} columns follows {reason}")
        # From the top, to catch kernels that take the address to be zero.
        for start in range(COLUMNS - count, -1, -count):
            if all(start + count <= other or other + n <= start for other, n in self.allocations.items()):
                self.allocations[start] = self.largest_request = count
                self.undefined[:, start : start + count] = 0x01010101
                return start
        raise SimulationError("tmem-allocation", f"{count} more columns will never be free")

    def free(self, start: int, count: int) -> None:
        if self.allocations.pop(start, None) != count:
            raise SimulationError("tmem-allocation", f"{count} columns at {start:#x} are not an allocation")

    def region(self, bands: Iterable[int], start: int, count: int) -> Array:
        """The history's cells for `count` columns of the bands that begin at the given lanes."""
        if not any(first <= start and start + count <= first + n for first, n in self.allocations.items()):
            raise SimulationError(
                "tmem-bounds",
                f"columns {start} to {start + count - 1} are outside the allocations {self.allocations}",
            )
        rows = np.array([lane // _BAND * COLUMNS for lane in bands])
        return (rows[:, None] + np.arange(start, start + count)).ravel()
