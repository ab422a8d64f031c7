"""Launching a Hadamard transform."""

from functools import lru_cache
from typing import Any

import torch

from cute_lowbit.kernels.hadamard_tile import HadamardTile, Transform
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import REHEARSED, Device
from cute_lowbit.runtime.launch import Launcher, launcher, rehearsed_recipes
from cute_lowbit.runtime.recipe import Recipe

_MAX_THREADS = 704
_MAX_FOLDS = 16
_MAX_VALUES = 32


def _lanes(order: int, most: int) -> int:
    """The largest power of two up to `most` that keeps a block within its threads."""
    return min(most, 1 << (_MAX_THREADS // order).bit_length() - 1)


def wide_tile(order: int, width: int) -> HadamardTile:
    """For many tokens: few blocks to a token, since each reads all of it, and few shuffles."""
    lanes = _lanes(order, 16)
    columns = min(width // order, lanes * _MAX_VALUES)
    return HadamardTile(columns, min(lanes, max(columns // _MAX_VALUES, min(columns // 4, 8), 1)))


def spread_tile(order: int, width: int) -> HadamardTile:
    """For few tokens: many blocks to a token, with little to do but read it."""
    lanes, length = _lanes(order, 16), width // order
    columns = min(length, max(4 * lanes, length // _MAX_FOLDS), lanes * _MAX_VALUES)
    return HadamardTile(columns, max(min(lanes, columns // 4), 1))


def recipe(transform: Transform, tile: HadamardTile) -> Recipe:
    return Recipe("hadamard.Hadamard", (transform, tile))


@lru_cache(maxsize=4096)
def _plan(device: Device, runs: int, *fields: Any) -> Launcher:
    wanted = Transform(*fields)
    spread, wide = spread_tile(wanted.order, wanted.width), wide_tile(wanted.order, wanted.width)
    if device.ordinal == REHEARSED:
        return lambda tensors, scalars: rehearsed_recipes.update(recipe(wanted, t) for t in (spread, wide))
    spread_blocks = runs * wanted.width // (wanted.order * spread.columns)
    return launcher(recipe(wanted, spread if spread_blocks <= 2 * device.sm_count else wide), device)


def transform(
    device: Device,
    x: torch.Tensor,
    signs: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    gain: torch.Tensor,
    width: int,
    inbound: bool,
    out: torch.Tensor,
) -> None:
    """For contiguous tensors that start on 16 bytes, and at least one token."""
    bias_dtype, runs = None if bias is None else bias.dtype, x.numel() // width
    launch = _plan(device, runs, width, signs.shape[0], inbound, x.dtype, scales.dtype, bias_dtype)
    launch((x, signs, scales, bias, gain, out), (runs, x.shape[-1] // width, int(settings.dependent_launch)))
