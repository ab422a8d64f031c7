"""QTIP's strings, reordered for the decoders in `decoder`. No byte is added.

A unit is eight tiles in a row. They are interleaved in *groups* of eight, so that one 16-byte read
serves several; where K is no multiple of 128, groups are smaller and the last unit stops short.

- Kernel layout. Lane l's fragment starts in bytes `R * l` to `R * (l + 1)` of a string. The first two
  are its *head*, which the lane before it needs too, and any others its *rest*. A group holds all
  heads, as [lane][tile], and then all rests; each is a little-endian number.
- Plain layout. A group holds its strings as 32-bit numbers, [word][tile].
"""

import math
from collections.abc import Iterator
from functools import cache, partial

import torch

from cute_lowbit.formats.qtip import trellis
from cute_lowbit.formats.qtip.trellis import PUBLISHED_TABLE_BITS, TABLE_MODES, TILE, Code
from cute_lowbit.formats.trellises import banded_product, bands
from cute_lowbit.gemm.spec import UNIT_K, Encoding

UNIT_TILES = UNIT_K // TILE
HEAD_BYTES = 2
LANES = 32
# TMA fetches a unit of at most 2 KiB.
_MAX_BITS = 8
# Holds the table's global address. Anything smaller would misalign what follows it.
_POINTER_ROOM = 1024
_SMALL_SHARED_BYTES, _LARGE_SHARED_BYTES = 100 * 1024, 200 * 1024
# The signed table keeps the next kernel from starting early, which only a large layer makes up for.
_MANY_WEIGHTS = 2**25


def obstacle(code: Code) -> str | None:
    """Why no decoder reads this code, if none does."""
    if (code.tile_rows, code.tile_columns) != (TILE, TILE):
        return f"its tiles are {code.tile_rows} x {code.tile_columns}, not {TILE} x {TILE}"
    if code.bits > _MAX_BITS:
        return f"it has {code.bits} bits per weight, more than {_MAX_BITS}"
    if code.state_bits + code.bits > 32:
        return f"two states of {code.state_bits} bits span more than a word"
    return None


def _group(k: int) -> int:
    return math.gcd(k // TILE, UNIT_TILES)


def _fields(code: Code) -> tuple[int, list[int]]:
    """A string is so many runs, each cut into fields of these sizes."""
    if not code.kernel_layout:
        return 8 * code.bits, [4]
    return LANES, [size for size in (HEAD_BYTES, code.bits - HEAD_BYTES) if size]


def pack(strings: torch.Tensor, code: Code) -> torch.Tensor:
    """[tile row, tile column, byte] strings -> a new byte matrix with a row per row of tiles."""
    rows, columns, _ = strings.shape
    if obstacle(code):
        return strings.flatten(1).clone()
    group, (runs, sizes) = _group(columns * TILE), _fields(code)
    fields = strings.reshape(rows, columns // group, group, runs, -1).transpose(2, 3).split(sizes, -1)
    return torch.cat([field.flip(-1).flatten(2) for field in fields], 2).flatten(1)


def unpack(units: torch.Tensor, code: Code, k: int) -> torch.Tensor:
    """The inverse of `pack`, for any of its rows."""
    rows, columns = len(units), k // code.tile_columns
    if obstacle(code):
        return units.view(rows, columns, -1)
    group, (runs, sizes) = _group(k), _fields(code)
    planes = units.view(rows, columns // group, -1).split([runs * group * size for size in sizes], -1)
    fields = [plane.unflatten(-1, (runs, group, -1)).flip(-1) for plane in planes]
    return torch.cat(fields, -1).transpose(2, 3).reshape(rows, columns, -1)


def decode(units: torch.Tensor, code: Code, tlut: torch.Tensor | None, k: int) -> Iterator[torch.Tensor]:
    """The matrix of weights, in bands of rows."""
    for band in bands(units, code.tile_rows * k):
        yield trellis.decode(unpack(band, code, k), code, tlut)


def product(x: torch.Tensor, units: torch.Tensor, code: Code, tlut: torch.Tensor | None) -> torch.Tensor:
    return banded_product(x, decode(units, code, tlut, x.shape[-1]))


def hybrid_encoding(
    bits: int, k: int, operand: torch.dtype, stored: torch.dtype, copies: int, signed: bool
) -> Encoding:
    """For the kernel layout, with a table of dtype `stored`.

    Shared memory holds 16 or 32 `copies` of the table: with 32 no two lanes meet in a bank. A `signed`
    table is twice as long, and saves flipping a sign for each pair of weights.
    """
    options = {"bits": bits, "group": _group(k), "stored": stored, "copies": copies, "signed": signed}
    per_pair = 4 + (copies == LANES) + (not signed)
    return Encoding(
        f"{__package__}.decoder.HybridDecoder",
        tuple(options.items()),
        operand,
        unit_bytes=UNIT_TILES * 32 * bits,
        decode_cost=4 * per_pair + 2 * (copies < LANES),
        table_bytes=4 * copies * 2 ** (PUBLISHED_TABLE_BITS + signed),
        extra_registers=12 if bits > HEAD_BYTES else 0,
    )


@cache
def encoding(
    code: Code, n: int, k: int, operand: torch.dtype, stored: torch.dtype | None, shared_bytes: int
) -> Encoding:
    """For a code with no `obstacle`, on a GPU that gives a block `shared_bytes`."""
    if code.kernel_layout and stored is not None:
        hybrid = partial(hybrid_encoding, code.bits, k, operand, stored)
        # Large tiles need the room more than the look-ups' speed.
        compact = hybrid(LANES // 2, signed=False)
        if shared_bytes <= _SMALL_SHARED_BYTES:
            return compact
        repaid = shared_bytes >= _LARGE_SHARED_BYTES and n * k >= _MANY_WEIGHTS
        return compact._replace(streamed=hybrid(LANES, signed=repaid))
    return Encoding(
        f"{__package__}.decoder.PlainDecoder",
        (("code", code), ("group", _group(k)), ("stored", stored or operand)),
        operand,
        unit_bytes=UNIT_TILES * 32 * code.bits,
        decode_cost=48,
        table_bytes=_POINTER_ROOM if code.mode in TABLE_MODES else 0,
        extra_registers=60,
    )
