"""Rounding weights and activations to 4 bits, against a search for the nearest code."""

import pytest
import torch

from cute_lowbit import FP4Linear
from cute_lowbit.formats.fp4 import activations
from cute_lowbit.runtime.operation import operation
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, on
from tests.support.small_floats import BLOCK, E4M3, HALVES, SIZES, fp4, fp4_values

both_formats = pytest.mark.parametrize("name", BLOCK)
TIES = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])


def nearest(values):
    """The even codes come first, and so win ties."""
    sizes = torch.cat([SIZES[::2], SIZES[1::2]])
    return sizes[(values.abs()[..., None] - sizes).abs().argmin(-1)].copysign(values)


def rounded(x, name, unit):
    """In float64, in multiples of `unit`."""
    blocks = x.double().unflatten(-1, (-1, BLOCK[name]))
    largest = blocks.abs().amax(-1, keepdim=True)
    if name == "mxfp4":
        scales = 2 ** ((largest / 7).log2().floor() + 1).clamp(min=-127)
    else:
        scales = (largest / 6 / unit).clamp(max=448).to(E4M3).double()
    return (nearest((blocks / (scales * unit)).nan_to_num()) * scales).copysign(blocks).flatten(-2)


def varied(rows, k):
    """Rows of many sizes, one of ties, one at MXFP4's change of scale, and one of zeros."""
    x = torch.randn(rows, k) * 2 ** torch.linspace(-6, 3, rows)[:, None]
    x[0], x[1, ::8], x[2] = torch.cat([TIES, -TIES]).repeat(k // 16), 7, 0
    return x


@both_formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_from_float_takes_the_nearest_codes(name, dtype):
    weight, bias = varied(40, 96).to(dtype), torch.randn(40)
    weight[3, 0] = -42  # So that the global scale is 2^-6, and the ties stay ties.
    state = FP4Linear.from_float(weight, bias, format=name).state_dict()
    unit = state["global_scale"].item() if name == "nvfp4" else 1
    assert unit == (42 / 2688 if name == "nvfp4" else 1)
    assert fp4_values(state["codes"], state["scales"]).equal(rounded(weight, name, unit))
    assert state["bias"].equal(bias)


@both_formats
@pytest.mark.parametrize("size", [0, 1e-42, 1e-30, 3e38])
def test_from_float_at_the_ends_of_the_range(name, size):
    weight = torch.linspace(-1, 1, 128).view(2, 64) * size
    error = (FP4Linear.from_float(weight, format=name).dequantize().double() - weight).abs().max()
    assert error <= max(size / 4, 1e-38)


@pytest.mark.parametrize(
    ("weight", "name", "message"),
    [
        (torch.ones(4, 48), "mxfp4", "multiple of 32"),
        (torch.ones(4, 32), "fp4", "format is 'fp4'"),
        (torch.full((4, 32), torch.inf), "nvfp4", "weight holds inf"),
        (torch.ones(32), "nvfp4", "2 dimensions"),
        (torch.ones(4, 32).int(), "nvfp4", "dtype int32"),
    ],
)
def test_from_float_refuses_by_name(weight, name, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FP4Linear.from_float(weight, format=name)


@on(ONE_OF_EACH)
@both_formats
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_activations_take_the_nearest_codes(machine, name, dtype):
    """Some NVFP4 scales are subnormal, some are 0, and some saturate."""
    x = varied(70, 96).to(dtype)
    x[3] *= 2**-12
    x[4] *= 2**-4 * torch.finfo(dtype).tiny
    want = rounded(x, name, 2**-8 if name == "nvfp4" else 1).to(dtype)
    x[5, 3], x[6, 40] = torch.nan, -torch.inf
    want[5, : BLOCK[name]], want[6, 32 : 32 + BLOCK[name]] = torch.nan, torch.nan
    unit = machine.put(torch.full((1,), 2**-8)) if name == "nvfp4" else None
    with machine.running():
        assert_same_bits(operation()(activations.plan)(machine.backend, machine.put(x), unit), want)


@on(ONE_OF_EACH)
@both_formats
def test_the_modes_of_activations(machine, name):
    case, x = fp4(name, 136, 288), torch.randn(1, 288).bfloat16()
    unit = {"input_scale": torch.tensor(0.0013)} if name == "nvfp4" else {}

    def run(mode):
        with machine.running():
            return (
                case.layer(machine.backend, activations=mode, **unit).to(machine.device)(machine.put(x)).cpu()
            )

    scale = unit["input_scale"].item() if unit else 1
    want = rounded(x, name, scale) * scale @ case.dense.T + case.arguments["bias"]
    torch.testing.assert_close(run("fp4").double(), want, rtol=2**-8, atol=1e-5)
    case.check(run("exact"), x)
    assert run("auto").equal(run("exact"))
