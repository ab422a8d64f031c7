"""Tiles of the `wgmma` mainloop, ranked by a model whose constants were fitted to timings on an H100."""

from collections.abc import Iterator, Sequence
from itertools import product

from cute_lowbit.formats.encoding import UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.kernels import geometry
from cute_lowbit.kernels.geometry import STEP_BYTES, STRIP_TOKENS, WgmmaTile, ceil_div
from cute_lowbit.runtime import menus
from cute_lowbit.runtime.devices import Device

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


def menu(device: Device, encoding: Encoding, n: int, k: int) -> tuple[WgmmaTile, ...]:
    tiles = _candidates(device, encoding, k)
    length = _INT8_MENU_LENGTH if encoding.operand.itemsize == 1 else _MENU_LENGTH
    return menus.shortlist(tiles, lambda tile, m: _clocks(tile, device, encoding, m, n, k), length)


def choose(
    tiles: Sequence[WgmmaTile], device: Device, encoding: Encoding, m: int, n: int, k: int
) -> WgmmaTile:
    return min(tiles, key=lambda tile: _clocks(tile, device, encoding, m, n, k))


def _candidates(device: Device, encoding: Encoding, k: int) -> Iterator[WgmmaTile]:
    for tokens, row_tiles, warpgroups, split in _SHAPES:
        splits_well = split == 1 or split * _LEAST_UNITS_PER_PART * UNIT_K <= k
        if splits_well and (tile := fitted(device, encoding, tokens, row_tiles, warpgroups, split)):
            yield tile


def fitted(
    device: Device, encoding: Encoding, tokens: int, row_tiles: int, warpgroups: int, split: int
) -> WgmmaTile | None:
    """The tile of this shape with the longest ring, if the SM has room for any."""
    # A unit whose MMAs are over quickly is not worth barriers of its own.
    depth = 2 if encoding.operand.itemsize == 1 and (tokens <= 64 or warpgroups == 1) else 1
    # A small persistent tile does better with a second block beside it than with a long ring.
    blocks = 2 if (tokens, warpgroups, split) == (64, 1, 1) and not encoding.table_bytes else 1
    for stages in range(_MOST_STAGES, 1, -1):
        tile = WgmmaTile(tokens, row_tiles, warpgroups, depth, stages, split)
        if tile.shared_bytes(encoding) <= geometry.shared_room(device.shared_bytes, blocks):
            return tile if tile.registers_needed(encoding) <= tile.most_registers() else None
    return None


def _clocks(tile: WgmmaTile, device: Device, encoding: Encoding, m: int, n: int, k: int) -> float:
    """An estimate for the busiest SM."""
    blocks = ceil_div(m, tile.tokens) * ceil_div(n, tile.features) * tile.split
    per_sm, resident = ceil_div(blocks, tile.usable_sms(device.sm_count)), tile.blocks_per_sm(encoding)
    waves, together = ceil_div(per_sm, resident), min(resident, per_sm)

    stages = waves * ceil_div(k, UNIT_K * tile.split * tile.depth)
    steps = stages * tile.depth * geometry.unit_x_bytes(encoding) // STEP_BYTES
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

    sum_clocks = _CLOCKS_PER_STORED_SUM + (tile.split - 1) * _CLOCKS_PER_SENT_SUM
    ends = waves * (_CLOCKS_PER_TILE + together * tile.share * tile.features * sum_clocks)
    return (waves if tile.split > 1 else 1) * _START_CLOCKS + mainloop + ends


def _overlapped(*limits: float) -> float:
    """Limits that are close to each other overlap only in part."""
    return sum(limit**3 for limit in limits) ** (1 / 3)
