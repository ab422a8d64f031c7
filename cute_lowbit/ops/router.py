"""Choosing each token's experts."""

import torch
from torch import Tensor
from torch.nn import functional

from cute_lowbit.ops.norm_act import rms_norm
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    count: int,
    renormalise: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    x = x if gain is None else rms_norm(x, gain, eps).to(x.dtype)
    logits, ids = functional.linear(x, weight, bias).float().sort(dim=-1, descending=True, stable=True)
    shares = (logits[..., :count] if renormalise else logits).softmax(dim=-1)
    return x, ids[..., :count].int().contiguous(), shares[..., :count].contiguous()


@operation()
def route(
    choice: Choice,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    gain: Buffer | None,
    eps: float,
    count: int,
    renormalise: bool,
) -> Plan:
    """`norm(x)`, and the int32 ids and float32 shares of each token's `count` best experts, best first.

    The logits are `norm(x) @ weight.T + bias`, rounded to x's dtype; of equal ones the first wins. The shares
    are their softmax: over the chosen if `renormalise`, else over all. Without a `gain` there is no norm.
    """
    ids, shares = (x.new_empty((*x.shape[:-1], count), dtype=each) for each in (torch.int32, torch.float32))
    arguments = (x, weight, bias, gain, eps, count, renormalise)
    return call(_reference, arguments, torch.empty_like(x), ids, shares)
