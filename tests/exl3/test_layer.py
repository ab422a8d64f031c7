"""The whole layer: its padding, its shards and its checks."""

import pickle
import random

import pytest
import torch

from cute_lowbit import EXL3Linear
from cute_lowbit.gemm.schedule import Cut
from cute_lowbit.gemm.wgmma.mainloop import fitted
from cute_lowbit.runtime.devices import Device, device_for
from cute_lowbit.runtime.plan import Choice
from tests.support import exl3
from tests.support.compare import assert_same_bits
from tests.support.machines import EVERYWHERE, ONE_OF_EACH, WGMMA, Machine, crossed, on, sampled
from tests.support.tiles import encoding_of, on_tile

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("machine", "m", "n", "k", "dtype"),
    crossed(EVERYWHERE, [(1, 128, 384, FP16), (40, 200, 131, BF16), (9, 77, 136, FP16)], keep=[]),
)
def test_the_layer(machine, m, n, k, dtype):
    problem, x = exl3.problem(n, k, bias=True), torch.randn(m, k).to(dtype)
    layer = problem.layer(machine.backend).to(machine.device)
    with machine.running():
        got = layer(machine.put(x))
    exl3.assert_close(got, problem.expected(x), roundings=4)


@pytest.mark.parametrize(
    ("machine", "m", "k", "launches"),
    crossed(
        ONE_OF_EACH[1:], [(1, 384, 2), (1, 4352, 2), (1, 136, 3), (2, 128, 3)], keep=[("sm_90a", 1, 384, 2)]
    ),
)
def test_a_lone_token_of_whole_blocks_is_transformed_in_the_product(machine, m, k, launches):
    problem, x = exl3.problem(128, k), torch.randn(m, k).half()
    layer = problem.layer().to(machine.device)
    with machine.running() as run:
        exl3.assert_close(layer(machine.put(x)), problem.expected(x))
    assert run is None or len(run.launches) == launches


@pytest.mark.parametrize(
    ("machine", "tokens", "split_k", "cut", "dtype"),
    crossed(
        WGMMA,
        [(48, 1, Cut(2, 2), FP16), (96, 2, None, BF16), (256, 1, None, FP16)],
        keep=[("sm_90a", 48, 1, Cut(2, 2), FP16)],
    ),
)
def test_a_tile_of_128_features_transforms_its_own_sums(machine, tokens, split_k, cut, dtype):
    """Blocks take several tiles, so the stage that the sums borrow is filled again."""
    problem = exl3.problem(384, 512, bias=True)
    weights = problem.layer().to(machine.device)._packed
    for m in (tokens - 9, tokens + 5):
        x = torch.randn(m, 512).to(dtype)
        with machine.running(sm_count=2) as run:
            device = device_for(machine.put(x), "auto")
            tile = fitted(device, encoding_of(weights, device, dtype), tokens, 1, 2, split_k)
            got = on_tile(weights, machine.put(x), tile, sm_count=2, cut=cut if m < tokens else None)
        exl3.assert_close(got, problem.expected(x), roundings=4)
        assert run is None or len(run.launches) == 2


@pytest.mark.parametrize(
    ("m", "k", "sm_count", "launches"),
    sampled([(21, 256, 1, 2), (40, 2048, 8, 2), (190, 256, 1, 3)], lambda m, *_: m == 21),
)
def test_blackwell_transforms_the_sums_of_few_tokens_in_its_epilogue(m, k, sm_count, launches):
    problem, x = exl3.problem(256, k, bias=True), torch.randn(m, k).half()
    with Machine("sm_100a", "tcgen05").running(sm_count=sm_count) as run:
        exl3.assert_close(problem.layer("tcgen05")(x), problem.expected(x), roundings=4)
    assert len(run.launches) == launches


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("n", [128, 4608])
def test_a_warm_up_knows_every_kernel_with_the_transform_and_without(target, n):
    weights, choice = exl3.problem(n, 256).layer()._packed, Choice(Device(target, 132))
    known = {recipe for plan in weights.plans(choice, FP16) for recipe in plan.recipes}
    for m in (*range(1, 300, 7), *range(300, 9000, 97)):
        assert known >= set(weights.plan(choice, m, FP16).recipes), m


@pytest.mark.parametrize(("machine", "bits"), crossed(ONE_OF_EACH, [(3.5,)], keep=[]))
def test_the_gradient_of_a_padded_layer(machine, bits):
    problem, upstream = exl3.problem(203, 136, bits=bits), torch.randn(3, 203).half()
    layer, x = problem.layer().to(machine.device), machine.put(torch.randn(3, 136).half()).requires_grad_()
    with machine.running():
        layer(x).backward(machine.put(upstream))
    exl3.assert_close(x.grad, upstream.double() @ problem.dense().T)


