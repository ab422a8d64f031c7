"""A projection gives what its layers give, with the same steps around them, in fewer launches."""

from itertools import product

import pytest
import torch
from torch.nn import functional

from cute_lowbit.formats import registry
from cute_lowbit.layers.fused import Gate, Norm, Projection
from cute_lowbit.ops.rowwise import rowwise
from cute_lowbit.ops.steps import ACTIVATIONS
from tests.support.machines import GPU, ONE_OF_EACH, REFERENCE, SIMULATED, crossed, on

WIDTH, INNER = 256, 160


def layers_of(sample, widths, k, machine=None):
    """With biases. Under activation order they share it, as layers that were quantised on one input do."""
    whole = registry.random_layer(sample, sum(widths), k)
    arguments = {**whole.state_dict(), "bias": torch.randn(sum(widths)) / 4}
    whole = whole._holding(whole._FORMAT.pack(**arguments, **whole._format.keywords()))
    starts = torch.tensor([0, *widths]).cumsum(0).tolist()
    layers = [whole._columns([range(start, start + n)]) for start, n in zip(starts, widths, strict=False)]
    for layer in layers if machine else ():
        layer.to(machine.device).backend = machine.backend
    return layers


def norm_of(k, dtype, device="cpu", offset=0.0):
    return Norm((1 - offset + torch.randn(k) / 4).to(device, dtype), 1e-5, offset)


def gated(activation, gate, up):
    if activation == "swiglu_oai":
        gate, up = gate.clamp(max=7), up.clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)
    functions = {"silu": functional.silu, "relu2": lambda g: g.relu() ** 2}
    return up * functions.get(activation, lambda g: functional.gelu(g, approximate="tanh"))(gate)


def normalised(x, norm):
    return (
        x
        * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        * (norm.weight.double().cpu() + norm.offset)
    )


def dense(layers, x):
    return torch.cat(
        [x @ each.dequantize().double().cpu().T + each._bias.cpu()[: each.out_features] for each in layers],
        -1,
    )


def assert_close(got, want, tolerance):
    assert got.shape == want.shape
    assert (got.cpu().double() - want).abs().max() <= tolerance * want.abs().max()


@on(ONE_OF_EACH)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gate_a_norm_and_a_residual_on_their_own(machine, activation):
    x, residual = (5 * torch.randn(3, 2 * 4104)).half(), torch.randn(3, 4104).half()
    norm = norm_of(4104, torch.float16, machine.device, offset=1.0)
    with machine.running():
        got = rowwise(machine.backend, machine.put(x), Gate(activation), machine.put(residual), *norm)
    assert_close(got, residual + normalised(gated(activation, *x.double().chunk(2, -1)), norm), 2e-3)


_SAMPLED = [
    *(
        ("sm_80", *case)
        for case in (("gptq:act_order", 1), ("bitnet", 1), ("nvfp4", 5), ("gptq:act_order", 40))
    ),
    ("sm_90a", "bitnet", 40),
]


@pytest.mark.parametrize(
    ("machine", "sample", "m"),
    crossed(
        REFERENCE + SIMULATED + GPU,
        product(["gptq:act_order", "gptq3:zeros", "bitnet", "nvfp4", "fp8"], [1, 5, 40, 150]),
        keep=_SAMPLED,
    ),
)
def test_an_mlp_is_right(machine, sample, m):
    dtype, inner = torch.bfloat16 if sample == "bitnet" else torch.float16, 256
    first, second = (
        layers_of(sample, [inner, inner], WIDTH, machine),
        layers_of(sample, [160], inner, machine),
    )
    norm, x, residual = (
        norm_of(WIDTH, dtype, machine.device),
        torch.randn(m, WIDTH).to(dtype),
        torch.randn(m, 160).to(dtype),
    )
    up, down = Projection(first, norm, Gate("silu")), Projection(second)
    up.feed(down)
    with machine.running(sm_count=3):
        got = down(up(machine.put(x)), machine.put(residual))
    hidden = gated("silu", *dense(first, normalised(x.double(), norm)).chunk(2, -1))
    assert_close(got, residual + dense(second, hidden), 4e-2 if sample == "bitnet" else 4e-3)
