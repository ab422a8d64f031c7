"""The kernel that expands weights, and the gradients that rest on it."""

import itertools

import pytest
import torch

from cute_lowbit import BitLinear, pack_int2, simulate
from cute_lowbit.formats import registry
from cute_lowbit.gemm import expand
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice, buffer
from cute_lowbit.runtime.targets import TARGETS
from tests.support import gptq, qtip, sass, small_floats
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, Machine, on, sampled

FP16, BF16 = HALVES = (torch.float16, torch.bfloat16)
WITH_KERNELS = ONE_OF_EACH[1:]
N, K = 136, 288
"""Two patches down and three across, the last ones short."""


def gradient(machine, layer, upstream):
    """One SM, so that its blocks come back for a second patch."""
    x = upstream.new_zeros((len(upstream), layer.in_features), device=machine.device, requires_grad=True)
    backend, layer.backend = layer.backend, "torch"
    y = layer.to(machine.device)(x)
    y.grad_fn.backend = layer.backend = (
        backend  # The forward pass has its own tests, and is slow to simulate.
    )
    with machine.running(sm_count=1) as simulation:
        y.backward(machine.put(upstream))
    assert simulation is None or sum("Expand" in launch.kernel for launch in simulation.launches) == 1
    return x.grad.cpu()


def assert_expands_to(machine, layer, want):
    """One-hot gradients give the weights back. A sum has no -0."""
    assert_same_bits(gradient(machine, layer, torch.eye(len(want), dtype=want.dtype)) + 0, want + 0)


@on(WITH_KERNELS)
@pytest.mark.parametrize(
    ("bits", "group", "act_order", "dtype"),
    sampled(
        itertools.product((2, 3, 4, 8), (16, 40, 128), (False, True), HALVES),
        lambda *case: case in [(4, 128, False, BF16), (3, 40, True, FP16)],
    ),
)
def test_integers(machine, bits, group, act_order, dtype):
    """Groups of 40 are padded, so their map has gaps."""
    made = gptq.checkpoint(160, K, group, bits=bits, act_order=act_order, bias=True)
    assert_expands_to(machine, made.layer(), made.weights(dtype).T)


@pytest.mark.parametrize(
    ("target", "kind", "dtype"),
    sampled(
        itertools.product(("sm_80", "sm_90a", "sm_100a", "sm_120a"), small_floats.KINDS, HALVES),
        lambda *case: case in [("sm_80", "nvfp4", FP16), ("sm_100a", "mxfp4", BF16), ("sm_90a", "row", BF16)],
    ),
)
def test_small_floats_lose_their_gain_and_meet_their_scales(target, kind, dtype):
    case = small_floats.made(kind, N, K)
    assert_expands_to(Machine(target, "auto"), case.layer(), case.dense.float().to(dtype))


@on(WITH_KERNELS)
def test_rounded_activations_are_passed_straight_through(machine):
    case = small_floats.made("nvfp4", N, K)
    layer = case.layer(activations="fp4", input_scale=torch.tensor(0.01))
    assert_expands_to(machine, layer, case.dense.float().to(BF16))


@on(WITH_KERNELS)
@pytest.mark.parametrize(("k", "dtype", "segments"), [(384, BF16, [100, 20, 24]), (K, FP16, None)])
def test_bitnet_in_both_layouts(machine, k, dtype, segments):
    w, ws = torch.randint(-2, 2, (144, k), dtype=torch.int8), torch.rand(3 if segments else 144).to(dtype)
    each = ws.repeat_interleave(torch.tensor(segments or 1))
    assert_expands_to(machine, BitLinear(pack_int2(w), ws, segments=segments), w * each[:, None])


@on(WITH_KERNELS)
@pytest.mark.parametrize(
    ("mode", "rcp"),
    sampled(
        [("quantlut_sym", 1), ("quantlut_sym", 2), ("3inst", 0), ("quantlut", 0)],
        lambda mode, rcp: rcp == 1 or mode == "3inst",
    ),
)
def test_qtip_transposes_its_transforms(machine, mode, rcp):
    """Neither width's matrix is symmetric."""
    made, upstream = qtip.problem(320, 192, qtip.config(mode), rcp=rcp, tp_rank=2), torch.randn(3, 320).half()
    error = gradient(machine, made.layer(), upstream) - (want := upstream.double() @ made.dense())
    assert error.abs().max() <= 2 * torch.finfo(FP16).eps * want.abs().max()


_FIRSTS = [layer._FORMAT.SAMPLES[0] for layer in registry.LAYERS]


@on(WITH_KERNELS)
@pytest.mark.parametrize(
    ("sample", "dtype"),
    sampled(itertools.product(registry.samples(), HALVES), lambda s, dtype: s in _FIRSTS and dtype == BF16),
)
def test_every_registered_format_has_its_dense_twins_gradient(machine, sample, dtype):
    """Gradients are small, which fp16 must not suffer from more than it does in a dense layer."""
    layer, upstream = registry.random_layer(sample, 384, 256), (torch.randn(5, 384) / 2**12).to(dtype)
    dense = layer.dequantize()
    exact = upstream.double() @ dense.double()
    ours, theirs = gradient(machine, layer, upstream), upstream @ dense.to(dtype)
    # Two transforms double the count of roundings, and so take the error to sqrt(2) times the twin's.
    assert (ours - exact).norm() <= 1.6 * (theirs - exact).norm()


def recipe_of(sample, target, dtype):
    described, tensors = registry.random_layer(sample, 256, 256)._packed
    buffers = {name: None if held is None else held.to("meta") for name, held in tensors.items()}
    plan = described.backward(Choice(Device(target, 1)), buffer(1, 256, dtype=dtype), buffers)
    return next(recipe for recipe in plan.recipes if recipe.kernel.endswith("Expand"))


@pytest.mark.parametrize(
    ("sample", "target"),
    sampled(
        itertools.product([*_FIRSTS, "gptq8:zeros", "fp8:block"], ("sm_80", "sm_90a", "sm_100a", "sm_120a")),
        lambda *case: case == ("gptq", "sm_90a"),
    ),
)
def test_it_spills_nothing_and_stores_16_bytes_at_a_time(sample, target):
    recipe = recipe_of(sample, target, BF16)
    assert sass.registers_and_spills(recipe, target)[1] == 0
    stores = [line for line in sass.listing(recipe, target).splitlines() if " STG" in line]
    assert stores and all(".128" in line for line in stores)


@pytest.mark.parametrize("sample", registry.samples())
def test_it_fits_every_gpu(sample):
    for target in TARGETS:
        encoding, *_, tiles = recipe_of(sample, target, FP16).arguments
        assert expand.regions(encoding, tiles).total <= Device(target, 1).shared_bytes


def test_the_reference_and_fp32_launch_nothing():
    for backend, dtype in (("torch", BF16), ("auto", torch.float32)):
        layer, x = registry.random_layer("bitnet", 16, 128, backend=backend), torch.ones(2, 128, dtype=dtype)
        y = layer(x.requires_grad_())
        with simulate("sm_90a") as simulation:
            y.sum().backward()
        assert not simulation.launches
        torch.testing.assert_close(x.grad[0], layer.dequantize().to(dtype).sum(0))
