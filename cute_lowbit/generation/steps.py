"""What a Llama block does between its projections, each as one kernel and in plain PyTorch.

At batch 1 a block's four low-bit products take less time than twenty small launches would.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from cute_lowbit.kernels.geometry import ceil_div
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import Device, Unavailable, device_for, fall_back
from cute_lowbit.runtime.launch import Launcher, launcher
from cute_lowbit.runtime.recipe import Recipe

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "relu2": lambda gate: gate.relu().square(),
}
_HEAD_WIDTHS = (16, 32, 64, 128, 256)
_PIECE = 8  # Values in 16 bytes.
_NORM_THREADS, _GATE_THREADS = 512, 128
_SPLITS = 8


class Norm(NamedTuple):
    """An RMS norm."""

    weight: torch.Tensor
    eps: float

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self.weight.shape, None, self.eps) * self.weight


class Rotation(NamedTuple):
    """The rotary embedding of each position, as [capacity, head width]."""

    cos: torch.Tensor
    sin: torch.Tensor
    """Negated in its first half."""


def _device(x: torch.Tensor, width: int, backend: str) -> Device | None:
    fits = x.itemsize == 2 and width % _PIECE == 0 and x.is_contiguous()
    return device_for(x, "auto") if fits and backend not in ("torch", "wmma") else None


def _launcher(recipe: Recipe, device: Device) -> Launcher | None:
    try:
        return launcher(recipe, device)
    except Unavailable as reason:
        fall_back(reason, "auto")
        return None


def _combined(
    how: str, first: torch.Tensor, second: torch.Tensor | None, width: int, norm: Norm | None, backend: str
) -> torch.Tensor | None:
    """The result of `kernels.combine`, or None where PyTorch has to do the work."""
    device = _device(first, width, backend)
    if device is None or not (second is None or second.is_contiguous()):
        return None
    threads, pieces = (_NORM_THREADS, ceil_div(width, _PIECE * _NORM_THREADS)) if norm else (_GATE_THREADS, 1)
    launch = _launcher(
        Recipe("combine.Combine", (how, first.dtype, norm is not None, threads, pieces)), device
    )
    if launch is None:
        return None
    out = first.new_empty((*first.shape[:-1], width))
    weight, eps = norm or (None, 0.0)
    launch((first, second, weight, out), (out.numel() // width, width, eps, int(settings.dependent_launch)))
    return out


def normalise(x: torch.Tensor, norm: Norm, backend: str) -> torch.Tensor:
    out = _combined("copy", x, None, x.shape[-1], norm, backend)
    return norm(x) if out is None else out


def add_and_normalise(residual: torch.Tensor, x: torch.Tensor, norm: Norm, backend: str) -> torch.Tensor:
    """Add `x` to `residual` in place, and return the norm of that."""
    out = _combined("add", residual, x, x.shape[-1], norm, backend)
    return norm(residual.add_(x)) if out is None else out


def gate(gate_and_up: torch.Tensor, activation: str, norm: Norm | None, backend: str) -> torch.Tensor:
    out = _combined(activation, gate_and_up, None, gate_and_up.shape[-1] // 2, norm, backend)
    if out is None:
        gates, up = gate_and_up.chunk(2, dim=-1)
        out = ACTIVATIONS[activation](gates) * up
        return norm(out) if norm else out
    return out


def _rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    """In place, on [batch, tokens, heads, width]."""
    swapped = heads.roll(heads.shape[-1] // 2, dims=-1)
    heads.mul_(cos[:, None]).addcmul_(swapped, sin[:, None])


def attend_to_prompt(
    qkv: torch.Tensor, cache: torch.Tensor, rotation: Rotation, scale: float
) -> torch.Tensor:
    """Causal attention from position 0, which fills the cache.

    `qkv` is [batch, tokens, query + key + value heads, width], and is overwritten. `cache` is
    [batch, key + value heads, capacity, width].
    """
    tokens, key_heads = qkv.shape[1], cache.shape[1] // 2
    _rotate(qkv[:, :, :-key_heads], rotation.cos[:tokens], rotation.sin[:tokens])
    by_head = qkv.transpose(1, 2)
    cache[:, :, :tokens] = by_head[:, -2 * key_heads :]
    q, k, v = by_head.tensor_split((-2 * key_heads, -key_heads), dim=1)
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def attend(
    qkv: torch.Tensor,
    cache: torch.Tensor,
    rotation: Rotation,
    scale: float,
    position: torch.Tensor,
    backend: str,
) -> torch.Tensor:
    """The same for one token, at the int64 `position`, which stays on the device."""
    batch, key_heads, capacity, width = len(cache), cache.shape[1] // 2, *cache.shape[2:]
    heads = qkv.shape[2] - 2 * key_heads
    if width in _HEAD_WIDTHS and (device := _device(qkv, width, backend)):
        splits = _SPLITS if batch * heads < device.sm_count else 1
        if launch := _launcher(Recipe("attention.DecodeAttention", (qkv.dtype, width, splits)), device):
            out = qkv.new_empty((batch, 1, heads * width))
            partial = qkv.new_empty((batch * heads * splits, width + 4), dtype=torch.float32)
            sizes = (batch, heads, key_heads, capacity)
            launch(
                (qkv, *rotation, position, cache, partial, out),
                (*sizes, scale, int(settings.dependent_launch)),
            )
            return out

    _rotate(qkv[:, :, :-key_heads], rotation.cos[position], rotation.sin[position])
    cache.index_copy_(2, position, qkv[:, :, heads:].transpose(1, 2))
    # The queries of one key head pass for its tokens, so the cache needs no repeating.
    q = qkv[:, 0, :heads].unflatten(1, (key_heads, -1))
    seen = (torch.arange(capacity, device=qkv.device) <= position).view(1, 1, 1, -1)
    k, v = cache.chunk(2, dim=1)
    out = functional.scaled_dot_product_attention(q, k, v, attn_mask=seen, scale=scale)
    return out.reshape(batch, 1, -1)
