"""The orders in which warps run and asynchronous work finishes."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import TypeVar

from .work import Stream

T = TypeVar("T")


class Schedule:
    """The eager schedule: work finishes at its issue, and warps run in order, each until it blocks."""

    eager = True

    def order(self, items: Sequence[T]) -> Sequence[T]:
        """The order for clusters, and for warps in each round."""
        return items

    def quantum(self) -> int:
        """How many basic blocks a warp may run in its turn."""
        return 10_000

    def pick(self, busy: Sequence[Stream], stalled: bool) -> Stream | None:
        """The stream whose next operation finishes now. There must be one if every warp is `stalled`."""
        return busy[0] if stalled else None


class Late(Schedule):
    """Work finishes only when no warp can go on, and the last warp runs first."""

    eager = False

    def order(self, items: Sequence[T]) -> Sequence[T]:
        return items[::-1]


class Random(Schedule):
    eager = False

    def __init__(self, generator: random.Random) -> None:
        self._generator = generator

    def order(self, items: Sequence[T]) -> Sequence[T]:
        return self._generator.sample(items, len(items))

    def quantum(self) -> int:
        return 1 << self._generator.getrandbits(3)

    def pick(self, busy: Sequence[Stream], stalled: bool) -> Stream | None:
        return self._generator.choice(busy) if stalled or self._generator.getrandbits(1) else None


def make_schedule(name: str, generator: random.Random) -> Schedule:
    return Random(generator) if name == "random" else Late() if name == "late" else Schedule()
