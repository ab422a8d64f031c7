"""The `cute-lowbit` command."""

import argparse
import sys
from collections.abc import Sequence

from cute_lowbit.commands import build, check
from cute_lowbit.generation import command as generate
from cute_lowbit.measure import command as bench

_COMMANDS = {
    "check": (check, "run, verify and time every kernel that this machine can run or simulate"),
    "bench": (bench, "time the backends side by side, or compare the records of several GPUs"),
    "build": (build, "compile kernels ahead of time, for a machine without the DSL"),
    "generate": (generate, "generate text with a low-bit checkpoint"),
}
_USER_ERRORS = (ValueError, OSError, RuntimeError, ImportError)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cute-lowbit", description="Kernels for low-bit LLM weights.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.command][0].run(args)
    except _USER_ERRORS as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
