"""Run, verify and time every kernel that this machine can run or simulate."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ops", nargs="+", default=[], metavar="OP", help="only these, as for `bench`")


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 if any kernel was wrong or failed."""
    from cute_lowbit.measure import check

    return int(check.report(args.ops) > 0)
