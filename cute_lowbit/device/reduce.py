"""Reducing across the lanes of a warp, and the warps of a block."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_lowbit.device import ptx
from cute_lowbit.device.memory import shared_base
from cute_lowbit.runtime.hardware import WARP


def sum_over_lanes(value: Float32, lanes: int) -> Float32:
    """Each run of `lanes`, a power of two, gets its own sum. The whole warp must take part."""
    for step in range(lanes.bit_length() - 1):
        value += cute.arch.shuffle_sync_bfly(value, 1 << step)
    return value


def of_each_warp(value: Any, thread: Int32, threads: int, scratch: Int32 | None = None) -> list[Any]:
    """Every thread gets each warp's value, through a word of shared memory for each, by default the first."""
    scratch, warps = shared_base() if scratch is None else scratch, threads // WARP
    ptx.store("shared", scratch + 4 * (thread >> 5), [value], when=thread & 31 == 0)
    cute.arch.sync_threads()
    loads = [(first, 4) for first in range(0, warps - 3, 4)] + [
        (last, 1) for last in range(warps & -4, warps)
    ]
    return [
        each for first, count in loads for each in ptx.load("shared", scratch + 4 * first, count, type(value))
    ]
