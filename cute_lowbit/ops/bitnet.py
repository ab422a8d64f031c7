"""BitNet's operations: packing, activation quantising and the int8 x int2 product."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from cute_lowbit.formats import bitnet
from cute_lowbit.formats.encoding import UNIT_ROWS
from cute_lowbit.kernels.geometry import ceil_div
from cute_lowbit.ops import checks
from cute_lowbit.ops.checks import FLOATS, dense
from cute_lowbit.ops.registry import operator
from cute_lowbit.runtime import gemm, original, settings, stamps, wmma
from cute_lowbit.runtime.devices import Unavailable, check_backend, device_for, fall_back
from cute_lowbit.runtime.launch import launcher
from cute_lowbit.runtime.problem import MAX_SCALE_EDGES
from cute_lowbit.runtime.recipe import Recipe

_INT8 = (torch.int8,)
# (N, number of scales) -> columns per scale, as the original CUDA kernel reads its `ws`.
_ORIGINAL_SCALE_WIDTHS = {(2560, 4): 2560, (3840, 6): 640, (13824, 2): 6912, (13824, 4): 6912}


def pack_int2(w: torch.Tensor, *, backend: str = "auto") -> torch.Tensor:
    """Pack int8 [N, K] weights in -2..1 into Microsoft's GPU layout, int8 [N, K/4].

    N is a multiple of 16 and K of 32. This is load-time work, which PyTorch does on every backend.
    """
    check_backend(backend)
    checks.tensor("w", w, _INT8, dims=2)
    _check_shape("w", w, w.shape[1], "K")
    if not torch.compiler.is_compiling() and not w.is_meta:
        low, high = (int(bound) for bound in torch.aminmax(w))
        if low < -2 or high > 1:
            raise ValueError(f"w holds values from {low} to {high}; wanted -2 to 1")
    return bitnet.pack(w)


def unpack_int2(packed: torch.Tensor, *, backend: str = "auto") -> torch.Tensor:
    """The inverse of `pack_int2`."""
    check_backend(backend)
    check_packed(packed)
    return bitnet.unpack(packed)


def quantize_activations(x: torch.Tensor, *, backend: str = "auto") -> tuple[torch.Tensor, torch.Tensor]:
    """Per token, int8 codes `a` and a scale `s` of shape [..., 1] with `x ~ a / s`.

    bf16 is worked in bf16, and fp16 and fp32 in fp32. That is the dtype of `s`.
    """
    checks.tensor("x", x, FLOATS)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x has shape {list(x.shape)}; wanted [..., K] with K at least 1")
    return quantize(x, bitnet.work_dtype(x.dtype), check_backend(backend))


def bitlinear_fused_int8xint2(
    a: torch.Tensor,
    packed: torch.Tensor,
    s: torch.Tensor,
    ws: torch.Tensor,
    *,
    segments: Sequence[int] | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """`bf16(a @ w.T / s * ws)` for int8 `a` [..., K] and weights from `pack_int2`.

    `s` holds a scale per token. `ws` holds one per entry of `segments`, which are widths along N;
    without `segments` it holds 1 or N, or what the original CUDA kernel takes at its shapes.
    """
    n, k = check_packed(packed)
    check_activations(a, s, k, packed)
    checks.tensor("ws", ws, FLOATS)
    checks.same_device("packed", packed, ws=ws)
    original_width = _ORIGINAL_SCALE_WIDTHS.get((int(n), int(ws.numel()))) if segments is None else None
    width, edges = (original_width, []) if original_width else scale_map(ws, n, segments)
    backend = check_backend(backend)
    return ternary_matmul(
        a, packed, s, ws, None, width, edges, n, False, False, False, torch.bfloat16, backend
    )


def _check_shape(name: str, value: torch.Tensor, k: int, columns: str) -> None:
    n = value.shape[0]
    if n == 0 or k == 0 or n % UNIT_ROWS or k % bitnet.K_MULTIPLE:
        raise ValueError(
            f"{name} has shape {list(value.shape)}; wanted [N, {columns}] with N a positive multiple of "
            f"{UNIT_ROWS} and K of {bitnet.K_MULTIPLE} (BitLinear.from_float pads other shapes)"
        )
    if k > bitnet.MAX_K:
        raise ValueError(f"{name} has K = {k}; wanted at most {bitnet.MAX_K}, so that int32 holds every sum")


def check_packed(packed: torch.Tensor) -> tuple[int, int]:
    """N and K of weights in the original layout."""
    checks.tensor("packed", packed, _INT8, dims=2)
    n, quarter_k = packed.shape
    _check_shape("packed", packed, 4 * quarter_k, "K/4")
    return n, 4 * quarter_k


def check_activations(a: torch.Tensor, s: torch.Tensor, k: int, packed: torch.Tensor) -> None:
    checks.tensor("a", a, _INT8)
    checks.tensor("s", s, FLOATS)
    checks.width("a", a, k)
    batch, tokens = a.shape[:-1], a.numel() // k
    fits = any(s.shape == shape for shape in ((*batch, 1), batch, (tokens,), (tokens, 1)))
    if not fits and not s.numel() == tokens == 1:
        raise ValueError(
            f"s has shape {list(s.shape)}; wanted {[*batch, 1]}, {list(batch)} or [{tokens}]: "
            f"one scale for each of a's {tokens} tokens"
        )
    if not a.device == s.device == packed.device:
        checks.same_device("the weights", packed, a=a, s=s)


def scale_map(ws: torch.Tensor, n: int, segments: Sequence[int] | None) -> tuple[int, list[int]]:
    """The width and edges that `bitnet.column_scales` takes."""
    count = ws.numel()
    if segments is None:
        if count != 1 and count != n:
            raise ValueError(
                f"ws holds {count} scales; wanted 1 or N = {n}, or else `segments` with the width of each one"
            )
        return n // count, []
    if not isinstance(segments, Sequence) or not all(isinstance(w, int) and w > 0 for w in segments):
        raise ValueError(f"segments is {segments!r}; wanted a sequence of positive widths")
    if sum(segments) != n or len(segments) != count:
        raise ValueError(
            f"segments {list(segments)} has {len(segments)} widths that add up to {sum(segments)}; "
            f"wanted one for each of the {count} scales in ws, adding up to N = {n}"
        )
    if all(width == segments[0] for width in segments):
        return segments[0], []
    return n, list(accumulate(segments[:-1]))


def _quantized_like(
    x: torch.Tensor, work_dtype: torch.dtype, backend: str = ""
) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty((*x.shape[:-1], 1), dtype=work_dtype)


@operator(_quantized_like)
def quantize(x: torch.Tensor, work_dtype: torch.dtype, backend: str) -> tuple[torch.Tensor, torch.Tensor]:
    device, k = device_for(x, backend), x.shape[-1]
    if device is not None and x.numel():
        padded = dense(x, 8 * ceil_div(k, 8))
        a, s = _quantized_like(padded, work_dtype)
        try:
            launch = launcher(Recipe("quantize.Quantize", (x.dtype, work_dtype)), device)
        except Unavailable as reason:
            # The wmma backend exists for machines that lack the DSL kernels, this one included.
            if backend != "wmma":
                fall_back(reason, backend)
        else:
            launch((padded, a, s), (s.numel(), a.shape[-1], int(settings.dependent_launch)))
            return a if k % 8 == 0 else a[..., :k].contiguous(), s
    a, s = bitnet.quantize(x.to(work_dtype))
    return a.contiguous(), s.contiguous()


def _product_like(a: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, n, _fragment_layout, _settled, _after_pre_pass, dtype, _backend = arguments
    return a.new_empty((*a.shape[:-1], n), dtype=dtype)


@operator(_product_like)
def ternary_matmul(
    a: torch.Tensor,
    packed: torch.Tensor,
    s: torch.Tensor,
    ws: torch.Tensor,
    bias: torch.Tensor | None,
    scale_width: int,
    scale_edges: Sequence[int],
    n: int,
    fragment_layout: bool,
    settled: bool,
    after_pre_pass: bool,
    dtype: torch.dtype,
    backend: str,
) -> torch.Tensor:
    """`a` may be narrower than the packed weights, and `n` fewer than their rows: the rest is padding."""
    rows, quarter_k = packed.shape
    device = device_for(a, backend)
    if ws.numel() * scale_width > rows and not scale_edges:
        _check_spare_scales(ws, rows // scale_width, rows)
    if settled and device is not None:
        stamps.fence_if_written(packed, ws, bias)
    a, packed, s, ws = dense(a, 4 * quarter_k), dense(packed), s.contiguous(), ws.contiguous()
    out = a.new_empty((*a.shape[:-1], rows), dtype=dtype)
    if len(scale_edges) > MAX_SCALE_EDGES:
        ws, scale_width, scale_edges = bitnet.column_scales(ws, rows, scale_width, scale_edges), 1, ()
        settled = False
    scales = (s, ws, scale_width, scale_edges)
    if not s.numel():
        pass
    elif device is None:
        _by_reference(a, packed, fragment_layout, scales, bias, out)
    elif backend == "wmma":
        _by_wmma(a, packed, fragment_layout, scales, bias, out, allow_original=True)
    else:
        try:
            encoding = bitnet.encoding(4 * quarter_k, fragment_layout)
            gemm.multiply(
                device, backend, encoding, a, packed, out, settled, bias, None, scales, after_pre_pass
            )
        except Unavailable as reason:
            has_wmma = (
                a.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(a.device) >= (8, 0)
            )
            fall_back(reason, backend, "wmma" if has_wmma else "torch")
            (_by_wmma if has_wmma else _by_reference)(a, packed, fragment_layout, scales, bias, out)
    return out if n == rows else out[..., :n].contiguous()


def _check_spare_scales(ws: torch.Tensor, used: int, n: int) -> None:
    """The original kernel never reads the padding of `ws`. Looking waits for the GPU, so it is done once."""
    if stamps.is_fresh(ws, "_padding_checked"):
        flat = ws.reshape(-1)
        harmless = (flat[used:] == 0).all() | (flat == flat[0]).all()
        problem = (
            f"ws has {len(flat)} scales, of which bitgemm.cu reads {used} at N = {n}, and the others are "
            f"not zero; pass ws[:{used}] if they are padding, and `segments` with the width of each scale"
        )
        if ws.is_cuda and torch.cuda.is_current_stream_capturing():
            torch._assert_async(harmless, problem)
        elif harmless:
            stamps.stamp(ws, "_padding_checked")
        else:
            raise ValueError(problem)


def _by_reference(
    a: torch.Tensor,
    packed: torch.Tensor,
    fragment_layout: bool,
    scales: tuple,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    s, ws, *scale_layout = scales
    sums = bitnet.integer_product(a.view(-1, a.shape[-1]), packed, fragment_layout)
    columns = bitnet.column_scales(ws, packed.shape[0], *scale_layout)
    out.copy_(bitnet.rescale(sums, s, columns, bias).view(out.shape))


def _by_wmma(
    a: torch.Tensor,
    packed: torch.Tensor,
    fragment_layout: bool,
    scales: tuple,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    allow_original: bool = False,
) -> None:
    if not a.is_cuda or torch.version.hip:
        raise Unavailable("backend 'wmma' is CUDA C++, which runs only on a real GPU of NVIDIA's")
    s, ws, width, edges = scales
    n = packed.shape[0]
    a, out, s = a.view(-1, a.shape[-1]), out.view(-1, n), s.view(-1)
    if fragment_layout:
        packed = bitnet.pack(bitnet.unpack(packed, fragment_layout=True))
    if allow_original and original.source() is not None:
        if bias is not None:
            raise ValueError(f"bias was given, but bitgemm.cu ({original.SETTING}) takes none")
        bounds = [0, *(edges or range(width, n, width)), n]
        widths = [end - start for start, end in pairwise(bounds)]
        original.gemm(a, packed, s, original.scales(ws.view(-1)[: len(widths)], widths, n), out)
        return
    if edges:
        ws, width = bitnet.column_scales(ws, n, width, edges), 1
    wmma.gemm(a, packed, s, ws, None if bias is None else bias.float(), out, width)
