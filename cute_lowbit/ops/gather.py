"""Putting activations in the order of the weights' columns."""

from typing import NamedTuple

import torch

from cute_lowbit.runtime import settings
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.hardware import WARP, ceil_div
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch
from cute_lowbit.runtime.recipe import Recipe

# Sizes were measured on an H100.
_DIRECT_THREADS, _STAGES = 128, 3
_DIRECT = Recipe(f"{__name__}_kernel.DirectGather", (_DIRECT_THREADS,))
_STAGED = {pieces: Recipe(f"{__name__}_kernel.StagedGather", (pieces, _STAGES)) for pieces in (1, 2)}
# The direct gather moves a 32-byte sector for each value, which is cheap only while an SM has few.
_DIRECT_VALUES_PER_SM = 1024
_ONE_PIECE_VALUES_PER_SM = 8192
_STAGED_THREADS_PER_SM = 512
_MOST_THREADS = 1024


class Arguments(NamedTuple):
    x: Pointer
    x_map: Pointer
    out: Pointer
    m: Int
    k: Int
    width: Int
    workers: Int
    """Blocks that share the tokens."""
    parts: Int
    """Blocks that share the output of each."""
    threads: Int
    pdl: Int


def reference(x: torch.Tensor, x_map: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(x, (1, 0)).index_select(-1, x_map + 1)


@operation()
def gather(choice: Choice, x: Buffer, x_map: Buffer) -> Plan:
    """`x[..., x_map]`, with zero for an entry of -1. For kernels, both widths are multiples of 8."""
    device, k, width = choice.for_kernels, x.shape[-1], len(x_map)
    out = x.new_empty((*x.shape[:-1], width))
    if device is None or x.itemsize != 2:
        return call(reference, (x, x_map), out)
    m, pdl = x.numel() // k, settings.switches.pdl
    common, rings_per_sm = (x, x_map, out, m, k, width), device.shared_bytes // (_STAGES * (2 * k + 16))
    if not rings_per_sm or m * width <= _DIRECT_VALUES_PER_SM * device.sm_count:
        # Blocks on only some SMs would steer the product's blocks to the others, two to an SM.
        parts = max(ceil_div(width, 2 * _DIRECT_THREADS), device.sm_count // m)
        return launch(_DIRECT, Arguments(*common, m, parts, _DIRECT_THREADS, pdl), out, static=(x_map,))
    pieces = 1 if m * width <= _ONE_PIECE_VALUES_PER_SM * device.sm_count else 2
    grid = _staged_grid(device.sm_count, rings_per_sm, m, ceil_div(width, 8 * pieces * WARP))
    return launch(_STAGED[pieces], Arguments(*common, *grid, pdl), out, static=(x_map,))


def _staged_grid(sm_count: int, rings_per_sm: int, m: int, warps: int) -> tuple[int, int, int]:
    """Workers, parts and threads, for tokens that take this many warps each."""
    # With fewer tokens than SMs, several blocks stage the same row and each writes a part.
    parts = max(ceil_div(warps * WARP, _MOST_THREADS), min(sm_count // m, warps // 4))
    threads = WARP * ceil_div(warps, parts)
    blocks = sm_count * min(rings_per_sm, ceil_div(_STAGED_THREADS_PER_SM, threads))
    return min(m, max(blocks // parts, 1)), parts, threads
