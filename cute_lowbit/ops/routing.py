"""Taking tokens to their experts and back, without the host ever seeing the routing.

A *route* is one slot of one token, numbered `token * k + slot`. A route whose id names no expert is dropped.
"""

from typing import NamedTuple

import torch

from cute_lowbit.runtime import settings
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.devices import Unavailable
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, launch, resized
from cute_lowbit.runtime.recipe import Recipe

MOST_RANKED_ROUTES = 512
"""Among so many, every block can find its own route's row, and the sort needs no launch of its own."""
SUMS_BYTES = 128
"""Of shared memory, for a word from each warp."""
_PIECE_BYTES = 16
_MOST_ROUTES_IN_ONE_LAUNCH = MOST_RANKED_ROUTES
_SORT_THREADS, _COMBINE_THREADS = 1024, 128
# With fewer tokens than this for each SM, a block takes one route and not all of a token's.
_WHOLE_TOKENS_PER_SM = 2


class Ids(NamedTuple):
    """As kernels take them."""

    values: Pointer
    itemsize: Int
    routes: Int
    experts: Int


class Order(NamedTuple):
    """Routes by expert, and within an expert by number. All are int32."""

    places: Buffer
    """The row of each route, or -1 if it is dropped."""
    experts: Buffer
    """Of each row. The rows that dropped routes leave, at the end, hold the count of experts."""
    tiles: Buffer
    """The count of tiles in use, and then (expert, first row, end row, 0) for each."""
    tile_rows: int


class SortArguments(NamedTuple):
    ids: Ids
    places: Pointer
    row_experts: Pointer
    starts: Pointer
    pdl: Int


class DispatchArguments(NamedTuple):
    ids: Ids
    x: Pointer
    x_map: Pointer
    out: Pointer
    scales: Pointer
    places: Pointer
    row_experts: Pointer
    starts: Pointer
    tiles: Pointer
    tile_rows: Int
    ranks: Int
    """Whether this kernel works out `places` itself."""
    fan_out: Int
    block_routes: Int
    row_bytes: Int
    out_bytes: Int
    shared_bytes: Int
    pdl: Int


class CombineArguments(NamedTuple):
    ids: Ids
    places: Pointer
    rows: Pointer
    weights: Pointer
    residual: Pointer
    out: Pointer
    m: Int
    slots: Int
    row_bytes: Int
    weight_itemsize: Int
    pdl: Int


def _ids(ids: Buffer, experts: int) -> Ids:
    return Ids(ids, ids.itemsize, ids.numel(), experts)


def new_order(routes: int, experts: int, tile_rows: int) -> Order:
    most = min(routes, routes // tile_rows + experts)
    places, row_experts = (buffer(routes, dtype=torch.int32) for _ in range(2))
    return Order(places, row_experts, buffer(1 + most, 4, dtype=torch.int32), tile_rows)


def dispatch(
    choice: Choice,
    x: Buffer,
    ids: Buffer,
    experts: int,
    order: Order | None = None,
    sorts: bool = False,
    x_map: Buffer | None = None,
    work: torch.dtype | None = None,
) -> Plan:
    """A row of x for each route, in the `order` if there is one. If it `sorts`, it fills that in first.

    Rows of x are multiples of 16 bytes. With `x_map` [experts, width] each is gathered by its expert's map,
    where -1 gives zero. With a `work` dtype they are quantised as by `quantize`, and their scales follow.
    Rows that no route takes are left unwritten.
    """
    device, routes, tokens, pdl = choice.for_kernels, ids.numel(), x.shape[:-1].numel(), settings.switches.pdl
    assert device is not None and (x_map is None or work is None)
    out = buffer(routes, (x if x_map is None else x_map).shape[-1], dtype=torch.int8 if work else x.dtype)
    scales = work and buffer(routes, 1, dtype=work)
    places, row_experts, tiles, tile_rows = order or (None, None, None, 0)
    ranks, starts, plan = sorts and routes <= _MOST_ROUTES_IN_ONE_LAUNCH, None, Plan()
    if sorts and not ranks:
        starts = buffer(experts + 1, dtype=torch.int32)
        arguments = SortArguments(_ids(ids, experts), places, row_experts, starts, pdl)
        plan = launch(Recipe(f"{__name__}_sort_kernel.Sort", (_SORT_THREADS,)), arguments)
    row_bytes, fan_out = x.shape[-1] * x.itemsize, routes // tokens
    table_bytes = 4 * (MOST_RANKED_ROUTES * ranks + experts + 1) * sorts
    shared_bytes = SUMS_BYTES + max(_PIECE_BYTES + row_bytes, table_bytes)
    if shared_bytes > device.shared_bytes:
        raise Unavailable(
            f"a row of {row_bytes} bytes, or a table of {experts} experts, overfills shared memory"
        )
    block_routes = 1 if ranks or tokens < _WHOLE_TOKENS_PER_SM * device.sm_count else fan_out
    pointers = (x, x_map, out, scales, places, row_experts, starts, tiles if sorts else None)
    sizes = (tile_rows, ranks, fan_out, block_routes, row_bytes, out.shape[-1] * out.itemsize, shared_bytes)
    # Without the quantiser, bytes are only moved.
    recipe = Recipe(f"{__name__}_kernel.Dispatch", (x_map is not None, work and x.dtype, work))
    results = (out,) if scales is None else (out, scales)
    return plan + launch(recipe, DispatchArguments(_ids(ids, experts), *pointers, *sizes, pdl), *results)


def combined(
    rows: torch.Tensor, ids: torch.Tensor, experts: int, weights: torch.Tensor, residual: torch.Tensor | None
) -> torch.Tensor:
    """The reference of `combine`, for rows [..., k, H] that are in the order of the routes."""
    total, is_kept = (
        rows.new_zeros((*ids.shape[:-1], rows.shape[-1]), dtype=torch.float32),
        (ids >= 0) & (ids < experts),
    )
    for slot in range(ids.shape[-1]):
        total += (rows[..., slot, :].float() * weights[..., slot, None].float()).where(
            is_kept[..., slot, None], 0
        )
    return (total if residual is None else total + residual).to(rows.dtype)


def combine(
    rows: Buffer, ids: Buffer, experts: int, weights: Buffer, order: Order | None, residual: Buffer | None
) -> Plan:
    """Each token's rows, weighed and summed in fp32 in the order of its slots, and then any residual.

    Rows are multiples of 16 bytes.
    """
    width, plan = rows.shape[-1], Plan(results=(weights,))
    if weights.dtype not in (torch.float32, rows.dtype):
        plan = call(torch.Tensor.float, (weights,), torch.empty_like(weights, dtype=torch.float32))
    weights, out = plan.result, rows.new_empty((*ids.shape[:-1], width))
    if residual is not None:
        plan += resized(residual, width)
        residual = plan.result
    pointers = (order and order.places, rows, weights, residual, out)
    sizes = (out.numel() // width, ids.shape[-1], width * rows.itemsize, weights.itemsize)
    recipe = Recipe(f"{__name__}_combine_kernel.Combine", (rows.dtype, order is not None, _COMBINE_THREADS))
    return plan + launch(
        recipe, CombineArguments(_ids(ids, experts), *pointers, *sizes, settings.switches.pdl), out
    )
