"""Time us against the peers (run), take in a record from elsewhere (merge), or update the docs (report)."""

import argparse
import sys
from pathlib import Path

from bench import report
from bench.peers import Peers
from cute_lowbit.measure import command
from cute_lowbit.measure.records import Record


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("action", nargs="?", choices=("run", "merge", "report"), default="run")
    parser.add_argument(
        "records", nargs="*", type=Path, help="for merge: records whose cells replace --out's"
    )
    command.add_run_arguments(parser, default_out=report.RESULTS)
    args = parser.parse_args(argv)
    if bool(args.records) != (args.action == "merge"):
        parser.error("merge, and nothing else, takes records")
    try:
        return _act(args)
    except command.USER_ERRORS as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _act(args: argparse.Namespace) -> int:
    if args.action == "run":
        record = command.measure(args, Peers())
        command.show(record)
        print(report.ratios(record))
        return command.status(record)
    if args.action == "merge":
        written = [Record.load(path).merge_into(args.out) for path in args.records]
    else:
        written = report.update_docs(args.out)
    for path in written:
        print(f"Wrote {path}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
