"""Tiles of the `wgmma` mainloop. Its rates are fitted to their times on an H100."""

from collections.abc import Iterator
from itertools import product

from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.cost import Rates
from cute_lowbit.gemm.mainloop import Mainloop
from cute_lowbit.gemm.schedule import Cut
from cute_lowbit.gemm.spec import UNIT_K, Arguments, Encoding, GemmSpec
from cute_lowbit.gemm.wgmma.config import GATE_REGISTERS, WgmmaTile
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import shared_room

# Tokens, tiles of 16 features per warp, warpgroups, and blocks that split K.
_SHAPES = [
    *product(range(32, 129, 16), [1], [1], [1]),
    *product(range(32, 257, 16), [1], (2, 3, 4), [1]),
    *product(range(32, 129, 16), [2], [2], [1]),
    *product((32, 48, 64, 80, 96, 128), [1], (1, 2), (2, 3, 4)),
    *product((160, 192), [1], [2], (2, 3)),
    *product((32, 64), [1], [1], [8]),
]
_LEAST_UNITS_PER_PART = 4
_MOST_STAGES = 8
# By the operand's size: the stages that cover an epilogue.
_LEADS = {1: 2, 2: 1}


class Wgmma(Mainloop[WgmmaTile]):
    name, tile_type, kernel = "wgmma", WgmmaTile, f"{__package__}.kernel.WgmmaGemm"
    rates = Rates(
        start=2790,
        token=0.416,
        decode=1.43,
        step=9.83,
        token_latency=0.188,
        decode_latency=1.33,
        step_latency=12.3,
        l2_byte=0.00918,
        dram_byte=0.0842,
        fetch=609,
        tile=950,
        stored_sum=0.0783,
        divided_sum=0.0242,
        sent_sum=0.261,
        meeting=1330,
        moved_sum=0.137,
        crowding=0.265,
        clear_gain=1.03,
    )

    def why_not(self, device: Device, encoding: Encoding) -> str | None:
        return None if device.target == "sm_90a" else f"needs sm_90a (Hopper), and this is {device.target}"

    def candidates(self, device: Device, spec: GemmSpec) -> Iterator[WgmmaTile]:
        for tokens, row_tiles, warpgroups, split_k in _SHAPES:
            splits_well = split_k == 1 or split_k * _LEAST_UNITS_PER_PART * UNIT_K <= spec.k
            # With look-ups, two row tiles take a tenth longer than the model expects.
            if not splits_well or (row_tiles > 1 and spec.encoding.table_bytes):
                continue
            if tile := fitted(device, spec.encoding, tokens, row_tiles, warpgroups, split_k):
                yield tile

    def takes_transform(self, tile: WgmmaTile, encoding: Encoding) -> bool:
        """A block's sums have to fill a stage's activations."""
        return (tile.features, tile.warpgroups) == (UNIT_K, 2) and not encoding.is_integer

    def for_groups(self, tile: WgmmaTile, device: Device, encoding: Encoding) -> WgmmaTile | None:
        has_room = (
            tile.registers_needed(encoding) + GATE_REGISTERS * encoding.is_integer <= tile.most_registers()
        )
        return tile if tile.split_k == 1 and tile.warpgroups < 4 and has_room else None

    def arguments(
        self, tile: WgmmaTile, device: Device, spec: GemmSpec, operands: Operands, cut: Cut | None = None
    ) -> Arguments:
        made = super().arguments(tile, device, spec, operands, cut)
        # Warpgroups that meet for a transform would lose their lead again.
        staggers = made.schedule.whole_waves and not operands.transform
        lead = min(_LEADS[spec.encoding.operand.itemsize], tile.stages - 2) if staggers else 0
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
