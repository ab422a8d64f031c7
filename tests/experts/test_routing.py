"""The kernels that sort, copy and combine routes, against plain Python."""

import pytest
import torch

from cute_lowbit.ops import routing
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Plan
from cute_lowbit.runtime.recipe import Recipe
from tests.support import bitnet, sass
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU, SIMULATED, Machine, on

HOPPER = [pytest.param(Machine("sm_90a", "auto"), id="sm_90a"), GPU[0]]


@operation()
def sort_and_copy(choice, x, ids, experts, tile_rows, x_map, work):
    order = routing.new_order(ids.numel(), experts, tile_rows)
    plan = routing.dispatch(choice, x, ids, experts, order, True, x_map, work)
    return plan + Plan(results=(*order[:3], *plan.results))


@operation()
def copy_in_place(choice, x, ids, x_map):
    return routing.dispatch(choice, x, ids, len(x_map), x_map=x_map)


@operation()
def combine(choice, rows, ids, experts, weights, places, residual):
    order = None if places is None else routing.Order(places, None, None, 0)
    return routing.combine(rows, ids, experts, weights, order, residual)


def random_ids(m, k, experts, dtype=torch.int64):
    """Some name no expert, and one of those would if it were cut to 32 bits."""
    ids = torch.randint(-1, experts + 1, (m, k), dtype=dtype)
    ids[-1, -1] = 2**32 if dtype == torch.int64 else -(2**31)
    return ids


def in_order(ids, experts):
    """The expert and the number of each route that is kept."""
    return sorted((e, route) for route, e in enumerate(ids.flatten().tolist()) if 0 <= e < experts)


def check_order(ids, experts, tile_rows, places, row_experts, tiles):
    kept = in_order(ids, experts)
    rows = {route: row for row, (_, route) in enumerate(kept)}
    assert places.tolist() == [rows.get(route, -1) for route in range(ids.numel())]
    assert row_experts.tolist() == [e for e, _ in kept] + [experts] * (ids.numel() - len(kept))
    wanted = []
    for row, (expert, _) in enumerate(kept):
        if wanted and wanted[-1][0] == expert and row - wanted[-1][1] < tile_rows:
            wanted[-1][2] += 1
        else:
            wanted.append([expert, row, row + 1, 0])
    assert tiles[: 1 + len(wanted)].tolist() == [[len(wanted), 0, 0, 0], *wanted]
    return torch.tensor(kept, dtype=torch.int64).view(-1, 2).unbind(1)


def run(machine, function, *arguments, **options):
    with machine.running(**options):
        results = function("auto", *(machine.put(a) if torch.is_tensor(a) else a for a in arguments))
    return results.cpu() if torch.is_tensor(results) else [each.cpu() for each in results]


