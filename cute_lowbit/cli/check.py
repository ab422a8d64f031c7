"""Run, verify and time every kernel that this machine can run or simulate."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ops", nargs="+", default=[], metavar="OP", help="only these, as for `bench`")
    parser.add_argument("--timeout", type=float, help="seconds before a kernel counts as hung (default: 60)")


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 if any kernel was wrong or failed."""
    if args.timeout is not None and not 0 < args.timeout < 1e6:
        raise ValueError(f"--timeout is {args.timeout}; wanted a positive number of seconds, below a million")
    from cute_lowbit.measure import check

    return int(check.report(args.ops, args.timeout) > 0)
