"""The whole layer on every mainloop, against float64."""

import random

import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.layers.experts_plan import experts
from cute_lowbit.layers.warm_up import warm_up
from cute_lowbit.runtime import launch, workshop
from cute_lowbit.runtime.arguments import flatten
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice, Launch, buffer
from tests.experts.made import MAKERS, made
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU, SIMULATED, Machine, gpu_only, on, sampled

ONE_BY_ONE = ("unlike_bits", "w4a4", "qtip")
GROUPED = [kind for kind in MAKERS if kind not in ONE_BY_ONE]
AMPERE, HOPPER, BLACKWELL = (case.values[0] for case in SIMULATED)
AUTO = Machine("sm_90a", "auto")
H100 = Choice(Device("sm_90a", 132))
_QUICK = {("act_order", AUTO, 1), ("bitnet", AMPERE, 5)}
"""The test of `cute-lowbit check` runs a layer on tcgen05."""


def subject_on(machine, kind, **options):
    """MXFP4 has gpt-oss's activation, and like it no size that is a multiple of 64."""
    options |= {"activation": "swiglu_oai", "hidden": 160, "width": 96} if kind == "mxfp4" else {}
    return made(kind, backend=machine.backend, device=machine.device, **options)


def run(machine, layer, *inputs):
    with machine.running(sm_count=4):
        return layer(*machine.put(*inputs)).cpu()


@pytest.mark.parametrize(
    ("kind", "machine", "m"),
    sampled(
        [
            (kind, machine, m)
            for kind in GROUPED
            for machine in (AUTO, AMPERE, HOPPER, BLACKWELL)
            for m in (1, 5, 40)
        ],
        lambda *case: case in _QUICK,
    ),
    ids=lambda value: "-".join(value) if isinstance(value, Machine) else None,
)
def test_every_format_in_the_simulator(kind, machine, m):
    subject = subject_on(machine, kind)
    inputs = subject.inputs(m, 3 if m == 1 else 2)
    subject.check(run(machine, subject.layer, *inputs), *inputs)


@on(GPU)
@pytest.mark.parametrize("kind", GROUPED)
def test_every_format_on_a_gpu(machine, kind):
    subject = subject_on(machine, kind, experts=9, hidden=512, width=384)
    for m in (1, 2, 17, 100, 300, 2000):
        inputs = subject.inputs(m, 4)
        subject.check(run(machine, subject.layer, *inputs), *inputs)


@pytest.mark.parametrize("seed", sampled(zip(range(24)), lambda seed: seed < 2))
def test_any_routing_on_any_count_of_sms(seed):
    """Outputs and scratch are poisoned, so a route that no block takes shows."""
    choose, machine = random.Random(seed), (AUTO, AMPERE, HOPPER, BLACKWELL)[seed % 4]
    count, m, slots = choose.randint(2, 12), round(60 ** choose.random()), choose.randint(1, 4)
    subject = subject_on(machine, "gptq", experts=count, hidden=32, width=32 * choose.randint(1, 3))
    x, ids, weights = subject.inputs(m, slots)
    ids = ids.where(torch.rand(ids.shape) > choose.random(), choose.randrange(count))  # One is popular.
    with machine.running(sm_count=choose.choice((1, 2, 3, 7, 20, 132))):
        subject.check(subject.layer(x, ids, weights), x, ids, weights)


@on([*sampled([(each,) for each in (AUTO, AMPERE, HOPPER, BLACKWELL)], lambda each: each == AUTO), *GPU])
def test_uneven_routings(machine):
    subject, m = subject_on(machine, "gptq", hidden=32, width=32), 5 if machine == AUTO else 40
    x, ids, weights = subject.inputs(m)
    dropped = torch.tensor([-1, 3]).expand(m, 2)
    lone = dropped.int().index_put((torch.tensor(m - 2), torch.tensor(1)), torch.tensor(0).int())
    for routing in (torch.full_like(ids, 2), lone):
        subject.check(run(machine, subject.layer, x, routing, weights), x, routing, weights)
    assert_same_bits(run(machine, subject.layer, x * torch.nan, dropped, weights), torch.zeros_like(x))
    assert run(machine, subject.layer, x[:0], ids[:0], weights[:0]).shape == (0, 32)