@pytest.mark.parametrize("seed", range(12))
def test_any_size_and_code(seed):
    choose = random.Random(seed)
    codebook = choose.choice([*exl3.MULTIPLIERS])
    bits = choose.choice([*range(1, 9), *[1.5, 2.5, 3.5] * (codebook == "mul1")])
    problem = exl3.problem(choose.randint(64, 400), choose.randint(1, 400), codebook, bits, bias=seed % 2)
    layer, x = problem.layer(), torch.randn(2, 3, problem.k)
    exl3.assert_close(layer.dequantize().T, problem.dense())
    exl3.assert_close(layer(x), problem.expected(x))
    for name, tensor in layer.state_dict().items():
        assert_same_bits(tensor, getattr(problem, name))
    assert_same_bits(pickle.loads(pickle.dumps(layer))(x), layer(x))


@on(ONE_OF_EACH)
@pytest.mark.parametrize(("size", "input_scale"), [(2e3, 2.0**12), (1, 2.0**-12)])
def test_the_size_of_suh_costs_no_range(machine, size, input_scale):
    """Unscaled, the first sums would overflow fp16, and the second inputs would be subnormal."""
    problem, x = exl3.problem(128, 384), (size * torch.randn(1, 384)).half()
    problem = problem._replace(suh=problem.suh.float() * input_scale, svh=problem.svh.float() / input_scale)
    layer = problem.layer().to(machine.device)
    with machine.running():
        exl3.assert_close(layer(machine.put(x)), problem.expected(x))


@on(ONE_OF_EACH)
def test_a_nan_stays_in_its_token(machine):
    """Also where the next token lies in the place of the padding."""
    problem, x = exl3.problem(128, 328), torch.randn(3, 328).half()
    x[1, 0] = torch.nan
    layer = problem.layer().to(machine.device)
    with machine.running():
        got = layer(machine.put(x)).cpu()
    assert got[1].isnan().all()
    exl3.assert_close(got[::2], problem.expected(x[::2]))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_shards(size):
    problem, x = exl3.problem(768, 768, bits=2.5, bias=True), torch.randn(3, 768)
    layer, want = problem.layer(), problem.expected(x)
    columns, rows = ([layer.shard(kind, rank, size) for rank in range(size)] for kind in ("column", "row"))
    exl3.assert_close(torch.cat([part(x) for part in columns], 1), want)
    exl3.assert_close(sum(part(own) for part, own in zip(rows, x.chunk(size, 1), strict=True)), want)


def test_the_last_part_of_a_padded_layer_keeps_the_padding():
    problem, x = exl3.problem(300, 200, bias=True), torch.randn(3, 200)
    layer, want = problem.layer(), problem.expected(x)
    exl3.assert_close(
        layer._columns([range(128), range(256, 300)])(x), want[:, [*range(128), *range(256, 300)]]
    )
    parts = (layer._row_shard(run, None)(x[:, run]) for run in (range(128), range(128, 200)))
    exl3.assert_close(sum(parts), want)


@pytest.mark.parametrize(("kind", "words"), [("column", "outputs 0 to 192"), ("row", "inputs 0 to 100")])
def test_no_shard_cuts_a_block(kind, words):
    with pytest.raises(ValueError, match=f"{words} .* block of 128"):
        exl3.problem(384, 200).layer().shard(kind, 0, 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"codebook": "1mad"}, "codebook is '1mad'"),
        ({"codebook": ["mcg"]}, "codebook is"),
        ({"trellis": torch.zeros(8, 16, 40, dtype=torch.int16)}, "2.5 bits.*codebook is '3inst'"),
        ({"trellis": torch.zeros(8, 16, 144, dtype=torch.int16)}, "9 bits"),
        ({"trellis": torch.zeros(8, 12, 48, dtype=torch.int16)}, "multiples of 128"),
        ({"trellis": torch.zeros(0, 16, 48, dtype=torch.int16)}, "positive multiples"),
        ({"trellis": torch.zeros(16, 8, 48, dtype=torch.int16)}, r"suh has shape \[128\]; wanted \[256\]"),
        ({"trellis": torch.zeros(128, 48, dtype=torch.int16)}, "3 dimensions"),
        ({"trellis": torch.zeros(8, 16, 24, dtype=torch.int32)}, "trellis has dtype int32"),
        ({"suh": torch.zeros(8, dtype=torch.int16)}, "suh has dtype int16"),
        ({"svh": torch.full((256,), torch.inf)}, "svh holds inf"),
        ({"bias": torch.zeros(128)}, r"bias has shape \[128\]"),
        ({"bias": [0.0]}, "bias is a list"),
        ({"svh": torch.ones(256, device="meta")}, "svh is on meta"),
    ],
)
def test_bad_arguments(change, words):
    trellis, suh, svh, *_ = exl3.problem(256, 128)
    with pytest.raises((TypeError, ValueError), match=words):
        EXL3Linear(**{"trellis": trellis, "suh": suh, "svh": svh} | change)
