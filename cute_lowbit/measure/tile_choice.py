"""Which tiles are worth timing, and which token counts a winner may serve.

A tile that wins at M = 128 may need another wave at 129. The cost model knows of such steps, and timings
know by how much it misjudges a tile on this GPU. So between two timed M, a tile takes over from the model's
choice only if it is ahead with the correction of either one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from cute_lowbit.gemm import select, tuning
from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.runtime.devices import Device

MS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)
LEAST_GAIN = 1.03  # Less may be noise, and would cost a kernel.

Times = Mapping[int, Mapping[Any, float]]
"""Microseconds, by M and tile."""

_CHEAPEST = 8
_TOKEN_STEP = 8  # Of tiles, beyond the smallest.
_STEADY_M = 4096  # From here on there are many waves, and the best tile stays the best.
_NO_LIMIT = 2**31


class TileChoice:
    """For one product on one GPU."""

    def __init__(self, device: Device, spec: GemmSpec, ms: Sequence[int]) -> None:
        self.device, self.spec, self.ms = device, spec, ms
        self.cost = lru_cache(None, typed=True)(
            lambda tile, m: select.mainloop_of(tile).cost(tile, device, spec, m)
        )
        # What holds at each of these holds for those since the one before.
        steps = {*range(1, 2 * _TOKEN_STEP), *range(2 * _TOKEN_STEP, ms[-1], _TOKEN_STEP), *ms}
        with tuning.ignored():
            self.modelled = {m: select.choose(device, "auto", spec, m) for m in sorted(steps) if m <= ms[-1]}

    def plausible(self, m: int) -> list[Any]:
        """To time at one of `ms`: the model's choice first, and all that may serve on either side."""
        low, high = self._around(m - 1)[0], self._around(m + 1)[1]
        tiles = [self.modelled[m], *(tile for each, tile in self.modelled.items() if low < each <= high)]
        for each in (m, high):
            tiles += select.ranked(self.device, "auto", self.spec, each)[:_CHEAPEST]
        return [tile for tile in dict.fromkeys(tiles) if self.cost(tile, m) < math.inf]

    def best(self, times: Times, m: int) -> Any:
        usual, ends = self.modelled[m], self._around(m)
        timed = [tile for tile in times.get(ends[0], ()) if tile in times.get(ends[1], ())]

        def gain(tile: Any, end: int) -> float:
            measured = times[end][usual] / times[end][tile]
            return measured if end == m else measured * foreseen(tile, m) / foreseen(tile, end)

        def foreseen(tile: Any, at: int) -> float:
            return self.cost(usual, at) / self.cost(tile, at)

        gains = {tile: min(gain(tile, end) for end in ends) for tile in timed if usual in timed}
        return max(
            (tile for tile in gains if gains[tile] >= LEAST_GAIN), key=gains.__getitem__, default=usual
        )

    def winners(self, times: Times) -> Iterator[tuple[range, str]]:
        """Wherever the best is not the model's choice."""

        def winner(m: int) -> Any:
            return None if (tile := self.best(times, m)) == self.modelled[m] else tile

        first = 1
        for tile, run in groupby(self.modelled, key=winner):
            last = max(run)
            if tile is not None:
                yield range(first, _NO_LIMIT if last == self.ms[-1] >= _STEADY_M else last + 1), repr(tile)
            first = last + 1

    def _around(self, m: int) -> tuple[int, int]:
        """The nearest of `ms` on each side, or m itself if it is one."""
        low = max((each for each in self.ms if each <= m), default=0)
        return low, min((each for each in self.ms if each >= m), default=self.ms[-1])
