"""Tiles of the `mma` mainloop for few tokens, where a product is a matter of reading the weights.

The rules were tuned on an H100.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from cute_lowbit.gemm.mma.config import MmaTile
from cute_lowbit.gemm.spec import STREAMED_TOKENS, UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import (
    LARGEST_SHARED_BYTES,
    REGISTER_FILE,
    WARP,
    ceil_div,
    shared_room,
    smem_for_occupancy,
)

_MOST_ROWS, _MOST_PARTS, _MOST_STAGES, _MOST_UNROLLED_UNITS = 16, 8, 8, 16
_ENOUGH_WARPS, _MOST_BUSY_WARPS, _ROWS_OF_MANY_WARPS = 7, 28, 6
_LEAST_UNITS_PER_WARP, _LONG_UNITS = 4, 16
# From this `decode_cost`, a decoder wants warps more than stages.
_BUSY_DECODE = 20
# From this one, it is bound by issue slots, and the busiest scheduler sets the pace.
_BOUND_DECODE, _EVEN_WARPS, _EVEN_STAGES = 30, 16, 4
# From this much of the weights per SM, many short blocks even out the SMs' shares of the bandwidth.
_HUGE_BYTES = 512 * 1024


def candidates(device: Device, encoding: Encoding, n: int, k: int) -> tuple[MmaTile, ...]:
    """16-bit activations take enough room and bandwidth to be worth a size in between."""
    sizes = (1, *[8] * (encoding.operand.itemsize == 2), STREAMED_TOKENS, *[32] * _is_light(encoding))
    rows = ceil_div(n // UNIT_ROWS, device.sm_count)
    tiles = (streaming_tile(device, encoding, rows, k, tokens) for tokens in sizes)
    # With 32 tokens, a wide block in half an SM takes up to twice what the model says.
    return tuple(t for t in tiles if t.tokens <= STREAMED_TOKENS or t.blocks == 1 or t.row_warps <= 2)


def streaming_tile(
    device: Device, encoding: Encoding, rows: int, k: int, tokens: int, pairs: bool = False
) -> MmaTile:
    """Each SM takes its share of `rows` tiles of features, if need be in `pairs`, and its warps divide K.

    Where two blocks fit on an SM, the next kernel fetches its weights while this one runs.
    """
    encoding, units = encoding.streamed or encoding, ceil_div(k, UNIT_K)
    size = rows * units * encoding.unit_bytes
    rows = ceil_div(rows, ceil_div(rows, _MOST_ROWS))
    rows += pairs * (rows % 2)
    even = _even_warps(encoding, rows + rows % 2 * (rows > 8), units, tokens)
    if even and even.shared_bytes(encoding) <= device.shared_bytes:
        return even
    for blocks in (2, 1):
        tiles = list(_rings(encoding, rows, units, tokens, blocks))
        if tokens == 1 and size >= _HUGE_BYTES and encoding.decode_cost < _BUSY_DECODE:
            tiles.insert(0, MmaTile(tokens, 1, 2, 4, 1, _MOST_STAGES, blocks))
        elif tokens == 1:
            tiles[:0] = _single_stage(device, encoding, rows, units, blocks)
        if _has_huge_table(encoding):
            tiles[:0] = _many_warps(device, encoding, rows, tokens)
        for tile in tiles:
            if tile.shared_bytes(encoding) <= shared_room(device.shared_bytes, blocks):
                return tile
    return streaming_tile(device, encoding, rows // 2, k, tokens, pairs)


def routed_tile(device: Device, encoding: Encoding, k: int) -> MmaTile | None:
    """For one token of each of a few experts, with a light decoder. Narrow blocks fill the SMs evenly."""
    encoding, units = encoding.streamed or encoding, ceil_div(k, UNIT_K)
    if not _is_light(encoding):
        return None
    depth = ceil_div(units, _MOST_PARTS)
    whole = [MmaTile(1, 2, 1, ceil_div(units, depth), depth, 1, 3)] * (2 * depth <= _MOST_UNROLLED_UNITS)
    lengths = range(min(max(depth, 2), _MOST_STAGES), 1, -1)
    rings = [MmaTile(1, 2, 1, _MOST_PARTS, 1, stages, 2) for stages in lengths]
    return _first_that_fits(device, encoding, [*whole, *rings])


def _first_that_fits(device: Device, encoding: Encoding, tiles: Iterable[MmaTile]) -> Any:
    fitting = (t for t in tiles if t.shared_bytes(encoding) <= shared_room(device.shared_bytes, t.blocks))
    return next(fitting, None)


def sorted_tile(device: Device, encoding: Encoding, k: int, tokens: int, is_gated: bool) -> MmaTile:
    """For a few tokens of each of many experts. Gate and up, with a long K, gain from narrow blocks."""
    encoding, units = encoding.streamed or encoding, ceil_div(k, UNIT_K)
    narrow = [(2, 2, 3, 2)] * (is_gated and _is_light(encoding) and units >= _LONG_UNITS)
    tiles = (
        MmaTile(tokens, row_tiles, row_warps, parts, 1, stages, blocks)
        for row_tiles, row_warps, blocks, parts in (*narrow, *product((2, 1), [4], (2, 1), (2, 1)))
        for stages in range(min(max(ceil_div(units, parts), 2), _MOST_STAGES), 1, -1)
    )
    return _first_that_fits(device, encoding, tiles)


def _is_light(encoding: Encoding) -> bool:
    return encoding.decode_cost < _BUSY_DECODE and not (encoding.table_bytes or encoding.extra_registers)


def _has_huge_table(encoding: Encoding) -> bool:
    """It leaves no room for a second block, so look-ups are hidden only by this one's warps."""
    return encoding.table_bytes > shared_room(LARGEST_SHARED_BYTES, 2)


