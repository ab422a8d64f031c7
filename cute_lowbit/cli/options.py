"""Options that more than one command takes."""

import argparse
import re

DTYPES = ("float16", "bfloat16", "float32")
_LONGEST_S = 1e6  # Far longer waits overflow the system's timers.


def add_layer_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shapes", nargs="+", default=[], metavar="NxK", help="layers of N outputs and K inputs")
    add("--formats", nargs="+", default=["bitnet"], help="of --shapes: bitnet (the default), gptq, ...")


def timeout(value: float | None) -> float | None:
    if value is not None and not 0 < value < _LONGEST_S:
        raise ValueError(f"--timeout is {value}; wanted a positive number of seconds, below a million")
    return value


def words(values: list[str]) -> list[str]:
    """A list may be given with spaces or with commas."""
    return [word for value in values for word in value.split(",") if word]


def parse(option: str, values: list[str], pattern: str, wanted: str) -> list[tuple[str, ...]]:
    groups = []
    for word in words(values):
        if not (match := re.fullmatch(pattern, word)):
            raise ValueError(f"{option} has {word!r}; wanted {wanted}")
        groups.append(match.groups())
    return groups


def shapes(values: list[str]) -> list[tuple[int, int]]:
    """K is 0 where only a count of elements was given."""
    return [(int(n), int(k or 0)) for n, k in parse("--shapes", values, r"(\d+)(?:[xX](\d+))?", "NxK")]


def layer_shapes(values: list[str]) -> list[tuple[int, int]]:
    for n, k in (given := shapes(values)):
        if min(n, k) < 1:
            raise ValueError(f"--shapes has {n}x{k}; wanted NxK with both at least 1")
    return given
