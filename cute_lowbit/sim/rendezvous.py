"""The state of a named barrier, or of a cluster's barrier."""

from __future__ import annotations

from .errors import SimulationError
from .lanes import Array
from .ordering import Agents, join


class Round:
    """One use of a barrier."""

    def __init__(self, agents: Agents) -> None:
        self.clock = agents.new_clock()
        self.arrived: set[int] = set()
        self.expected: int | None = None  # in warps; None for all that have not exited
        self.done = False
        self.votes = 0  # the threads that came to a counting barrier with a true predicate


class Rendezvous:
    def __init__(self, name: str, agents: Agents, running: set[int]) -> None:
        self._name = name
        self._agents = agents
        self._running = running  # kept up to date by the owner
        self._round = Round(agents)

    def __str__(self) -> str:
        expected = self._round.expected or len(self._running | self._round.arrived)
        return f"{self._name}, which {len(self._round.arrived)} of {expected} warps have reached"

    def arrive(self, warp: int, clock: Array, expected: int | None) -> Round:
        current = self._round
        if warp in current.arrived:
            raise SimulationError("barrier", f"this warp arrives a second time at {self}")
        if current.arrived and None not in (expected, current.expected) and expected != current.expected:
            raise SimulationError("barrier", f"this warp expects {expected} warps at {self}")
        current.expected = expected
        current.arrived.add(warp)
        self.update(clock)
        return current

    def leave(self, clock: Array) -> None:
        """A warp has exited, which counts as arriving where no thread count was given."""
        if self._round.expected is None:
            self.update(clock)

    def update(self, clock: Array) -> None:
        current = self._round
        join(current.clock, clock)
        everyone = current.expected is None and self._running <= current.arrived
        if everyone or len(current.arrived) == current.expected:
            current.done = True
            self._round = Round(self._agents)
