"""A prompt's heads, normalised and rotated in one launch. `ops.attention` describes the tensors."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cute_lowbit.ops.attention_config import Heads
from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.arguments import Float, Int, Pointer
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch
from cute_lowbit.runtime.recipe import Recipe


class Arguments(NamedTuple):
    qkv: Pointer
    cache: Pointer
    cos: Pointer
    sin: Pointer
    starts: Pointer
    q_gain: Pointer
    k_gain: Pointer
    out: Pointer
    batch: Int
    tokens: Int
    heads: Int
    key_heads: Int
    capacity: Int
    eps: Float
    pdl: Int


def into_cache(
    qkv: Tensor,
    cache: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    starts: Tensor | None,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    eps: float,
) -> Tensor:
    """By PyTorch: put the tokens' keys and values in those `slots`, and give their queries."""
    key_heads, rotated = cache.shape[1] // 2, cos.shape[1]
    q, k, _ = qkv.tensor_split((-2 * key_heads, -key_heads), dim=2)
    for heads, gain in ((q, q_gain), (k, k_gain)):
        if gain is not None:
            heads.copy_(functional.rms_norm(heads, gain.shape, None, eps) * gain)
    rows = slots if starts is None else (slots - starts[:, None]).clamp(min=0)
    turned = qkv[:, :, :-key_heads, :rotated]
    swapped = turned.roll(rotated // 2, dims=-1)
    turned.mul_(cos[rows].unsqueeze(-2)).addcmul_(swapped, sin[rows].unsqueeze(-2))
    cache.index_copy_(2, slots, qkv[:, :, -2 * key_heads :].transpose(1, 2))
    return q


def _reference(qkv: Tensor, cache: Tensor, cos: Tensor, sin: Tensor, *others: Tensor) -> Tensor:
    slots = torch.arange(qkv.shape[1], device=qkv.device)
    return into_cache(qkv, cache, cos, sin, slots, *others).contiguous()  # type: ignore[arg-type]


@operation(writes=["cache"])
def rotate(
    choice: Choice,
    qkv: Buffer,
    cache: Buffer,
    cos: Buffer,
    sin: Buffer,
    starts: Buffer | None,
    q_gain: Buffer | None,
    k_gain: Buffer | None,
    eps: float,
) -> Plan:
    """The queries. Keys and values go to the cache's first slots."""
    (batch, tokens, _, width), key_heads, capacity = qkv.shape, cache.shape[1] // 2, cache.shape[2]
    check(qkv, cache, cos, sin, starts, q_gain, k_gain, checks.integer("tokens", tokens, 1, capacity))
    out = qkv.new_empty((batch, tokens, qkv.shape[2] - 2 * key_heads, width))
    heads = Heads(qkv.dtype, width, cos.shape[1], 1, None if q_gain is None else q_gain.dtype, None, False)
    tensors = (qkv, cache, cos, sin, starts, q_gain, k_gain)
    if choice.for_kernels is None or not heads.has_kernel or capacity * width >= 2**30:
        return call(_reference, (*tensors, eps), out)
    sizes = (batch, tokens, out.shape[2], key_heads, capacity)
    arguments = Arguments(*tensors, out, *sizes, eps, settings.switches.pdl)
    return launch(Recipe(f"{__name__}_kernel.Rotate", (heads,)), arguments, out)


def check(
    qkv: Buffer,
    cache: Buffer,
    cos: Buffer,
    sin: Buffer,
    starts: Buffer | None,
    q_gain: Buffer | None,
    k_gain: Buffer | None,
    tokens: int,
) -> None:
    """Kernels see only addresses."""
    batch, cached_heads, capacity, width = cache.shape
    heads, floats = qkv.shape[2] - cached_heads, [qkv.dtype, torch.float32]
    if cached_heads % 2 or heads <= 0 or 2 * heads % cached_heads:
        raise ValueError(f"qkv has {qkv.shape[2]} heads, which does not suit a cache of {cached_heads}")
    if (q_gain is None) != (k_gain is None):
        raise ValueError("only one of q_gain and k_gain is given; wanted both or neither")
    table = (max(capacity, len(cos)), min(width, cos.shape[-1]))
    checks.exactly("qkv", qkv, [cache.dtype], batch, tokens, heads + cached_heads, width)
    checks.exactly("cos", cos, [qkv.dtype], *table)
    checks.exactly("sin", sin, [qkv.dtype], *table)
    checks.exactly("starts", starts, [torch.int32], batch)
    checks.exactly("q_gain", q_gain, floats, width)
    checks.exactly("k_gain", k_gain, floats if q_gain is None else [q_gain.dtype], width)
