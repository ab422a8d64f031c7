"""The gradient of a packed layer's input, for every format.

Weights are frozen, and any quantiser of activations is passed straight through. So it is the gradient of
a dense layer that holds `dequantize()`.
"""

from typing import Any

import torch

from cute_lowbit.layers.format import format_of, linear
from cute_lowbit.runtime.operators import operator


def _like_input(upstream: torch.Tensor, key: str, *others: Any) -> torch.Tensor:
    return upstream.new_empty((*upstream.shape[:-1], format_of(key).k))


@operator(_like_input)
def input_gradient(
    upstream: torch.Tensor, key: str, names: str, tensors: list[torch.Tensor | None]
) -> torch.Tensor:
    """One opaque operator, so that no compiler can move the expansion to the forward pass and keep it."""
    with torch.autocast(upstream.device.type, enabled=False):
        dense = format_of(key).dequantize(dict(zip(names.split(), tensors, strict=True)))
        return upstream @ dense.to(upstream.dtype)


class Product(torch.autograd.Function):
    """`linear` on the first `count` of a layer's tensors. The backward pass needs all, and their `names`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: torch.Tensor, backend: str, key: str, dtype: Any, names: str, count: int, *tensors: Any
    ) -> torch.Tensor:
        # The result may be a view of a plan's buffer, and autograd would refuse a write to that.
        return linear(backend, x, key, dtype, *tensors[:count]).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
        x, _, ctx.key, _, ctx.names, _, *tensors = inputs
        ctx.dtype = x.dtype
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple:
        gradient = input_gradient(upstream, ctx.key, ctx.names, list(ctx.saved_tensors))
        return gradient.to(ctx.dtype), *[None] * (len(ctx.needs_input_grad) - 1)
