"""The fused product decodes every weight exactly, and sums as well as PyTorch does."""

import itertools
import random

import numpy as np
import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.runtime.devices import Unavailable
from tests.support.compare import assert_same_bits
from tests.support.gptq import assert_as_accurate_as_torch, checkpoint
from tests.support.machines import EVERYWHERE, GPU, ONE_OF_EACH, in_turn, on, sampled

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
everywhere = on(EVERYWHERE)
# All mainloops share the decoder, so one simulated target will do for its rarer forms.
decoders = on(ONE_OF_EACH + GPU[1:])
DECODERS_OF_OTHER_WIDTHS = [
    (2, 16, False, BF16, BF16),
    (2, 64, True, BF16, FP16),
    (2, -1, True, FP16, FP16),
    (3, 16, False, FP16, FP16),
    (3, 32, True, BF16, BF16),
    (3, 64, False, FP16, FP32),
    (8, -1, True, BF16, FP16),
]


def multiply(machine, made, x, **simulation):
    layer = made.layer(machine.backend).to(machine.device)
    with machine.running(**simulation):
        return layer(machine.put(x)).cpu()


def check(machine, made, m, dtype=FP16, **simulation):
    x = torch.randn(m, len(made.codes)).to(dtype)
    assert_as_accurate_as_torch(multiply(machine, made, x, **simulation), x, made.weights(dtype), made.bias)


def check_one_hot(machine, made, dtype, batch=128):
    """A sum starts at +0, so that is what a weight of -0 gives. Small batches compile sooner."""
    batches = torch.eye(len(made.codes), dtype=dtype).split(batch)
    got = torch.cat([multiply(machine, made, x) for x in batches])
    assert_same_bits(got, made.weights(dtype) + 0.0)


def with_wild_scales(made, dtype):
    """Both signs, and every size from fp16's subnormals to where a weight would overflow it."""
    exponents = torch.randint(-26, 16 - made.config["bits"], made.scales.shape)
    return made._replace(scales=((2 * torch.rand(exponents.shape) - 1) * 2.0**exponents).to(dtype))


@in_turn(EVERYWHERE, "dtype, group_size", [(FP16, 128), (FP16, 16), (BF16, 16)])
def test_one_hot_tokens_return_the_weights(machine, dtype, group_size):
    check_one_hot(machine, with_wild_scales(checkpoint(32, 128, group_size), FP16), dtype)


@decoders
@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "group_size", "sym"),
    [(FP16, FP16, 128, True), (FP16, BF16, 64, True), (BF16, BF16, 32, True), (BF16, FP32, 16, False)],
    ids=str,
)
def test_every_type_of_scale_rounds_once(machine, dtype, scale_dtype, group_size, sym):
    check_one_hot(machine, with_wild_scales(checkpoint(16, 128, group_size, sym=sym), scale_dtype), dtype, 16)


@decoders
@pytest.mark.parametrize(("dtype", "scale_dtype"), [(FP16, BF16), (BF16, FP16), (FP16, FP32)], ids=str)
def test_scales_that_both_types_hold(machine, dtype, scale_dtype):
    made = checkpoint(16, 128, dtype=BF16)
    check_one_hot(machine, made._replace(scales=made.scales.to(scale_dtype)), dtype, 16)


@everywhere
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_every_code_against_every_zero_point(machine, dtype):
    made = checkpoint(32, 128, 16)
    k, n = np.indices(made.codes.shape)
    check_one_hot(machine, made._replace(codes=(k + n) % 16, zeros=(k + n)[:8] * 15 % 16), dtype)


@in_turn(
    EVERYWHERE, "bits, sym, dtype", [(2, False, FP16), (3, True, FP16), (3, False, BF16), (8, False, FP16)]
)
def test_other_widths(machine, bits, sym, dtype):
    made = checkpoint(32, 256, bits=bits, sym=sym, act_order=True, version=1)
    check_one_hot(machine, with_wild_scales(made, FP16), dtype)


