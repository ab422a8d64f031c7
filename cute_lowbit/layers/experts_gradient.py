"""The gradients of a layer of experts, for its input and its routing weights.

Only the arguments are kept between the passes. The backward pass works each expert's products out again.
"""

from typing import Any

import torch

from cute_lowbit.layers.experts_plan import experts, multiply, routes_by_expert
from cute_lowbit.layers.experts_weights import mixture_of
from cute_lowbit.layers.format import PackedWeights
from cute_lowbit.layers.gradient import input_gradient
from cute_lowbit.runtime.operators import operator


def _like_inputs(upstream: torch.Tensor, x: torch.Tensor, ids: Any, weights: torch.Tensor, *_: Any) -> tuple:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _back_through(backend: str, matrix: PackedWeights, upstream: torch.Tensor) -> torch.Tensor:
    return input_gradient(
        upstream, matrix.key(), " ".join(matrix.tensors), [*matrix.tensors.values()], backend
    )


@operator(_like_inputs)
def experts_gradient(
    upstream: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    backend: str,
    key: str,
    tensors: list[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """It waits once for the device, to skip the experts that have no token."""
    mixture, slots = mixture_of(key), ids.shape[-1]
    rows, upstream = x.detach().reshape(-1, mixture.hidden), upstream.reshape(-1, mixture.hidden)
    shares = weights.detach().flatten().float()
    of_routes, of_shares = rows.new_zeros((ids.numel(), mixture.hidden)), torch.zeros_like(shares)
    for expert, routes in routes_by_expert(ids, mixture.count):
        gate, up, down = mixture.matrices(tensors, expert)
        inputs, wanted = rows[routes // slots], upstream[routes // slots].float()
        products = (multiply(backend, gate, inputs).float(), multiply(backend, up, inputs).float())
        gated, back_through_gate, *_ = torch.func.vjp(mixture.gate.reference, *products)
        of_shares[routes] = (multiply(backend, down, gated.to(x.dtype)) * wanted).sum(-1)
        of_gated = _back_through(backend, down, (wanted * shares[routes, None]).to(x.dtype))
        of_gate, of_up = (each.to(x.dtype) for each in back_through_gate(of_gated.float()))
        of_routes[routes] = _back_through(backend, gate, of_gate) + _back_through(backend, up, of_up)
    of_x = of_routes.view(*ids.shape, mixture.hidden).sum(-2, dtype=torch.float32)
    return of_x.to(x.dtype), of_shares.view(weights.shape).to(weights.dtype)


class Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, backend: str, key: str, *tensors: Any
    ) -> torch.Tensor:
        # The result may be a view of a plan's buffer, and autograd would refuse a write to that.
        return experts(backend, x, ids, weights, None, key, *tensors).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
        ctx.backend, ctx.key = inputs[3:5]
        ctx.save_for_backward(*inputs[:3], *inputs[5:])

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple:
        x, ids, weights, *tensors = ctx.saved_tensors
        of_x, of_weights = experts_gradient(upstream, x, ids, weights, ctx.backend, ctx.key, tensors)
        return of_x, None, of_weights, None, None, *[None] * len(tensors)
