"""Launching the product of activations and packed weights, in any format."""

from functools import lru_cache

import torch

from cute_lowbit.formats.encoding import Encoding
from cute_lowbit.runtime import first_use, problem, tiles
from cute_lowbit.runtime.devices import REHEARSED, Device
from cute_lowbit.runtime.launch import Launcher, launcher, rehearsed_recipes
from cute_lowbit.runtime.problem import Scales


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
    after_pre_pass: bool = False,
) -> None:
    """`out[..., N] = x[..., K] @ weights.T + bias`, for at least one token.

    All tensors are contiguous; x, weights, table and out start on 16 bytes, and a token of x is a
    multiple of 16 bytes. N is a multiple of 16, and K no wider than the weights' units. `out`, `bias`
    and the scales may each be bf16, fp16 or fp32.

    `settled` promises that no kernel still in flight wrote any input but x and the tokens' divisors.
    Integer products need `scales`: those divisors, the features' factors, and the width and edges that
    map a feature to its factor, as in `kernels.gemm.Problem`.

    `after_pre_pass` says that a small kernel has just made x. Blocks then find some SMs free before
    others, so each takes an SM to itself; otherwise two would land on the first ones.
    """
    k, n = x.shape[-1], out.shape[-1]
    backend = first_use.permitted(device, backend, encoding, n, k, table)
    token_scales, feature_scales = scales[:2] if scales else (None, None)
    _plan(device, backend, encoding, x.numel() // k, n, k)(
        (x, weights, table, out, token_scales, feature_scales, bias),
        problem.scalars(device, x, weights, out, settled, bias, scales, alone=after_pre_pass),
    )


@lru_cache(maxsize=4096)
def _plan(device: Device, backend: str, encoding: Encoding, m: int, n: int, k: int) -> Launcher:
    if device.ordinal == REHEARSED:
        # One call stands for every M, so that a build covers them all.
        recipes = [tiles.recipe(encoding, tile) for tile in tiles.reachable(device, backend, encoding, n, k)]
        return lambda tensors, scalars: rehearsed_recipes.update(recipes)
    return launcher(tiles.recipe(encoding, tiles.choose(device, backend, encoding, m, n, k)), device)