@on(SIMULATED + GPU[:1])
def test_a_few_routes_take_one_launch(machine):
    x, ids = torch.randn(9, 40).half(), random_ids(9, 3, 5)
    with machine.running() as simulation:
        *order, rows = sort_and_copy("auto", *machine.put(x, ids), 5, 4, None, None)
    assert simulation is None or not any("vote" in opcode for opcode in simulation.instructions)
    _, routes = check_order(ids, 5, 4, *order)
    assert_same_bits(rows[: len(routes)], x[routes // 3])


@on(HOPPER)
@pytest.mark.parametrize("most_ranked", [512, 0], ids=["one launch", "two"])
@pytest.mark.parametrize("routing_of", ["one expert", "none", "many experts"])
def test_uneven_routings(machine, most_ranked, routing_of, monkeypatch):
    experts, dtype = (300 if most_ranked else 35, torch.int32) if "many" in routing_of else (3, torch.int64)
    ids = {"one expert": torch.full((7, 2), 2), "none": torch.full((7, 2), 3)}.get(routing_of)
    ids = random_ids(7, 2, experts, dtype) if ids is None else ids
    x = torch.randn(7, 8).bfloat16()
    monkeypatch.setattr(routing, "_MOST_ROUTES_IN_ONE_LAUNCH", most_ranked)
    fresh = operation()(sort_and_copy.plan)
    *order, rows = run(machine, fresh, x, ids, experts, 3, None, None)
    _, routes = check_order(ids, experts, 3, *order)
    assert_same_bits(rows[: len(routes)], x[routes // 2])


@pytest.mark.oldest_dsl
@on(HOPPER)
@pytest.mark.parametrize(
    ("m", "k"),
    [(65, 8), *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in [(64, 8), (300, 29)])],
)
def test_many_routes(machine, m, k):
    x, ids = torch.randn(m, 8).half(), random_ids(m, k, 4)
    *order, rows = run(machine, sort_and_copy, x, ids, 4, 16, None, None, sm_count=2)
    _, routes = check_order(ids, 4, 16, *order)
    assert_same_bits(rows[: len(routes)], x[routes // k])


@on(HOPPER)
def test_each_expert_has_its_own_order_of_inputs(machine):
    x, ids = torch.randn(3, 2072).half(), random_ids(3, 3, 4, torch.int32)
    x_map = torch.stack([torch.randperm(2096, dtype=torch.int32) - 24 for _ in range(4)]).clamp(min=-1)
    *order, rows = run(machine, sort_and_copy, x, ids, 4, 8, x_map, None)
    experts, routes = check_order(ids, 4, 8, *order)
    wanted = x[routes // 3].gather(1, x_map[experts].long().clamp(min=0)).where(x_map[experts] >= 0, 0)
    assert_same_bits(rows[: len(routes)], wanted)
    assert_same_bits(run(machine, copy_in_place, x, ids, x_map)[routes], wanted)


@on(HOPPER)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_quantising_on_the_way(machine, dtype):
    x, ids = (torch.randn(3, 2080) * torch.tensor([[1], [0], [300]])).to(dtype), random_ids(3, 3, 9)
    *order, codes, scales = run(machine, sort_and_copy, x, ids, 9, 8, None, dtype)
    _, routes = check_order(ids, 9, 8, *order)
    for got, wanted in zip((codes, scales), bitnet.quantised(x[routes // 3]), strict=True):
        assert_same_bits(got[: len(routes)], wanted)


@on(HOPPER)
@pytest.mark.parametrize(
    ("dtype", "weights_dtype", "is_sorted", "k", "has_residual"),
    [
        (torch.float16, torch.float32, True, 3, False),
        (torch.float16, torch.bfloat16, True, 8, True),
        (torch.bfloat16, torch.bfloat16, False, 11, True),
        (torch.float32, torch.float32, False, 1, False),
    ],
    ids=str,
)
def test_combining(machine, dtype, weights_dtype, is_sorted, k, has_residual):
    """What a dropped route holds, as its row or as its weight, must not matter."""
    ids, weights = random_ids(3, k, 5), torch.randn(3, k).to(weights_dtype)
    is_kept, rows = (ids >= 0) & (ids < 5), torch.randn(3, k, 1032).to(dtype)
    residual = torch.randn(3, 1032).to(dtype) if has_residual else None
    wanted = torch.zeros(3, 1032)
    for token, slot in is_kept.nonzero().tolist():
        wanted[token] += rows[token, slot].float() * weights[token, slot].float()
    rows[~is_kept], weights[~is_kept], places = torch.nan, torch.nan, None
    if is_sorted:
        places = torch.randperm(3 * k, dtype=torch.int32)
        rows, places = rows.flatten(0, 1)[places.argsort()], places.where(is_kept.flatten(), -1)
    got = run(machine, combine, rows, ids, 5, weights, places, residual)
    assert_same_bits(got, (wanted + residual if has_residual else wanted).to(dtype))


@pytest.mark.parametrize("is_sorted", [True, False])
def test_the_combine_asks_for_all_of_a_tokens_rows_before_it_uses_any(is_sorted):
    recipe = Recipe("cute_lowbit.ops.routing_combine_kernel.Combine", (torch.bfloat16, is_sorted, 128))
    before_arithmetic = sass.listing(recipe, "sm_90a").partition("FMUL")[0]
    assert before_arithmetic.count("LDG.E.128") == 9  # With the residual.
