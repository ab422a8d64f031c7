"""Time us against the peers (run), take in a record from elsewhere (merge), or update the docs (report)."""

import argparse
import sys
from pathlib import Path

from bench import report
from bench.peers import Peers
from cute_lowbit import cli
from cute_lowbit.measure import runs
from cute_lowbit.measure.records import Record


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("action", nargs="?", choices=("run", "merge", "report"), default="run")
    parser.add_argument(
        "records", nargs="*", type=Path, help="for merge: records whose cells replace --out's"
    )
    cli.bench.add_run_arguments(parser, default_out=report.RESULTS)
    args = parser.parse_args(argv)
    if bool(args.records) != (args.action == "merge"):
        parser.error("merge, and nothing else, takes records")
    return cli.exit_status(lambda: _act(args))


def _act(args: argparse.Namespace) -> int:
    if args.action == "run":
        record = cli.bench.measure(args, Peers())
        runs.show(record)
        print(report.ratios(record))
        return runs.status(record)
    if args.action == "merge":
        written = [Record.load(path).merge_into(args.out) for path in args.records]
    else:
        written = report.update_docs(args.out)
    for path in written:
        print(f"Wrote {path}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
