"""Tiles of the `wgmma` mainloop, ranked by a model whose constants were fitted to timings on an H100."""

from collections.abc import Iterator
from itertools import product

from cute_lowbit.gemm.common.smem import STEP_BYTES, STRIP_TOKENS, unit_x_bytes
from cute_lowbit.gemm.mainloop import Mainloop
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, Encoding, GemmSpec
from cute_lowbit.gemm.wgmma.config import WgmmaTile
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import ceil_div, shared_room

# A BitNet layer is held to eight kernels in all.
_MENU_LENGTH, _INT8_MENU_LENGTH = 7, 5
# Tokens, tiles of 16 features per warp, warpgroups, and blocks that split K.
_SHAPES = [
    *product((32, 64, 96, 128), [1], (1, 2, 3), [1]),
    *product((160, 256), [1], [2], [1]),
    *product((32, 64), [1], [4], [1]),
    *product((80, 128, 160), [2], [2], [1]),
    *product((32, 64, 128), [1], (1, 2), (2, 4)),
    *product((64, 96, 128), [1], (1, 2), [3]),
    *product([96], [1], (1, 2), [2]),
]
_LEAST_UNITS_PER_PART = 4
_MOST_STAGES = 8

_START_CLOCKS, _CLOCKS_PER_TILE = 2830, 960
_CLOCKS_PER_STORED_SUM, _CLOCKS_PER_SENT_SUM = 0.086, 0.23
_CLOCKS_PER_DECODE_SLOT, _CLOCKS_PER_PADDED_TOKEN = 2.9, 2
# What a warpgroup's step takes however idle the SM is.
_LATENCY_PER_DECODE_SLOT, _LATENCY_PER_TOKEN = 3, 0.25
_DRAM_BYTES_PER_CLOCK_AND_SM, _L2_BYTES_PER_CLOCK_AND_SM = 12.9, 107
_SHORT_RING_PENALTY, _SHARED_SM_GAIN = 1.077, 0.96


class Wgmma(Mainloop[WgmmaTile]):
    name, tile_type, kernel = "wgmma", WgmmaTile, f"{__package__}.kernel.WgmmaGemm"

    def why_not(self, device: Device, encoding: Encoding) -> str | None:
        return None if device.target == "sm_90a" else f"needs sm_90a (Hopper), and this is {device.target}"

    def candidates(self, device: Device, spec: GemmSpec) -> Iterator[WgmmaTile]:
        for tokens, row_tiles, warpgroups, split_k in _SHAPES:
            splits_well = split_k == 1 or split_k * _LEAST_UNITS_PER_PART * UNIT_K <= spec.k
            if splits_well and (
                tile := fitted(device, spec.encoding, tokens, row_tiles, warpgroups, split_k)
            ):
                yield tile

    def cost(self, tile: WgmmaTile, device: Device, spec: GemmSpec, m: int) -> float:
        return _clocks(tile, device, spec.encoding, m, spec.n, spec.k)

    def menu_length(self, encoding: Encoding) -> int:
        return _INT8_MENU_LENGTH if encoding.is_integer else _MENU_LENGTH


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


def _clocks(tile: WgmmaTile, device: Device, encoding: Encoding, m: int, n: int, k: int) -> float:
    """An estimate for the busiest SM."""
    blocks = ceil_div(m, tile.tokens) * ceil_div(n, tile.features) * tile.split_k
    per_sm, resident = ceil_div(blocks, tile.usable_sms(device.sm_count)), tile.blocks_per_sm(encoding)
    waves, together = ceil_div(per_sm, resident), min(resident, per_sm)

    stages = waves * ceil_div(k, UNIT_K * tile.split_k * tile.depth)
    steps = stages * tile.depth * unit_x_bytes(encoding) // STEP_BYTES
    issue = _overlapped(tile.tokens / 2, encoding.decode_cost * _CLOCKS_PER_DECODE_SLOT)
    latency = encoding.decode_cost * _LATENCY_PER_DECODE_SLOT + tile.tokens * _LATENCY_PER_TOKEN
    weight_bytes = n // UNIT_ROWS * ceil_div(k, UNIT_K) * encoding.unit_bytes
    loaded_bytes = stages * together * tile.stage_bytes(encoding)
    mainloop = _overlapped(
        steps * tile.row_tiles * max(together * tile.warpgroups * issue, latency),
        steps * together * (-m % STRIP_TOKENS if m < tile.tokens else 0) * _CLOCKS_PER_PADDED_TOKEN,
        loaded_bytes / _L2_BYTES_PER_CLOCK_AND_SM,
        weight_bytes / (_DRAM_BYTES_PER_CLOCK_AND_SM * device.sm_count),
    )
    mainloop *= _SHORT_RING_PENALTY ** (tile.stages == 2) * _SHARED_SM_GAIN ** (together > 1)

    sum_clocks = _CLOCKS_PER_STORED_SUM + (tile.split_k - 1) * _CLOCKS_PER_SENT_SUM
    ends = waves * (_CLOCKS_PER_TILE + together * tile.share * tile.features * sum_clocks)
    return (waves if tile.split_k > 1 else 1) * _START_CLOCKS + mainloop + ends


def _overlapped(*limits: float) -> float:
    """Limits that are close to each other overlap only in part."""
    return sum(limit**3 for limit in limits) ** (1 / 3)
