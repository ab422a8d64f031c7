"""A run of the benchmark, and its tables and plots."""

import dataclasses
import importlib.util
import sys
import time
from pathlib import Path

from cute_lowbit.measure import catalogue, supervisor, tables
from cute_lowbit.measure.records import Record
from cute_lowbit.measure.worker import Plan


def measure(plan: Plan, out: Path, step_limit_s: float | None) -> Record:
    """The record at `out` is updated after every cell."""
    last_cells = {cell.op: cell for cell in plan.cells}.values()
    total, started = Record(""), time.monotonic()
    for newest in supervisor.measure(plan, step_limit_s or supervisor.STEP_LIMIT_S):
        path = newest.merge_into(out)
        total = dataclasses.replace(newest, cells=total.cells | newest.cells)
        for cell in newest.cells.keys() & last_cells:
            print(f"[{time.monotonic() - started:4.0f} s] {cell.op} -> {path}", file=sys.stderr, flush=True)
    return total


def show(record: Record) -> None:
    for op in catalogue.OPS.values():
        if cells := [cell for cell in record.cells if cell.op == op.name]:
            print(f"{op.title} ({op.name}), microseconds\n\n{tables.times(record, cells)}\n")


def status(record: Record) -> int:
    return int(any(result.failed for results in record.cells.values() for result in results.values()))


def plot(record: Record, folder: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("Install matplotlib to get plots too.")
        return
    from cute_lowbit.measure import plots

    for op in catalogue.OPS.values():
        path = folder / f"{Path(record.file_name()).stem}-{op.name}.svg"
        if plots.times(record, op, path):
            print(f"Plotted {path}")
