"""Run, verify and time every kernel that this machine can run or simulate."""

import argparse

from cute_lowbit.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ops", nargs="+", default=[], metavar="OP", help="only these, as for `bench`")
    parser.add_argument("--timeout", type=float, help="seconds before a kernel counts as hung (default: 60)")


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 if any kernel was wrong or failed."""
    limit_s = options.timeout(args.timeout)
    from cute_lowbit.measure import check

    return int(check.report(options.words(args.ops), limit_s) > 0)
