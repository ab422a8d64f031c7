"""Attention for many tokens at once, by PyTorch. `ops.attention` describes the tensors."""

import threading

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# Not cuDNN's, which plans anew at each length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_choosing_backends = threading.Lock()  # The choice is the whole process's.
_WIDEST_FLASH_HEAD = 256
_MASKED_QUERIES = 1024
"""A mask covers only so many, which keeps its size linear in the length."""


def is_seen(queries: Tensor, keys: Tensor, starts: Tensor | None, window: int | None) -> Tensor:
    """[batch or 1, 1, queries, keys], from their slots. Padding sees itself, so that it stays finite."""
    back = queries[:, None] - keys
    seen = back >= 0 if window is None else (back >= 0) & (back < window)
    return seen[None, None] if starts is None else seen & ((keys >= starts.view(-1, 1, 1, 1)) | (back == 0))


def attend_to_prompt(
    q: Tensor, cache: Tensor, scale: float, starts: Tensor | None, window: int | None, sinks: Tensor | None
) -> Tensor:
    """`q` and the cache's first slots are as `rotary.rotate` leaves them."""
    (_, tokens, heads, width), q = q.shape, q.transpose(1, 2)
    kv, needs_mask = cache[:, :, :tokens], starts is not None or tokens > (window or tokens)
    # Only the flash backend takes grouped queries. It takes no masks, no fp32 and no wider heads.
    if needs_mask or sinks is not None or q.itemsize > 2 or width > _WIDEST_FLASH_HEAD:
        kv = kv.repeat_interleave(2 * heads // kv.shape[1], dim=1)
    if sinks is not None:
        q, kv = _with_sinks(q, kv, sinks.float() / scale)
    with _choosing_backends, sdpa_kernel(_BACKENDS):
        if needs_mask:
            slots = torch.arange(tokens, device=q.device)
            pieces = zip(q.split(_MASKED_QUERIES, dim=2), range(0, tokens, _MASKED_QUERIES), strict=True)
            out = torch.cat([_masked(each, at, kv, scale, slots, starts, window) for each, at in pieces], 2)
        else:
            out = _causal(q, kv, scale)
    return out[..., :width].transpose(1, 2).flatten(2)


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
    is_grouped = k.shape[1] < q.shape[1]
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=is_grouped)
    return out[:, :, sinks:]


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
