"""What the tests of the decode loop's kernels share."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from cute_lowbit.runtime.devices import device_for
from cute_lowbit.runtime.plan import Choice
from tests.support.machines import sampled

on_three_generations = pytest.mark.parametrize(
    "target", sampled([("sm_80",), ("sm_90a",), ("sm_120a",)], lambda target: target == "sm_90a")
)


@contextmanager
def by_kernel(machine, settled=None, **options):
    """If tensors are named as `settled`, the simulator stops a kernel that touches others before its wait."""
    with machine.running(**options) as simulation:
        if simulation and settled is not None and machine.target != "sm_80":
            addresses, execute = {t.data_ptr() for t in settled if torch.is_tensor(t)}, simulation.execute
            simulation.execute = lambda launch: execute(
                replace(launch, unsettled=[t for t in launch.tensors if t.data_ptr() not in addresses])
            )
        yield
    assert simulation is None or simulation.instructions


def run(operation, tile, *given):
    if tile is None:
        return operation("auto", *given)
    return operation.run_as(Choice(device_for(given[0], "auto"), tile=tile), *given)


def assert_near(got, want, roundings):
    """Within that many roundings of the largest value in each row."""
    bound = roundings * torch.finfo(got.dtype).eps / 2 * want.abs().amax(dim=-1, keepdim=True)
    assert got.shape == want.shape
    assert ((got.cpu().double() - want).abs() <= bound).all()


def normalised(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()
