"""Asynchronous work: copies and tensor-core operations that finish some time after their issue."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple


class Wait(NamedTuple):
    """Returned by an instruction that blocks. `finish` runs as soon as `ready` has been seen true."""

    ready: Callable[[], bool]
    finish: Callable[[], None]
    describe: Callable[[], str]


class Stream:
    """Work that finishes in the order of issue. The nth operation happens at its agent's time n."""

    def __init__(self, agent: int) -> None:
        self.agent = agent
        self.issued = 0
        self.queue: deque[tuple[int, Callable[[], None]]] = deque()
        self._groups: list[tuple[int, int]] = []  # the committing lanes, and the last operation

    def finish_next(self) -> None:
        self.queue.popleft()[1]()

    def finish_through(self, time: int) -> None:
        while self.queue and self.queue[0][0] <= time:
            self.finish_next()

    def commit(self, mask: int) -> None:
        self._groups.append((mask, self.issued))

    def awaited(self, mask: int, allowed: int) -> int:
        """The last operation that must finish for these lanes to have at most `allowed` groups pending."""
        # Lanes count their groups separately; `pending[n]` holds those that have met more than n.
        pending = [0] * (allowed + 1)
        for committed, time in reversed(self._groups):
            carry = committed & mask
            for depth, met in enumerate(pending):
                pending[depth], carry = met | carry, met & carry
            if pending[allowed]:
                return time
        return 0
