"""Launching the bit-packing kernels. Tensors are contiguous and not empty; outputs start on 16 bytes."""

import torch

from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.launch import launcher
from cute_lowbit.runtime.recipe import Recipe

# Threads in a block, and the 16-byte loads or stores that each has in flight. Tuned on an H100.
PACK_BLOCK = (256, 2)
SEGMENT_BLOCK = (256, 4)
UNPACK_BLOCK = (256, 1)

MAX_SEGMENTS = 2**31 - 2**11
"""The search for a segment counts in int32, and may overshoot by a block's threads."""


def _flags(*flags: bool) -> list[int]:
    """Every kernel's scalars end in switches, and the last is for dependent launch."""
    return [int(flag) for flag in (*flags, settings.dependent_launch)]


def pack(device: Device, x: torch.Tensor, y: torch.Tensor, big: bool) -> None:
    launch = launcher(Recipe("packbits.PackBits", (x.itemsize, *PACK_BLOCK)), device)
    launch((x, y), (x.numel(), *_flags(x.is_floating_point(), big)))


def unpack(device: Device, y: torch.Tensor, x: torch.Tensor, big: bool) -> None:
    launch = launcher(Recipe("unpackbits.UnpackBits", UNPACK_BLOCK), device)
    launch((y, x), (y.numel(), x.numel(), *_flags(big)))


def pack_segments(
    device: Device,
    x: torch.Tensor,
    indptr: torch.Tensor,
    output_indptr: torch.Tensor,
    y: torch.Tensor,
    big: bool,
) -> None:
    recipe = Recipe("segments.PackSegments", (x.itemsize, *SEGMENT_BLOCK))
    flags = _flags(indptr.itemsize == 8, output_indptr.itemsize == 8, x.is_floating_point(), big)
    sizes = (x.numel(), y.numel(), len(indptr) - 1)
    launcher(recipe, device)((x, indptr, output_indptr, y), (*sizes, *flags))