def _many_warps(device: Device, encoding: Encoding, rows: int, tokens: int) -> Iterator[MmaTile]:
    """As many warps as have registers. So many share a part of K that they meet only every other unit."""
    if tokens <= 8 and _ROWS_OF_MANY_WARPS <= rows <= _MOST_BUSY_WARPS // 2:
        parts = _power_of_two(_MOST_BUSY_WARPS // rows)
        # The same code takes a few more registers on Blackwell.
        folds = tokens == 1 and (device.target == "sm_90a" or not encoding.extra_registers)
        yield from (MmaTile(tokens, 1, rows, parts, 2, stages, folds_steps=folds) for stages in (3, 2))


def _even_warps(encoding: Encoding, rows: int, units: int, tokens: int) -> MmaTile | None:
    """A long product's block, with the SM to itself and as many warps for each of its four schedulers."""
    most = min(_most_warps(encoding, 1, tokens, 1) // rows, _MOST_PARTS)
    parts = next((count for count in range(most, 0, -1) if count * rows % 4 == 0), 0)
    # A lone token does better with a single stage, if the ring would hold all of K.
    is_long = units >= _EVEN_STAGES * parts + (tokens == 1)
    is_worth = encoding.decode_cost >= _BOUND_DECODE and parts * rows >= _EVEN_WARPS and is_long
    return MmaTile(tokens, 1, rows, parts, 1, _EVEN_STAGES) if is_worth else None


def _power_of_two(most: int) -> int:
    return 1 << most.bit_length() >> 1


def _most_warps(encoding: Encoding, row_tiles: int, tokens: int, blocks: int) -> int:
    """What the registers allow without spilling, in fours since each scheduler has its own."""
    groups = ceil_div(tokens, 8)
    registers = 40 + 12 * row_tiles * groups + encoding.extra_registers * max(row_tiles, groups)
    useful = _MOST_BUSY_WARPS if encoding.decode_cost >= _BUSY_DECODE else 16
    return min(REGISTER_FILE // (WARP * registers) // 4 * 4 // blocks, useful)


def _single_stage(
    device: Device, encoding: Encoding, rows: int, units: int, blocks: int
) -> Iterator[MmaTile]:
    """Tiles for one token whose only stage holds all of K."""
    row_tiles = 2 if rows == 2 or rows > 6 else 1
    row_warps = ceil_div(rows, row_tiles)
    parts = min(
        _most_warps(encoding, row_tiles, 1, blocks) // row_warps,
        ceil_div(units * row_tiles, _LEAST_UNITS_PER_WARP),
        _MOST_PARTS if row_warps > 1 else 2 * _MOST_PARTS,
    )
    # With room for more, a kernel's own blocks would pile up on some SMs.
    least_bytes = smem_for_occupancy(device.shared_bytes, blocks)
    # One part fewer may pad K less, and so fit.
    for depth in (ceil_div(units, count) for count in (parts, parts - 1) if count > 0):
        if depth * row_tiles <= _MOST_UNROLLED_UNITS:
            yield MmaTile(1, row_tiles, row_warps, ceil_div(units, depth), depth, 1, blocks, least_bytes)


def _rings(encoding: Encoding, rows: int, units: int, tokens: int, blocks: int) -> Iterator[MmaTile]:
    """The best first."""
    row_tiles = 2 if rows > 8 else 1
    row_warps = ceil_div(rows, row_tiles)
    wanted = min(ceil_div(units, 2), _MOST_PARTS)
    parts = min(_most_warps(encoding, row_tiles, tokens, blocks) // row_warps, wanted)
    if row_tiles > 1 or _has_huge_table(encoding):
        # These have no registers to spare for a division.
        parts = _power_of_two(parts)
    busy = encoding.decode_cost >= _BUSY_DECODE
    fewest_warps = 1 if blocks == 1 else min((1 + busy) * _ENOUGH_WARPS, wanted * row_warps)
    while parts * row_warps >= fewest_warps:
        enough = max(ceil_div(units, parts), 2)
        most = min(enough, _MOST_STAGES if blocks > 1 else 4)
        for stages in range(most, min(most, 2 if busy or parts == 1 else 3) - 1, -1):
            yield MmaTile(tokens, row_tiles, row_warps, parts, 1, stages, blocks)
        parts //= 2
