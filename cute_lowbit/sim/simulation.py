"""The `simulate` context and the object that it yields."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from .launch import Launch
from .targets import TARGETS

if TYPE_CHECKING:
    import torch

SCHEDULES = ("eager", "late", "random")

_active: ContextVar[Simulation | None] = ContextVar("cute_lowbit_simulation", default=None)


class Simulation:
    """A simulated GPU. `instructions` counts the opcodes that its warps have executed."""

    def __init__(self, target: str, schedule: str = "random", seed: int = 0) -> None:
        if not isinstance(target, str) or target not in TARGETS:
            raise ValueError(f"target is {target!r}; wanted one of {', '.join(TARGETS)}")
        if schedule not in SCHEDULES:
            raise ValueError(f"schedule is {schedule!r}; wanted one of {', '.join(SCHEDULES)}")
        if not isinstance(seed, int):
            raise ValueError(f"seed is {seed!r}; wanted an integer")
        self.target = target
        self.schedule = schedule
        self.sm_count = TARGETS[target].sm_count
        self.instructions: Counter[str] = Counter()
        self.launches: list[Launch] = []
        # Rules that are not enforced. Calibration needs this, as shipped kernels break a few.
        self.waived: set[str] = set()
        self._random = random.Random(seed)

    @property
    def gpu(self) -> tuple[str, int]:
        return self.target, self.sm_count

    def launch(
        self, object_file: Path, entry: str, ptx: str, args: Sequence[torch.Tensor | int | float | None]
    ) -> None:
        """Call `entry` of a TVM-FFI object file, and execute the kernels that it launches.

        A tensor is passed as its address, and makes the bytes that it spans legal to touch.
        """
        from .host import capture

        for launch in capture(object_file, entry, ptx, args, TARGETS[self.target], self.sm_count):
            self.execute(launch)

    def execute(self, launch: Launch) -> None:
        """Run one kernel to its end, on the memory of the launch's tensors."""
        from .grid import run_grid
        from .schedules import make_schedule

        self.launches.append(launch)
        schedule = make_schedule(self.schedule, self._random)
        run_grid(launch, TARGETS[self.target], schedule, frozenset(self.waived), self.instructions)


def simulate(target: str, schedule: str = "random", seed: int = 0) -> AbstractContextManager[Simulation]:
    """Send CPU tensors through the kernels for `target`, executing their PTX.

    `schedule` says when asynchronous work finishes: at once ("eager"), only when no warp can go on
    ("late"), or at moments drawn from `seed` ("random"). A kernel's fault raises `SimulationError`.
    """
    return _activated(Simulation(target, schedule, seed))


@contextmanager
def _activated(simulation: Simulation) -> Iterator[Simulation]:
    token = _active.set(simulation)
    try:
        yield simulation
    finally:
        _active.reset(token)


def active() -> Simulation | None:
    """The innermost simulation that this thread has entered."""
    return _active.get()
