"""Tiles of the `mma` mainloop."""

from collections.abc import Sequence

from cute_lowbit.formats.encoding import Encoding
from cute_lowbit.kernels.geometry import MmaTile
from cute_lowbit.runtime.devices import Device


def _fit(tile: MmaTile, encoding: Encoding, budget: int) -> MmaTile:
    while tile.shared_bytes(encoding) > budget:
        if tile.stages > 2:
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.k_warps > 1:
            tile = tile._replace(k_warps=tile.k_warps // 2)
        elif tile.row_warps > 2:
            tile = tile._replace(row_warps=tile.row_warps // 2)
        else:
            tile = tile._replace(tokens=tile.tokens // 2)
    return tile


def streaming(device: Device, encoding: Encoding, n: int, k: int) -> tuple[MmaTile, ...]:
    return tuple(_fit(MmaTile(tokens, 2, 1, 8, 1, 3), encoding, device.shared_bytes) for tokens in (1, 16))


def menu(device: Device, encoding: Encoding, n: int, k: int) -> tuple[MmaTile, ...]:
    return (
        *streaming(device, encoding, n, k),
        _fit(MmaTile(64, 2, 4, 1, 1, 3), encoding, device.shared_bytes),
    )


def choose(tiles: Sequence[MmaTile], device: Device, encoding: Encoding, m: int, n: int, k: int) -> MmaTile:
    return next((tile for tile in tiles if tile.tokens >= m), tiles[-1])
