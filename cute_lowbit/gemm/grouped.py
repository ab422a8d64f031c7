"""Planning the product of routed tokens and their experts' weights, which lie one after another."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cute_lowbit.gemm import first_use, select
from cute_lowbit.gemm.arguments import Matrix, Routed, Sorted
from cute_lowbit.gemm.mma.mainloop import sorted_tile, streaming_tile
from cute_lowbit.gemm.plan import on_tile
from cute_lowbit.gemm.spec import STREAMED_TOKENS, UNIT_ROWS, GemmSpec
from cute_lowbit.ops.steps import Gate, Source
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, Proviso

__all__ = ["Routed", "Sorted", "grouped_product", "tile_tokens"]

# Each serves at least a doubling of the routes. Beyond the last, ragged tiles waste more than wide ones gain.
_TOKENS = (8, 16, 32, 64, 128)
# An expert's share of random routes varies by its square root, and a second tile reads its weights again.
_DEVIATIONS = 1.5


def tile_tokens(
    choice: Choice, matrices: Sequence[Matrix], routes: int, experts: int, fan_out: int = 0
) -> int:
    """For the tiles of all those products. 1 asks for `Routed` groups, and only a lone token gets it."""
    if choice.tile:
        return choice.tile.tokens
    streams = choice.backend in ("auto", select.BASELINE)
    if streams and routes == fan_out:
        return 1
    specs, share = [_spec(matrix, experts) for matrix in matrices], routes / experts
    sizes = [
        size
        for size in _TOKENS
        if (streams if size <= STREAMED_TOKENS else all(_persistent(choice, spec, size) for spec in specs))
    ]
    return next((size for size in sizes if size >= share + _DEVIATIONS * math.sqrt(share)), sizes[-1])


def grouped_product(
    choice: Choice,
    matrix: Matrix,
    x: Buffer,
    out: Buffer,
    groups: Sorted | Routed,
    gate: Gate | None = None,
    token_scales: Buffer | None = None,
    follows_product: bool = False,
) -> Plan:
    """x is already gathered or quantised. With a gate, the result may be another buffer than `out`.

    A product that `follows_product` of the same groups may read them, and so fetch its weights, early.
    """
    device, spec = choice.device, _spec(matrix, groups.experts)
    assert device is not None
    operands = matrix.operands(
        x, out, source=Source(), gate=gate, groups=groups, weights_static=follows_product
    )
    operands = operands if token_scales is None else operands.with_codes(x, token_scales)
    if choice.tile:
        tile = choice.tile
    elif groups.tokens > STREAMED_TOKENS:
        tile = _persistent(choice, spec, groups.tokens)
    elif isinstance(groups, Sorted):
        tile = sorted_tile(device, spec.encoding, spec.k, groups.tokens)
    else:
        rows = ceil_div(spec.n // UNIT_ROWS, max(device.sm_count // groups.most_tiles, 1))
        tile = streaming_tile(device, spec.encoding, rows, spec.k, 1, pairs=gate is not None)
    plan = on_tile(choice, tile, spec, operands)
    # As for a dense product, at any M.
    widest = _persistent(choice, spec, _TOKENS[-1]) or _persistent(choice, spec, 2 * STREAMED_TOKENS)
    if choice.backend == "auto" and choice.tile is None and not select.mainloop_of(widest).is_proven:
        holds = first_use.GroupedCheck(
            device, spec, [widest], matrix.sample, gate if out.itemsize == 2 else None
        )
        plan = replace(plan, proviso=Proviso(holds, select.BASELINE))
    return plan


def _spec(matrix: Matrix, experts: int) -> GemmSpec:
    return GemmSpec(matrix.encoding, matrix.n // experts, matrix.k)


def _persistent(choice: Choice, spec: GemmSpec, tokens: int) -> Any:
    assert choice.device is not None
    return select.for_groups(choice.device, choice.backend, spec, tokens)