@pytest.mark.parametrize("m", sampled([(1,), (5,)], lambda m: m == 1))
def test_the_bits_repeat_and_a_residual_is_added(m):
    subject = subject_on(AUTO, "act_order")
    layer, inputs, results = subject.layer, subject.inputs(m, 3), []
    residual = torch.randn_like(inputs[0])
    for schedule in ("eager", "late", "random"):
        with AUTO.running(schedule, sm_count=4):
            results.append(layer._added_to(residual, *inputs))
        assert_same_bits(results[-1], results[0])
    wanted = subject.answer(*inputs) + residual
    assert (results[0] - wanted).abs().max() <= 2e-3 * wanted.abs().max()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "hidden", "width", "m", "dtype"),
    [
        ("gptq", 72, 40, 1, torch.bfloat16),
        ("act_order", 104, 88, 6, torch.float16),
        ("fp8", 100, 44, 6, torch.float16),
        ("bitnet", 100, 44, 1, torch.float32),
        ("bitnet", 100, 44, 40, torch.float32),
        ("gptq", 128, 64, 300, torch.float16),
    ],
    ids=str,
)
def test_odd_sizes_other_dtypes_and_many_routes(kind, hidden, width, m, dtype):
    subject = made(kind, hidden=hidden, width=width)
    x, ids, weights = subject.inputs(m)
    subject.check(run(AUTO, subject.layer, x.to(dtype), ids, weights), x.to(dtype), ids, weights)


@pytest.mark.parametrize("kind", sampled([(kind,) for kind in ONE_BY_ONE], lambda kind: kind == "w4a4"))
def test_what_no_grouped_kernel_reads_needs_no_look_at_the_ids(kind, monkeypatch):
    subject = made(kind)
    inputs = subject.inputs(3)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="every token by each"):
        patch.setattr(torch.Tensor, "unique_consecutive", pytest.fail)
        got = run(AUTO, subject.layer, *inputs)
    subject.check(got, *inputs)


def plan_of(layer, m, k, dtype):
    given = (
        buffer(m, layer.hidden_size, dtype=dtype),
        buffer(m, k, dtype=torch.int64),
        buffer(m, k, dtype=torch.float32),
    )
    return experts.plan(H100, *given, None, layer._key, *(each.to("meta") for each in layer._tensors))


@pytest.mark.parametrize(
    ("kind", "launches"), [("gptq", [3, 4, 5]), ("act_order", [4, 4, 5]), ("bitnet", [5, 5, 6])]
)
def test_a_call_is_a_few_launches_and_nothing_else(kind, launches):
    """So the host waits for nothing, and one graph serves any routing."""
    subject = made(kind)
    plans = [plan_of(subject.layer, m, 8, subject.dtype) for m in (1, 64, 4096)]
    assert [len(plan.steps) for plan in plans] == launches
    assert all(isinstance(step, Launch) for plan in plans for step in plan.steps)


def test_scratch_grows_with_the_routes_and_not_the_experts():
    def scratch(count):
        layer = made("gptq", experts=count, hidden=32, width=32).layer
        steps = plan_of(layer, 4096, 2, torch.float16).steps
        held = {id(each): each for step in steps for each in flatten(step.arguments) if torch.is_tensor(each)}
        return sum(each.nbytes for each in held.values()) - sum(each.nbytes for each in layer.buffers())

    assert scratch(32) < 1.01 * scratch(2)


@pytest.mark.parametrize("slots", [None, 3])
def test_warming_up_leaves_nothing_to_compile(slots, monkeypatch):
    subject, compiled, loaded = made("act_order"), set(), set()
    subject.layer._slots = slots
    monkeypatch.setattr(workshop, "compile_all", lambda recipes, _: compiled.update(recipes))
    monkeypatch.setattr(launch, "entry_point", lambda recipe, _: loaded.add(recipe) or (lambda *_: 0, int))
    with simulate("sm_90a") as simulation:
        simulation.sm_count = 151 + bool(
            slots
        )  # No other test has it, so these idle programs serve no other.
        warm_up(subject.layer, subject.dtype)
        loaded.clear()
        for m in (1, 2, 3, 7, 20, 45, 100, 700):
            subject.layer(*subject.inputs(m, slots or 2))
    assert loaded and loaded <= compiled


@gpu_only
@pytest.mark.parametrize("m", [1, 24, 700])
def test_one_graph_replays_for_any_routing(m):
    subject = made("act_order", experts=9, hidden=512, width=384, device="cuda")
    held, graph = [each.cuda() for each in subject.inputs(m, 4)], torch.cuda.CUDAGraph()
    subject.layer(*held)
    with torch.cuda.graph(graph):
        out = subject.layer(*held)
    for turn in range(4):
        inputs = subject.inputs(m, 4)
        inputs[1].clamp_(max=9 if turn else 0)
        for each, new in zip(held, inputs, strict=True):
            each.copy_(new)
        graph.replay()
        subject.check(out, *inputs)
        assert_same_bits(out, subject.layer(*held))
