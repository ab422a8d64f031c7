"""Options that more than one command takes."""

import re

DTYPES = ("float16", "bfloat16", "float32")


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
