"""Measures cells: builds each contender, checks its output, then times them all in turns."""

import contextlib
import functools
import itertools
import platform
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from cute_lowbit.measure import catalogue, timing
from cute_lowbit.measure.cases import FLOOR, OURS, Builder, Cell, Contender, Op, Problem
from cute_lowbit.measure.records import Record, Result, Results
from cute_lowbit.runtime import toolchain, workshop
from cute_lowbit.runtime.devices import Device, Unavailable, device_for
from cute_lowbit.runtime.plan import Choice
from cute_lowbit.runtime.recipe import Recipe


class Rivals:
    """What a run adds to our own contenders: here, nothing."""

    packages: tuple[str, ...] = ()

    def prepare(self, plan: "Plan") -> None:
        """Do slow work, such as compiling, before anything is timed."""

    def builders(self, problem: Problem) -> dict[str, Builder]:
        return {}

    def floor(self, problem: Problem, m: int) -> float | None:
        return None


@dataclass
class Plan:
    """What to measure."""

    cells: list[Cell]
    rivals: Rivals = field(default_factory=Rivals)
    skip: tuple[str, ...] = ()
    bitgemm: Path | None = None
    budget_ms: float = timing.BUDGET_MS
    device: str = "cuda"
    seed: int | None = None  # Of a sweep, which times only `auto` and the peers.
    prepared: bool = False
    # Why an earlier worker ended, by operation, M and implementation: these are not tried again.
    crashes: dict[tuple[str, int, str], str] = field(default_factory=dict)

    def skips(self, impl: str) -> bool:
        return any(fnmatchcase(impl, pattern) for pattern in self.skip)

    def ours(self, problem: Problem) -> dict[str, Builder]:
        return {impl: each for impl, each in problem.builders().items() if self.seed is None or impl == OURS}


@dataclass(frozen=True)
class Step:
    """Sent before anything that could end the process, so that the right party gets the blame."""

    cell: Cell | None
    impl: str | None = None


class WrongOutputError(Exception):
    pass


def describe(plan: Plan) -> Record:
    """An empty record for this machine."""
    if not torch.cuda.is_available():
        raise RuntimeError("the benchmark needs a CUDA GPU, and PyTorch finds none")
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("cute-lowbit", "nvidia-cutlass-dsl", *plan.rivals.packages):
        if version := toolchain.version(package):
            versions[package] = version
    return Record(torch.cuda.get_device_name(), versions)


def work(plan: Plan, send: Callable[[Record | Step | Results], None]) -> None:
    """Send an empty record, then each cell's steps and its results."""
    send(replace(describe(plan), seed=plan.seed))
    if not plan.prepared:
        prepare(plan)
    for (name, n, k), cells in itertools.groupby(plan.cells, key=lambda cell: cell[:3]):
        contest = Contest(plan, catalogue.OPS[name], n, k, send)
        for cell in cells:
            send(contest.measure(cell))
        del contest
        torch.cuda.empty_cache()  # Only this returns the memory of finished graphs.


def prepare(plan: Plan) -> None:
    """Compile for everyone at once. What fails here fails again in its own cell, which reports it."""
    device = device_for(torch.empty(0, device=plan.device), "auto")
    products = (cell for cell in plan.cells if device and cell.m and catalogue.OPS[cell.op].steps == 1)
    recipes: list[Recipe] = []
    for (name, n, k), cells in itertools.groupby(products, key=lambda cell: cell[:3]):
        with contextlib.suppress(Exception):
            problem = catalogue.OPS[name].problem(n, k, plan.device)
            recipes += _recipes(plan, problem, device, [cell.m for cell in cells])
    with ThreadPoolExecutor(1) as beside:
        theirs = beside.submit(plan.rivals.prepare, plan)
        try:
            if device:
                workshop.compile_all(recipes, device)
        except workshop.CompileError as error:
            print(summarise(error), file=sys.stderr)
        theirs.result()


def _recipes(plan: Plan, problem: Problem, device: Device | None, ms: list[int]) -> Iterator[Recipe]:
    problem.is_timed = False  # One copy of each layer will do.
    for impl, build in plan.ours(problem).items():
        if not plan.skips(impl):
            with contextlib.suppress(Unavailable):
                build()
    dtype = torch.float16 if problem.operand_dtype == torch.float16 else torch.bfloat16
    for (weights, backend), m in itertools.product(problem.packed_weights, ms):
        with contextlib.suppress(Unavailable):
            yield from weights.plan(Choice(device, backend), m, dtype).recipes


