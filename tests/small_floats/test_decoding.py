"""Every code with every scale, and products of ragged shapes, on each way of decoding."""

import itertools

import pytest
import torch

from cute_lowbit import FP4Linear, FP8Linear, simulate
from tests.support import small_floats
from tests.support.machines import EVERYWHERE, Machine
from tests.support.small_floats import E4M3, HALVES, KINDS, assert_decodes_to, fp4_values, made, random_bytes

# sm_89 converts only E4M3 to fp16, and sm_120a converts everything for `mma`.
MORE_TARGETS = [pytest.param(Machine(target, "mma"), id=f"{target}-mma") for target in ("sm_89", "sm_120a")]


def everywhere(*by_default):
    """Both dtypes on every machine. Simulated ones are for `-m exhaustive`, bar these."""
    cases = []
    for case, dtype in itertools.product(EVERYWHERE + MORE_TARGETS, HALVES):
        [machine], name = case.values, str(dtype).removeprefix("torch.")
        is_quick = machine.target in ("cpu", "cuda") or f"{machine.target} {name}" in by_default
        marks = [*case.marks, *[pytest.mark.exhaustive] * (not is_quick)]
        cases.append(pytest.param(machine, dtype, id=f"{case.id}-{name}", marks=marks))
    return pytest.mark.parametrize(("machine", "dtype"), cases)


def every_pair(scales, block):
    """256 x 128 weights, where each scale meets every code, in random places."""
    scales = scales[torch.randperm(256 * 128 // block) % len(scales)].view(256, -1)
    fields = torch.rand(scales.numel(), block).argsort().remainder(16).byte().view(len(scales), -1)
    return fields[:, ::2] + 16 * fields[:, 1::2], scales


@everywhere("sm_80 float16", "sm_90a bfloat16", "sm_100a bfloat16")
def test_every_nvfp4_code_and_scale_is_exact(machine, dtype):
    codes, scales = every_pair(torch.arange(127).byte(), 16)
    want = fp4_values(codes, scales.view(E4M3))
    assert want.to(dtype).double().equal(want)
    layer = FP4Linear(codes, scales.view(E4M3), torch.ones(1), backend=machine.backend)
    assert_decodes_to(machine, layer, want.to(dtype))


@everywhere("sm_90a bfloat16", "sm_100a float16")
@pytest.mark.parametrize("large", [False, True])
def test_every_mxfp4_code_and_scale_rounds_as_a_cast_does(machine, dtype, large):
    """Up to the largest scale at which the dtype holds a 6."""
    most = {torch.float16: 140, torch.bfloat16: 252}[dtype] if large else 128
    codes, scales = every_pair(torch.arange(most + 1).byte(), 32)
    layer = FP4Linear(codes, scales, backend=machine.backend)
    assert_decodes_to(machine, layer, fp4_values(codes, scales).to(dtype))


@everywhere("sm_90a bfloat16")
@pytest.mark.parametrize("by_block", [False, True])
def test_every_fp8_weight_is_exact_until_it_meets_its_scale(machine, dtype, by_block):
    codes = torch.randperm(256 * 72).remainder(256).byte().view(144, 128)
    weight = codes.where(codes % 128 != 127, 0).view(E4M3)
    scale = torch.rand(2 if by_block else 144, 1)
    each = scale.repeat_interleave(128, 0)[:144] if by_block else scale
    layer = FP8Linear(weight, scale, backend=machine.backend)
    assert_decodes_to(machine, layer, (weight.float() * each).to(dtype))


@everywhere()
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 136, 288), (9, 8, 32), (70, 200, 736)])
def test_ragged_products(machine, dtype, kind, m, n, k):
    case, x = made(kind, n, k), torch.randn(m, k).to(dtype)
    with machine.running():
        case.check(case.layer(machine.backend).to(machine.device)(machine.put(x)), x)


@pytest.mark.parametrize("kind", ["tensor", "block"])
def test_fp8_takes_any_k(kind):
    case, x = made(kind, 136, 285), torch.randn(1, 285).bfloat16()
    with simulate("sm_80"):
        case.check(case.layer("mma")(x), x)


@everywhere("sm_80 float16")
def test_sums_beyond_fp16_meet_the_global_scale_in_fp32(machine, dtype):
    codes, scales = torch.full((256, 64), 0x77).byte(), torch.full((256, 8), 448).to(E4M3)
    layer = FP4Linear(codes, scales, torch.full((1,), 2.0**-20), backend=machine.backend)
    with machine.running():
        got = layer.to(machine.device)(machine.put(torch.full((128, 128), 1024, dtype=dtype)))
    assert got.eq(6 * 448 * 128 / 1024).all()


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_codes_are_converted_where_the_target_can(target):
    case, x = small_floats.fp4("nvfp4", 16, 128), torch.randn(1, 128).half()
    with simulate(target) as run:
        case.check(case.layer("mma")(x), x)
    assert ("cvt.rn.f16x2.e2m1x2" in run.instructions) == (target == "sm_100a")


@pytest.mark.parametrize("name", small_floats.BLOCK)
def test_the_layout_can_feed_a_block_scaled_mma(name):
    """Read as `layout` says, a register holds half of one run of 16 inputs, and scales lie in order."""
    block = small_floats.BLOCK[name]
    codes, scales = random_bytes(0, 256, 16, 64), random_bytes(1, 127, 16, 128 // block)
    unit = FP4Linear(codes, scales.view(E4M3) if block == 16 else scales)._weights[0]
    assert unit[512:-512].view(8, 2, -1).transpose(0, 1).flatten(0, 1).equal(scales)
    for half, lanes in enumerate((unit[:512].view(32, 2, 2, 4), unit[-512:].view(32, 2, 2, 4))):
        for g, t, register in torch.cartesian_prod(*map(torch.arange, (8, 4, 4))).tolist():
            read = lanes[4 * g + 2 * (t % 2) :, t // 2][:2]
            run = codes[g + 8 * (register % 2)].view(2, 4, 8)[half, 2 * (register // 2) + t // 2]
            assert read[:, register // 2, register % 2 :: 2].equal(run.view(2, 2, 2)[:, t % 2].T)
