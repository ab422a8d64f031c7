"""Cutting a mainloop's many possible tiles down to the few that one layer may compile."""

from collections.abc import Callable, Iterable
from itertools import combinations
from math import prod
from typing import TypeVar

Tile = TypeVar("Tile")

_TYPICAL_M = (32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192)


def shortlist(tiles: Iterable[Tile], cost: Callable[[Tile, int], float], length: int) -> tuple[Tile, ...]:
    """The tiles whose best `cost(tile, m)` has the least geometric mean, those for fewer tokens first."""
    costs = {tile: [cost(tile, m) for m in _TYPICAL_M] for tile in tiles}
    winners = dict.fromkeys(min(costs, key=lambda tile: costs[tile][i]) for i in range(len(_TYPICAL_M)))
    return min(
        combinations(winners, min(length, len(winners))),
        key=lambda menu: prod(map(min, zip(*(costs[tile] for tile in menu), strict=True))),
    )
