"""The Hadamard matrices of QTIP and GPTQModel, and the reference transform.

`U_n = kron(H, Sylvester) / sqrt(n)`, where H is a small dense matrix. Another Hadamard matrix of the
same order would not do, so each is built by the construction that gives QTIP's own.
"""

from functools import cache

import numpy as np
import torch

WORD_BITS = 32
_SYLVESTER_ORDER = 16
_PALEY_I = (12, 20, 60, 108, 140)
_PALEY_II = (28, 36)
# The first rows of the circulants A, B, C and D, up to the middle: each is symmetric.
_WILLIAMSON = {
    52: "+-+--++ +---+++ ++-+--+ +----+-",
    116: "++--+--+-+++-++ ++++-++-+---+++ +-+---++--+-+++ +++---++--+-+--",
    124: "+--+++-+--+----+ +--+++-+--+----+ +-----+++-+-+--+ ++++++---+-+-++-",
    156: "+++--+-+-----+--++-- ++++---+--++----+-+- +++--++-+---+-+--+-- +---++-+-+-----+++-+",
    172: "+---++--++++-+-+++-++- ++-++++++----+-+--++-+ +++-+-++--+-+-++++-+-- ++---++++-+--+--++----",
}
FACTORS = tuple(sorted((*_PALEY_I, *_PALEY_II, *_WILLIAMSON)))


def dense_order(width: int) -> int:
    """The order of H. A power of two may be cut anywhere, and is cut to suit the tensor cores."""
    odd = width // (width & -width)
    return 4 * odd if odd > 1 else min(width, _SYLVESTER_ORDER)


def exists(width: int) -> bool:
    order = dense_order(width)
    return width.bit_count() == 1 or (order in FACTORS and width % order == 0)


@cache
def matrix(order: int) -> np.ndarray:
    """H, for one of `FACTORS` or a power of two."""
    if order in _PALEY_I:
        return _bordered_characters(order - 1, top=-1) + np.eye(order, dtype=int)
    if order in _PALEY_II:
        conference, identity = _bordered_characters(order // 2 - 1, top=1), np.eye(order // 2, dtype=int)
        return np.kron([[1, 1], [1, -1]], conference) + np.kron([[1, -1], [-1, -1]], identity)
    if order in _WILLIAMSON:
        a, b, c, d = map(_circulant, _WILLIAMSON[order].split())
        return np.block([[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]])
    return np.kron([[1, 1], [1, -1]], matrix(order // 2)) if order > 1 else np.ones((1, 1), dtype=int)


def _bordered_characters(prime: int, top: int) -> np.ndarray:
    """The quadratic character of i - j, under a row of `top` and beside a column of ones."""
    residues = np.arange(prime)
    character = np.where(np.isin(residues, residues**2 % prime), 1, -1) * (residues > 0)
    bordered = np.zeros((prime + 1, prime + 1), dtype=int)
    bordered[0, 1:], bordered[1:, 0] = top, 1
    bordered[1:, 1:] = character[(residues[:, None] - residues) % prime]
    return bordered


def _circulant(half_row: str) -> np.ndarray:
    row = [1 if sign == "+" else -1 for sign in half_row + half_row[:0:-1]]
    return np.stack([np.roll(row, shift) for shift in range(len(row))])


def packed_signs(order: int, transposed: bool) -> torch.Tensor:
    """H or its transpose as int32 rows of bits, lowest first, with 1 for -1."""
    negative = (matrix(order).T if transposed else matrix(order)) < 0
    padded = np.pad(negative, ((0, 0), (0, -order % WORD_BITS)))
    packed = np.ascontiguousarray(np.packbits(padded, axis=1, bitorder="little"))
    return torch.from_numpy(packed.view(np.int32))


def transform(x: torch.Tensor, signs: torch.Tensor, width: int) -> torch.Tensor:
    """Multiply each run of `width` along the last dimension by U, whose H is in `signs`."""
    order = len(signs)
    bits = signs[:, :, None] >> torch.arange(WORD_BITS, device=signs.device) & 1
    dense = (1 - 2 * bits.flatten(1)[:, :order]).to(x.dtype)
    result, stride = x, 1
    while stride < width // order:
        first, second = result.reshape(-1, 2, stride).unbind(1)
        result, stride = torch.stack([first + second, first - second], 1), 2 * stride
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return (dense @ result.reshape(-1, order, stride)).reshape(x.shape) * width**-0.5
