"""Each tile of tokens meets its own expert, whatever the routing."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.formats import registry
from cute_lowbit.gemm import first_use, grouped, select
from cute_lowbit.gemm.arguments import Routed, Scales, Sorted
from cute_lowbit.gemm.wgmma.mainloop import fitted
from cute_lowbit.layers.format import from_key
from cute_lowbit.ops import quantize
from cute_lowbit.ops.steps import Gate
from cute_lowbit.runtime.devices import Device, device_for
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Choice, buffer, call, every_plan
from tests.support import sass
from tests.support.machines import GPU, SIMULATED, WGMMA, crossed, sampled

EXPERTS, N, K = 4, 160, 384
GATE = Gate("swiglu_oai", limit=1.0)


@operation()
def multiply(choice, x, token_scales, table, tokens, fan_out, rows, gate, key, scales, *operands):
    weights = from_key(key, operands)
    dtype = x.dtype if token_scales is None else torch.bfloat16
    matrix = weights.format.matrix(choice, dtype, weights.tensors)
    matrix = matrix._replace(scales=matrix.scales and Scales(None, scales, 1))
    groups = Routed(EXPERTS, table, fan_out) if tokens == 1 else Sorted(EXPERTS, tokens, table)
    out = x.new_empty((rows, N // 2 if gate else N), dtype=dtype)
    poison = call(torch.Tensor.fill_, (out, torch.nan))
    return poison + grouped.grouped_product(choice, matrix, x, out, groups, gate, token_scales)


class Stack:
    """The experts are the row blocks of one random layer, each row with a scale and a bias of its own."""

    def __init__(self, sample, machine):
        layer = registry.random_layer(sample, EXPERTS * N, K)
        state = {**layer.state_dict(), "bias": torch.randn(EXPERTS * N)}
        self.scales = None
        for name in state.keys() & {"ws", "global_scale", "scale"}:
            shape = (-1, 1) if name == "scale" else (-1,)
            self.scales = state[name].flatten().float() * (0.5 + torch.rand(EXPERTS * N))
            state[name] = self.scales.view(shape)
        self.layer = layer._holding(layer._FORMAT.pack(**state, **layer._format.keywords()))
        self.dense, self.bias = (
            self.layer.dequantize().double().view(EXPERTS, N, K),
            state["bias"].view(EXPERTS, N),
        )
        self.machine, self.is_integer = machine, sample == "bitnet"
        self.layer.to(machine.device)

    def run(self, x, table, tokens, fan_out, rows, gate):
        """The output, and the activations that the weights met."""
        codes, scales = quantize.reference(x, torch.float32) if self.is_integer else (x, None)
        held = self.machine.put(codes, scales, table, self.scales)
        operands = self.layer._packed.operands.values()
        with self.machine.running(sm_count=2):
            choice = Choice(device_for(held[0], self.machine.backend), self.machine.backend)
            got = multiply.run_as(
                choice, *held[:3], tokens, fan_out, rows, gate, self.layer._key, held[3], *operands
            )
        return got.cpu().double(), codes.double() / (1 if scales is None else scales)

    def check(self, got, x, ids, gate):
        is_valid = (ids >= 0) & (ids < EXPERTS)
        assert got[~is_valid].isnan().all()
        ids, x = ids[is_valid].long(), x[is_valid]
        want = torch.einsum("rnk,rk->rn", self.dense[ids], x) + self.bias[ids]
        if gate:
            first, up = want[:, : N // 2].clamp(max=1), want[:, N // 2 :].clamp(-1, 1)
            want = first * torch.sigmoid(1.702 * first) * (up + 1)
        torch.testing.assert_close(got[is_valid], want, atol=4e-2 if self.is_integer else 6e-3, rtol=0)


def sorted_table(counts, tokens):
    """Unused entries hold what would send a kernel out of bounds."""
    starts = torch.tensor([0, *counts]).cumsum(0).tolist()
    rows = [
        [expert, first, min(first + tokens, starts[expert + 1]), 0]
        for expert in range(EXPERTS)
        for first in range(starts[expert], starts[expert + 1], tokens)
    ]
    return torch.tensor([[len(rows), 0, 0, 0], *rows, *[[2**20, 2**20, 2**21, 0]] * 3], dtype=torch.int32)


def can_stream(machine, tokens):
    return tokens > 16 or machine.backend in ("auto", "mma")


_SAMPLED = [
    ("sm_80", "gptq", 8, True),
    ("sm_80", "bitnet", 64, True),
    ("sm_90a", "nvfp4", 32, True),
    ("sm_90a", "bitnet", 32, False),
    ("sm_100a", "gptq", 32, True),
]
_CASES = product(["gptq", "gptq8", "bitnet", "nvfp4", "fp8"], [8, 16, 32, 64, 128], [False, True])


@pytest.mark.parametrize(
    ("machine", "sample", "tokens", "is_gated"),
    [case for case in crossed(SIMULATED + GPU, _CASES, _SAMPLED) if can_stream(*case.values[::2])],
)
def test_sorted_tokens_meet_their_experts(machine, sample, tokens, is_gated):
    assert_sorted_tokens_are_right(Stack(sample, machine), tokens, GATE if is_gated else None)


_FINE_SHAPES = [(48, 2, 2), (64, 2, 2), (80, 1, 3), (96, 2, 2), (144, 1, 3), (192, 1, 2)]


@pytest.mark.parametrize(
    ("machine", "tokens", "row_tiles", "warpgroups"), crossed(WGMMA, _FINE_SHAPES, [("sm_90a", 64, 2, 2)])
)
def test_hoppers_finer_tiles_take_experts_and_a_gate(machine, monkeypatch, tokens, row_tiles, warpgroups):
    def tile(choice, spec, _):
        return fitted(choice.device, spec.encoding, tokens, row_tiles, warpgroups, 1)

    monkeypatch.setattr(grouped, "_persistent", tile)
    assert_sorted_tokens_are_right(Stack("gptq", machine), tokens, GATE)


def assert_sorted_tokens_are_right(stack, tokens, gate):
    for counts in ([3, 0, tokens + 1, tokens], [0, 0, 0, 1], [0] * EXPERTS):
        # Routes to no expert leave rows over, which nobody has written.
        ids = torch.cat([torch.arange(EXPERTS).repeat_interleave(torch.tensor(counts)), torch.full((5,), -1)])
        x = torch.randn(len(ids), K).half().masked_fill(ids[:, None] < 0, torch.nan)
        stack.check(*stack.run(x, sorted_table(counts, tokens), tokens, 1, len(ids), gate), ids, gate)


@pytest.mark.parametrize(
    ("machine", "sample", "dtype", "is_gated"),
    [
        case
        for case in crossed(
            SIMULATED + GPU,
            product(["gptq", "bitnet", "mxfp4"], [torch.int32, torch.int64], [False, True]),
            [("sm_80", "bitnet", torch.int64, True), ("sm_80", "gptq", torch.int32, False)],
        )
        if can_stream(case.values[0], 1)
    ],
)
def test_routes_find_their_experts_and_tokens_without_sorting(machine, sample, dtype, is_gated):
    stack, gate = Stack(sample, machine), GATE if is_gated else None
    huge = 2**32 + 1 if dtype == torch.int64 else 2**31 - 1
    ids = torch.tensor([3, -1, 3, 0, EXPERTS, huge, 2, 1, -huge], dtype=dtype)
    got, x = stack.run(torch.randn(3, K).half(), ids, 1, 3, len(ids), gate)
    stack.check(got, x.repeat_interleave(3, 0), ids, gate)


def plan_of(choice, sample, n, k, experts, routes, fan_out, gate):
    small = registry.random_layer(sample, 128, 128)._packed
    matrix = small.format.matrix(choice, torch.bfloat16, small.buffers())
    weights = buffer(experts * n // 16, k // 128 * matrix.encoding.unit_bytes, dtype=torch.uint8)
    matrix = matrix._replace(n=experts * n, k=k, weights=weights)
    tokens = grouped.tile_tokens(choice, [matrix], routes, experts, fan_out)
    tiles = buffer(1 + min(routes, routes // tokens + experts), 4, dtype=torch.int32)
    groups = (
        Routed(experts, buffer(routes, dtype=torch.int32), fan_out)
        if tokens == 1
        else Sorted(experts, tokens, tiles)
    )
    x, out = (
        buffer(routes, k, dtype=matrix.encoding.operand),
        buffer(routes, n // 2 if gate else n, dtype=torch.bfloat16),
    )
    plan = grouped.grouped_product(choice, matrix, x, out, groups, gate)
    return replace(plan, menu=grouped.menu(choice, [matrix], experts))


def test_tiles_grow_with_an_experts_share_and_a_warm_up_finds_them_all():
    choice = Choice(Device("sm_90a", 132))

    def planner(choice, m):
        return plan_of(choice, "gptq", 1536, 2048, 128, 8 * m, 8, GATE)

    def tokens(m):
        return planner(choice, m).recipes[0].arguments[1].tokens

    assert [tokens(m) for m in (1, 2, 64, 128, 256, 512, 1024)] == [1, 8, 8, 16, 32, 48, 80]
    assert tokens(2048) == 144, "half of the experts would need a second tile of 128"
    assert tokens(8192) == 192
    warmed = {plan.recipes for plan in every_plan(planner, choice)}
    assert {planner(choice, m).recipes for m in range(1, 9000, 23)} <= warmed


@pytest.mark.parametrize(
    ("target", "sample", "shape", "third"),
    sampled(
        product(
            ["sm_80", "sm_90a", "sm_100a", "sm_120a"],
            ["gptq", "mxfp4", "bitnet"],
            [(1536, 2048, 128, 8, True), (2048, 768, 128, 8, False), (28672, 4096, 8, 2, True)],
            range(3),
        ),
        keep=lambda *case: case == ("sm_90a", "gptq", (1536, 2048, 128, 8, True), 0),
    ),
)
def test_no_grouped_kernel_spills(target, sample, shape, third):
    (n, k, experts, fan_out, is_gated), choice = shape, Choice(Device(target, 132))
    gate = GATE if is_gated else None
    plans = every_plan(lambda c, m: plan_of(c, sample, n, k, experts, fan_out * m, fan_out, gate), choice)
    recipes = [*dict.fromkeys(plan.recipes[-1] for plan in plans)][::-1][third::3]
    assert recipes
    assert [each.arguments[1] for each in recipes if sass.registers_and_spills(each, target)[1]] == []


def test_auto_tries_experts_on_blackwell_first_even_for_one_token(monkeypatch):
    monkeypatch.setattr(first_use, "verdicts", {})
    with simulate("sm_100a"):
        choice = Choice(device_for(torch.empty(0), "auto"))
        plan = plan_of(choice, "gptq", 256, 256, 4, 2, 2, GATE)
        assert select.mainloop_of(plan.recipes[0].arguments[1]).name == "mma"
        assert plan.proviso.holds()
    assert list(first_use.verdicts.values()) == [{"experts, swiglu_oai": True}]
