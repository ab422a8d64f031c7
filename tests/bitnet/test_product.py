"""The int8 x int2 product is bit-equal to the original kernel's arithmetic on every backend."""

import random

import pytest
import torch

from cute_lowbit import BitLinear, bitlinear_fused_int8xint2, pack_int2
from tests.support import bitnet, golden
from tests.support.compare import assert_same_bits
from tests.support.machines import EVERYWHERE, GPU_WMMA, on

everywhere = on(EVERYWHERE + GPU_WMMA)


def by_function(machine, a, w, s, ws, segments=None, **simulation):
    with machine.running(**simulation):
        tensors = machine.put(a, pack_int2(w), s, ws)
        return bitlinear_fused_int8xint2(*tensors, segments=segments, backend=machine.backend)


def by_layer(machine, a, w, s, ws, segments=None, bias=None, **simulation):
    layer = BitLinear(pack_int2(w), ws, segments=segments, bias=bias, backend=machine.backend)
    with machine.running(**simulation):
        return layer.to(machine.device).matmul(*machine.put(a, s))


@everywhere
@pytest.mark.parametrize("case", golden.cases("bitnet", "gemm"))
def test_golden_vectors(machine, case):
    a, packed, s, ws = machine.put(case["a"], case["gpu"], case["s"].bfloat16(), case["ws"].bfloat16())
    with machine.running():
        got = bitlinear_fused_int8xint2(a, packed, s, ws, backend=machine.backend)
    assert_same_bits(got, case["out"].bfloat16())


@everywhere
@pytest.mark.parametrize("m", [1, 2, 7, 9, 16, 17, 33, 65, 300])
def test_each_side_of_every_kernel_switch(machine, m):
    a, w, s, ws = bitnet.problem(m, 80, 384, scales=80)
    bias = torch.randn(80)
    assert_same_bits(by_layer(machine, a, w, s, ws, bias=bias), bitnet.expected(a, w, s, ws, bias=bias))


@everywhere
@pytest.mark.parametrize("seed", range(4))
def test_random_ragged_shapes(machine, seed):
    choose = random.Random(seed)
    problem = bitnet.problem(
        choose.choice([1, 5, 40, 70]), 16 * choose.randint(1, 9), 32 * choose.randint(1, 13)
    )
    assert_same_bits(by_function(machine, *problem), bitnet.expected(*problem))


@everywhere
@pytest.mark.parametrize("schedule", ["eager", "late"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 48, 9216), (270, 272, 1280)])
def test_long_rings_and_several_tiles_per_block(machine, schedule, m, n, k):
    problem = bitnet.problem(m, n, k)
    assert_same_bits(by_layer(machine, *problem, schedule=schedule, sm_count=2), bitnet.expected(*problem))


@everywhere
@pytest.mark.parametrize("segments", [[48, 16, 16], [40, 40], [7, 1, 30, 2, 40]])
def test_segments_take_their_own_scales(machine, segments):
    problem = bitnet.problem(3, 80, 384, scales=len(segments))
    want = bitnet.expected(*problem, segments)
    assert_same_bits(by_layer(machine, *problem, segments), want)
    assert_same_bits(by_function(machine, *problem, segments), want)


@everywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_extreme_token_scales_divide_like_ieee(machine, dtype):
    edges = [0.0, -0.0, float("inf"), float("nan"), 1e-39, 2e-38, 3e38, 1e-19, 1e19, 6e-8, -3.0, 1.9921875]
    a, w, _, ws = bitnet.problem(len(edges), 80, 384, dtype=dtype)
    w[:5] = 0
    s = torch.tensor(edges).to(dtype)
    assert_same_bits(by_layer(machine, a, w, s, ws), bitnet.expected(a, w, s, ws))


@everywhere
def test_one_hot_tokens_return_the_weights(machine):
    w = torch.randint(-2, 2, (80, 128), dtype=torch.int8)
    identity, one = torch.eye(128, dtype=torch.int8), torch.ones(1)
    for multiply in (by_function, by_layer):
        assert_same_bits(multiply(machine, identity, w, torch.ones(128), one), w.T.bfloat16())


@everywhere
@pytest.mark.parametrize("k", [pytest.param(2**17 - 128, marks=pytest.mark.exhaustive), 2**17])
def test_the_largest_sums_do_not_overflow(machine, k):
    a, w = torch.full((1, k), -128, dtype=torch.int8), torch.full((16, k), -2, dtype=torch.int8)
    one = torch.ones(1)
    assert_same_bits(by_layer(machine, a, w, one, one), torch.full((1, 16), 256.0 * k).bfloat16())


@everywhere
def test_views_and_batches(machine):
    a, w, s, ws = bitnet.problem(6, 80, 384)
    want = bitnet.expected(a, w, s, ws)
    a, packed, s, ws = machine.put(a, pack_int2(w), s, ws)

    def off_by_one(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)

    def transposed(tensor):
        return tensor.T.contiguous().T

    with machine.running():
        for arguments in [
            (off_by_one(a), off_by_one(packed), off_by_one(s), off_by_one(ws)),
            (transposed(a), transposed(packed), s.repeat_interleave(2)[::2], ws[0]),
            (a.view(2, 3, -1), packed, s.view(2, 3, 1), ws),
        ]:
            got = bitlinear_fused_int8xint2(*arguments, backend=machine.backend)
            assert_same_bits(got, want.view(*arguments[0].shape[:-1], 80))
        assert bitlinear_fused_int8xint2(a[:0], packed, s[:0], ws, backend=machine.backend).shape == (0, 80)
        assert_same_bits(bitlinear_fused_int8xint2(a[4], packed, s[4], ws, backend=machine.backend), want[4])


@everywhere
def test_weights_changed_in_place_are_never_stale(machine):
    a, w, s, ws = bitnet.problem(3, 80, 384)
    tensors = machine.put(a, pack_int2(torch.zeros_like(w)), s, ws)
    with machine.running():
        assert not bitlinear_fused_int8xint2(*tensors, backend=machine.backend).any()
        tensors[1].data.copy_(pack_int2(w))
        got = bitlinear_fused_int8xint2(*tensors, backend=machine.backend)
    assert_same_bits(got, bitnet.expected(a, w, s, ws))


@pytest.mark.parametrize(
    ("n", "count", "segments"),
    [(2560, 4, [2560]), (3840, 6, [640] * 6), (13824, 2, [6912] * 2), (13824, 4, [6912] * 2)],
)
def test_scales_are_read_as_the_original_kernel_reads_them(n, count, segments):
    a, w, s, ws = bitnet.problem(2, n, 32, scales=count)
    want = bitnet.expected(a, w, s, ws[: len(segments)], segments)
    if count > len(segments):
        with pytest.raises(ValueError, match=r"ws has 4 scales.*segments"):
            bitlinear_fused_int8xint2(a, pack_int2(w), s, ws)
        ws[len(segments) :] = 0
        bitlinear_fused_int8xint2(a, pack_int2(w), s, ws)
        with pytest.raises(ValueError, match="others are not zero"):
            bitlinear_fused_int8xint2(a, pack_int2(w), s, ws.add_(torch.eye(4)[3]))
        ws[3] = 0
    assert_same_bits(bitlinear_fused_int8xint2(a, pack_int2(w), s, ws), want)
