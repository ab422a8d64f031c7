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


def of_each_warp(value: Any, thread: Int32, threads: int) -> list[Any]:
    """Every thread gets each warp's value, through a word of shared memory for each. Warps come in fours."""
    ptx.store("shared", shared_base() + 4 * (thread >> 5), [value], when=thread & 31 == 0)
    cute.arch.sync_threads()
    offsets = range(0, 4 * threads // WARP, 16)
    return [each for at in offsets for each in ptx.load("shared", shared_base() + at, 4, type(value))]
