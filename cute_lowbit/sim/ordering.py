"""Happens-before, by vector clocks, so that a race is found whether or not the schedule exposes it.

An *agent* is a warp or a stream of asynchronous work. A *stamp* names one access: the agent, the
agent's time and the PTX line, packed so that stamps of one agent compare by time. A *clock* holds,
for every agent, the latest stamp known to be in the past. It has a row for each sense of "known".
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .errors import SimulationError, unsupported
from .lanes import Array, any_of

ORDERED = 0  # it has happened
VISIBLE = 1  # and was released: ordinary loads see it
PROXY_FENCED = 2  # and passed fence.proxy.async: TMA and tensor cores see it
INIT_FENCED = 3  # and passed fence.mbarrier_init
TMEM_FENCED = 4  # and passed tcgen05.fence::before_thread_sync
_ROWS = 5

_AGENT_SHIFT, _TIME_SHIFT = 48, 20
_AGENT_SHIFTS = np.array(_AGENT_SHIFT)  # NumPy takes as long to convert an int as to shift by it.
_ANY_LINE = (1 << _TIME_SHIFT) - 1
_NEVER = 1 << _TIME_SHIFT  # the time of agent 0 that no clock reaches

_ADVICE = {
    "race": "no barrier or wait orders the two",
    "release": "only a relaxed barrier orders the two",
    "proxy-fence": "no fence.proxy.async lies between the two",
    "mbarrier-init-fence": "no fence.mbarrier_init lies between the two",
    "tcgen05-fence": "tcgen05.fence::before_thread_sync or ::after_thread_sync is missing between the two",
    "exit": "nothing has waited for that",
}


def stamp(agent: int, time: int, line: int = _ANY_LINE) -> int:
    return agent << _AGENT_SHIFT | time << _TIME_SHIFT | line


def agent_of(access_stamp: int) -> int:
    return access_stamp >> _AGENT_SHIFT


def join(clock: Array, other: Array) -> None:
    np.maximum(clock, other, out=clock)


class Access(NamedTuple):
    """One access, and what it knows. Missing something in `seen` but not in `ordered` breaks `rule`."""

    stamp: int
    ordered: Array
    seen: Array
    rule: str


class Agents:
    """The agents of one cluster."""

    def __init__(self, capacity: int, source: dict[int, str]) -> None:
        self._names = ["nobody"]
        self._source = source
        self._start = np.tile(np.arange(capacity) << _AGENT_SHIFT | _ANY_LINE, (_ROWS, 1))

    def add(self, name: str) -> int:
        if len(self._names) == self._start.shape[1]:
            raise unsupported("a kernel with this many barriers")
        self._names.append(name)
        return len(self._names) - 1

    def new_clock(self) -> Array:
        return self._start.copy()

    def conflict(self, what: str, earlier: int, access: Access) -> SimulationError:
        agent, line = agent_of(earlier), earlier & _ANY_LINE
        if not agent:
            return SimulationError("mbarrier", f"this touches the bytes of the live mbarrier of line {line}")
        rule = access.rule if access.rule == "exit" or earlier <= access.ordered[agent] else "race"
        other = f"{self._names[agent]} at line {line}, `{self._source[line]}`"
        return SimulationError(rule, f"{what} by {other}; {_ADVICE[rule]}")


class History:
    """For each cell of a memory, the last write, and every agent's last read."""

    def __init__(self, agents: Agents, memory: str, cells: int) -> None:
        self._agents = agents
        self._memory = memory
        self._writes = np.zeros(cells, np.int64)
        self._reads = np.zeros((0, cells), np.int64)
        self._row_of: dict[int, int] = {}
        self._readers = np.zeros(0, np.intp)
        self._last_reads = np.zeros(0, np.int64)  # each reader's latest, of any cell
        self.latest: dict[int, int] = {}  # each agent's last access to any cell

    def subdivide(self, parts: int) -> None:
        self._writes = self._writes.repeat(parts)
        self._reads = self._reads[: len(self._readers)].repeat(parts, axis=1)

    def read(self, cells: Array, access: Access) -> None:
        self._check_writes(cells, access, "reads")
        agent = agent_of(access.stamp)
        if agent not in self._row_of:
            self._add_reader(agent)
        row = self._row_of[agent]
        self._reads[row][cells] = self.latest[agent] = access.stamp
        if access.stamp > self._last_reads.item(row):
            self._last_reads[row] = access.stamp

    def write(self, cells: Array, access: Access) -> None:
        self._check_writes(cells, access, "overwrites")
        known = access.seen[self._readers]
        if any_of(self._last_reads > known):
            reads = np.maximum.reduce(self._reads[: len(known)].take(cells, axis=1), axis=1)
            self._refuse(reads, known, access, "overwrites", "read")
        self._writes[cells] = self.latest[agent_of(access.stamp)] = access.stamp

    def reserve(self, cells: Array, line: int | None) -> None:
        """Makes any access to an mbarrier's cells a conflict, until `line` is None."""
        self._writes[cells] = 0 if line is None else _NEVER | line

    def _check_writes(self, cells: Array, access: Access, verb: str) -> None:
        writes = self._writes[cells]
        self._refuse(writes, access.seen[writes >> _AGENT_SHIFTS], access, verb, "written")

    def _refuse(self, earlier: Array, known: Array, access: Access, verb: str, participle: str) -> None:
        unknown = earlier > known
        if any_of(unknown):
            suspects = earlier[unknown]
            unordered = suspects > access.ordered.take(suspects >> _AGENT_SHIFT)
            what = f"this {verb} {self._memory} {participle}"
            raise self._agents.conflict(what, int(suspects[unordered.argmax()]), access)

    def _add_reader(self, agent: int) -> None:
        count = len(self._readers)
        if count == len(self._reads):
            grown = np.zeros((max(16, 2 * count), len(self._writes)), np.int64)
            grown[:count] = self._reads
            self._reads = grown
        self._row_of[agent] = count
        self._readers = np.array(list(self._row_of), np.intp)
        self._last_reads = np.append(self._last_reads, 0)
