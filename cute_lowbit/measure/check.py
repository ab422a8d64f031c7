"""`cute-lowbit check`: a report on every kernel, fit to paste into a bug."""

import os
import platform
from collections.abc import Iterator
from typing import NamedTuple

import torch

from cute_lowbit import simulate
from cute_lowbit.formats.bitnet import bitgemm
from cute_lowbit.measure import catalogue, kinds, supervisor, tables, worker
from cute_lowbit.measure.cases import BACKENDS, OURS, Cell
from cute_lowbit.runtime import devices, toolchain
from cute_lowbit.sim.simulation import Simulation

_BLACKWELL = "sm_100a"
_ON_EVERY_TILE = (1, 16, 100, 1000)
_GPU_SHAPE, _GPU_BITS = (4096, 4096), 2**25
_SIMULATED_SHAPE, _SIMULATED_TOKENS = (160, 384), 40
_BUDGET_MS = 5.0
_NEXT_STEPS = """Next:
  cute-lowbit tune MODEL                          finds this GPU's fastest tiles, and keeps them
  cute-lowbit bench --out this.json               times every backend
  cute-lowbit bench --compare a100.json this.json sets that beside a record made so on an SM80 GPU"""
_AFTER_A_FAILURE = """Next: please report this output. Until it is mended, ask for a backend that was right,
or keep `auto` off tcgen05 with CUTE_LOWBIT_TCGEN05=0."""


class Line(NamedTuple):
    cell: Cell
    backend: str
    outcome: str
    failed: bool = False


def report(ops: list[str], limit_s: float | None = None) -> int:
    """Print it, and give the number of failures. A kernel that takes `limit_s` has hung."""
    names = list(dict.fromkeys(cell.op for cell in catalogue.select(ops)))
    print("\n".join(_machine()))
    gpu = devices.gpu(torch.cuda.current_device()) if torch.cuda.is_available() else None
    limit_s = limit_s or supervisor.STEP_LIMIT_S
    products = [name for name in names if catalogue.OPS[name].sample]
    lines = []
    if gpu:
        lines += _show(
            "Each kind of kernel that has not run on hardware before", _kinds(products, gpu, limit_s)
        )
    if any(line.failed for line in lines):
        print("\nNothing was timed, since `auto` could meet the same fault.")
    elif gpu:
        lines += _show(f"On {torch.cuda.get_device_name()}", _on_gpu(names, limit_s))
    if gpu is None or not gpu.target.startswith(("sm_10", "sm_11")):
        title = f"Compiled for {_BLACKWELL} and executed in the PTX simulator, not on a Blackwell GPU"
        if obstacle := _obstacle_to_simulation():
            print(f"\nBlackwell's kernels were not simulated: {obstacle}.")
        else:
            lines += _show(title, _simulated([*products, *(n for n in names if catalogue.OPS[n].simulated)]))
            simulated = devices.Device(*Simulation(_BLACKWELL).gpu)
            lines += _show(
                "Each kind of kernel, simulated likewise", _kinds(products[:1], simulated, limit_s)
            )
    if not lines:
        raise RuntimeError("there is no GPU, and nothing could be simulated, so nothing was checked")
    failures = sum(line.failed for line in lines)
    print(
        f"\n{failures} of {len(lines)} checks FAILED." if failures else f"\nAll {len(lines)} checks passed."
    )
    print(_AFTER_A_FAILURE if failures else _NEXT_STEPS)
    return failures


def _machine() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in ("cute-lowbit", "torch", "nvidia-cutlass-dsl", "apache-tvm-ffi"):
        yield f"{package} {toolchain.version(package) or 'not installed'}"
    if torch.cuda.is_available():
        gpu = devices.gpu(torch.cuda.current_device())
        yield f"{torch.cuda.get_device_name()}: {gpu.target}, {gpu.sm_count} SMs, CUDA {torch.version.cuda}"
    else:
        yield "No GPU"
    yield from (f"{name}={value}" for name, value in os.environ.items() if name.startswith("CUTE_LOWBIT_"))


