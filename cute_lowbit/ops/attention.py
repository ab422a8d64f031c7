"""Causal attention with a rotary embedding, over a static cache.

`qkv` is [batch, tokens, query + key + value heads, width], and is overwritten. `cache` is
[batch, key + value heads, capacity, width]. `cos` and `sin` are [capacity, width], and the first half of
`sin` is negated.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cute_lowbit.runtime import settings
from cute_lowbit.runtime.arguments import Float, Int, Pointer
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch
from cute_lowbit.runtime.recipe import Recipe

_HEAD_WIDTHS = (16, 32, 64, 128, 256)
_SPLITS = 8


class Arguments(NamedTuple):
    qkv: Pointer
    cos: Pointer
    sin: Pointer
    position: Pointer
    cache: Pointer
    records: Pointer
    out: Pointer
    batch: Int
    heads: Int
    key_heads: Int
    capacity: Int
    scale: Float
    pdl: Int


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    swapped = heads.roll(heads.shape[-1] // 2, dims=-1)
    heads.mul_(cos[:, None]).addcmul_(swapped, sin[:, None])


def attend_to_prompt(qkv: Tensor, cache: Tensor, cos: Tensor, sin: Tensor, scale: float) -> Tensor:
    """From position 0, which fills the cache."""
    tokens, key_heads = qkv.shape[1], cache.shape[1] // 2
    _rotate(qkv[:, :, :-key_heads], cos[:tokens], sin[:tokens])
    by_head = qkv.transpose(1, 2)
    cache[:, :, :tokens] = by_head[:, -2 * key_heads :]
    q, k, v = by_head.tensor_split((-2 * key_heads, -key_heads), dim=1)
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def _reference(
    qkv: Tensor, cache: Tensor, cos: Tensor, sin: Tensor, scale: float, position: Tensor
) -> Tensor:
    key_heads = cache.shape[1] // 2
    _rotate(qkv[:, :, :-key_heads], cos[position], sin[position])
    cache.index_copy_(2, position, qkv[:, :, -2 * key_heads :].transpose(1, 2))
    # The queries of one key head pass for its tokens, so the cache needs no repeating.
    q = qkv[:, 0, : -2 * key_heads].unflatten(1, (key_heads, -1))
    seen = (torch.arange(cache.shape[2], device=qkv.device) <= position).view(1, 1, 1, -1)
    k, v = cache.chunk(2, dim=1)
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=seen, scale=scale).reshape(
        len(q), 1, -1
    )


@operation(writes=["cache"])
def attend(
    choice: Choice, qkv: Buffer, cache: Buffer, cos: Buffer, sin: Buffer, scale: float, position: Buffer
) -> Plan:
    """For one token, at the int64 `position`, which stays on the device."""
    batch, key_heads, capacity, width = len(cache), cache.shape[1] // 2, *cache.shape[2:]
    heads, device = qkv.shape[2] - 2 * key_heads, choice.for_kernels
    out = qkv.new_empty((batch, 1, heads * width))
    if device is None or qkv.itemsize != 2 or width not in _HEAD_WIDTHS:
        return call(_reference, (qkv, cache, cos, sin, scale, position), out)
    splits = _SPLITS if batch * heads < device.sm_count else 1
    records = qkv.new_empty((batch * heads * splits, width + 4), dtype=torch.float32)
    sizes = (batch, heads, key_heads, capacity)
    arguments = Arguments(qkv, cos, sin, position, cache, records, out, *sizes, scale, settings.switches.pdl)
    return launch(Recipe(f"{__name__}_kernel.DecodeAttention", (qkv.dtype, width, splits)), arguments, out)
