"""Choosing each token's experts."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cute_lowbit.ops.head import check_product, normed
from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.arguments import Float, Int, Pointer
from cute_lowbit.runtime.hardware import WARP, ceil_div
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, launch
from cute_lowbit.runtime.recipe import Recipe

BLOCK_EXPERTS = 8
# Registers hold a block's weights, and each few tokens read them anew. These sizes are not tuned.
_MOST_TOKENS, _MOST_INPUTS, _MOST_EXPERTS = 256, 8192, 1024


class Arguments(NamedTuple):
    x: Pointer
    weight: Pointer
    bias: Pointer
    gain: Pointer
    tickets: Pointer
    ranks: Pointer
    normed: Pointer
    ids: Pointer
    shares: Pointer
    m: Int
    k: Int
    count: Int
    renormalise: Int
    eps: Float
    pdl: Int


class Tile(NamedTuple):
    tokens: int
    """Up to 8, and no more than there are warps."""
    warps: int = 8


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    count: int,
    renormalise: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    x = normed(x, gain, eps)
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
    check_product(x, weight, gain)
    device, (experts, k), m = choice.for_kernels, weight.shape, x.shape[:-1].numel()
    checks.exactly("bias", bias, [x.dtype], experts)
    checks.integer("count", count, 1, experts)
    ids, shares = (x.new_empty((*x.shape[:-1], count), dtype=each) for each in (torch.int32, torch.float32))
    fits = 0 < m <= _MOST_TOKENS and k <= _MOST_INPUTS and experts <= _MOST_EXPERTS and count <= WARP
    if device is None or x.itemsize != 2 or k % 8 or not fits:
        given = (x, weight, bias, gain, eps, count, renormalise)
        return call(_reference, given, torch.empty_like(x), ids, shares)

    spreads = m * ceil_div(experts, BLOCK_EXPERTS) <= device.sm_count
    tile = choice.tile if isinstance(choice.tile, Tile) else Tile(1 if spreads else 4 if k <= 4096 else 2)
    out = x if gain is None else torch.empty_like(x)
    scratch = (buffer(ceil_div(m, tile.tokens), dtype=torch.int64), buffer(m, experts, dtype=torch.int32))
    tensors = (x, weight, bias, gain, *scratch, out, ids, shares)
    arguments = Arguments(*tensors, m, k, count, renormalise, eps, settings.switches.pdl)
    kind = (x.dtype, None if gain is None else gain.dtype, experts, ceil_div(k, 8 * WARP * tile.warps), tile)
    recipe = Recipe(f"{__name__}_kernel.Router", kind)
    return launch(recipe, arguments, out, ids, shares, static=(weight, bias, gain))
