"""The state of one mbarrier."""

from __future__ import annotations

from .errors import SimulationError
from .lanes import Array
from .ordering import TMEM_FENCED, Agents, join, stamp

_LIMIT = 1 << 20


class MBarrier:
    """It is also the agent of the copies that signal it: those of its nth phase happen at time n."""

    def __init__(self, name: str, agents: Agents) -> None:
        self.name = name
        self.agent = agents.add(f"a copy that signals {name}")
        self.time = 1
        self.live = False
        self.initialised_at = 0  # a stamp
        self.clock = agents.new_clock()  # what a successful wait learns
        self._arrivals = agents.new_clock()
        self._expected = self._pending = self._balance = self._phase = 0
        self._observed = True

    def __str__(self) -> str:
        return (
            f"{self.name}, whose phase {self._phase} lacks {self._pending} of {self._expected} arrivals "
            f"and {self._balance} bytes"
        )

    def initialise(self, count: int, at: int) -> None:
        if not 0 < count < _LIMIT:
            raise SimulationError("mbarrier", f"{self.name} cannot expect {count} arrivals")
        self._expected = self._pending = count
        self._balance = self._phase = 0
        self.live = self._observed = True
        self.initialised_at = at

    def passes(self, parity: int) -> bool:
        return self._phase & 1 != parity

    def observe(self) -> Array:
        self._observed = True
        return self.clock

    def record(self, clock: Array) -> None:
        join(self._arrivals, clock)

    def expect_arrivals(self, count: int) -> None:
        self._pending += count

    def arrive(self, count: int, clock: Array) -> None:
        if not self._observed:
            raise SimulationError("mbarrier-phase", f"nobody has waited for the previous phase of {self}")
        if not 0 < count <= self._pending:
            raise SimulationError("mbarrier", f"{count} arrivals on {self}")
        self.record(clock)
        self._pending -= count
        self._advance()

    def expect_bytes(self, count: int) -> None:
        """Negative when bytes land."""
        self._balance += count
        if abs(self._balance) >= _LIMIT:
            raise SimulationError("mbarrier", f"the byte count overflows on {self}")
        self._advance()

    def _advance(self) -> None:
        if self._pending or self._balance:
            return
        self._arrivals[:TMEM_FENCED, self.agent] = stamp(self.agent, self.time)
        self.clock = self._arrivals.copy()
        self._pending, self._observed = self._expected, False
        self._phase += 1
        self.time += 1
