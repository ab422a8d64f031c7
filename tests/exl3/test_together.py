"""Layers that share their transforms' launches: projections of one input, and experts."""

import pytest
import torch
from torch.nn import functional

from cute_lowbit import Experts
from cute_lowbit.layers.fused import Projection
from cute_lowbit.ops.steps import Gate, Norm
from tests.support import exl3
from tests.support.machines import GPU, ONE_OF_EACH, REFERENCE, SIMULATED, crossed

K = 256
KERNELS = ONE_OF_EACH[1:]


def normalised(x, gains):
    return functional.rms_norm(x.double(), (x.shape[-1],), gains.double(), 1e-5)


def project(machine, problems, m, gate=None, dtype=torch.float16):
    """Checks it between a norm and a residual, and gives the count of launches."""
    x, gains = torch.randn(m, K).to(dtype), (0.5 + torch.rand(K)).to(dtype)
    outputs = [problem.expected(normalised(x, gains)) for problem in problems]
    want = functional.silu(outputs[0]) * outputs[1] if gate else torch.cat(outputs, -1)
    residual = (torch.randn_like(want) / 4).to(dtype)
    layers = [problem.layer(machine.backend).to(machine.device) for problem in problems]
    with machine.running(sm_count=2) as run:
        got = Projection(layers, Norm(machine.put(gains), 1e-5), gate)(*machine.put(x, residual))
    exl3.assert_close(got, want + residual, roundings=20 if gate else 6)
    return run and len(run.launches)


@pytest.mark.parametrize(("machine", "m", "launches"), crossed(ONE_OF_EACH, [(1, 4), (15, 6)], keep=[]))
def test_three_layers_of_their_own_widths_and_rates(machine, m, launches):
    problems = [exl3.problem(n, K, bits=bits, bias=True) for n, bits in ((200, 3), (128, 4), (136, 3))]
    assert project(machine, problems, m) in (None, launches)


@pytest.mark.parametrize(
    ("machine", "m", "dtype", "launches"),
    crossed(
        ONE_OF_EACH,
        [(1, torch.bfloat16, 3), (1, torch.float16, 3), (2, torch.float16, 5)],
        keep=[("sm_90a", 1, torch.float16, 3)],
    ),
)
def test_a_gate(machine, m, dtype, launches):
    problems = [exl3.problem(200, K) for _ in range(2)]
    assert project(machine, problems, m, Gate("silu"), dtype) in (None, launches)


@pytest.mark.parametrize(
    ("machine", "m", "launches"), crossed(KERNELS, [(2, 4), (190, 3)], keep=[("sm_90a", 190, 3)])
)
def test_a_lone_layer_of_many_tokens_ends_in_its_product(machine, m, launches):
    assert project(machine, [exl3.problem(256, K, bias=True)], m) in (None, launches)


@pytest.mark.parametrize(("machine", "n", "bias"), crossed(KERNELS, [(128, True), (131, False)], keep=[]))
def test_unlike_layers_take_their_own_launches(machine, n, bias):
    project(machine, [exl3.problem(128, K), exl3.problem(n, K, bias=bias)], 2)


@pytest.mark.parametrize(
    ("machine", "m", "width", "id_type"),
    crossed(
        REFERENCE + SIMULATED + GPU,
        [(1, 200, torch.int64), (5, 200, torch.int32), (3, 100, torch.int64), (70, 128, torch.int32)],
        keep=[("sm_80", 1, 200, torch.int64)],
    ),
)
def test_experts(machine, m, width, id_type):
    """Each has scales of another size, gate and up have their own rates, and some ids name no expert."""
    hidden, count = 136, 3

    def matrix(expert, n, k, bits):
        made = exl3.problem(n, k, bits=bits, bias=expert == 1)
        return made._replace(suh=made.suh * 4**expert, svh=made.svh / 4**expert)

    shapes = [(width, hidden, 3), (width, hidden, 4), (hidden, width, 3)]
    problems = [[matrix(expert, *shape) for expert in range(count)] for shape in shapes]
    layer = Experts(*([each.layer() for each in role] for role in problems), backend=machine.backend)
    x, weights = torch.randn(m, hidden).half(), 0.5 + torch.rand(m, 4)
    ids = torch.randint(-1, count + 1, (m, 4), dtype=id_type)
    ids[0] = torch.tensor([2, -1, 1, count])
    ids[1:, 0] = 0
    with machine.running(sm_count=4):
        got = layer.to(machine.device)(*machine.put(x, ids, weights))
    want = sum(
        down.expected(functional.silu(gate.expected(x)) * up.expected(x))
        * (weights * (ids == e)).sum(1, True)
        for e, (gate, up, down) in enumerate(zip(*problems, strict=True))
    )
    exl3.assert_close(got, want, roundings=20)
