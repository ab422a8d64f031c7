"""Launching a product whose activations must first be put in the order of the weights' columns."""

from functools import lru_cache

import torch

from cute_lowbit.formats.encoding import Encoding
from cute_lowbit.kernels.geometry import WARP, MmaTile, ceil_div
from cute_lowbit.runtime import first_use, gemm, problem, settings, tiles
from cute_lowbit.runtime.devices import REHEARSED, Device
from cute_lowbit.runtime.launch import Launcher, launcher, rehearsed_recipes
from cute_lowbit.runtime.recipe import Recipe

# Sizes were measured on an H100.
_DIRECT_THREADS, _STAGES = 128, 3
_DIRECT = Recipe("gather.DirectGather", (_DIRECT_THREADS,))
_STAGED = {pieces: Recipe("gather.StagedGather", (pieces, _STAGES)) for pieces in (1, 2)}
# The direct gather moves a 32-byte sector for each value, which is cheap only while an SM has few.
_DIRECT_VALUES_PER_SM = 1024
_ONE_PIECE_VALUES_PER_SM = 8192
_STAGED_THREADS_PER_SM = 512
_MOST_THREADS = 1024
# The product gathers a single token itself if the token leaves room for weights, and the map fits registers.
_FUSED_INPUTS_PER_THREAD = 64
_FUSED_MOST_K = 8192
# A layer this large has several blocks for each SM, and every one would repeat the gather.
_FUSED_MOST_WEIGHTS = 2**26 + 2**25
_FUSED_ROOM_STEP = 4096


def multiply(
    device: Device,
    backend: str,
    encoding: Encoding,
    x: torch.Tensor,
    x_map: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None,
) -> None:
    """`gemm.multiply` of `x[..., x_map]`, for settled weights. A map as wide as x is a permutation."""
    k = x.shape[-1]
    single = x.numel() == k or device.ordinal == REHEARSED
    if single and x_map.shape[0] == k and (fused := _fused(device, backend, encoding, out.shape[-1], k)):
        # A warm-up with one token has to check tcgen05 too, or a graph of more tokens could not use it.
        first_use.permitted(device, backend, encoding, out.shape[-1], k, None)
        scalars = problem.scalars(device, x, weights, out, True, bias, None)
        fused((x, weights, x_map, out, None, None, bias), scalars)
        if device.ordinal != REHEARSED:
            return
    gathered = gather(device, x, x_map)
    gemm.multiply(device, backend, encoding, gathered, weights, out, True, bias, after_pre_pass=True)


@lru_cache(maxsize=1024)
def _fused(device: Device, backend: str, encoding: Encoding, n: int, k: int) -> Launcher | None:
    if k > _FUSED_MOST_K or n * k > _FUSED_MOST_WEIGHTS:
        return None
    roomy = encoding._replace(table_bytes=_FUSED_ROOM_STEP * ceil_div(2 * k, _FUSED_ROOM_STEP))
    tile = tiles.choose(device, backend, roomy, 1, n, k)
    if not isinstance(tile, MmaTile) or k > _FUSED_INPUTS_PER_THREAD * tile.threads:
        return None
    return launcher(Recipe("gathering_mma.GatheringMmaGemm", (roomy, tile)), device)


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
        return lambda tensors, scalars: rehearsed_recipes.update((_DIRECT, *_STAGED.values())), ()
    if not rings_per_sm or m * width <= _DIRECT_VALUES_PER_SM * device.sm_count:
        # Blocks on only some SMs would steer the product's blocks to the others, two to an SM.
        token_blocks = max(ceil_div(width, 2 * _DIRECT_THREADS), device.sm_count // m)
        return launcher(_DIRECT, device), (token_blocks,)
    pieces = 1 if m * width <= _ONE_PIECE_VALUES_PER_SM * device.sm_count else 2
    warps = ceil_div(width, 8 * pieces * WARP)
    return launcher(_STAGED[pieces], device), _staged_grid(device.sm_count, rings_per_sm, m, warps)


def _staged_grid(sm_count: int, rings_per_sm: int, m: int, warps: int) -> tuple[int, int, int]:
    """Workers, parts and threads, for tokens that take this many warps each."""
    # With fewer tokens than SMs, several blocks stage the same row and each writes a part.
    parts = max(ceil_div(warps * WARP, _MOST_THREADS), min(sm_count // m, warps // 4))
    threads = WARP * ceil_div(warps, parts)
    blocks = sm_count * min(rings_per_sm, ceil_div(_STAGED_THREADS_PER_SM, threads))
    return min(m, max(blocks // parts, 1)), parts, threads
