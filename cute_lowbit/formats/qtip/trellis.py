"""QTIP's trellis code: what a checkpoint's bits mean, in PyTorch.

Each tile of the matrix owns a circular *string* of bits, held here as bytes with the first bit
highest. A state is a window of that string, and a codebook turns it into weights.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from cute_lowbit.formats.trellises import HALVES_GENERATOR, TILE, bands, sum_of_bytes, sum_of_halves
from cute_lowbit.runtime import checks

TABLE_MODES = ("lut", "quantlut", "quantlut_sym")
COMPUTED_MODES = ("1mad", "2mad", "3inst")
MODES = TABLE_MODES + COMPUTED_MODES
HASH_BITS = 16
PUBLISHED_TABLE_BITS = 9

# The computed codebooks start from `multiplier * state + increment`.
GENERATORS = {"1mad": (34038481, 76625530), "2mad": (264435761, 1013904223), "3inst": HALVES_GENERATOR}
SECOND_MULTIPLIER = 1664525
BYTE_SUM_MEAN, BYTE_SUM_DEVIATION = 510, 147.800537109375
# What kernels multiply by. It has 22 bits, so that fp32 also holds three times it, and takes every
# byte sum to the same fp16 and bf16 as the division does.
BYTE_SUM_RECIPROCAL = round(2**29 / BYTE_SUM_DEVIATION) / 2**29

_MAX_STATE_BITS = 32
_WORD = 2**32 - 1


class Code(NamedTuple):
    """A checkpoint's `quip_params`."""

    mode: str
    state_bits: int
    """L."""
    bits: int
    """K, the bits per weight."""
    per_state: int
    """V, the weights per state."""
    table_bits: int
    tile_rows: int = TILE
    tile_columns: int = TILE

    @property
    def tile_size(self) -> int:
        return self.tile_rows * self.tile_columns

    @property
    def kernel_layout(self) -> bool:
        """Checkpoints have no flag for it: the published parameters imply it, and all others are plain."""
        return self.bits in (2, 3, 4) and self == Code(
            "quantlut_sym", HASH_BITS, self.bits, 2, PUBLISHED_TABLE_BITS
        )

    @property
    def index_shift(self) -> int:
        """Where a table's row number starts in the hash of a state."""
        return HASH_BITS - self.table_bits - (self.mode == "quantlut_sym")


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.contiguous().view(-1).view(torch.uint8)


