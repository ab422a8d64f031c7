"""Attention for many tokens at once, by PyTorch. `ops.attention` describes the tensors."""

import threading

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# Not cuDNN's, which plans anew at each length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_choosing_backends = threading.Lock()  # The choice is the whole process's.
_MASKED_QUERIES = 1024
"""A mask covers only so many, which keeps its size linear in the length."""


def prepare(
    qkv: Tensor, key_heads: int, cos: Tensor, sin: Tensor, gains: tuple[Tensor | None, ...], eps: float
) -> None:
    """Normalise and rotate the queries and keys in place. `cos` and `sin` have a row for each token."""
    for heads, gain in zip(qkv.tensor_split((-2 * key_heads, -key_heads), dim=2), gains, strict=False):
        if gain is not None:
            heads.copy_(functional.rms_norm(heads, gain.shape, None, eps) * gain)
    turned = qkv[:, :, :-key_heads, : cos.shape[-1]]
    swapped = turned.roll(cos.shape[-1] // 2, dims=-1)
    turned.mul_(cos.unsqueeze(-2)).addcmul_(swapped, sin.unsqueeze(-2))


def is_seen(queries: Tensor, keys: Tensor, starts: Tensor | None, window: int | None) -> Tensor:
    """[batch or 1, 1, queries, keys], from their slots. Padding sees itself, so that it stays finite."""
    back = queries[:, None] - keys
    seen = back >= 0 if window is None else (back >= 0) & (back < window)
    return seen[None, None] if starts is None else seen & ((keys >= starts.view(-1, 1, 1, 1)) | (back == 0))


def placed(out: Tensor, places: Tensor | None) -> Tensor:
    return out if places is None else torch.empty_like(out).index_copy_(-1, places.long(), out)


def attend_to_prompt(
    qkv: Tensor,
    cache: Tensor,
    cos: Tensor,
    sin: Tensor,
    scale: float,
    first: int = 0,
    starts: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    eps: float = 0.0,
    places: Tensor | None = None,
) -> Tensor:
    """The tokens take the cache's slots from `first` on, and see those before them."""
    width, key_heads, end = qkv.shape[3], cache.shape[1] // 2, first + qkv.shape[1]
    slots = torch.arange(end, device=qkv.device)
    rows = slice(first, end) if starts is None else (slots[first:] - starts[:, None]).clamp(min=0)
    prepare(qkv, key_heads, cos[rows], sin[rows], (q_gain, k_gain), eps)
    q, new = qkv.transpose(1, 2).tensor_split([-2 * key_heads], dim=1)
    cache[:, :, first:end] = new
    # The backend that takes masks takes no grouped queries.
    kv = cache[:, :, :end].repeat_interleave(q.shape[1] // key_heads, dim=1)
    if sinks is not None:
        q, kv = _with_sinks(q, kv, sinks.float() / scale)
    with _choosing_backends, sdpa_kernel(_BACKENDS):
        if first == 0 and starts is None and end <= (window or end):
            out = _causal(q, kv, scale)
        else:
            pieces = zip(q.split(_MASKED_QUERIES, dim=2), range(first, end, _MASKED_QUERIES), strict=True)
            out = torch.cat([_masked(each, at, kv, scale, slots, starts, window) for each, at in pieces], 2)
    return placed(out[..., :width].transpose(1, 2).flatten(2), places)


def _with_sinks(q: Tensor, kv: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """A sink becomes a first key without a value. Its score comes from added columns, in two terms."""
    heads, width = q.shape[1], q.shape[3]
    q, kv = functional.pad(q, (0, 8), value=1), functional.pad(kv, (0, 8, 1, 0))
    rounded = scores.to(q.dtype)
    kv[:, :heads, 0, width : width + 2] = torch.stack([rounded, scores - rounded], dim=1)
    return q, kv


def _causal(q: Tensor, kv: Tensor, scale: float) -> Tensor:
    sinks = kv.shape[2] - q.shape[2]
    q = functional.pad(q, (0, 0, sinks, 0)) if sinks else q
    k, v = kv.chunk(2, dim=1)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)[:, :, sinks:]


def _masked(
    q: Tensor, first: int, kv: Tensor, scale: float, slots: Tensor, starts: Tensor | None, window: int | None
) -> Tensor:
    end, sinks = first + q.shape[2], kv.shape[2] - len(slots)
    oldest = max(0, first + 1 - (window or end))
    seen = functional.pad(is_seen(slots[first:end], slots[oldest:end], starts, window), (sinks, 0), value=1)
    if sinks and oldest:
        kv = torch.cat([kv[:, :, :sinks], kv[:, :, sinks + oldest : sinks + end]], dim=2)
    else:
        kv = kv[:, :, oldest : sinks + end]
    k, v = kv.chunk(2, dim=1)
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=seen, scale=scale)
