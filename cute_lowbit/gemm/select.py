"""Which mainloop and tile serve a product.

The cost model ranks all candidates. Those that it can't do without, at some M, make the product's *menu*, and
every M is served from that. So a warm-up knows all the kernels that a layer can come to.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from cute_lowbit.gemm import tuning
from cute_lowbit.gemm.mainloop import Mainloop
from cute_lowbit.gemm.mma.mainloop import Mma
from cute_lowbit.gemm.spec import BLOCK_SCALED, STREAMED_TOKENS, Encoding, GemmSpec
from cute_lowbit.gemm.tcgen05.mainloop import Tcgen05
from cute_lowbit.gemm.tcgen05.scaled_mainloop import ScaledTcgen05
from cute_lowbit.gemm.tiled_mma.mainloop import TiledMma
from cute_lowbit.gemm.tiled_mma.scaled_mainloop import ScaledMma
from cute_lowbit.gemm.wgmma.mainloop import Wgmma
from cute_lowbit.runtime import devices, settings
from cute_lowbit.runtime.devices import Device, Unavailable
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.recipe import Recipe

MAINLOOPS: tuple[Mainloop, ...] = (Mma(), TiledMma(), Wgmma(), Tcgen05(), ScaledMma(), ScaledTcgen05())
BACKENDS = tuple(dict.fromkeys(each.name for each in MAINLOOPS))
devices.BACKENDS.extend(BACKENDS)
BASELINE = "mma"
"""It runs everywhere."""

_TOKEN_STEP = 16
# Closer than the 10% of M over which one tile may be alone in filling its last wave.
_SAMPLED_M = (1, 8, *(_TOKEN_STEP * i for i in (*range(1, 16), *(round(16 * 1.07**i) for i in range(53)))))
# A tile that gains less than this at every M is not worth compiling.
_LEAST_GAIN = 1.02


def mainloops(device: Device, backend: str, encoding: Encoding) -> list[Mainloop]:
    """Those that a backend may use. One that was asked for by name has to be able to."""
    devices.check_target(device)
    backend = BLOCK_SCALED if encoding.block_scale else backend
    named = [each for each in MAINLOOPS if backend in ("auto", each.name)]
    if not named:
        raise Unavailable(f"backend {backend!r} multiplies only BitNet weights, on a real GPU")
    able = [each for each in named if not each.why_not(device, encoding)]
    if not able:
        raise Unavailable(f"backend {backend!r} {named[0].why_not(device, encoding)}")
    return able


def candidates(device: Device, backend: str, spec: GemmSpec) -> tuple[Any, ...]:
    """Every tile that can run."""
    able = mainloops(device, backend, spec.encoding)
    return tuple(tile for mainloop in able for tile in mainloop.candidates(device, spec))


def ranked(device: Device, backend: str, spec: GemmSpec, m: int) -> list[Any]:
    """The candidates, cheapest first."""
    return sorted(candidates(device, backend, spec), key=_cost(device, spec, m))


def menu(device: Device, backend: str, spec: GemmSpec) -> tuple[Any, ...]:
    tuned = (tile for _, tile in _tuned(device, backend, spec))
    return tuple(dict.fromkeys((*_modelled_menu(device, backend, spec, settings.switches), *tuned)))


def choose(device: Device, backend: str, spec: GemmSpec, m: int) -> Any:
    if tuned := [tile for ms, tile in _tuned(device, backend, spec) if m in ms]:
        return tuned[0]
    m = m if m <= STREAMED_TOKENS else _TOKEN_STEP * ceil_div(m, _TOKEN_STEP)
    return _modelled_choice(device, backend, spec, m, settings.switches)


def for_groups(device: Device, backend: str, spec: GemmSpec, tokens: int) -> Any:
    """The best tile of so many tokens for a product of many waves, if experts can use any."""
    return _for_groups(device, backend, spec, tokens, settings.switches)


def mainloop_of(tile: Any) -> Mainloop:
    return next(each for each in MAINLOOPS if type(tile) is each.tile_type)


def recipe(encoding: Encoding, tile: Any) -> Recipe:
    return mainloop_of(tile).recipe(encoding, tile)


def _cost(device: Device, spec: GemmSpec, m: int) -> Callable[[Any], float]:
    return lambda tile: mainloop_of(tile).cost(tile, device, spec, m)


def _tuned(device: Device, backend: str, spec: GemmSpec) -> list[tuple[range, Any]]:
    winners = tuning.winners(device, spec)
    named = {repr(tile): tile for tile in candidates(device, backend, spec)} if winners else {}
    return [(ms, named[name]) for ms, name in winners if name in named]


def _comparable(tiles: tuple[Any, ...], m: int) -> list[Any]:
    """The model can't see how streaming kernels overlap, nor set guessed clocks against measured ones."""
    if m <= STREAMED_TOKENS:
        return [tile for tile in tiles if tile.tokens <= STREAMED_TOKENS] or list(tiles)
    return [tile for tile in tiles if not mainloop_of(tile).is_proven] or list(tiles)


@lru_cache(maxsize=16384)
def _modelled_choice(
    device: Device, backend: str, spec: GemmSpec, m: int, switches: settings.Switches
) -> Any:
    return min(_comparable(_modelled_menu(device, backend, spec, switches), m), key=_cost(device, spec, m))


@lru_cache(maxsize=1024)
def _for_groups(
    device: Device, backend: str, spec: GemmSpec, tokens: int, switches: settings.Switches
) -> Any:
    tiles = (mainloop_of(t).for_groups(t, device, spec.encoding) for t in candidates(device, backend, spec))
    fitting = [tile for tile in _comparable(tuple(filter(None, tiles)), tokens) if tile.tokens == tokens]
    return min(fitting, key=_cost(device, spec, tokens * device.sm_count), default=None)


@lru_cache(maxsize=1024)
def _modelled_menu(device: Device, backend: str, spec: GemmSpec, switches: settings.Switches) -> tuple:
    """Those for fewer tokens first."""
    tiles, good_enough = candidates(device, backend, spec), []
    floors = dict.fromkeys(tiles, 0.0)  # More tokens cost no less, which spares asking most tiles.
    for m in _SAMPLED_M:
        costs, limit = {}, math.inf
        for tile in sorted(_comparable(tiles, m), key=floors.__getitem__):
            if floors[tile] <= limit:
                floors[tile] = costs[tile] = _cost(device, spec, m)(tile)
                limit = min(limit, _LEAST_GAIN * costs[tile])
        good_enough.append({tile: cost / limit for tile, cost in costs.items() if cost <= limit})
    # The tile that serves the most of the M still left, again and again.
    chosen, left = set(), good_enough
    while left:
        tile = max(tiles, key=lambda tile: sum(2 - each[tile] for each in left if tile in each))
        chosen.add(tile)
        left = [each for each in left if tile not in each]
    return tuple(sorted((tile for tile in tiles if tile in chosen), key=lambda tile: tile.tokens))
