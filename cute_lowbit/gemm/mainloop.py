"""What the selector needs to know of a mainloop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import combinations
from typing import Any, Generic, TypeVar

from cute_lowbit.gemm.spec import Encoding, GemmSpec
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.recipe import Recipe

Tile = TypeVar("Tile")

# How much each M counts. Batches and chunks of a prompt are most often powers of two.
_WEIGHTS = {2**power: 1.0 for power in range(5, 14)} | dict.fromkeys((96, 192, 384, 640), 0.2)
_TYPICAL_M = sorted(_WEIGHTS)


class Mainloop(ABC, Generic[Tile]):
    name: str
    """The backend that asks for it."""
    tile_type: type[Tile]
    kernel: str
    """Its class. The constructor takes an encoding and a tile."""
    is_proven = True
    """Whether it has run on hardware. If not, `auto` checks it on first use."""

    @abstractmethod
    def why_not(self, device: Device, encoding: Encoding) -> str | None:
        """Why it can't multiply those weights there, if it can't."""

    @abstractmethod
    def candidates(self, device: Device, spec: GemmSpec) -> Iterable[Tile]:
        """Tiles that fit the device and the problem."""

    @abstractmethod
    def cost(self, tile: Tile, device: Device, spec: GemmSpec, m: int) -> float:
        """Estimated clocks. The selector takes the least."""

    def menu_length(self, encoding: Encoding) -> int | None:
        """The most tiles that one layer may compile."""
        return None

    def recipe(self, encoding: Encoding, tile: Tile) -> Recipe:
        return Recipe(self.kernel, (encoding, tile))

    def menu(self, device: Device, spec: GemmSpec) -> tuple[Tile, ...]:
        """The few candidates that stay closest to the best at every M, those for fewer tokens first."""
        tiles, length = self.candidates(device, spec), self.menu_length(spec.encoding)
        if length is None:
            return tuple(tiles)
        costs = {tile: [self.cost(tile, device, spec, m) for m in _TYPICAL_M] for tile in tiles}
        winners = [min(costs, key=lambda tile: costs[tile][i]) for i in range(len(_TYPICAL_M))]
        least = [costs[winner][i] for i, winner in enumerate(winners)]

        def regret(menu: tuple[Any, ...]) -> float:
            # The power makes one large loss count for more than several small ones.
            losses = (min(costs[tile][i] for tile in menu) / best for i, best in enumerate(least))
            return sum(_WEIGHTS[m] * loss**4 for m, loss in zip(_TYPICAL_M, losses, strict=True))

        distinct = dict.fromkeys(winners)
        return min(combinations(distinct, min(length, len(distinct))), key=regret)
