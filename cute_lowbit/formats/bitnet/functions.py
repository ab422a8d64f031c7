"""BitNet's plain functions."""

from collections.abc import Sequence
from typing import Any

import torch

from cute_lowbit.formats.bitnet import layout
from cute_lowbit.formats.bitnet.format import BitNet, scale_map
from cute_lowbit.ops.quantize import quantize
from cute_lowbit.runtime import checks, stamps
from cute_lowbit.runtime.checks import FLOATS
from cute_lowbit.runtime.devices import check_backend
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call

_INT8 = (torch.int8,)
# (N, number of scales) -> columns per scale, as the original CUDA kernel reads its `ws`.
_ORIGINAL_SCALE_WIDTHS = {(2560, 4): 2560, (3840, 6): 640, (13824, 2): 6912, (13824, 4): 6912}


def pack_int2(w: torch.Tensor, *, backend: str = "auto") -> torch.Tensor:
    """Pack int8 [N, K] weights in -2..1 into Microsoft's GPU layout, int8 [N, K/4].

    N is a multiple of 16 and K of 32. This is load-time work, which PyTorch does on every backend.
    """
    check_backend(backend)
    checks.tensor("w", w, _INT8, dims=2)
    layout.check_shape("w", w, w.shape[1], "K")
    if not torch.compiler.is_compiling() and not w.is_meta:
        low, high = (int(bound) for bound in torch.aminmax(w))
        if low < -2 or high > 1:
            raise ValueError(f"w holds values from {low} to {high}; wanted -2 to 1")
    return layout.pack(w)


def unpack_int2(packed: torch.Tensor, *, backend: str = "auto") -> torch.Tensor:
    """The inverse of `pack_int2`."""
    check_backend(backend)
    layout.check_packed(packed)
    return layout.unpack(packed)


def quantize_activations(x: torch.Tensor, *, backend: str = "auto") -> tuple[torch.Tensor, torch.Tensor]:
    """Per token, int8 codes `a` and a scale `s` of shape [..., 1] with `x ~ a / s`.

    bf16 is worked in bf16, and fp16 and fp32 in fp32. That is the dtype of `s`.
    """
    return quantize(backend, x, False)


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
    return int8xint2(backend, a, packed, s, ws, tuple(segments) if type(segments) is list else segments)


def _scale_map(ws: torch.Tensor, n: int, segments: Sequence[int] | None) -> tuple[int, tuple[int, ...]]:
    original_width = _ORIGINAL_SCALE_WIDTHS.get((int(n), int(ws.numel()))) if segments is None else None
    return (original_width, ()) if original_width else scale_map(ws, n, segments)


def _check(a: torch.Tensor, packed: torch.Tensor, s: torch.Tensor, ws: torch.Tensor, segments: Any) -> None:
    n, k = layout.check_packed(packed)
    check_activations(a, s, k, packed)
    checks.tensor("ws", ws, FLOATS)
    checks.same_device("packed", packed, ws=ws)
    _scale_map(ws, n, segments)


@operation(
    check=_check, hint=lambda a, packed, *_: (a.numel(), packed.numel()), returns=1, unaligned=["s", "ws"]
)
def int8xint2(
    choice: Choice, a: Buffer, packed: Buffer, s: Buffer, ws: Buffer, segments: Sequence[int] | None
) -> Plan:
    """It can't know who wrote its weights, so it waits for the previous kernel before it reads them."""
    n, tensors = packed.shape[0], {"weights": packed, "scales": ws}
    described = BitNet(n, a.shape[-1], *_scale_map(ws, n, segments))
    plan = described.product(choice, a, s, torch.bfloat16, tensors, weights_static=False)
    used = n // described.scale_width + len(described.scale_edges)
    return call(_check_spare_scales, (ws, used, n)) + plan if used < ws.numel() else plan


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
