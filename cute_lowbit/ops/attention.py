"""Causal attention with a rotary embedding, over a static cache.

`qkv` is [batch, tokens, query + key + value heads, width], and may be overwritten. `cache` is
[batch, key + value heads, capacity, width]. `cos` and `sin` are [capacity, rotated width], and the first half
of `sin` is negated. The result is [batch, tokens, query heads * width].

`starts` is int32 [batch]: the slot of each row's first token after its padding, which has position 0.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_lowbit.ops.attention_prompt import attend_to_prompt, is_seen, placed, prepare
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.arguments import Float, Int, Pointer
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch
from cute_lowbit.runtime.recipe import Recipe

__all__ = ["Traits", "attend", "attend_to_prompt"]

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


class Traits(NamedTuple):
    """What sets a layer apart, in the order of the arguments. Vectors are float32, or of `qkv`'s dtype."""

    window: int | None = None
    """The tokens that each sees, itself included."""
    sinks: Tensor | None = None
    """For each query head, a score that takes part in the softmax and has no value."""
    q_gain: Tensor | None = None
    """With `k_gain` and `eps`, an RMS norm of each head before it is rotated."""
    k_gain: Tensor | None = None
    eps: float = 0.0
    places: Tensor | None = None
    """An int32 permutation: column i of the result is stored at `places[i]`."""


def _reference(
    qkv: Tensor,
    cache: Tensor,
    cos: Tensor,
    sin: Tensor,
    scale: float,
    position: Tensor,
    starts: Tensor | None,
    *given: Any,
) -> Tensor:
    traits, key_heads = Traits(*given), cache.shape[1] // 2
    rows = position if starts is None else position - starts[:, None]
    prepare(qkv, key_heads, cos[rows], sin[rows], (traits.q_gain, traits.k_gain), traits.eps)
    cache.index_copy_(2, position, qkv[:, :, -2 * key_heads :].transpose(1, 2))
    # The queries of one key head pass for its tokens, so the cache needs no repeating.
    q = qkv[:, 0, : -2 * key_heads].unflatten(1, (key_heads, -1))
    unseen = ~is_seen(position, torch.arange(cache.shape[2], device=qkv.device), starts, traits.window)
    k, v = cache.float().masked_fill(unseen.mT, 0).chunk(2, dim=1)
    scores = (scale * q.float() @ k.mT).masked_fill(unseen, -math.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if traits.sinks is not None:
        total = total.logaddexp(traits.sinks.float().view(key_heads, -1, 1))
    return placed(((scores - total).exp() @ v).to(qkv.dtype).view(len(q), 1, -1), traits.places)


@operation(writes=["cache"])
def attend(
    choice: Choice,
    qkv: Buffer,
    cache: Buffer,
    cos: Buffer,
    sin: Buffer,
    scale: float,
    position: Buffer,
    starts: Buffer | None = None,
    window: int | None = None,
    sinks: Buffer | None = None,
    q_gain: Buffer | None = None,
    k_gain: Buffer | None = None,
    eps: float = 0.0,
    places: Buffer | None = None,
    settled: bool = False,
) -> Plan:
    """For one token, in the slot that the int64 `position` names, which stays on the device.

    `settled` promises that an ordinary kernel, such as PyTorch's embedding, was launched after the last write
    to any argument but `qkv`. They are then read while the kernel before this one is still running.
    """
    batch, key_heads, capacity, width = len(cache), cache.shape[1] // 2, *cache.shape[2:]
    heads, device = qkv.shape[2] - 2 * key_heads, choice.for_kernels
    out = qkv.new_empty((batch, 1, heads * width))
    traits = Traits(window, sinks, q_gain, k_gain, eps, places)
    is_plain = cos.shape[1] == width and all(
        x is None for x in (starts, window, sinks, q_gain, k_gain, places)
    )
    if device is None or qkv.itemsize != 2 or width not in _HEAD_WIDTHS or not is_plain:
        return call(_reference, (qkv, cache, cos, sin, scale, position, starts, *traits), out)
    splits = _SPLITS if batch * heads < device.sm_count else 1
    records = qkv.new_empty((batch * heads * splits, width + 4), dtype=torch.float32)
    sizes = (batch, heads, key_heads, capacity)
    arguments = Arguments(qkv, cos, sin, position, cache, records, out, *sizes, scale, settings.switches.pdl)
    return launch(Recipe(f"{__name__}_kernel.DecodeAttention", (qkv.dtype, width, splits)), arguments, out)
