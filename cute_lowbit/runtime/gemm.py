"""Launching the product of activations and packed weights, in any format."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from cute_lowbit.formats.encoding import UNIT_ROWS, Encoding
from cute_lowbit.kernels.geometry import ABSENT, BF16, FP16, FP32
from cute_lowbit.runtime import settings, tiles
from cute_lowbit.runtime.devices import REHEARSED, Device
from cute_lowbit.runtime.launch import Launcher, launcher, rehearsed_recipes

MAX_SCALE_EDGES = 3
_NO_EDGES = (2**31 - 1,) * MAX_SCALE_EDGES
_DTYPES = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: FP32}

Scales = tuple[torch.Tensor, torch.Tensor, int, Sequence[int]]


def multiply(
    device: Device,
    backend: str,
    encoding: Encoding,
    x: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor,
    settled: bool,
    bias: torch.Tensor | None = None,
    table: torch.Tensor | None = None,
    scales: Scales | None = None,
) -> None:
    """`out[..., N] = x[..., K] @ weights.T + bias`, for at least one token.

    All tensors are contiguous; x, weights, table and out start on 16 bytes, and a token of x is a
    multiple of 16 bytes. N is a multiple of 16, and K no wider than the weights' units. `out`, `bias`
    and the scales may each be bf16, fp16 or fp32.

    `settled` promises that no kernel still in flight wrote `weights` or `table`. Integer products need
    `scales`: the tokens' divisors, the features' factors, and the width and edges that map a feature
    to its factor, as in `kernels.gemm.Problem`.
    """
    launch, scalars = prepare(device, backend, encoding, x, weights, out, settled, bias, scales)
    token_scales, feature_scales = scales[:2] if scales else (None, None)
    launch((x, weights, table, out, token_scales, feature_scales, bias), scalars)


def prepare(
    device: Device,
    backend: str,
    encoding: Encoding,
    x: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor,
    settled: bool,
    bias: torch.Tensor | None,
    scales: Scales | None,
) -> tuple[Launcher, tuple[int, ...]]:
    """The kernel and the scalars of `multiply`, which serve any tensors of these shapes and dtypes."""
    k, n = x.shape[-1], out.shape[-1]
    m = x.numel() // k
    dtypes = _DTYPES[out.dtype] | (ABSENT if bias is None else _DTYPES[bias.dtype]) << 6
    token_scales, feature_scales, width, edges = scales or (None, None, n, ())
    if token_scales is not None and feature_scales is not None:
        dtypes |= _DTYPES[token_scales.dtype] << 2 | _DTYPES[feature_scales.dtype] << 4
    return _plan(device, backend, encoding, m, n, k), (
        m,
        n,
        k * x.itemsize,
        weights.nbytes * UNIT_ROWS // n,
        dtypes,
        width,
        *((*edges, *_NO_EDGES)[:MAX_SCALE_EDGES] if edges else _NO_EDGES),
        int(settled),
        device.sm_count,
        int(settings.dependent_launch),
    )


@lru_cache(maxsize=4096)
def _plan(device: Device, backend: str, encoding: Encoding, m: int, n: int, k: int) -> Launcher:
    if device.ordinal == REHEARSED:
        # One call stands for every M, so that a build covers them all.
        recipes = [tiles.recipe(encoding, tile) for tile in tiles.menu(device, backend, encoding, n, k)]
        return lambda tensors, scalars: rehearsed_recipes.update(recipes)
    return launcher(tiles.recipe(encoding, tiles.choose(device, backend, encoding, m, n, k)), device)