@decoders
@pytest.mark.parametrize(
    ("bits", "group_size", "sym", "dtype", "scale_dtype"),
    sampled(
        itertools.product([2, 3, 8], [16, 32, 64, -1], [False, True], [FP16, BF16], [FP16, BF16, FP32]),
        lambda *case: case in DECODERS_OF_OTHER_WIDTHS,
    ),
    ids=str,
)
def test_every_decoder_of_the_other_widths(machine, bits, group_size, sym, dtype, scale_dtype):
    made = checkpoint(32, 128, group_size, bits=bits, sym=sym)
    check_one_hot(machine, with_wild_scales(made, scale_dtype), dtype, 16)


@in_turn(EVERYWHERE, "bits, m", [(2, 1), (3, 1), (3, 40)])
def test_narrow_codes_in_ragged_groups_and_rings_that_wrap(machine, bits, m):
    made = checkpoint(32, 1184, 48, bits=bits, act_order=True, bias=True)
    check(machine, made, m, sm_count=2)


@everywhere
@pytest.mark.parametrize("m", [1, 2, 7, 9, 16, 17, 33, 65, 300])
def test_each_side_of_every_kernel_switch(machine, m):
    check(machine, checkpoint(40, 256, bias=True, act_order=m % 2 == 1), m)


@everywhere
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(("n", "k", "size"), [(8, 8, -1), (8, 16, 128), (24, 576, 128), (8, 384, 256)])
def test_awkward_shapes(machine, n, k, size, act_order):
    check(machine, checkpoint(n, k, size, act_order=act_order), 3)


@decoders
@pytest.mark.parametrize(("n", "k", "act_order"), [(1000, 48, False), (16, 7392, True), (16, 10944, False)])
def test_awkward_shapes_of_published_models(machine, n, k, act_order):
    check(machine, checkpoint(n, k, act_order=act_order), 3, sm_count=2)


@everywhere
@pytest.mark.parametrize("seed", range(3))
def test_random_groups_of_any_size(machine, seed):
    choose = random.Random(seed)
    n, k = 8 * choose.randint(1, 9), 8 * choose.randint(10, 40)
    check(machine, checkpoint(n, k, choose.randint(1, 15), act_order=seed > 0), choose.choice([1, 5, 70]))


@everywhere
@pytest.mark.parametrize("schedule", ["eager", "late"])
def test_a_ring_that_wraps_under_the_extreme_schedules(machine, schedule):
    check(machine, checkpoint(40, 1152, act_order=True, bias=True), 20, schedule=schedule, sm_count=2)


@everywhere
def test_row_shards_with_uneven_and_missing_groups_add_up_to_the_whole(machine):
    whole = checkpoint(16, 256, 16, act_order=True)
    x = torch.randn(3, 256).half()
    check_one_hot(machine, whole.inputs(slice(8, 56)), FP16)
    total = 0
    for inputs in (slice(0, 8), slice(8, 56), slice(56, 256)):
        total += multiply(machine, whole.inputs(inputs), x[:, inputs]).double()
    assert (total - whole.answer(x)).abs().max() <= 3 * 2**-11 * whole.answer(x).abs().max()


@everywhere
def test_sums_that_would_overflow_fp16_before_scaling_or_midway(machine):
    made = checkpoint(16, 256)
    made.codes[:], made.zeros[:] = 15, 8
    x = torch.full((2, 256), 60000.0, dtype=FP16)
    small = made._replace(scales=torch.full_like(made.scales, 2**-20))
    assert_same_bits(multiply(machine, small, x), small.answer(x).half())
    x[:, 128:], x[:, 127], x[:, -1] = -60000, 64, 0
    ones = made._replace(scales=torch.ones_like(made.scales))
    assert_same_bits(multiply(machine, ones, x), torch.full((2, 16), 7 * 64, dtype=FP16))


