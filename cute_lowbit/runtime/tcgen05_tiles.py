"""Tiles of the `tcgen05` mainloop. The numbers come from a B200's data sheet, not from timings."""

from collections.abc import Sequence

from cute_lowbit.formats.encoding import UNIT_K, Encoding
from cute_lowbit.kernels import geometry
from cute_lowbit.kernels.geometry import STEP_BYTES, ceil_div
from cute_lowbit.kernels.tcgen05_geometry import LANES, ROUND_TOKENS, Tcgen05Tile
from cute_lowbit.runtime.devices import Device

# Two accumulators of 192 columns leave 128 for decoded weights.
_TOKENS = (32, 64, 128, 192)
_SPLITS = (8, 6, 4, 3, 2)
_LEAST_UNITS_PER_PART = 4
_LEAST_STAGES, _MOST_STAGES = 3, 8
# Bandwidth times latency for one SM is about 29 KiB.
_ENOUGH_WEIGHT_BYTES = 40 * 1024
# From this `decode_cost` on, two warps to a scheduler can't keep it busy.
_COSTLY_DECODE = 24
_WEIGHT_BYTES_PER_CLOCK = 26
_TILE_CLOCKS, _CLUSTER_CLOCKS = 500, 2500


def menu(device: Device, encoding: Encoding, n: int, k: int) -> tuple[Tcgen05Tile, ...]:
    """Three tiles that fill the GPU with one block of tokens, and a persistent one."""
    splits = [_split(device, n, k)] * (len(_TOKENS) - 1) + [1]
    tiles = (_tile(device, encoding, tokens, split) for tokens, split in zip(_TOKENS, splits, strict=True))
    return tuple(dict.fromkeys(tiles))


def _split(device: Device, n: int, k: int) -> int:
    # A cluster lies within one GPC, which leaves some SMs over.
    most = min(device.sm_count * 7 // 8 // ceil_div(n, LANES), k // (_LEAST_UNITS_PER_PART * UNIT_K))
    return next((split for split in _SPLITS if split <= most), 1)


def _tile(device: Device, encoding: Encoding, tokens: int, split: int) -> Tcgen05Tile:
    """The widest tile up to `tokens` with enough stages."""
    decoders = 4 if tokens <= 64 and encoding.decode_cost >= _COSTLY_DECODE else 2
    # A unit of int8 is only four MMAs, which are over too soon to be worth their barriers.
    depth = 2 if decoders == 4 or (tokens <= 128 and encoding.operand.itemsize == 1) else 1
    tiles = [Tcgen05Tile(tokens, decoders, depth, stages, split) for stages in range(_MOST_STAGES, 0, -1)]
    for tile in tiles:
        if (
            tile.blocks_per_sm(encoding) == 2
            and tile.stages * tile.weight_bytes(encoding) >= _ENOUGH_WEIGHT_BYTES
        ):
            return tile
    tile = next(tile for tile in tiles if tile.shared_bytes(encoding) <= device.shared_bytes)
    if tile.stages < _LEAST_STAGES and tokens > ROUND_TOKENS:
        return _tile(device, encoding, tokens - ROUND_TOKENS, split)
    return tile


def choose(
    tiles: Sequence[Tcgen05Tile], device: Device, encoding: Encoding, m: int, n: int, k: int
) -> Tcgen05Tile:
    return min(tiles, key=lambda tile: _clocks(tile, device, encoding, m, n, k))


def _clocks(tile: Tcgen05Tile, device: Device, encoding: Encoding, m: int, n: int, k: int) -> int:
    """An estimate for the busiest SM. A unit takes as long as its MMAs, its decoding or its bytes."""
    steps = geometry.unit_x_bytes(encoding) // STEP_BYTES
    tokens = min(tile.tokens, ROUND_TOKENS * ceil_div(m, ROUND_TOKENS))
    unit_clocks = max(
        steps * tokens // 2,
        steps * 2 * encoding.decode_cost,
        tile.weight_bytes(encoding) // tile.depth // _WEIGHT_BYTES_PER_CLOCK,
    )
    blocks = ceil_div(m, tile.tokens) * ceil_div(n, LANES) * tile.split
    overhead = _CLUSTER_CLOCKS if tile.split > 1 else _TILE_CLOCKS
    return ceil_div(blocks, device.sm_count) * (ceil_div(k, UNIT_K * tile.split) * unit_clocks + overhead)
