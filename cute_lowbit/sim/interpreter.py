"""Runs the warps of one cluster to their end."""

from __future__ import annotations

from collections import Counter

from . import lanes
from .errors import SimulationError
from .machine import Cluster, Warp
from .program import EXIT, BasicBlock, Program, describe
from .schedules import Schedule

MAX_BASIC_BLOCKS = 20_000_000  # per cluster; minutes of simulation


class Interpreter:
    def __init__(self, program: Program, cluster: Cluster, schedule: Schedule, visits: Counter[int]) -> None:
        self._program = program
        self._cluster = cluster
        self._schedule = schedule
        self._visits = visits
        self._executed = 0
        self._warps = [warp for block in cluster.blocks for warp in block.warps]
        for warp in self._warps:
            program.registers.install(warp)

    def run(self) -> None:
        while warps := [warp for warp in self._warps if warp.alive]:
            before = self._executed
            for warp in self._schedule.order(warps):
                self._take_turn(warp)
                self._finish_work(stalled=False)
            if self._executed == before and not self._finish_work(stalled=True):
                self._break_stall(warps)
            if self._executed > MAX_BASIC_BLOCKS:
                raise SimulationError("deadlock", f"{warps[0].name} seems to loop for ever")
        while self._finish_work(stalled=True):
            pass

    def _finish_work(self, stalled: bool) -> bool:
        busy = self._cluster.busy
        stream = self._schedule.pick(busy, stalled) if busy else None
        if stream is None:
            return False
        if stream.queue:
            stream.finish_next()
        if not stream.queue:
            busy.remove(stream)
        return True

    def _break_stall(self, warps: list[Warp]) -> None:
        """Lanes prefer to wait for the rest of their warp, but go on alone rather than deadlock."""
        if any(wait.ready() for warp in warps for wait, _, _ in warp.waits):
            return
        if not any(warp.joins for warp in warps):
            report = "".join(f"\n  {warp.name}: {line}" for warp in warps for line in self._explain(warp))
            rule = "divergence" if any(warp.paths and not warp.waits for warp in warps) else "deadlock"
            raise SimulationError(rule, f"no warp can go on{report}")
        for warp in warps:
            warp.joins.clear()

    def _explain(self, warp: Warp) -> list[str]:
        blocks = self._program.blocks
        return [
            f"{describe(blocks[start].statements[-1])} waits for {wait.describe()}"
            for wait, start, _ in warp.waits
        ] + [
            f"lanes {mask:#010x} wait for the rest of the warp at {describe(blocks[start].statements[0])}"
            for start, mask in warp.paths.items()
        ]

    def _take_turn(self, warp: Warp) -> None:
        for entry in warp.waits and [entry for entry in warp.waits if entry[0].ready()]:
            wait, start, mask = entry
            warp.waits.remove(entry)
            wait.finish()
            self._send(warp, self._program.blocks[start].following, mask)
        for _ in range(self._schedule.quantum() if warp.paths else 0):
            chosen = self._choose_path(warp)
            if chosen is None:
                return
            self._execute(warp, chosen, warp.paths.pop(chosen))

    def _choose_path(self, warp: Warp) -> int | None:
        """The earliest basic block whose lanes need not wait for others."""
        for start, mask in sorted(warp.paths.items()):
            if mask == warp.alive:
                warp.joins.clear()
                return start
            members = self._program.blocks[start].members
            wanted = warp.joins.get(start, 0) | (members(warp, mask) if members else 0)
            if not wanted & warp.alive & ~mask:
                warp.joins.pop(start, None)
                return start
        return None

    def _execute(self, warp: Warp, start: int, mask: int) -> None:
        block = self._program.blocks[start]
        self._visits[start] += 1
        self._executed += 1
        wait = step = None
        try:
            for step in block.steps:
                wait = step(warp, mask)
            step = None
            if wait:
                warp.waits.append((wait, start, mask))
            elif block.targets:
                self._jump(warp, start, block, mask)
            else:
                self._send(warp, block.following, mask)
        except SimulationError as error:
            position = block.steps.index(step) if step else -1
            place = describe(block.statements[position]) if block.statements else "the kernel's end"
            error.locate(f"{warp.name}, {place}")
            raise

    def _jump(self, warp: Warp, start: int, block: BasicBlock, mask: int) -> None:
        taken = block.condition(warp, mask) if block.condition else mask
        ways = [(block.following, mask ^ taken)] if taken != mask else []
        if taken and block.selector:
            for (choice,), chosen in lanes.group(taken, block.selector(warp, taken)).items():
                if choice >= len(block.targets):
                    raise SimulationError("bounds", f"the jump table has no entry {choice}")
                ways.append((block.targets[choice], chosen))
        elif taken:
            ways.append((block.targets[0], taken))
        if len(ways) > 1 and (meeting := self._program.meeting_points[start]) != EXIT:
            warp.joins[meeting] = warp.joins.get(meeting, 0) | mask
        for target, chosen in ways:
            self._send(warp, target, chosen)

    @staticmethod
    def _send(warp: Warp, target: int, mask: int) -> None:
        if target == EXIT:
            warp.exit(mask)
        else:
            warp.paths[target] = warp.paths.get(target, 0) | mask
