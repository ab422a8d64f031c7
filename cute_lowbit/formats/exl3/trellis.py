"""What the bits of an EXL3 checkpoint mean, in PyTorch.

Each tile of 16 x 16 weights owns a *ring* of bits, held here as int16 with the first bit highest. A weight's
*state* is the 16 bits that end with its own, and a codebook turns that into its value.
"""

import torch

from cute_lowbit.formats.trellises import HALVES_GENERATOR, TILE, sum_of_bytes, sum_of_halves

STATE_BITS = 16
WHOLE_RATES = (1, 2, 3, 4, 5, 6, 7, 8)
HALF_RATES = (1.5, 2.5, 3.5)
"""Bits per weight. These are for `mul1` alone."""

GENERATORS = {"3inst": HALVES_GENERATOR, "mcg": (0xCBAC1FED, 0), "mul1": (0x83DCD12D, 0)}
"""Each codebook starts from the word `multiplier * state + increment`."""
# `mul1` takes the sum b of that word's bytes to `(1024 + b) * c + d`, with the fp16 bits 0x1EEE and 0xC931.
BYTE_SUM_FACTOR = 887 / 2**17
BYTE_SUM_OFFSET = 1024 * BYTE_SUM_FACTOR - 1329 / 2**7


def swap_halves(halves: torch.Tensor) -> torch.Tensor:
    """Between int16 in the order of their bits, and as little-endian 32-bit words hold them."""
    return halves.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


def state_end(weight: int, bits: float) -> int:
    """Where in the ring that weight's state ends."""
    return int((weight + 1) * bits)


def values(codebook: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Of every state. They are fp16, except that `mul1` is rounded to bf16 straight from its exact value."""
    multiplier, increment = GENERATORS[codebook]
    words = multiplier * torch.arange(2**STATE_BITS, device=device) + increment
    if codebook != "mul1":
        return sum_of_halves(words).to(dtype)
    exact = sum_of_bytes(words).float() * BYTE_SUM_FACTOR + BYTE_SUM_OFFSET
    return (exact if dtype == torch.bfloat16 else exact.half()).to(dtype)


def states(rings: torch.Tensor) -> torch.Tensor:
    """[..., 16 * bits] rings -> [..., 256] int32."""
    length = rings.shape[-1]
    ends = torch.arange(1, TILE * TILE + 1, device=rings.device) * length // TILE
    halves = rings.int() & 0xFFFF
    pairs = halves.roll(1, -1) << 16 | halves
    return pairs[..., (ends - 1) // 16] >> (-ends % 16).int() & 0xFFFF


def decode(rings: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """[tile of outputs, tile of inputs, 16 * bits] rings -> the matrix [N, K], before its transforms."""
    rows, columns, _ = rings.shape
    sequences = table[states(rings)]
    # Weight (g, j, v, h, e) of a tile has output g + 8v and input 8h + 2j + e.
    split = sequences.view(rows, columns, 8, 4, 2, 2, 2)
    return split.permute(0, 4, 2, 1, 5, 3, 6).reshape(rows * TILE, columns * TILE)
