"""`cute-lowbit bench`: our backends side by side on this GPU, or the records of several GPUs."""

import argparse
import dataclasses
import importlib.util
import re
import sys
import time
from pathlib import Path

from cute_lowbit.measure import catalogue, records, supervisor, tables, timing
from cute_lowbit.measure.records import Record
from cute_lowbit.measure.worker import Plan, Rivals
from cute_lowbit.runtime import original

USER_ERRORS = (ValueError, OSError, RuntimeError)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, default_out=Path())
    parser.add_argument(
        "--compare",
        nargs="+",
        type=Path,
        metavar="RECORD",
        help="show these records side by side; time nothing",
    )


def add_run_arguments(parser: argparse.ArgumentParser, default_out: Path) -> None:
    add = parser.add_argument
    add("--ops", nargs="+", default=[], metavar="OP", help=f"names or globs, of: {', '.join(catalogue.OPS)}")
    add(
        "--suite",
        choices=catalogue.SUITES,
        default="standard",
        help="models: Qwen2.5-7B and Llama-2-13B layers",
    )
    add("--shapes", nargs="+", default=[], metavar="NxK", help="only these shapes")
    add("--ms", nargs="+", default=[], metavar="M", help="only these token counts")
    add(
        "--skip",
        nargs="+",
        default=[],
        metavar="IMPL",
        help="leave out these implementations; names or globs",
    )
    add(
        "--bitgemm",
        type=Path,
        metavar="FILE",
        help=f"also time this bitgemm.cu (default: ${original.SETTING})",
    )
    add("--out", type=Path, default=default_out, help="the record to update: a .json file, or its folder")
    add(
        "--budget-ms",
        type=float,
        default=timing.BUDGET_MS,
        help="time spent replaying each contender in a cell",
    )
    add(
        "--timeout",
        type=float,
        default=supervisor.STEP_LIMIT_S,
        help="seconds before a contender counts as hung",
    )


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 if any contender failed, and 2 if nothing could be done."""
    try:
        if args.compare:
            record = records.side_by_side([Record.load(path) for path in args.compare])
        else:
            record = measure(args, Rivals())
        show(record)
        _plot(record, args.out.parent if args.out.suffix == ".json" else args.out)
    except USER_ERRORS as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0 if args.compare else status(record)


def measure(args: argparse.Namespace, rivals: Rivals) -> Record:
    """Time what the arguments select. The record on disk is updated after every cell."""
    plan = _plan(args, rivals)
    last_cells = {cell.op: cell for cell in plan.cells}.values()
    total, started = Record(""), time.monotonic()
    for newest in supervisor.measure(plan, args.timeout):
        path = newest.merge_into(args.out)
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


def parse_shapes(values: list[str]) -> list[tuple[int, int]]:
    """K is 0 where only a count of elements was given."""
    return [(int(n), int(k or 0)) for n, k in _parse("--shapes", values, r"(\d+)(?:[xX](\d+))?", "NxK")]


def _plan(args: argparse.Namespace, rivals: Rivals) -> Plan:
    shapes = parse_shapes(args.shapes)
    ms = [int(m) for (m,) in _parse("--ms", args.ms, r"(\d+)", "a whole number")]
    bitgemm = args.bitgemm or original.source()
    if bitgemm is not None and not bitgemm.is_file():
        raise ValueError(f"--bitgemm is {bitgemm}, which is not a file")
    cells = catalogue.select(_words(args.ops), args.suite, shapes, ms)
    return Plan(cells, rivals, tuple(_words(args.skip)), bitgemm, args.budget_ms)


def _words(values: list[str]) -> list[str]:
    """A list may be given with spaces or with commas."""
    return [word for value in values for word in value.split(",") if word]


def _parse(option: str, values: list[str], pattern: str, wanted: str) -> list[tuple[str, ...]]:
    groups = []
    for word in _words(values):
        if not (match := re.fullmatch(pattern, word)):
            raise ValueError(f"{option} has {word!r}; wanted {wanted}")
        groups.append(match.groups())
    return groups


def _plot(record: Record, folder: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("Install matplotlib to get plots too.")
        return
    from cute_lowbit.measure import plots

    for op in catalogue.OPS.values():
        path = folder / f"{Path(record.file_name()).stem}-{op.name}.svg"
        if plots.times(record, op, path):
            print(f"Plotted {path}")