class Contest:
    """The contenders for one shape of one operation. They are built once, and meet at each M."""

    def __init__(self, plan: Plan, op: Op, n: int, k: int, announce: Callable[[Step], None]) -> None:
        self.plan, self.op, self.shape, self.announce = plan, op, (n, k), announce
        self.contenders: dict[str, Contender] = {}

    @functools.cached_property
    def problem(self) -> Problem:
        torch.manual_seed(0)
        return self.op.problem(*self.shape, self.plan.device)

    def builders(self) -> dict[str, Builder]:
        plan, problem = self.plan, self.problem
        originals = problem.originals(plan.bitgemm) if plan.seed is None else {}
        return plan.ours(problem) | plan.rivals.builders(problem) | originals

    def measure(self, cell: Cell) -> Results:
        self.announce(Step(cell))
        try:
            return self._measure(cell)
        except Exception as error:
            return {OURS: self._failure(error)}

    def _measure(self, cell: Cell) -> Results:
        results: Results = {}
        graphs: dict[str, timing.Graph] = {}
        inputs = self.problem.inputs(cell.m)
        wanted = self.problem.reference(inputs)
        builders = self.builders()
        for impl in self._entrants(cell, list(builders), results):
            with self._attempt(cell, impl, results):
                if impl not in self.contenders:
                    self.contenders[impl] = builders[impl]()
                contender = self.contenders[impl]
                if calls := contender.calls(inputs):
                    graph = timing.Graph(calls)
                    check(contender.finish(graph.result, inputs), wanted, contender.tolerance)
                    if self.op.host_time:
                        results[impl] = Result(timing.time_host(calls[0]))
                    else:
                        graphs[impl] = graph

        self.announce(Step(cell))
        times = timing.time_graphs(list(graphs.values()), self.plan.budget_ms)
        results |= {impl: Result(us / self.op.steps) for impl, us in zip(graphs, times, strict=True)}
        if not self.op.host_time and self.plan.seed is None:
            for impl in self._entrants(cell, [FLOOR], results):
                with self._attempt(cell, impl, results):
                    if (us := self.plan.rivals.floor(self.problem, cell.m)) is not None:
                        results[impl] = Result(us)
        return {impl: results[impl] for impl in (*builders, FLOOR) if impl in results}

    def _entrants(self, cell: Cell, impls: list[str], results: Results) -> Iterator[str]:
        for impl in impls:
            if self.plan.skips(impl):
                results[impl] = Result(reason="left out with --skip")
            elif reason := self.plan.crashes.get((cell.op, cell.m, impl)):
                results[impl] = Result(reason=reason, failed=True)
            else:
                yield impl

    @contextlib.contextmanager
    def _attempt(self, cell: Cell, impl: str, results: Results) -> Iterator[None]:
        """Turn whatever goes wrong into this implementation's result."""
        self.announce(Step(cell, impl))
        try:
            with warnings.catch_warnings():
                # Or a slower backend's time would pass for that of `auto`.
                warnings.filterwarnings("error", "cute_lowbit is using its slower")
                yield
        except Exception as error:
            results[impl] = self._failure(error)

    def _failure(self, error: Exception) -> Result:
        try:
            # This fails after an illegal access or a broken capture, which only a new process recovers from.
            torch.rand(1, device=self.plan.device).item()
        except Exception:
            raise SystemExit(summarise(error)) from error
        if isinstance(error, Unavailable):
            return Result(reason=str(error).partition("\n")[0])
        if not isinstance(error, WrongOutputError):
            traceback.print_exception(error, limit=-3)
        return Result(reason=summarise(error), failed=True)


def summarise(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:300]


def check(got: Any, wanted: torch.Tensor, tolerance: float) -> None:
    """Raise unless `got` is within `tolerance` of `wanted`, relative to its norm. Zero asks for equality."""
    if got.shape != wanted.shape:
        raise WrongOutputError(f"the output has shape {tuple(got.shape)}; wanted {tuple(wanted.shape)}")
    if tolerance == 0:
        if differing := int((got != wanted).sum()):
            raise WrongOutputError(f"{differing} of {wanted.numel()} outputs differ from the reference")
        return
    error = float((got.float() - wanted.float()).norm() / wanted.float().norm())
    if not error <= tolerance:  # Written so that NaN fails.
        raise WrongOutputError(f"the relative error is {error:.1e}; wanted at most {tolerance:.0e}")
