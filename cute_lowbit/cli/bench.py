"""Time the backends side by side, or compare the records of several GPUs."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

from cute_lowbit.cli import options

if TYPE_CHECKING:
    from cute_lowbit.measure.records import Record
    from cute_lowbit.measure.worker import Plan, Rivals

_SUITES = ("standard", "models", "all", "sweep")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, default_out=Path())
    parser.add_argument("--compare", nargs="+", type=Path, metavar="RECORD", help="show these; time nothing")


def add_run_arguments(parser: argparse.ArgumentParser, default_out: Path) -> None:
    add = parser.add_argument
    add("--ops", nargs="+", default=[], metavar="OP", help="names or globs, such as w2a8, w4a16 or 'qtip*'")
    add("--suite", choices=_SUITES, default="standard", help="models: real layers; sweep: drawn from --seed")
    add("--seed", type=int, metavar="S", help="of the sweep (default: 0)")
    add("--shapes", nargs="+", default=[], metavar="NxK", help="only these shapes")
    add("--ms", nargs="+", default=[], metavar="M", help="only these token counts")
    add("--skip", nargs="+", default=[], metavar="IMPL", help="leave out these; names or globs")
    add("--bitgemm", type=Path, metavar="FILE", help="also time this bitgemm.cu, or $CUTE_LOWBIT_BITGEMM")
    add("--out", type=Path, default=default_out, help="the record to update: a .json file, or its folder")
    add("--budget-ms", type=float, help="time spent replaying each contender in a cell")
    add("--timeout", type=float, help="seconds before a contender counts as hung")


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 if any contender failed."""
    from cute_lowbit.measure import records, runs, worker

    if args.compare:
        record = records.side_by_side([records.Record.load(path) for path in args.compare])
    else:
        record = measure(args, worker.Rivals())
    runs.show(record)
    if record.seed is None:
        runs.plot(record, args.out.parent if args.out.suffix == ".json" else args.out)
    return 0 if args.compare else runs.status(record)


def measure(args: argparse.Namespace, rivals: Rivals) -> Record:
    from cute_lowbit.measure import runs

    return runs.measure(plan(args, rivals), args.out, options.timeout(args.timeout))


def plan(args: argparse.Namespace, rivals: Rivals) -> Plan:
    """The cells and contenders that the arguments select."""
    from cute_lowbit.formats.bitnet import bitgemm
    from cute_lowbit.measure import catalogue, sweep, timing, worker

    shapes = options.shapes(args.shapes)
    ms = [int(m) for (m,) in options.parse("--ms", args.ms, r"(\d+)", "a whole number")]
    original = args.bitgemm or bitgemm.source()
    if original is not None and not original.is_file():
        raise ValueError(f"--bitgemm is {original}, which is not a file")
    if args.suite == "sweep":
        seed = args.seed or 0
        cells = sweep.select(options.words(args.ops), seed, shapes, ms)
    elif args.seed is None:
        seed, cells = None, catalogue.select(options.words(args.ops), args.suite, shapes, ms)
    else:
        raise ValueError(f"--seed is for --suite sweep; the cells of the {args.suite} suite are fixed")
    budget_ms = timing.BUDGET_MS if args.budget_ms is None else args.budget_ms
    if not 0 <= budget_ms < math.inf:
        raise ValueError(f"--budget-ms is {budget_ms}; wanted a finite number of milliseconds, at least 0")
    return worker.Plan(cells, rivals, tuple(options.words(args.skip)), original, budget_ms, seed=seed)
