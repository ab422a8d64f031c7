"""What QTIP and its descendant EXL3 share: computed codebooks, and decoding a matrix in bands."""

from collections.abc import Iterable, Iterator

import torch

TILE = 16
"""The side of the square of weights that one string of bits holds, wherever a kernel reads it."""
HALVES_GENERATOR = (89226354, 64248484)
"""The multiplier and increment of `3inst`."""
HALVES_MASK, HALVES_FLIP = 0x8FFF8FFF, 0x3B603B60

_WEIGHTS_AT_ONCE = 2**22


def sum_of_halves(words: torch.Tensor) -> torch.Tensor:
    """The fp16 that `3inst` makes of the low 32 bits of each."""
    halves = (words & HALVES_MASK ^ HALVES_FLIP).to(torch.int32)[..., None].view(torch.float16)
    return halves[..., 0] + halves[..., 1]


def sum_of_bytes(words: torch.Tensor) -> torch.Tensor:
    """Of the low four."""
    return words.to(torch.int32)[..., None].view(torch.uint8).sum(-1)


def bands(rows: torch.Tensor, weights_per_row: int) -> Iterator[torch.Tensor]:
    """Rows of tiles, a few at a time: decoding takes some thirty bytes of scratch per weight."""
    yield from rows.split(max(_WEIGHTS_AT_ONCE // weights_per_row, 1))


def banded_product(x: torch.Tensor, weights: Iterable[torch.Tensor]) -> torch.Tensor:
    """With each band of weights rounded to x's dtype, and sums in fp32."""
    tokens = x.view(-1, x.shape[-1]).float()
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        parts = [tokens @ band.to(x.dtype).float().T for band in weights]
    return torch.cat(parts, 1).to(x.dtype).view(*x.shape[:-1], -1)
