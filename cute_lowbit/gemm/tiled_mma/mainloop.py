"""Tiles of the `mma` mainloop for many tokens. Its rates are fitted to their times on an H100."""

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
        start=2030,
        token=0.854,
        decode=2.77,
        step=13.4,
        token_latency=0.2,
        decode_latency=1.25,
        step_latency=9,
        l2_byte=0.0252,
        dram_byte=0.0842,
        fetch=458,
        tile=1820,
        stored_sum=0.107,
        meeting=1030,
        moved_sum=0.165,
        crowding=0.107,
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
