"""GPTQ's fused product, and the checks on a checkpoint's tensors."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from cute_lowbit.formats import gptq_units
from cute_lowbit.formats.encoding import UNIT_ROWS, Encoding
from cute_lowbit.formats.gptq_units import Layout
from cute_lowbit.kernels.geometry import ceil_div
from cute_lowbit.ops import checks
from cute_lowbit.ops.checks import dense
from cute_lowbit.ops.registry import operator
from cute_lowbit.runtime import gather, gemm, stamps, tiles
from cute_lowbit.runtime.devices import Device, Unavailable, device_for, fall_back


def check_tensors(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    g_idx: torch.Tensor | None,
    bits: int,
    scale_dtypes: Sequence[torch.dtype] = checks.FLOATS,
) -> tuple[int, int]:
    """N and K of a checkpoint's layer."""
    checks.tensor("qweight", qweight, (torch.int32,), dims=2)
    checks.tensor("qzeros", qzeros, (torch.int32,), dims=2)
    checks.tensor("scales", scales, scale_dtypes, dims=2)
    rows, n = qweight.shape
    if not rows or not n or rows * 32 % bits:
        raise ValueError(
            f"qweight has shape {[rows, n]}; wanted [K * {bits} / 32, N], with K and N positive and "
            f"{bits}-bit fields filling whole words along K"
        )
    k, groups = rows * 32 // bits, len(scales)
    if not groups or scales.shape[1] != n:
        raise ValueError(f"scales has shape {list(scales.shape)}; wanted [groups, {n}] to match qweight")
    if qzeros.shape != (wanted := (groups, ceil_div(n * bits, 32))):
        raise ValueError(
            f"qzeros has shape {list(qzeros.shape)}; wanted {list(wanted)} "
            f"for scales of shape {[groups, n]} and bits = {bits}"
        )
    if g_idx is not None:
        checks.tensor("g_idx", g_idx, (torch.int32, torch.int64))
        if g_idx.shape != (k,):
            raise ValueError(
                f"g_idx has shape {list(g_idx.shape)}; wanted [{k}] "
                f"for {rows} rows of qweight and bits = {bits}"
            )
    checks.same_device("qweight", qweight, qzeros=qzeros, scales=scales, g_idx=g_idx)
    if qweight.is_meta:
        raise ValueError(
            "qweight is on the meta device; wanted real values, since the layout depends on them"
        )
    return n, k


def _product_like(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, n, _backend = arguments
    return x.new_empty((*x.shape[:-1], n))


@operator(_product_like)
def gptq_matmul(
    x: torch.Tensor,
    weights: torch.Tensor,
    x_map: torch.Tensor | None,
    bias: torch.Tensor | None,
    bits: int,
    sets: int,
    zero_points: bool,
    scale_dtype: torch.dtype,
    scales_fit_both: bool,
    n: int,
    backend: str,
) -> torch.Tensor:
    """`weights` and `x_map` are settled. The arguments from `bits` on spell a `Layout`."""
    layout = Layout(bits, sets, zero_points, scale_dtype, scales_fit_both)
    device, rows = device_for(x, backend), weights.shape[0] * UNIT_ROWS
    out = x.new_empty((*x.shape[:-1], rows))
    if not x.numel():
        pass
    elif device is None:
        _by_reference(x, weights, x_map, bias, layout, out)
    else:
        try:
            mainloop, encoding = _choose(device, backend, layout, x.dtype)
            stamps.fence_if_written(weights, x_map, bias)
            padded = dense(x, 8 * ceil_div(x.shape[-1], 8))
            if x_map is None:
                gemm.multiply(device, mainloop, encoding, padded, weights, out, True, bias)
            else:
                gather.multiply(device, mainloop, encoding, padded, x_map, weights, out, bias)
        except Unavailable as reason:
            fall_back(reason, backend)
            _by_reference(x, weights, x_map, bias, layout, out)
    return out if n == rows else out[..., :n].contiguous()


@cache
def _choose(device: Device, backend: str, layout: Layout, dtype: torch.dtype) -> tuple[str, Encoding]:
    if dtype == torch.float32:
        raise Unavailable("GPTQ's kernels take float16 or bfloat16 activations, and x is float32")
    tiles.check_mainloop(device, backend, dtype)
    # An 8-bit unit is wider than a TMA box.
    if layout.bits == 8 and backend in ("wgmma", "tcgen05"):
        raise Unavailable(f"backend {backend!r} can't fetch the wide tiles of 8-bit GPTQ layers; use 'mma'")
    return "mma" if layout.bits == 8 else backend, gptq_units.encoding(layout, dtype)


def _by_reference(
    x: torch.Tensor,
    weights: torch.Tensor,
    x_map: torch.Tensor | None,
    bias: torch.Tensor | None,
    layout: Layout,
    out: torch.Tensor,
) -> None:
    x = x.reshape(-1, x.shape[-1])
    gathered = x if x_map is None else gptq_units.gather(x, x_map)
    gptq_units.product(gathered, weights, layout, bias, out.view(len(x), -1))