def _show(title: str, lines: Iterator[Line]) -> list[Line]:
    shown: list[Line] = []
    for line in lines:
        if not shown:
            print(f"\n{title}:")
        size = tables.shape_name(line.cell) + f" M={line.cell.m}" * bool(line.cell.m)
        print(f"  {line.cell.op:<17} {size:<17} {line.backend:<11} {line.outcome}", flush=True)
        shown.append(line)
    return shown


def gpu_cells(names: list[str]) -> list[Cell]:
    """One shape of each operation; each format's product also meets every size of tile."""
    cells = []
    for op in (catalogue.OPS[name] for name in names):
        shape = _GPU_SHAPE if op.shapes[0][1] else (_GPU_BITS, 0)
        if op.steps == 1 and not op.host_time:
            ms = _ON_EVERY_TILE if op.sample else (0,) if op.ms == (0,) else (1, 100)
            cells += [Cell(op.name, *shape, m) for m in ms]
    return cells


def _kinds(names: list[str], device: devices.Device, limit_s: float) -> Iterator[Line]:
    if not device.target.startswith(("sm_10", "sm_11", "sm_12")):
        return
    if toolchain.dsl_version() is None:
        print("\nThe kinds of Blackwell kernel were not tried one by one: that needs the CuTe DSL.")
        return
    samples = {name: str(catalogue.OPS[name].sample) for name in names}
    for job, fault in kinds.faults(kinds.jobs(samples, device), limit_s):
        (m, n, k), outcome = job.trial.shape, f"FAILED: {fault}" if fault else "right"
        yield Line(Cell(job.op, n, k, m), job.backend, f"{job.trial.kind}: {outcome}", bool(fault))


def _on_gpu(names: list[str], limit_s: float) -> Iterator[Line]:
    """In a process of its own, so that a hang or a crash is reported and the rest still runs."""
    plan = worker.Plan(gpu_cells(names), bitgemm=bitgemm.source(), budget_ms=_BUDGET_MS)
    absences = set()
    for record in supervisor.measure(plan, limit_s):
        ((cell, results),) = record.cells.items()
        for impl, result in results.items():
            backend = "auto" if impl == OURS else impl.removeprefix(f"{OURS}:")
            if result.failed:
                yield Line(cell, backend, f"FAILED: {result.reason}", failed=True)
            elif result.us is not None:
                yield Line(cell, backend, f"right, {tables.entry(result)} us")
            elif impl.startswith(OURS):
                absences.add(result.reason)
    for reason in sorted(absences):
        print(f"  Not run: {reason}")


def _obstacle_to_simulation() -> str | None:
    if toolchain.dsl_version() is None:
        return "the CuTe DSL is not installed"
    return None if toolchain.c_compiler() else "the simulator needs a C compiler"


def _simulated(names: list[str]) -> Iterator[Line]:
    cells = [Cell(name, *_SIMULATED_SHAPE, _SIMULATED_TOKENS) for name in names]
    others = (OURS, *(f"{OURS}:{each}" for each in (*BACKENDS, "function", "no_pdl") if each != "tcgen05"))
    with simulate(_BLACKWELL):
        worker.prepare(worker.Plan(cells, skip=others, device="cpu"))
    for cell in cells:
        try:
            yield Line(cell, "tcgen05", _simulate(cell))
        except Exception as error:
            yield Line(cell, "tcgen05", f"FAILED: {worker.summarise(error)}", failed=True)


def _simulate(cell: Cell) -> str:
    torch.manual_seed(0)
    problem = catalogue.OPS[cell.op].problem(cell.n, cell.k, "cpu")
    inputs = problem.inputs(cell.m)
    contender = problem.builders()[f"{OURS}:tcgen05"]()
    with simulate(_BLACKWELL) as simulation:
        got = contender.calls(inputs)[0]()
    worker.check(contender.finish(got, inputs), problem.reference(inputs), contender.tolerance)
    counts = simulation.instructions
    mmas = sum(count for opcode, count in counts.items() if opcode.startswith("tcgen05.mma"))
    if not mmas:
        raise RuntimeError("no tcgen05.mma was executed")
    return f"right, {mmas} tcgen05.mma among {counts.total()} warp instructions"