def kernel_strings(words: torch.Tensor, bits: int, n: int, k: int) -> torch.Tensor:
    """The strings, [tile row, tile column, byte], of 16-bit words in the kernel layout."""
    squares = _bytes(words).view(n // (2 * TILE), k // (2 * TILE), 32, 2, 2, bits)
    return squares.permute(0, 4, 1, 3, 2, 5).flip(-1).reshape(n // TILE, k // TILE, 32 * bits)


def to_strings(trellis: torch.Tensor, code: Code, n: int, k: int) -> torch.Tensor:
    """The strings of a checkpoint's `trellis`, in either layout."""
    if code.kernel_layout:
        return kernel_strings(trellis, code.bits, n, k)
    swapped = _bytes(trellis).view(-1, 2).flip(-1)
    return swapped.view(n // code.tile_rows, k // code.tile_columns, -1)


def to_trellis(strings: torch.Tensor, code: Code) -> torch.Tensor:
    """The inverse of `to_strings`."""
    rows, columns, _ = strings.shape
    if code.kernel_layout:
        stored = strings.reshape(rows // 2, 2, columns // 2, 2, 32, code.bits).permute(0, 2, 4, 3, 1, 5)
    else:
        stored = strings.reshape(-1, 2)
    return stored.flip(-1).reshape(rows * columns, -1).view(torch.int16)


def states(strings: torch.Tensor, state_bits: int, stride: int) -> torch.Tensor:
    """The windows that start every `stride` bits, as int64."""
    length = strings.shape[-1]
    starts = torch.arange(0, 8 * length, stride, device=strings.device)
    span = (state_bits + 14) // 8
    windows = strings[..., starts // 8 % length].long()
    for offset in range(1, span):
        windows = windows << 8 | strings[..., (starts // 8 + offset) % length]
    return windows >> (8 * span - state_bits - starts % 8) & (2**state_bits - 1)


def look_up(state: torch.Tensor, code: Code, tlut: torch.Tensor | None) -> torch.Tensor:
    """[...] states -> [..., V] weights, in the table's dtype or else fp32."""
    if tlut is None:
        return _computed(state, code.mode)[..., None]
    if code.mode == "lut":
        return tlut[state]
    hashed = state * (state + 1)
    weights = tlut[hashed >> code.index_shift & (len(tlut) - 1)]
    if code.mode == "quantlut_sym":
        weights[..., 0] *= 1 - 2 * (hashed >> (HASH_BITS - 1) & 1)
    return weights


def _computed(state: torch.Tensor, mode: str) -> torch.Tensor:
    multiplier, increment = GENERATORS[mode]
    word = (multiplier * state + increment) & _WORD
    if mode == "3inst":
        return sum_of_halves(word).float()
    if mode == "2mad":
        word = word + (word * SECOND_MULTIPLIER >> 32)
    centred = (sum_of_bytes(word) - BYTE_SUM_MEAN).float()
    # On a GPU, dividing by a Python number would multiply by its reciprocal.
    return centred / centred.new_full((), BYTE_SUM_DEVIATION)


def kernel_order(sequences: torch.Tensor) -> torch.Tensor:
    """[tile row, tile column, ...] weights, each tile's in the order of an MMA fragment -> the matrix."""
    rows, columns = sequences.shape[:2]
    split = sequences.reshape(rows, columns, 8, 4, 2, 2, 2)
    return split.permute(0, 5, 2, 1, 4, 3, 6).reshape(rows * TILE, columns * TILE)


def decode(strings: torch.Tensor, code: Code, tlut: torch.Tensor | None) -> torch.Tensor:
    """The matrix of weights, before its Hadamard transforms."""
    sequences = look_up(states(strings, code.state_bits, code.bits * code.per_state), code, tlut)
    if code.kernel_layout:
        return kernel_order(sequences)
    rows, columns, _ = strings.shape
    tiles = sequences.view(rows, columns, code.tile_rows, code.tile_columns)
    return tiles.transpose(1, 2).reshape(rows * code.tile_rows, columns * code.tile_columns)


def decode_compressed(words: torch.Tensor, lut: torch.Tensor, bits: int, n: int, k: int) -> torch.Tensor:
    """The original's function of that name. `lut` has a row of weights for every state."""
    state_bits, stride = len(lut).bit_length() - 1, bits * lut.shape[1]
    parts = [
        kernel_order(lut[states(band, state_bits, stride)])
        for band in bands(kernel_strings(words, bits, n, k), TILE * k)
    ]
    with torch.autocast("cpu", enabled=False):  # Its `cat` refuses the other 16-bit float.
        return torch.cat(parts)


def parse_config(config: Mapping[str, Any]) -> Code:
    if not isinstance(config, Mapping):
        raise TypeError(f"config is a {type(config).__name__}; wanted the checkpoint's quip_params dict")
    mode = config.get("decode_mode")
    if mode not in MODES:
        raise ValueError(f"config['decode_mode'] is {mode!r}; wanted one of {', '.join(MODES)}")

    def setting(key: str, least: int = 1, most: int | None = None) -> int:
        if key not in config:
            raise ValueError(f"config has no {key!r}; wanted the checkpoint's whole quip_params")
        return checks.integer(f"config[{key!r}] for {mode!r}", config[key], least, most)

    state_bits, table_bits = setting("L", 1, _MAX_STATE_BITS), 0
    if mode == "lut":
        table_bits = setting("tlut_bits", state_bits, state_bits)
    elif mode in TABLE_MODES:
        table_bits = setting("tlut_bits", 0, HASH_BITS - (mode == "quantlut_sym"))
    fixed = 2 if mode == "quantlut_sym" else 1 if mode in COMPUTED_MODES else None
    per_state = setting("V", fixed or 1, fixed)
    code = Code(mode, state_bits, setting("K"), per_state, table_bits, setting("td_x"), setting("td_y"))
    if code.tile_size % per_state or code.tile_size * code.bits % 16:
        raise ValueError(
            f"config has tiles of td_x * td_y = {code.tile_size} weights; wanted a multiple of "
            f"V = {per_state} that fills whole 16-bit words at K = {code.bits}"
        )
    return code
