"""The `cute-lowbit` command. Its files import PyTorch only once their command runs."""

import argparse
import sys
from collections.abc import Callable, Sequence

import cute_lowbit
from cute_lowbit.cli import bench, build, check, generate, tune

_COMMANDS = {"check": check, "bench": bench, "tune": tune, "build": build, "generate": generate}
_USER_ERRORS = (ValueError, TypeError, OSError, RuntimeError, ImportError, MemoryError)
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cute-lowbit", description="Kernels for low-bit LLM weights.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {cute_lowbit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    return exit_status(lambda: _COMMANDS[args.command].run(args))


def exit_status(command: Callable[[], int]) -> int:
    """A user's mistake gets a message, and Ctrl-C none."""
    try:
        return command()
    except _USER_ERRORS as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
