"""The gradient of a packed layer's input, for every format.

Weights are frozen, and any quantiser of activations is passed straight through. So it is the gradient of
a dense layer that holds `dequantize()`. On a GPU a kernel expands the weights, for that one product.
"""

from contextlib import nullcontext
from typing import Any

import torch

from cute_lowbit import sim
from cute_lowbit.layers.format import format_of, linear
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.operators import needs_dispatcher, register
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call


def _like_input(upstream: torch.Tensor, key: str, *others: Any) -> torch.Tensor:
    return upstream.new_empty((*upstream.shape[:-1], format_of(key).k))


def _reference(upstream: torch.Tensor, key: str, names: str, *tensors: Any) -> torch.Tensor:
    dense = format_of(key).dequantize(dict(zip(names.split(), tensors, strict=True)))
    return upstream @ dense.to(upstream.dtype)


@operation(hint=lambda upstream, key, *_: (key, upstream.numel()))
def _gradient(choice: Choice, upstream: Buffer, key: str, names: str, *tensors: Buffer | None) -> Plan:
    described, held = format_of(key), dict(zip(names.split(), tensors, strict=True))
    takes_kernels = choice.for_kernels and upstream.numel() and upstream.itemsize == 2
    plan = described.backward(choice, upstream, held) if takes_kernels else None
    return plan or call(_reference, (upstream, key, names, *tensors), _like_input(upstream, key))


def _input_gradient(
    upstream: torch.Tensor, key: str, names: str, tensors: list[torch.Tensor | None], backend: str
) -> torch.Tensor:
    # A forward pass in the simulator may have its backward pass outside.
    backend = "torch" if upstream.is_cpu and not sim.active() else backend
    is_casting = torch.is_autocast_enabled(upstream.device.type)
    with torch.autocast(upstream.device.type, enabled=False) if is_casting else nullcontext():
        return _gradient(backend, upstream, key, names, *tensors)


input_gradient = register("input_gradient", _input_gradient, _like_input)
"""One opaque operator, so that no compiler can move the expansion to the forward pass and keep it.

The dispatcher also unwraps the tensors that `torch.func.vjp` saved.
"""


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
        x, ctx.backend, ctx.key, _, ctx.names, _, *tensors = inputs
        ctx.dtype = x.dtype
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple:
        return _gradients(ctx, upstream, input_gradient)


class EagerProduct(torch.autograd.Function):
    """The same where nothing traces or transforms it, which spares the host half of its time."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *others: Any) -> torch.Tensor:
        out = Product.forward(x.detach(), *others)
        Product.setup_context(ctx, (x, *others), out)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple:
        return _gradients(ctx, upstream, input_gradient if needs_dispatcher(upstream) else _input_gradient)


def _gradients(ctx: Any, upstream: torch.Tensor, of_input: Any) -> tuple:
    gradient = of_input(upstream, ctx.key, ctx.names, list(ctx.saved_tensors), ctx.backend)
    return gradient.to(ctx.dtype), *[None] * (len(ctx.needs_input_grad) - 1)
