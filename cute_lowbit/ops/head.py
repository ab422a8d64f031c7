"""A model's last norm, its dense head and the likeliest token."""

import torch
from torch import Tensor
from torch.nn import functional

from cute_lowbit.ops.head_config import (
    MOST_BLOCKS,
    MOST_ROWS,
    MOST_TOKENS,
    PADDING,
    Contest,
    HeadArguments,
    LikeliestArguments,
    Tile,
    tile_for,
)
from cute_lowbit.ops.steps import Norm
from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, launch
from cute_lowbit.runtime.recipe import Recipe

_SCAN_THREADS, _SCAN_DEPTH, _SCAN_BLOCKS_PER_SM = 256, 8, 4


def normed(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return x if gain is None else Norm(gain, eps).reference(x)


def check_product(x: Buffer, weight: Buffer, gain: Buffer | None) -> None:
    checks.tensor("weight", weight, [x.dtype], dims=2)
    checks.width("x", x, weight.shape[1])
    checks.exactly("gain", gain, [x.dtype, torch.float32], weight.shape[1])


def _argmax(scores: Tensor, marks_nan: bool) -> Tensor:
    ids = scores.argmax(dim=-1, keepdim=True)
    return ids.masked_fill(scores.gather(-1, ids).isnan(), -1) if marks_nan else ids


def _logits(x: Tensor, weight: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return functional.linear(normed(x, gain, eps), weight)


def _contest(ids: Buffer, tickets: int, blocks: int, marks_nan: bool) -> Contest:
    entries = buffer(ids.numel(), blocks, 2, dtype=torch.int32)
    return Contest(buffer(tickets, dtype=torch.int64), entries, ids, blocks, marks_nan)


@operation(unaligned=["scores"])
def likeliest(choice: Choice, scores: Buffer, marks_nan: bool = False) -> Plan:
    """`scores.argmax(-1, keepdim=True)`: the first NaN, or else the first of the largest.

    If it `marks_nan`, a row that holds one gets -1.
    """
    ids, device = scores.new_empty((*scores.shape[:-1], 1), dtype=torch.int64), choice.for_kernels
    if device is None or scores.dtype not in checks.FLOATS or not 0 < scores.numel() < 2**29:
        return call(_argmax, (scores, marks_nan), ids)
    m, vocabulary = ids.numel(), scores.shape[-1]
    room = ceil_div(_SCAN_BLOCKS_PER_SM * device.sm_count, m)
    blocks = min(ceil_div(vocabulary, _SCAN_THREADS * _SCAN_DEPTH), room, MOST_BLOCKS)
    contest = _contest(ids, m, blocks, marks_nan)
    recipe = Recipe(f"{__name__}_argmax_kernel.Likeliest", (scores.dtype, _SCAN_THREADS, _SCAN_DEPTH))
    return launch(recipe, LikeliestArguments(scores, contest, m, vocabulary, settings.switches.pdl), ids)


@operation()
def head(
    choice: Choice, x: Buffer, weight: Buffer, gain: Buffer | None, eps: float, marks_nan: bool = False
) -> Plan:
    """The logits `norm(x) @ weight.T`, and their `likeliest`. Without a `gain` there is no norm."""
    check_product(x, weight, gain)
    device, (vocabulary, k), m = choice.for_kernels, weight.shape, x.shape[:-1].numel()
    logits = x.new_empty((*x.shape[:-1], vocabulary))
    apart = call(_logits, (x, weight, gain, eps), logits) + likeliest.plan(choice, logits, marks_nan)
    ids, fits = apart.result, 0 < m <= MOST_TOKENS and 0 < vocabulary <= MOST_BLOCKS * MOST_ROWS
    if device is None or x.itemsize != 2 or k % 8 or not fits:
        return apart + Plan(results=(logits, ids))

    tile = choice.tile if isinstance(choice.tile, Tile) else tile_for(m, device)
    blocks = min(device.sm_count, MOST_BLOCKS, ceil_div(vocabulary, 16 * tile.warps))
    blocks = max(blocks, ceil_div(vocabulary, MOST_ROWS))
    passes, runs = ceil_div(vocabulary, blocks * tile.warps * tile.rows), ceil_div(2 * k, tile.run_bytes)
    panel_runs = ceil_div(runs, ceil_div(runs, tile.most_runs(m, device)))
    shared_bytes = tile.fixed_bytes + m * (panel_runs * tile.run_bytes + PADDING)
    sizes = (m, k, vocabulary, passes, panel_runs, shared_bytes)
    contest = _contest(ids, 1, blocks, marks_nan)
    arguments = HeadArguments(x, weight, gain, logits, contest, *sizes, eps, settings.switches.pdl)
    recipe = Recipe(f"{__name__}_kernel.Head", (x.dtype, None if gain is None else gain.dtype, tile))
    return launch(recipe, arguments, logits, ids, static=(weight,))
