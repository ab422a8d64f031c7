"""Seeded damage to text, JSON and tensors. A longer run of every fuzzer is behind `-m exhaustive`."""

import copy
import random
import re

import pytest
import torch

from tests.support.machines import sampled

ODD_VALUES = (
    *(None, True, False, 0, -1, 3, 2**40, 0.5, float("nan"), float("inf")),
    *("", "x", "4", [], [0], [[]], ["x"], [{}], {}, {"x": 1}, {"x": {}}, {"x": []}),
)
_PIECE = re.compile(r"\w+|\s+|.", re.S)
_ODD_PIECES = (*"{}[](),;:.<>|@!-+=%_ \n\0é", "0", "08", "0x", "0f", "1e9", "9" * 30, "9" * 5000, "/*", "//")
_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.float64)

seeds = pytest.mark.parametrize("seed", sampled(zip(range(8)), lambda seed: seed == 0))


def text(original: str, choose: random.Random) -> str:
    """One piece is dropped, doubled or replaced, or the text ends there."""
    pieces = _PIECE.findall(original)
    at = choose.randrange(len(pieces))
    ways = ("", 2 * pieces[at], choose.choice(pieces), choose.choice(_ODD_PIECES), choose.choice(_ODD_PIECES))
    rest = pieces[at + 1 :] if choose.random() < 0.95 else []
    return "".join([*pieces[:at], choose.choice(ways), *rest])


def places(value, path=()):
    """The path to everything inside some JSON. Of a list, or of layers by name, only the first two."""
    inside = value.items() if isinstance(value, dict) else enumerate(value[:2]) if type(value) is list else ()
    for count, (key, inner) in enumerate(inside):
        if "." not in str(key) or count < 2:
            yield from [(*path, key), *places(inner, (*path, key))]


def replaced(original, path, value):
    holder = whole = copy.deepcopy(original)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return whole


def reshaped(tensor: torch.Tensor, choose: random.Random) -> torch.Tensor | None:
    """Without some of its values, with more, or in another shape. None stands for no tensor."""
    rows = torch.atleast_1d(tensor)
    ways = (None, rows[:0], rows[1:], rows[..., 1:], rows.flatten()[0], rows.flatten(), rows[None])
    return choose.choice(
        [*ways, torch.cat([rows, rows]), rows.transpose(0, -1) if not _is_square(rows) else None]
    )


def _is_square(tensor: torch.Tensor) -> bool:
    """Its transpose would be other weights, and as valid."""
    return tensor.shape[0] == tensor.shape[-1]


def retyped(tensor: torch.Tensor, choose: random.Random) -> torch.Tensor:
    """In a dtype that holds the same values, or in one of the other family."""
    casts = [tensor.to(dtype) for dtype in _DTYPES]
    is_float = tensor.is_floating_point()
    return choose.choice(
        [c for c in casts if c.double().equal(tensor.double()) or c.is_floating_point() != is_float]
    )
