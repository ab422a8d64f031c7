"""Eight truth values to a byte, as `numpy.packbits` lays them out. `big` puts the first in the top bit."""

import functools
from collections.abc import Iterable

import torch
from torch.nn.functional import pad


def packed_size(length: int) -> int:
    return (length + 7) // 8


def _shifts(big: bool) -> range:
    return range(7, -1, -1) if big else range(8)


def _join(flags: Iterable[torch.Tensor], big: bool) -> torch.Tensor:
    """Eight bool tensors, one for each place in the byte."""
    bits = (flag.to(torch.uint8) << shift for flag, shift in zip(flags, _shifts(big), strict=True))
    return functools.reduce(torch.bitwise_or, bits)


def pack(x: torch.Tensor, big: bool) -> torch.Tensor:
    """[..., length] -> uint8 [..., ceil(length / 8)]. Whatever is not zero counts as 1."""
    flags = pad(x.bool(), (0, -x.shape[-1] % 8))
    return _join((flags[..., place::8] for place in range(8)), big)


def unpack(y: torch.Tensor, big: bool, length: int) -> torch.Tensor:
    """uint8 [..., size] -> zeros and ones [..., length], cut short or padded with zeros."""
    bits = torch.stack([y >> shift & 1 for shift in _shifts(big)], dim=-1).flatten(-2)
    return pad(bits, (0, length - bits.shape[-1]))


def output_offsets(indptr: torch.Tensor) -> torch.Tensor:
    """Where each segment starts once packed, and where the last one ends, as int64."""
    return pad(((indptr.long().diff() + 7) // 8).cumsum(0), (1, 0))


def pack_segments(
    x: torch.Tensor, indptr: torch.Tensor, output_indptr: torch.Tensor, y: torch.Tensor, big: bool
) -> None:
    """Fill `y` from the first output offset to the last. Like the kernel, it survives any offsets."""
    indptr, output_indptr = indptr.long(), output_indptr.long()
    byte = torch.arange(len(y), device=y.device)
    segment = (torch.searchsorted(output_indptr, byte, right=True) - 1).clamp(0, len(indptr) - 2)
    first, end = indptr[segment] + 8 * (byte - output_indptr[segment]), indptr[segment + 1]
    flags = pad(x.bool(), (0, 1))
    places = (flags[(first + place).clamp(0, len(x))] & (first + place < end) for place in range(8))
    y.copy_(torch.where((byte >= output_indptr[0]) & (byte < output_indptr[-1]), _join(places, big), y))
