"""Planning the product of routed tokens and their experts' weights, which lie one after another."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any, NamedTuple

from cute_lowbit.gemm import first_use, select
from cute_lowbit.gemm.arguments import Matrix, Routed, Sorted
from cute_lowbit.gemm.cost import overlapped
from cute_lowbit.gemm.mma.streaming import routed_tile, sorted_tile, streaming_tile
from cute_lowbit.gemm.plan import on_tile
from cute_lowbit.gemm.spec import STREAMED_TOKENS, UNIT_ROWS, GemmSpec
from cute_lowbit.ops.steps import Gate, Source
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, Proviso

__all__ = ["Routed", "Sorted", "grouped_product", "menu", "tile_tokens"]

_STREAMED, _PERSISTENT = (8, STREAMED_TOKENS), (32, 48, 64, 80, 96, 128, 144, 192)
# An expert's share of random routes varies by its square root, and a second tile reads its weights again.
_DEVIATIONS = 1.5
# Reading a tile's weights takes as long as multiplying them by so many tokens.
_READ_TOKENS = 70


class Rows(NamedTuple):
    """Stands for a tile in a plan's menu: each product then takes its own of that size."""

    tokens: int


def tile_tokens(
    choice: Choice, matrices: Sequence[Matrix], routes: int, experts: int, fan_out: int = 0
) -> int:
    """For the tiles of all those products. 1 asks for `Routed` groups, and only a lone token gets it."""
    if choice.tile:
        return choice.tile.tokens
    streams = choice.backend in ("auto", select.BASELINE)
    if streams and routes == fan_out:
        return 1
    share = routes / experts
    streamed = [size for size in _STREAMED if streams and size >= share + _DEVIATIONS * math.sqrt(share)]
    if streamed:
        return streamed[0]
    sizes = _sizes(choice, [_spec(matrix, experts) for matrix in matrices])
    return min(
        sizes,
        key=lambda size: _tiles_for(share, size) * overlapped(size, _READ_TOKENS),
        default=_STREAMED[-1],
    )


def menu(choice: Choice, matrices: Sequence[Matrix], experts: int) -> tuple[Rows, ...]:
    """The sizes that doubling the routes may skip."""
    return tuple(map(Rows, _sizes(choice, [_spec(matrix, experts) for matrix in matrices])))


def _sizes(choice: Choice, specs: Sequence[GemmSpec]) -> list[int]:
    return [size for size in _PERSISTENT if all(_persistent(choice, spec, size) for spec in specs)]


def _tiles_for(share: float, size: int) -> float:
    """That an expert takes on average."""
    routes = NormalDist(share, math.sqrt(share))
    surely, at_most = (max(int(share + reach * routes.stdev) // size, 0) for reach in (-4, 4))
    return 1 + surely + sum(1 - routes.cdf(full * size + 0.5) for full in range(surely + 1, at_most + 1))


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
    if choice.tile and not isinstance(choice.tile, Rows):
        tile = choice.tile
    elif groups.tokens > STREAMED_TOKENS:
        tile = _persistent(choice, spec, groups.tokens)
    elif isinstance(groups, Sorted):
        tile = sorted_tile(device, spec.encoding, spec.k, groups.tokens, gate is not None)
    else:
        rows = ceil_div(spec.n // UNIT_ROWS, max(device.sm_count // groups.most_tiles, 1))
        tile = routed_tile(device, spec.encoding, spec.k) or streaming_tile(
            device, spec.encoding, rows, spec.k, 1, pairs=gate is not None
        )
    plan = on_tile(choice, tile, spec, operands)
    # As for a dense product, at any M.
    widest = _persistent(choice, spec, max(_sizes(choice, [spec]), default=_PERSISTENT[0]))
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
