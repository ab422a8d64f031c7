"""Sums across the lanes of a warp."""

import cutlass.cute as cute
from cutlass import Float32


def sum_over_lanes(value: Float32, lanes: int) -> Float32:
    """Each run of `lanes`, a power of two, gets its own sum. The whole warp must take part."""
    for step in range(lanes.bit_length() - 1):
        value += cute.arch.shuffle_sync_bfly(value, 1 << step)
    return value
