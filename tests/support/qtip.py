"""Random QTIP layers, and their answers worked out bit by bit in NumPy.

Only the small Hadamard factors come from our code; tests/qtip pins those by hash.
"""

from typing import NamedTuple

import numpy as np
import torch

from cute_lowbit import TrellisLinear
from cute_lowbit.ops import hadamard_matrices


def config(mode="quantlut_sym", bits=2, **changes):
    computed = mode in ("1mad", "2mad", "3inst")
    settings = {"L": 16, "K": bits, "V": 1 if computed else 2, "tlut_bits": 0 if computed else 9}
    return {**settings, "decode_mode": mode, "td_x": 16, "td_y": 16, **changes}


def codebook(params, tlut):
    """[2**L, V] float64."""
    mode, table_bits = params["decode_mode"], params["tlut_bits"]
    s = np.arange(2 ** params["L"], dtype=np.uint32)
    if tlut is not None:
        table, h = tlut.cpu().double().numpy(), s * (s + 1)
        if mode == "quantlut_sym":
            first, second = table[(h >> 15 - table_bits) % len(table)].T
            return np.stack([np.where(h & 0x8000, -first, first), second], 1)
        return table if mode == "lut" else table[(h >> 16 - table_bits) % len(table)]
    if mode == "3inst":
        halves = ((89226354 * s + 64248484) & 0x8FFF8FFF ^ 0x3B603B60).view(np.float16)
        return (halves[::2] + halves[1::2]).astype(np.float64)[:, None]
    u = 34038481 * s + 76625530 if mode == "1mad" else 264435761 * s + 1013904223
    if mode == "2mad":
        u += (u.astype(np.uint64) * 1664525 >> 32).astype(np.uint32)
    centred = u.view(np.uint8).reshape(-1, 4).sum(1, keepdims=True, dtype=np.float32) - 510
    return (centred / np.float32(147.800537109375)).astype(np.float64)


def decode(words, lut, bits, n, k, tile=None, late=0):
    """The matrix of `lut`'s entries. Without a `tile`, the words are in the kernel layout."""
    (height, width), words = tile or (16, 16), words.cpu().numpy().ravel()
    ti, tj, j = np.ogrid[: n // height, : k // width, : height * width * bits // 8]
    p, length, per_state = np.arange(height * width), len(lut).bit_length() - 1, lut.shape[1]
    if tile:
        place, row, column = (ti * (k // width) + tj) * j.size + (j ^ 1), p // width, p % width
    else:
        lane = 32 * (ti // 2 * (k // 32) + tj // 2) + j // bits
        place = 4 * bits * lane + bits * (2 * (tj % 2) + ti % 2) + bits - 1 - j % bits
        row, column = p // 32 + 8 * (p // 2 % 2), p % 2 + 2 * (p // 8 % 4) + 8 * (p // 4 % 2)
    strings = np.unpackbits(words.view(np.uint8)[place], axis=-1)
    starts, state = p // per_state * per_state * bits + late, 0
    for bit in range(length):
        state = 2 * state + strings.take(starts + bit, axis=-1, mode="wrap").astype(np.int32)
    matrix = np.empty((n, k), lut.dtype)
    matrix[ti * height + row, tj * width + column] = lut[state, p % per_state]
    return matrix


def transform(x, width, transposed=False):
    """U or its transpose, on each run of `width` along the last axis."""
    odd = width // (width & -width)
    dense = hadamard_matrices.matrix(4 * odd) if odd > 1 else np.ones((1, 1))
    result = (dense.T if transposed else dense) @ x.reshape(-1, len(dense), width // len(dense))
    result = result.reshape(-1, *[2] * ((width // len(dense)).bit_length() - 1))
    for axis in range(1, result.ndim):
        low, high = np.split(result, 2, axis)
        result = np.concatenate([low + high, low - high], axis)
    return result.reshape(x.shape) / np.sqrt(width)


class Problem(NamedTuple):
    """A layer's arguments."""

    trellis: torch.Tensor
    tlut: torch.Tensor | None
    SU: torch.Tensor
    SV: torch.Tensor
    config: dict
    bias: torch.Tensor | None = None
    rcp: int = 0
    tp_rank: int = 8

    def layer(self, backend="auto"):
        return TrellisLinear(**self._asdict(), backend=backend)

    def decoded(self):
        """The float64 [N, K] weights between the transforms."""
        params = self.config
        published = params == {**params, **config(bits=params["K"])} and params["K"] in (2, 3, 4)
        tile = None if published else (params["td_x"], params["td_y"])
        lut = codebook(params, self.tlut)
        return torch.from_numpy(decode(self.trellis, lut, params["K"], len(self.SV), len(self.SU), tile))

    def dense(self):
        """The float64 [N, K] weights of the whole layer."""
        su, sv = self.SU.double().numpy(), self.SV.double().numpy()
        rows = transform(self.decoded().numpy(), len(su) // (self.tp_rank if self.rcp == 1 else 1))
        both = transform(rows.T, len(sv) // (self.tp_rank if self.rcp == 2 else 1)).T
        return torch.from_numpy(sv[:, None] * both * su)

    def expected(self, x):
        """The layer's output in float64."""
        y = x.cpu().double() @ self.dense().T
        return y if self.bias is None else y + self.bias.double()


def problem(n, k, params=None, bias=False, rcp=0, tp_rank=8):
    """By default in the published 2-bit configuration, with the dtypes of a checkpoint."""
    params = params or config()
    tile = params["td_x"] * params["td_y"]
    trellis = torch.randint(-(2**15), 2**15, (n * k // tile, tile * params["K"] // 16), dtype=torch.int16)
    has_table = "lut" in params["decode_mode"]
    tlut = torch.randn(2 ** params["tlut_bits"], params["V"]).half() if has_table else None
    su, sv = (torch.randn(size).sign() * (0.75 + torch.rand(size) / 2) for size in (k, n))
    return Problem(trellis, tlut, su.half(), sv / 50, params, torch.randn(n) if bias else None, rcp, tp_rank)
