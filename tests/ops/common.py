"""What the tests of the decode loop's kernels share."""

from contextlib import contextmanager

import torch


@contextmanager
def by_kernel(machine, **options):
    with machine.running(**options) as simulation:
        yield
    assert simulation is None or simulation.instructions


def assert_near(got, want, roundings):
    """Within that many roundings of the largest value in each row."""
    bound = roundings * torch.finfo(got.dtype).eps / 2 * want.abs().amax(dim=-1, keepdim=True)
    assert got.shape == want.shape
    assert ((got.cpu().double() - want).abs() <= bound).all()


def normalised(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()
