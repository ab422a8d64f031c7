"""Cutting a mainloop's many possible tiles down to the few that one layer may compile."""

from collections.abc import Callable, Iterable
from itertools import combinations
from typing import TypeVar

Tile = TypeVar("Tile")

# How much each M counts. Batches and chunks of a prompt are most often powers of two.
_WEIGHTS = {2**power: 1.0 for power in range(5, 14)} | dict.fromkeys((96, 192, 384, 640), 0.2)
_TYPICAL_M = sorted(_WEIGHTS)


def shortlist(tiles: Iterable[Tile], cost: Callable[[Tile, int], float], length: int) -> tuple[Tile, ...]:
    """The few that stay closest to the best `cost(tile, m)` at every M, those for fewer tokens first."""
    costs = {tile: [cost(tile, m) for m in _TYPICAL_M] for tile in tiles}
    winners = [min(costs, key=lambda tile: costs[tile][i]) for i in range(len(_TYPICAL_M))]
    least = [costs[winner][i] for i, winner in enumerate(winners)]

    def regret(menu: tuple[Tile, ...]) -> float:
        # The power makes one large loss count for more than several small ones.
        losses = (min(costs[tile][i] for tile in menu) / best for i, best in enumerate(least))
        return sum(_WEIGHTS[m] * loss**4 for m, loss in zip(_TYPICAL_M, losses, strict=True))

    candidates = dict.fromkeys(winners)
    return min(combinations(candidates, min(length, len(candidates))), key=regret)
