"""The scalars that describe a product to any mainloop. `kernels.gemm.Problem` explains them."""

from collections.abc import Sequence

import torch

from cute_lowbit.formats.encoding import UNIT_ROWS
from cute_lowbit.kernels.geometry import ABSENT, BF16, FP16, FP32, crowding_bytes
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import Device

MAX_SCALE_EDGES = 3
_NO_EDGES = (2**31 - 1,) * MAX_SCALE_EDGES
_DTYPES = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: FP32}

Scales = tuple[torch.Tensor, torch.Tensor, int, Sequence[int]]


def scalars(
    device: Device,
    x: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor,
    settled: bool,
    bias: torch.Tensor | None,
    scales: Scales | None,
    alone: bool = False,
) -> tuple[int, ...]:
    k, n = x.shape[-1], out.shape[-1]
    dtypes = _DTYPES[out.dtype] | (ABSENT if bias is None else _DTYPES[bias.dtype]) << 6
    token_scales, feature_scales, width, edges = scales or (None, None, n, ())
    if token_scales is not None and feature_scales is not None:
        dtypes |= _DTYPES[token_scales.dtype] << 2 | _DTYPES[feature_scales.dtype] << 4
    return (
        x.numel() // k,
        n,
        k * x.itemsize,
        weights.nbytes * UNIT_ROWS // n,
        dtypes,
        width,
        *((*edges, *_NO_EDGES)[:MAX_SCALE_EDGES] if edges else _NO_EDGES),
        int(settled),
        device.sm_count,
        int(settings.dependent_launch),
        crowding_bytes(device.shared_bytes, 1) if alone else 0,
    )
