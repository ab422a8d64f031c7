"""Sizes in shared memory. Free of the DSL, so that the host lays out what the device then uses."""

from itertools import accumulate
from typing import Any

from cute_lowbit.gemm.spec import UNIT_K, Encoding
from cute_lowbit.runtime.hardware import ceil_div

STEP_BYTES = 32
"""What one MMA takes of K, on every architecture."""
SWIZZLE_BYTES = 128
STRIP_TOKENS = 16
"""The fewest that TMA fetches at a time. With less than 2 KiB to a box it is slow."""
BARRIER_BYTES = 256
"""Room for a pipeline's mbarriers."""


class Regions:
    """The parts of a block's shared memory, one after another, from their sizes."""

    def __init__(self, **sizes: int) -> None:
        *starts, self.total = accumulate(sizes.values(), initial=0)
        self._starts = dict(zip(sizes, starts, strict=True))

    def at(self, base: Any) -> dict[str, Any]:
        return {name: base + start for name, start in self._starts.items()}


def whole_lines(size: int) -> int:
    return ceil_div(size, SWIZZLE_BYTES) * SWIZZLE_BYTES


def unit_x_bytes(encoding: Encoding) -> int:
    """One token's activations for one unit of weights."""
    return UNIT_K // 2 if encoding.block_scale else UNIT_K * encoding.operand.itemsize


def staging_pitch(features: int) -> int:
    """Bytes per token of sums on their way out. Four words of padding spread a fragment over all banks."""
    return 4 * (features + 4)


def round_pitch(features: int) -> int:
    """Bytes per token of 16-bit results on their way out, padded likewise."""
    return 2 * features + 16


def round_bytes(tokens: int, features: int) -> int:
    """Two rounds of results, which is also room for one of sums."""
    return 2 * tokens * round_pitch(features)


def scale_buffer_bytes(tokens: int, features: int) -> int:
    """The epilogue's two words per feature, and two per token that has a scale."""
    return whole_lines(8 * (tokens + features))