@everywhere
@pytest.mark.parametrize("act_order", [False, True])
def test_the_padding_of_a_ragged_k_reads_no_other_token(machine, act_order):
    made = checkpoint(16, 136, act_order=act_order)
    room = machine.put(torch.randn(4, 136).half())
    room[1, 0] = room[3] = torch.nan
    got, x = multiply(machine, made, room[:3]), room.cpu()
    assert got[1].isnan().all()
    assert_as_accurate_as_torch(got[::2], x[::2], made.weights(FP16))


@on(ONE_OF_EACH)
@pytest.mark.parametrize("bias_dtype", [BF16, FP32, torch.float64], ids=str)
def test_a_bias_of_any_dtype_is_added_before_the_one_rounding(machine, bias_dtype):
    made = checkpoint(16, 128)._replace(bias=torch.randn(16).to(bias_dtype))
    got = multiply(machine, made, torch.eye(128, dtype=FP16)[:3])
    assert_same_bits(got, (made.weights(FP16)[:3].float() + made.bias.float()).half())


@on(ONE_OF_EACH)
@pytest.mark.parametrize(("m", "n"), [(1, 16), (1, 24), (3, 16)])
def test_repeated_calls_follow_new_inputs_and_new_weights(machine, m, n):
    layer = checkpoint(n, 256).layer().to(machine.device)
    with machine.running():
        for act_order in (True, False):
            made = checkpoint(n, 256, act_order=act_order)
            layer.load_state_dict(made.layer().state_dict())
            for x in torch.randn(4, m, 256).half():
                assert_as_accurate_as_torch(layer(machine.put(x)), x, made.weights(FP16))


@on(EVERYWHERE)
@pytest.mark.parametrize(("m", "n", "k"), [(40, 144, 1408), (70, 16, 128)])
def test_units_wider_than_a_tma_box(machine, m, n, k):
    made, x = checkpoint(n, k, bits=8), torch.randn(m, k).half()
    with machine.running(sm_count=1):
        y = made.layer(machine.backend).to(machine.device)(machine.put(x))
    assert_as_accurate_as_torch(y, x, made.weights(FP16))


def test_what_the_kernels_cannot_do_is_refused_by_name_and_announced_by_auto():
    made, x = checkpoint(16, 128), torch.randn(2, 128)
    with simulate("sm_90a") as run:
        with pytest.raises(Unavailable, match="x is float32"):
            made.layer("mma")(x)
        with pytest.warns(RuntimeWarning, match="slower 'torch' backend.*x is float32"):
            torch.testing.assert_close(made.layer()(x), made.answer(x).float())
        with pytest.raises(Unavailable, match="only BitNet"):
            checkpoint(16, 128, 32, act_order=True).layer("wmma")(x.half())
    assert not run.launches


@on(GPU)
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(
    ("n", "k", "bits"), [(2304, 4096, 4), (200, 10944, 4), (2304, 4096, 2), (2304, 4096, 3)]
)
def test_real_sizes_repeat_bit_for_bit(machine, back_to_back, n, k, bits, dtype):
    made = checkpoint(n, k, bits=bits, act_order=True, bias=True)
    layer = made.layer(machine.backend).to(machine.device)
    weights, bias = machine.put(made.weights(dtype), made.bias)
    for m in (1, 16, 48, 200, 1500):
        inputs = torch.randn(2, m, k, device=machine.device).to(dtype)
        results = torch.stack([layer(inputs[turn % 2]) for turn in range(40)]).unflatten(0, (-1, 2))
        assert (results == results[0]).all()
        assert_as_accurate_as_torch(results[0], inputs, weights, bias)


@on(GPU[:1])
@pytest.mark.parametrize(("n", "k"), [(16, 4096), (4096, 256)])
def test_more_than_two_to_the_31_inputs_or_outputs(machine, n, k):
    made, m = checkpoint(n, k, act_order=True), 2**19 + 3
    x = torch.randn(m, k, dtype=FP16, device=machine.device)
    got = made.layer().to(machine.device)(x)
    for rows in (slice(0, 64), slice(-64, None)):
        assert_as_accurate_as_torch(got[rows], x[rows], made.weights(FP16))
