"""Dense weights to GPTQ's tensors, by rounding each to the nearest point of its group's grid."""

import torch
from torch.nn.functional import pad

from cute_lowbit.formats.gptq.fields import write_fields

_BAND = 2**24
"""Weights that are widened to fp32 at once."""


def to_nearest(weight: torch.Tensor, bits: int, group_size: int, sym: bool) -> list[torch.Tensor]:
    """`qweight`, version 2 `qzeros` and `scales` for finite [N, K] weights."""
    k = weight.shape[1]
    size, dtype = k if group_size == -1 else min(group_size, k), _scale_dtype(weight, bits)
    bands = [_band(rows, bits, size, sym, dtype) for rows in weight.split(max(1, _BAND // k))]
    with torch.autocast("cpu", enabled=False):  # Its `cat` refuses the other 16-bit float.
        qweight, zeros, scales = (torch.cat(parts, 1) for parts in zip(*bands, strict=True))
    return [qweight, write_fields(zeros.T, bits).T, scales]


def _scale_dtype(weight: torch.Tensor, bits: int) -> torch.dtype:
    """16-bit scales decode fastest, so wider weights get fp16 ones unless its range would hurt."""
    if weight.dtype.itemsize == 2:
        return weight.dtype
    peak, half = max(abs(float(bound)) for bound in torch.aminmax(weight)), torch.finfo(torch.float16)
    return torch.float16 if half.smallest_normal * 2**bits <= peak <= half.max / 2 else torch.float32


def _band(rows: torch.Tensor, bits: int, size: int, sym: bool, dtype: torch.dtype) -> list[torch.Tensor]:
    """Words of codes, zero points and scales, each with a column for each of these rows."""
    k, top = rows.shape[1], 2**bits - 1
    groups = pad(rows.float(), (0, -k % size)).unflatten(1, (-1, size))
    below, above = -groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    if sym:
        below = above = torch.maximum(below, above)
    wanted = (below / top + above / top).clamp(min=torch.finfo(torch.float32).smallest_normal)
    # Rounded up, so that the grid still spans the group.
    scales = wanted.to(dtype)
    scales = torch.where(scales < wanted, scales.nextafter(scales.new_tensor(torch.inf)), scales)
    zeros = torch.full_like(below, 2 ** (bits - 1)) if sym else (below / scales).round()
    finite = (torch.finfo(dtype).max / scales.float()).floor()  # The grid's ends may lie beyond the dtype.
    codes = (groups / scales).round_().clamp_(-finite, finite).add_(zeros).clamp_(0, top).to(torch.uint8)
    return [write_fields(codes.flatten(1)[:, :k].T, bits), zeros[..., 0].T.to(torch.uint8), scales[..., 0].T]
