"""Tiles of the `mma` mainloop for many tokens."""

from collections.abc import Iterator
from itertools import product

from cute_lowbit.gemm.cost import Rates
from cute_lowbit.gemm.mainloop import Mainloop
from cute_lowbit.gemm.spec import Encoding, GemmSpec
from cute_lowbit.gemm.tiled_mma.config import TiledMmaTile
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import shared_room

# Tokens, tiles of 16 features per warp, and warpgroups.
_SHAPES = [*product((32, 48, 64, 96, 128), (1, 2), [1]), *product((64, 96, 128), [2], [2]), (64, 4, 1)]
_MOST_REGISTERS = 255


class TiledMma(Mainloop[TiledMmaTile]):
    name, tile_type, kernel = "mma", TiledMmaTile, f"{__package__}.kernel.TiledMmaGemm"
    rates = Rates(
        3500, 0.8, 2.9, 3, 0.25, 1 / 60, 1 / 12.9, 1500, 0.086, 0, 1500, 0.06, 0.01, 30, 300, 300, 0.03
    )

    def candidates(self, device: Device, spec: GemmSpec) -> Iterator[TiledMmaTile]:
        return filter(None, (fitted(device, spec.encoding, *shape) for shape in _SHAPES))


def fitted(
    device: Device, encoding: Encoding, tokens: int, row_tiles: int, warpgroups: int
) -> TiledMmaTile | None:
    """Eight warps on an SM hide each other's waits, which counts for more than a third stage."""
    if row_tiles * (tokens // 2 + 14 + encoding.extra_registers) + 70 > _MOST_REGISTERS:
        return None
    for blocks in range(2 // warpgroups, 0, -1):
        for stages in (4, 3, 2) if tokens <= 64 else (3, 2):
            tile = TiledMmaTile(tokens, row_tiles, warpgroups, stages, blocks)
            if tile.shared_bytes(encoding) <= shared_room(device.shared_bytes, blocks):
                return tile
    return None
