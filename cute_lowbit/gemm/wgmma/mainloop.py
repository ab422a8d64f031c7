"""Tiles of the `wgmma` mainloop. Its rates are estimates, from H100 timings of a few of them."""

from collections.abc import Iterator
from itertools import product

from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.cost import Rates
from cute_lowbit.gemm.mainloop import Mainloop
from cute_lowbit.gemm.schedule import Cut
from cute_lowbit.gemm.spec import UNIT_K, Arguments, Encoding, GemmSpec
from cute_lowbit.gemm.wgmma.config import WgmmaTile
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import shared_room

# Tokens, tiles of 16 features per warp, warpgroups, and blocks that split K.
_SHAPES = [
    *product(range(32, 129, 16), [1], [1], [1]),
    *product(range(32, 257, 16), [1], (2, 3, 4), [1]),
    *product(range(80, 129, 16), [2], [2], [1]),
    *product((32, 48, 64, 80, 96, 128), [1], (1, 2), (2, 3, 4)),
    *product((160, 192), [1], [2], (2, 3)),
    *product((32, 64), [1], [1], [8]),
]
_LEAST_UNITS_PER_PART = 4
_MOST_STAGES = 8
# By the operand's size: the stages that cover an epilogue.
_LEADS = {1: 0, 2: 0}


class Wgmma(Mainloop[WgmmaTile]):
    name, tile_type, kernel = "wgmma", WgmmaTile, f"{__package__}.kernel.WgmmaGemm"
    rates = Rates(
        2830, 0.5, 2.9, 3, 0.25, 1 / 107, 1 / 12.9, 960, 0.086, 0.23, 1500, 0.06, 0.01, 10, 600, 300, 0.03
    )

    def why_not(self, device: Device, encoding: Encoding) -> str | None:
        return None if device.target == "sm_90a" else f"needs sm_90a (Hopper), and this is {device.target}"

    def candidates(self, device: Device, spec: GemmSpec) -> Iterator[WgmmaTile]:
        for tokens, row_tiles, warpgroups, split_k in _SHAPES:
            splits_well = split_k == 1 or split_k * _LEAST_UNITS_PER_PART * UNIT_K <= spec.k
            if splits_well and (
                tile := fitted(device, spec.encoding, tokens, row_tiles, warpgroups, split_k)
            ):
                yield tile

    def for_groups(self, tile: WgmmaTile, device: Device, encoding: Encoding) -> WgmmaTile | None:
        return tile if tile.split_k == 1 and tile.warpgroups < 4 else None

    def arguments(
        self, tile: WgmmaTile, device: Device, spec: GemmSpec, operands: Operands, cut: Cut | None = None
    ) -> Arguments:
        made = super().arguments(tile, device, spec, operands, cut)
        lead = (
            min(_LEADS[spec.encoding.operand.itemsize], tile.stages - 2) if made.schedule.whole_waves else 0
        )
        return made._replace(schedule=made.schedule._replace(lead=lead))


def fitted(
    device: Device, encoding: Encoding, tokens: int, row_tiles: int, warpgroups: int, split_k: int
) -> WgmmaTile | None:
    """The tile of this shape with the longest ring, if the SM has room for any."""
    # A unit whose MMAs are over quickly is not worth barriers of its own.
    depth = 2 if encoding.operand.itemsize == 1 and (tokens <= 64 or warpgroups == 1) else 1
    # A small persistent tile does better with a second block beside it than with a long ring.
    blocks = 2 if (tokens, warpgroups, split_k) == (64, 1, 1) and not encoding.table_bytes else 1
    for stages in range(_MOST_STAGES, 1, -1):
        tile = WgmmaTile(tokens, row_tiles, warpgroups, depth, stages, split_k)
        if tile.shared_bytes(encoding) <= shared_room(device.shared_bytes, blocks):
            return tile if tile.registers_needed(encoding) <= tile.most_registers() else None
    return None
