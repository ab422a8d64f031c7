"""Random EXL3 layers, and their answers worked out bit by bit in NumPy."""

from typing import NamedTuple

import numpy as np
import torch

from cute_lowbit import EXL3Linear
from cute_lowbit.formats.exl3.format import Exl3

MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
_INDICES = np.arange(128)
HADAMARD = torch.from_numpy((-1.0) ** np.bitwise_count(_INDICES[:, None] & _INDICES) / 128**0.5)


def codebook(name, rounded=True):
    """float64. Only `mul1` has an exact value that is worth telling from the fp16 one."""
    u = np.uint32(MULTIPLIERS[name]) * np.arange(2**16, dtype=np.uint32) + np.uint32(
        64248484 * (name == "3inst")
    )
    if name != "mul1":
        halves = (u & 0x8FFF8FFF ^ 0x3B603B60).view(np.float16)
        return (halves[::2] + halves[1::2]).astype(np.float64)
    c, d = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(np.float64)
    exact = (1024 + u.view(np.uint8).reshape(-1, 4).sum(1)) * c + d
    return exact.astype(np.float16).astype(np.float64) if rounded else exact


def decode(trellis, values):
    """W [K, N]."""
    down, across, length = trellis.shape
    words = trellis.cpu().numpy().view("<u4").astype(">u4")
    rings, p, state = np.unpackbits(words.view(np.uint8), axis=-1), np.arange(256), 0
    for back in range(16, 0, -1):
        state = 2 * state + rings.take((p + 1) * length // 16 - back, axis=-1, mode="wrap").astype(np.int32)
    i, j, _ = np.ogrid[:down, :across, :1]
    matrix = np.empty((16 * down, 16 * across))
    row, column = p % 2 + 2 * (p // 8 % 4) + 8 * (p // 2 % 2), p // 32 + 8 * (p // 4 % 2)
    matrix[16 * i + row, 16 * j + column] = values[state]
    return torch.from_numpy(matrix)


def transform(x):
    return (x.double().unflatten(-1, (-1, 128)) @ HADAMARD).flatten(-2)


class Problem(NamedTuple):
    trellis: torch.Tensor
    suh: torch.Tensor
    svh: torch.Tensor
    bias: torch.Tensor | None
    codebook: str
    n: int
    k: int

    def layer(self, backend="auto"):
        return EXL3Linear._holding(Exl3.pack(**self._asdict()), backend)

    def dense(self):
        """The whole layer's [K, N], without padding."""
        inner = transform(transform(decode(self.trellis, codebook(self.codebook))).T).T
        return (self.suh.double()[:, None] * inner * self.svh.double())[: self.k, : self.n]

    def expected(self, x):
        return x.double() @ self.dense() + (0 if self.bias is None else self.bias.double())


def problem(n, k, codebook="mul1", bits=3, bias=False):
    rows, columns = -(-n // 128) * 128, -(-k // 128) * 128
    trellis = torch.randint(-(2**15), 2**15, (columns // 16, rows // 16, int(16 * bits)), dtype=torch.int16)
    suh, svh = (torch.randn(size).sign() * (0.5 + torch.rand(size)) for size in (columns, rows))
    offsets = torch.randn(n).half() if bias else None
    return Problem(trellis, (suh / k**0.5).half(), svh.half(), offsets, codebook, n, k)


def assert_close(got, want, roundings=3):
    """Within what so many roundings to its dtype leave, in each token's norm."""
    assert got.shape == want.shape
    error = (got.cpu().double() - want.double()).norm(dim=-1) / want.double().norm(dim=-1)
    limit = 0.3 * roundings**0.5 * max(torch.finfo(got.dtype).eps, 2**-20)
    assert error.max() <= limit, f"erred by {error.max():.2e}; wanted {limit:.2e}"
