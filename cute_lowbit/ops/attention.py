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

from cute_lowbit.ops import rotary
from cute_lowbit.ops.attention_config import Arguments, Heads, Tile, tile_for
from cute_lowbit.ops.attention_prompt import is_seen
from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, launch
from cute_lowbit.runtime.recipe import Recipe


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
    q = rotary.into_cache(qkv, cache, cos, sin, position, starts, traits.q_gain, traits.k_gain, traits.eps)
    # The queries of one key head pass for its tokens, so the cache needs no repeating.
    q = q[:, 0].unflatten(1, (key_heads, -1))
    unseen = ~is_seen(position, torch.arange(cache.shape[2], device=qkv.device), starts, traits.window)
    k, v = cache.float().masked_fill(unseen.mT, 0).chunk(2, dim=1)
    scores = (scale * q.float() @ k.mT).masked_fill(unseen, -math.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if traits.sinks is not None:
        total = total.logaddexp(traits.sinks.float().view(key_heads, -1, 1))
    out = ((scores - total).exp() @ v).to(qkv.dtype).view(len(q), 1, -1)
    return out if traits.places is None else torch.empty_like(out).index_copy_(-1, traits.places.long(), out)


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
    query_heads, device = qkv.shape[2] - 2 * key_heads, choice.for_kernels
    traits = Traits(window, sinks, q_gain, k_gain, eps, places)
    rotary.check(qkv, cache, cos, sin, starts, q_gain, k_gain, tokens=1)
    if window is not None:
        checks.integer("window", window, 1)
    checks.exactly("position", position, [torch.int64], 1)
    checks.exactly("sinks", sinks, [qkv.dtype, torch.float32], query_heads)
    checks.exactly("places", places, [torch.int32], query_heads * width)
    out = qkv.new_empty((batch, 1, query_heads * width))
    # An MMA has eight columns. A larger group takes several blocks, which share their reads in L2.
    group = max(size for size in range(1, 9) if query_heads // key_heads % size == 0)
    gain_dtype, sink_dtype = (None if each is None else each.dtype for each in (q_gain, sinks))
    heads = Heads(qkv.dtype, width, cos.shape[1], group, gain_dtype, sink_dtype, places is not None)
    if device is None or not heads.has_kernel or capacity * width >= 2**30:
        return call(_reference, (qkv, cache, cos, sin, scale, position, starts, *traits), out)

    tile = choice.tile if isinstance(choice.tile, Tile) else tile_for(heads, device)
    rows, reach = batch * query_heads // group, min(window or capacity, capacity)
    splits = tile.splits(rows, reach, device.sm_count)
    tickets = buffer(rows, dtype=torch.int64) if splits > 1 else None
    records = buffer(rows, splits, group * heads.record_bytes, dtype=torch.uint8) if splits > 1 else None
    tensors = (qkv, cache, cos, sin, position, starts, sinks, q_gain, k_gain, places, tickets, records, out)
    blocks = max(rows * splits, device.sm_count if tile.linger_ns else 0)
    sizes = (query_heads, key_heads, capacity, reach, rows, splits, blocks, tile.alone, tile.linger_ns)
    arguments = Arguments(*tensors, *sizes, scale * math.log2(math.e), eps, settled, settings.switches.pdl)
    recipe = Recipe(f"{__name__}_kernel.DecodeAttention", (heads, tile.warps, tile.slots))
    return launch(recipe, arguments, out)
