"""Which mainloop and tile serve a product.

A layer gets a short menu of tiles, from its shape and the SM count, and every M is served from it.
That bounds what one layer compiles.
"""

from functools import lru_cache
from typing import Any

from cute_lowbit.gemm.mainloop import Mainloop
from cute_lowbit.gemm.mma.mainloop import Mma
from cute_lowbit.gemm.spec import STREAMED_TOKENS, Encoding, GemmSpec
from cute_lowbit.gemm.tcgen05.mainloop import Tcgen05
from cute_lowbit.gemm.wgmma.mainloop import Wgmma
from cute_lowbit.runtime import devices, settings
from cute_lowbit.runtime.devices import Device, Unavailable
from cute_lowbit.runtime.recipe import Recipe

MAINLOOPS: dict[str, Mainloop] = {each.name: each for each in (Mma(), Wgmma(), Tcgen05())}
devices.BACKENDS.extend(MAINLOOPS)
BASELINE = "mma"
"""It runs everywhere. Beside another mainloop, it serves only the fewest tokens."""


def mainloops(device: Device, backend: str, encoding: Encoding) -> list[Mainloop]:
    """Those that a backend may use. One that was asked for by name has to be able to."""
    devices.check_target(device)
    if backend == "auto":
        return [each for each in MAINLOOPS.values() if not each.why_not(device, encoding)]
    if backend not in MAINLOOPS:
        raise Unavailable(f"backend {backend!r} multiplies only BitNet weights, on a real GPU")
    if reason := MAINLOOPS[backend].why_not(device, encoding):
        raise Unavailable(f"backend {backend!r} {reason}")
    return [MAINLOOPS[backend]]


def menu(device: Device, backend: str, spec: GemmSpec) -> tuple[Any, ...]:
    return _menu(device, backend, spec, settings.switches)


@lru_cache(maxsize=1024)
def _menu(device: Device, backend: str, spec: GemmSpec, switches: settings.Switches) -> tuple[Any, ...]:
    able = mainloops(device, backend, spec.encoding)
    return tuple(
        tile
        for mainloop in able
        for tile in mainloop.menu(device, spec)
        if len(able) == 1 or mainloop.name != BASELINE or tile.tokens <= STREAMED_TOKENS
    )


def choose(device: Device, backend: str, spec: GemmSpec, m: int) -> Any:
    return min(menu(device, backend, spec), key=lambda tile: mainloop_of(tile).cost(tile, device, spec, m))


def candidates(device: Device, backend: str, spec: GemmSpec) -> tuple[Any, ...]:
    """Every tile that can run."""
    able = mainloops(device, backend, spec.encoding)
    return tuple(tile for mainloop in able for tile in mainloop.candidates(device, spec))


def ranked(device: Device, backend: str, spec: GemmSpec, m: int) -> list[Any]:
    """The candidates, cheapest first."""
    tiles = candidates(device, backend, spec)
    return sorted(tiles, key=lambda tile: mainloop_of(tile).cost(tile, device, spec, m))


def mainloop_of(tile: Any) -> Mainloop:
    return next(each for each in MAINLOOPS.values() if isinstance(tile, each.tile_type))


def recipe(encoding: Encoding, tile: Any) -> Recipe:
    return mainloop_of(tile).recipe(encoding, tile)
