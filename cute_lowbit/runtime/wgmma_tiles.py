"""Tiles of the `wgmma` mainloop."""

from collections.abc import Sequence

from cute_lowbit.formats.encoding import Encoding
from cute_lowbit.kernels.geometry import WgmmaTile
from cute_lowbit.runtime.devices import Device


def menu(device: Device, encoding: Encoding, n: int, k: int) -> tuple[WgmmaTile, ...]:
    return (WgmmaTile(32, 1, 2, 1, 3, 2), WgmmaTile(128, 2, 2, 1, 2, 1))


def choose(
    tiles: Sequence[WgmmaTile], device: Device, encoding: Encoding, m: int, n: int, k: int
) -> WgmmaTile:
    return next((tile for tile in tiles if 2 * tile.tokens >= m), tiles[-1])
