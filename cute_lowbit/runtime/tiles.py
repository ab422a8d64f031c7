"""Which mainloop and tile serve a product.

A layer gets a short menu of tiles, from its shape and the SM count, and every M is served from it.
That bounds what one layer compiles.
"""

from functools import cache, lru_cache

import torch

from cute_lowbit.formats.encoding import Encoding
from cute_lowbit.kernels.geometry import STREAMED_TOKENS, MmaTile, WgmmaTile
from cute_lowbit.kernels.tcgen05_geometry import Tcgen05Tile
from cute_lowbit.runtime import mma_tiles, tcgen05_tiles, wgmma_tiles
from cute_lowbit.runtime.devices import Device, Unavailable, check_target
from cute_lowbit.runtime.recipe import Recipe
from cute_lowbit.runtime.targets import TARGETS
from descriptors import targets_for

Tile = MmaTile | WgmmaTile | Tcgen05Tile
_KERNELS = {MmaTile: "mma.MmaGemm", WgmmaTile: "wgmma.WgmmaGemm", Tcgen05Tile: "tcgen05.Tcgen05Gemm"}
# Each module has `menu(device, encoding, n, k)` and `choose(menu, device, encoding, m, n, k)`.
_RULES = {"mma": mma_tiles, "wgmma": wgmma_tiles, "tcgen05": tcgen05_tiles}


def recipe(encoding: Encoding, tile: Tile) -> Recipe:
    if isinstance(tile, MmaTile) and tile.tokens <= STREAMED_TOKENS:
        encoding = encoding.streamed or encoding
    return Recipe(_KERNELS[type(tile)], (encoding, tile))


def check_mainloop(device: Device, backend: str, operand: torch.dtype) -> None:
    """Raise unless the device has the instructions of a backend that was asked for by name."""
    check_target(device)
    if backend == "wgmma" and device.target != "sm_90a":
        raise Unavailable(f"backend 'wgmma' needs sm_90a (Hopper), and this is {device.target}")
    if backend == "wmma":
        raise Unavailable("backend 'wmma' multiplies only BitNet weights, on a real GPU")
    if backend == "tcgen05" and device.target not in _tcgen05_targets(operand):
        raise Unavailable(
            f"backend 'tcgen05' multiplies {operand} only on {', '.join(_tcgen05_targets(operand))}, "
            f"and this is {device.target}"
        )


@cache
def _tcgen05_targets(operand: torch.dtype) -> list[str]:
    return [target for target in targets_for("i8" if operand == torch.int8 else "f16") if target in TARGETS]


def large_mainloop(device: Device, operand: torch.dtype) -> str:
    """What `auto` takes beyond a few tokens."""
    if device.target == "sm_90a":
        return "wgmma"
    return "tcgen05" if device.target in _tcgen05_targets(operand) else "mma"


@lru_cache(maxsize=1024)
def menu(device: Device, backend: str, encoding: Encoding, n: int, k: int) -> tuple[Tile, ...]:
    check_mainloop(device, backend, encoding.operand)
    mainloop = large_mainloop(device, encoding.operand) if backend == "auto" else backend
    tiles = _RULES[mainloop].menu(device, encoding, n, k)
    if backend == "auto" and mainloop != "mma":
        return (*mma_tiles.streaming(device, encoding, n, k), *tiles)
    return tiles


def reachable(device: Device, backend: str, encoding: Encoding, n: int, k: int) -> set[Tile]:
    """The menu, and that of `mma` where `auto` checks `tcgen05` against it and may have to stay on it."""
    tiles = set(menu(device, backend, encoding, n, k))
    if backend == "auto" and large_mainloop(device, encoding.operand) == "tcgen05":
        tiles.update(menu(device, "mma", encoding, n, k))
    return tiles


def choose(device: Device, backend: str, encoding: Encoding, m: int, n: int, k: int) -> Tile:
    tiles = menu(device, backend, encoding, n, k)
    small = [tile for tile in tiles if isinstance(tile, MmaTile)]
    if len(small) == len(tiles) or (small and m <= small[-1].tokens):
        return mma_tiles.choose(small, device, encoding, m, n, k)
    mainloop = large_mainloop(device, encoding.operand) if backend == "auto" else backend
    return _RULES[mainloop].choose(tiles[len(small) :], device, encoding, m, n, k)
