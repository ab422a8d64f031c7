"""Launching the gather that puts activations in the order of a layer's columns."""

from functools import lru_cache

import torch

from cute_lowbit.kernels.geometry import WARP, ceil_div
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import REHEARSED, Device
from cute_lowbit.runtime.launch import Launcher, launcher, rehearsed_recipes
from cute_lowbit.runtime.recipe import Recipe

_PIECES, _STAGES = 2, 3
_DIRECT, _STAGED = Recipe("gather.DirectGather"), Recipe("gather.StagedGather", (_PIECES, _STAGES))
# The direct gather moves a 32-byte sector for each value, which is cheap only while an SM has few.
_DIRECT_VALUES_PER_SM = 1024
_MOST_THREADS = 1024


def gather(device: Device, x: torch.Tensor, x_map: torch.Tensor) -> torch.Tensor:
    """[M, len(x_map)] from dense 16-bit `x` and a settled map. Both widths are multiples of 8."""
    k, width = x.shape[-1], x_map.shape[0]
    m = x.numel() // k
    out = x.new_empty((m, width))
    launch, grid = _plan(device, m, k, width)
    launch((x, x_map, out), (m, k, width, *grid, int(settings.dependent_launch)))
    return out


@lru_cache(maxsize=4096)
def _plan(device: Device, m: int, k: int, width: int) -> tuple[Launcher, tuple[int, ...]]:
    rings_per_sm = device.shared_bytes // (_STAGES * (2 * k + 16))
    if device.ordinal == REHEARSED:
        # One call stands for every M, so that a build covers them all.
        return lambda tensors, scalars: rehearsed_recipes.update((_DIRECT, _STAGED)), ()
    if not rings_per_sm or m * width <= _DIRECT_VALUES_PER_SM * device.sm_count:
        return launcher(_DIRECT, device), ()
    return launcher(_STAGED, device), _staged_grid(device.sm_count, rings_per_sm, m, width)


def _staged_grid(sm_count: int, rings_per_sm: int, m: int, width: int) -> tuple[int, int, int]:
    """Workers, parts and threads."""
    warps = ceil_div(width, 8 * _PIECES * WARP)
    # With fewer tokens than SMs, several blocks stage the same row and each writes a part.
    parts = max(ceil_div(warps * WARP, _MOST_THREADS), min(sm_count // m, warps // 8))
    threads = WARP * ceil_div(warps, parts)
    blocks = sm_count * min(rings_per_sm, _MOST_THREADS // threads)
    return min(m, max(blocks // parts, 1)), parts, threads
