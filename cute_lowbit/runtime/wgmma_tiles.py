"""Tiles of the `wgmma` mainloop, ranked by a model whose constants were fitted to timings on an H100."""

from collections.abc import Iterator, Sequence
from itertools import product

from cute_lowbit.formats.encoding import UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.kernels import geometry
from cute_lowbit.kernels.geometry import STEP_BYTES, WgmmaTile, ceil_div
from cute_lowbit.runtime import menus
from cute_lowbit.runtime.devices import Device

_MENU_LENGTH = 5
# Tokens, tiles of 16 features per warp, and warpgroups.
_SPLITTABLE = [*product((32, 64, 128), [1], (1, 2))]
_PERSISTENT = [*product((96, 256), [1], [2]), *product((32, 64), [1], [4]), (128, 1, 3)]
_PERSISTENT += product((80, 128, 160), [2], [2])
_SPLITS = (1, 2, 3, 4)
_LEAST_UNITS_PER_PART = 4
_MOST_STAGES = 8

_START_CLOCKS = 2900
_CLOCKS_PER_STORED_SUM, _CLOCKS_PER_MERGED_SUM = 0.13, 0.15
_CLOCKS_PER_DECODE_SLOT = 2.25
_DRAM_BYTES_PER_CLOCK_AND_SM = 13.4
_SHORT_RING_PENALTY, _LARGE_CLUSTER_PENALTY = 1.08, 1.08


def menu(device: Device, encoding: Encoding, n: int, k: int) -> tuple[WgmmaTile, ...]:
    tiles = _candidates(device, encoding, k)
    return menus.shortlist(tiles, lambda tile, m: _clocks(tile, device, encoding, m, n, k), _MENU_LENGTH)


def choose(
    tiles: Sequence[WgmmaTile], device: Device, encoding: Encoding, m: int, n: int, k: int
) -> WgmmaTile:
    return min(tiles, key=lambda tile: _clocks(tile, device, encoding, m, n, k))


def _candidates(device: Device, encoding: Encoding, k: int) -> Iterator[WgmmaTile]:
    splits = [split for split in _SPLITS if split == 1 or split * _LEAST_UNITS_PER_PART * UNIT_K <= k]
    for shape, split in [*product(_SPLITTABLE, splits), *product(_PERSISTENT, [1])]:
        tokens = shape[0]
        # A unit whose MMAs are over quickly is not worth barriers of its own.
        depth = 2 if encoding.operand.itemsize == 1 and tokens <= 64 else 1
        # A small persistent tile does better with a second block beside it than with a long ring.
        blocks = 2 if (*shape, split) == (64, 1, 1, 1) and not encoding.table_bytes else 1
        room = geometry.shared_room(device.shared_bytes, blocks)
        tiles = (WgmmaTile(*shape, depth, stages, split) for stages in range(_MOST_STAGES, 1, -1))
        tile = next((tile for tile in tiles if tile.shared_bytes(encoding) <= room), None)
        if tile and tile.registers_needed(encoding) <= tile.most_registers():
            yield tile


def _clocks(tile: WgmmaTile, device: Device, encoding: Encoding, m: int, n: int, k: int) -> float:
    """An estimate for the busiest SM."""
    blocks = ceil_div(m, tile.tokens) * ceil_div(n, tile.features) * tile.split
    # A cluster lies within one GPC, which leaves some SMs over. Its blocks share SMs wherever they fit.
    per_sm = ceil_div(blocks, device.sm_count if tile.split <= 2 else ceil_div(8 * device.sm_count, 9))
    resident = tile.blocks_per_sm(encoding)
    waves, together = ceil_div(per_sm, resident), resident if tile.split > 1 else min(resident, per_sm)

    units = ceil_div(k, UNIT_K * tile.split * tile.depth) * tile.depth
    steps = waves * units * geometry.unit_x_bytes(encoding) // STEP_BYTES
    mmas = steps * together * tile.warpgroups * tile.row_tiles
    weight_bytes = n // UNIT_ROWS * ceil_div(k, UNIT_K) * encoding.unit_bytes
    step_latency = 34 + tile.row_tiles * (0.22 * tile.tokens + 1.5 * encoding.decode_cost)
    limits = (
        steps * step_latency,
        mmas * tile.tokens / 2,
        steps * together * max(tile.tokens - m, 0),  # TMA's padding of missing tokens.
        mmas * encoding.decode_cost * _CLOCKS_PER_DECODE_SLOT,
        weight_bytes / (_DRAM_BYTES_PER_CLOCK_AND_SM * device.sm_count),
    )
    # Limits that are close to each other overlap only in part.
    mainloop = sum(limit**3 for limit in limits) ** (1 / 3)
    mainloop *= _SHORT_RING_PENALTY ** (tile.stages == 2) * _LARGE_CLUSTER_PENALTY ** (tile.split > 2)

    sums = waves * together * tile.tokens * tile.features
    if tile.split == 1:
        return _START_CLOCKS + mainloop + sums * _CLOCKS_PER_STORED_SUM
    return waves * _START_CLOCKS + mainloop + sums * (_CLOCKS_PER_STORED_SUM + _CLOCKS_PER_MERGED_SUM)
