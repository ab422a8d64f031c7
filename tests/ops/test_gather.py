"""The gather of activations moves every bit pattern to its place, whichever kernel does it."""

import pytest
import torch

from cute_lowbit.ops.gather import gather
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice
from tests.support.gptq import assert_as_accurate_as_torch, checkpoint
from tests.support.machines import GPU, ONE_OF_EACH, on

WITH_KERNELS = [machine for machine in ONE_OF_EACH if machine.values[0].target != "cpu"]


def check(machine, m, k, padding, **simulation):
    x = torch.randint(-(2**15), 2**15, (m, k), dtype=torch.int16)
    x_map = (torch.randperm(k + padding) - padding).clamp(min=-1).int()
    with machine.running(**simulation) as run:
        got = gather("auto", *machine.put(x, x_map))
    assert torch.equal(got.cpu(), x[:, x_map] * (x_map >= 0))
    return run and any(opcode.startswith("cp.async") for opcode in run.instructions)


@on(WITH_KERNELS)
@pytest.mark.parametrize("schedule", ["eager", "late"])
@pytest.mark.parametrize(
    ("m", "k", "padding", "staged"),
    [
        (1, 8, 8, False),
        (3, 520, 24, False),
        (1, 8200, 8, True),  # Blocks share a token.
        (15, 4104, 120, True),  # The ring wraps.
        (200, 16, 0, True),
        (2, 17000, 0, True),  # Too wide for one block.
        (1, 40000, 0, False),  # Too long for shared memory.
    ],
)
def test_against_indexing(machine, schedule, m, k, padding, staged):
    assert check(machine, m, k, padding, schedule=schedule, sm_count=2) in (staged, None)


@on(GPU[:1])
@pytest.mark.parametrize("m", [16, 64, 3000])
@pytest.mark.parametrize("k", [4096, 14336, 28672])
def test_real_sizes(machine, m, k):
    check(machine, m, k, 64)


@on(WITH_KERNELS)
@pytest.mark.parametrize(("k", "schedule"), [(200, "eager"), (200, "late"), (5000, "random")])
def test_the_product_gathers_a_single_token_itself(machine, k, schedule):
    made = checkpoint(16, k, act_order=True, bias=True)
    room = torch.randn(2, k).half()
    room[1] = torch.nan
    with machine.running(schedule) as run:
        got = made.layer().to(machine.device)(machine.put(room)[0])
    assert_as_accurate_as_torch(got, room[0], made.weights(torch.float16), made.bias)
    assert run is None or len(run.launches) == 1


def test_a_layers_plans_cover_every_gather():
    plans = (
        checkpoint(16, 256, act_order=True).layer()._packed.plans(Choice(Device("sm_90a", 132)), torch.half)
    )
    gathers = {r for plan in plans for r in plan.recipes if "gather" in r.kernel or "sourced" in r.kernel}
    assert len(gathers) == 4
