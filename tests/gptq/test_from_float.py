"""`from_float` gives each weight the nearest point of a grid that just spans its group."""

import random

import numpy as np
import pytest
import torch

from cute_lowbit import GPTQLinear
from cute_lowbit.formats.gptq import rounding
from tests.support.compare import assert_same_bits
from tests.support.gptq import assert_as_accurate_as_torch

pytestmark = pytest.mark.filterwarnings("error")


def fields(words, bits):
    """The fields of each row's bit string."""
    string = np.unpackbits(words.contiguous().numpy().view(np.uint8), axis=1, bitorder="little")
    string = string[:, : string.shape[1] // bits * bits].reshape(len(string), -1, bits)
    return torch.from_numpy(string @ 2 ** np.arange(bits))


@pytest.mark.parametrize("seed", range(32))
def test_each_weight_takes_the_nearest_step_of_the_tightest_grid(seed, monkeypatch):
    monkeypatch.setattr(rounding, "_BAND", 1000)
    choose = random.Random(seed)
    n, k, bits = choose.randint(1, 40), 32 * choose.randint(1, 9), choose.choice([2, 3, 4, 8])
    size, sym = choose.choice([-1, 5, 32, 128, 1000]), choose.random() < 0.5
    dtype = choose.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    weight = (torch.randn(n, k) + 3 * torch.randn(n, 1)).to(dtype)
    state = GPTQLinear.from_float(weight, bits=bits, group_size=size, sym=sym).state_dict()
    codes, zeros = fields(state["qweight"].T, bits), fields(state["qzeros"], bits)[:, :n]
    assert state["scales"].dtype == (torch.bfloat16 if dtype == torch.bfloat16 else torch.float16)

    size, slack = k if size == -1 else size, 1 + 1e-4
    groups = zip(weight.double().split(size, 1), codes.split(size, 1), zeros, state["scales"], strict=True)
    for values, q, zero, scale in groups:
        low, high = values.amin(1).clamp(max=0), values.amax(1).clamp(min=0)
        step = (2 * torch.maximum(-low, high) if sym else high - low) / (2**bits - 1)
        assert (step <= scale.double() * slack).all()
        assert (scale.nextafter(0 * scale).double() <= step * slack).all()
        assert ((q - zero[:, None] - values / scale.double()[:, None]).abs() <= slack / 2).all()
        assert not sym or (zero == 2 ** (bits - 1)).all()


@pytest.mark.parametrize("zero", [0, 7, 9, 15])
def test_weights_on_a_grid_come_back_exactly_whatever_the_zero_points_look_like(zero):
    weight = ((torch.arange(8 * 128).view(8, 128) % 16 - zero) / 4).half()
    assert_same_bits(GPTQLinear.from_float(weight).dequantize(), weight)


@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize(
    ("dtype", "peak"),
    [(torch.float16, 65504), (torch.bfloat16, 3.38e38), (torch.float32, 1e6), (torch.float32, 1e-12)],
    ids=str,
)
def test_extreme_weights_and_groups_of_zeros(dtype, peak, sym):
    weight = (torch.linspace(-1, 1, 256).view(2, 128).repeat(1, 2) * peak).to(dtype)
    weight[0, 128:] = 0
    got = GPTQLinear.from_float(weight, sym=sym).dequantize().double()
    assert (got - weight).abs().max() <= peak / 12
    assert not got[0, 128:].any()


def test_a_linear_layer_of_torch_and_the_state_dict():
    dense, x = torch.nn.Linear(256, 20), torch.randn(3, 256).half()
    before = dense.weight.clone()
    with torch.autocast("cpu"):
        layer = GPTQLinear.from_float(dense.weight, dense.bias)
    assert_same_bits(dense.weight, before)
    assert_as_accurate_as_torch(layer(x), x, layer.dequantize().T, dense.bias)
    twin = GPTQLinear(**layer.state_dict(), config={"bits": 4, "group_size": 128, "format": "gptq_v2"})
    assert_same_bits(twin(x), layer(x))


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        (torch.ones(4, 40), {"bits": 3}, ValueError, r"shape \[4, 40\].*multiple of 32"),
        (torch.ones(0, 32), {}, ValueError, r"weight has shape \[0, 32\]"),
        (torch.ones(32), {}, ValueError, "wanted 2 dimensions"),
        (torch.ones(4, 32).int(), {}, TypeError, "weight has dtype int32"),
        (torch.ones(4, 32) / 0, {}, ValueError, "weight holds inf"),
        (torch.ones(4, 32, device="meta"), {}, ValueError, "weight is on the meta device"),
        (torch.ones(4, 32), {"bits": 5}, ValueError, "bits 5; wanted 2, 3, 4 or 8"),
        (torch.ones(4, 32), {"group_size": 0}, ValueError, "group_size is 0"),
        (torch.ones(4, 32), {"bias": torch.ones(3)}, ValueError, r"bias has shape \[3\]"),
    ],
)
def test_bad_arguments(weight, options, error, message):
    with pytest.raises(error, match=message):
        GPTQLinear.from_float(weight, **options)
