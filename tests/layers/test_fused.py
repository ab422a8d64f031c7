"""A projection gives what its layers give, with the same steps around them, in fewer launches."""

import copy
import pickle
from itertools import product

import pytest
import torch
from torch.nn import functional

from cute_lowbit import simulate
from cute_lowbit.formats import registry
from cute_lowbit.gemm.wgmma.config import WgmmaTile
from cute_lowbit.layers.fused import Projection
from cute_lowbit.ops.rowwise import rowwise
from cute_lowbit.ops.steps import ACTIVATIONS, Gate, Norm
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice
from tests.support import sass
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


@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize("sample", ["gptq:act_order", "bitnet"])
def test_fusing_changes_no_bit_and_saves_the_launches(sample, m):
    layers, x = layers_of(sample, [128, 128], 1024), torch.randn(m, 1024).bfloat16()
    norm, gate, residual = norm_of(1024, x.dtype), Gate("relu2"), torch.randn(m, 128).bfloat16()
    with simulate("sm_90a") as run:
        got = Projection(layers, norm, gate)(x, residual)
        assert len(run.launches) == (1 if m == 1 else 2)
        normed = rowwise("auto", x, None, None, *norm)
        apart = rowwise("auto", Projection(layers)(normed), gate, residual, None, 0.0, 0.0)
    assert torch.equal(got, apart)


@pytest.mark.parametrize("sample", ["gptq:zeros", "bitnet", "nvfp4", "fp8:block"])
def test_joined_layers_stay_whole_and_hold_one_copy(sample):
    layers, x = layers_of(sample, [256, 128, 128], WIDTH), torch.randn(2, WIDTH).bfloat16()
    before, states = [layer(x) for layer in layers], [layer.state_dict() for layer in layers]
    Projection(layers)
    addresses = [layer._weights.data_ptr() for layer in layers]
    assert len({layer._weights.untyped_storage().data_ptr() for layer in layers}) == 1
    Projection(layers)
    assert [layer._weights.data_ptr() for layer in layers] == addresses, "joining again moved them"
    for twins in (layers, pickle.loads(pickle.dumps(layers)), copy.deepcopy(layers)):
        assert all(torch.equal(twin(x), want) for twin, want in zip(twins, before, strict=True))
    layers[1].load_state_dict(states[2])
    assert torch.equal(Projection(layers)(x), torch.cat([before[0], before[2], before[2]], -1))


def test_layers_that_cannot_be_one_matrix_are_multiplied_apart():
    orders = [registry.random_layer("gptq:act_order", INNER, WIDTH) for _ in range(2)]
    x, norm = torch.randn(2, WIDTH).half(), norm_of(WIDTH, torch.float16)
    for layers in (orders, [orders[0], torch.nn.Linear(WIDTH, INNER, bias=False).half()]):
        weights = torch.cat([layer.weight.detach().double() for layer in layers])
        with simulate("sm_80"), torch.no_grad():
            got = Projection(layers, norm, Gate("silu"))(x)
        assert_close(got, gated("silu", *(normalised(x.double(), norm) @ weights.T).chunk(2, -1)), 4e-3)


def block_of(sample, hidden, inner, keys):
    """A transformer block's projections, and whether each adds the residual."""
    dtype = torch.bfloat16 if sample == "bitnet" else torch.float16

    def projection(n, k, is_normed, gate=None):
        return Projection(
            [registry.random_layer(sample, n, k)], norm_of(k, dtype) if is_normed else None, gate
        )

    up, down = (
        projection(2 * inner, hidden, True, Gate("silu")),
        projection(hidden, inner, sample == "bitnet"),
    )
    up.feed(down)
    output = projection(hidden, hidden, sample == "bitnet")
    output.take_order()
    return dtype, [
        (projection(hidden + 2 * keys, hidden, True), False),
        (output, True),
        (up, False),
        (down, True),
    ]


# Bytes, all outside the loop of MMAs. To avoid them would cost a pass over its outputs.
KNOWN_SPILLS = {WgmmaTile(192, 1, 3, 1, 6, 1): 48}


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_120a"])
@pytest.mark.parametrize("model", [("bitnet", 2560, 6912, 640), ("gptq:act_order", 4096, 14336, 1024)])
def test_no_fused_kernel_spills(target, model):
    dtype, block = block_of(*model)
    plans = [plan for each, adds in block for plan in each.plans(Choice(Device(target, 132)), dtype, adds)]
    recipes = dict.fromkeys(recipe for plan in plans for recipe in plan.recipes)
    spills = {
        each.arguments[1]: size for each in recipes if (size := sass.registers_and_spills(each, target)[1])
    }
    known = KNOWN_SPILLS if target == "sm_90a" else {}
    assert {tile: size for tile, size in spills.items() if size > known.get(tile, 0)} == {}
