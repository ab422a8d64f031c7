"""Constructors, what they give back, shards and joins. None of it needs a kernel."""

import io
import pickle
import random

import pytest
import torch

from cute_lowbit import FP4Linear, FP8Linear
from cute_lowbit.layers import sharding
from tests.support import small_floats
from tests.support.compare import assert_same_bits
from tests.support.small_floats import E4M3, KINDS, fp4, fp8, made, random_bytes

every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
def test_any_shape_dequantises_and_gives_its_tensors_back(kind):
    draws = random.Random(kind)
    for _ in range(12):
        case = made(kind, draws.randint(1, 300), draws.randint(1, 20) * small_floats.BLOCK.get(kind, 15))
        layer, file = case.layer(), io.BytesIO()
        assert_same_bits(layer.dequantize(), case.dense.float())
        torch.save(layer, file)
        file.seek(0)
        for twin in (layer, pickle.loads(pickle.dumps(layer)), torch.load(file, weights_only=False)):
            state = twin.state_dict()
            assert state.keys() == case.arguments.keys()
            for name, tensor in state.items():
                assert_same_bits(tensor, case.arguments[name])
                assert tensor.is_contiguous()


@every_kind
def test_views_are_taken_and_nothing_is_shared(kind):
    case = made(kind, 256, 256)
    views = {name: t.T.contiguous().T if t.dim() == 2 else t.clone() for name, t in case.arguments.items()}
    layer = case.kind(**views)
    for tensor in (*views.values(), *layer.state_dict().values()):
        tensor.zero_()
    assert_same_bits(layer.dequantize(), case.dense.float())


@every_kind
def test_a_layer_without_storage_is_loaded(kind):
    case, layer = made(kind, 144, 256), made(kind, 144, 256).layer().to("meta").to_empty(device="cpu")
    layer.load_state_dict(case.arguments)
    assert_same_bits(layer.dequantize(), case.dense.float())


@every_kind
@pytest.mark.parametrize(("n", "k"), [(256, 4096), (256, 2880), (192, 576)])
def test_memory_is_within_2_percent_of_the_checkpoints(kind, n, k):
    if kind == "block":
        k += -k % 128  # As in every such checkpoint.
    layer = (
        FP4Linear.from_float(torch.randn(n, k), format=kind) if "fp4" in kind else made(kind, n, k).layer()
    )
    assert sum(t.nbytes for t in layer.buffers()) <= 1.02 * sum(t.nbytes for t in layer.state_dict().values())


@every_kind
@pytest.mark.parametrize("world_size", [2, 4])
def test_shards_hold_the_same_weights(kind, world_size):
    case, x = made(kind, 256, 256), torch.randn(3, 256)
    whole = case.layer()
    columns, rows = (
        [whole.shard(way, r, world_size) for r in range(world_size)] for way in ("column", "row")
    )
    for parts, dim in ((columns, 0), (rows, 1)):
        assert_same_bits(torch.cat([part.dequantize() for part in parts], dim), case.dense.float())
    want = (x.double() @ case.dense.T + case.arguments["bias"]).float()
    for got in (
        torch.cat([part(x) for part in columns], 1),
        sum(part(inputs) for part, inputs in zip(rows, x.chunk(world_size, 1), strict=True)),
    ):
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "way", "size"), [("nvfp4", "row", 48), ("block", "row", 384), ("block", "column", 384)]
)
def test_a_shard_that_would_split_a_scale_is_refused(kind, way, size):
    """On every rank, or the others would wait for the one that raised."""
    layer = made(kind, size, size).layer()
    for rank, world_size in ((0, 2), (1, 2), *((rank, 4) for rank in range(4))):
        with pytest.raises(ValueError, match="cut a block of"):
            layer.shard(way, rank, world_size)


@pytest.mark.parametrize(
    "cases",
    [
        lambda: [fp4("nvfp4", 40, 64, ()), fp4("nvfp4", 8, 64), fp4("nvfp4", 24, 64, (1,))],
        lambda: [fp4("mxfp4", 40, 64), fp4("mxfp4", 8, 64, (8, 1))],
        lambda: [fp8("tensor", 40, 64), fp8("tensor", 8, 64), fp8("row", 8, 64)],
        lambda: [fp8("block", 256, 200), fp8("block", 40, 200)],
    ],
)
def test_joined_layers_keep_their_own_scales(cases):
    parts = cases()
    joined = sharding.join([part.layer() for part in parts])
    assert_same_bits(joined.dequantize(), torch.cat([part.dense for part in parts]).float())
    assert_same_bits(joined.state_dict()["bias"], torch.cat([part.arguments["bias"] for part in parts]))


def test_layers_that_differ_are_not_joined():
    def nvfp4(scale, mode):
        return fp4("nvfp4", 16, 64).layer(input_scale=torch.tensor(scale), activations=mode)

    assert sharding.join([nvfp4(1.0, "fp4"), nvfp4(1.0, "fp4")]).state_dict()["input_scale"] == 1
    assert "input_scale" not in sharding.join([nvfp4(1.0, "exact"), nvfp4(2.0, "exact")]).state_dict()
    for layers in (
        [nvfp4(1.0, "fp4"), nvfp4(2.0, "fp4")],
        [nvfp4(1.0, "fp4"), nvfp4(1.0, "exact")],
        [nvfp4(1.0, "exact"), fp4("mxfp4", 16, 64).layer()],
        [fp8("block", 200, 256).layer(), fp8("block", 128, 256).layer()],
        [fp8("block", 128, 256).layer(), fp8("row", 128, 256).layer()],
    ):
        assert sharding.join(layers) is None


def filled(byte, *shape, dtype=E4M3):
    return torch.full(shape, byte, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("nvfp4", {"scales": filled(0x7F, 16, 4)}, r"scales holds nan at \[0, 0\]"),
        ("nvfp4", {"scales": filled(0xB8, 16, 4)}, "scales holds -1.0 .* negative"),
        ("nvfp4", {"scales": filled(0x80, 16, 4)}, "scales holds -0.0 .* negative"),
        ("mxfp4", {"scales": filled(255, 16, 2, dtype=torch.uint8)}, "scales holds nan"),
        ("nvfp4", {"scales": random_bytes(0, 99, 16, 4)}, r"wanted \[16, 2\], since its dtype means mxfp4"),
        ("nvfp4", {"scales": torch.ones(16, 4)}, "scales has dtype float32"),
        ("nvfp4", {"codes": random_bytes(0, 9, 16, 36)}, "K a multiple of 16"),
        ("nvfp4", {"codes": random_bytes(0, 9, 0, 32)}, "at least one row"),
        ("nvfp4", {"codes": torch.ones(16, 8, dtype=torch.int32)}, "codes has dtype int32"),
        ("nvfp4", {"codes": random_bytes(0, 9, 16, 32).to("meta")}, "meta device"),
        ("nvfp4", {"global_scale": torch.ones(3)}, r"global_scale has shape \[3\]; wanted 1 or N = 16"),
        ("nvfp4", {"global_scale": torch.tensor(-1.0)}, "global_scale holds -1.0"),
        ("nvfp4", {"global_scale": torch.tensor(1e300, dtype=torch.float64)}, "global_scale holds inf"),
        ("nvfp4", {"global_scale": 0.5}, "global_scale is a float"),
        ("nvfp4", {"input_scale": torch.ones(16)}, "input_scale has shape"),
        ("nvfp4", {"input_scale": torch.zeros(1)}, "input_scale is 0.0"),
        ("nvfp4", {"input_scale": torch.tensor(torch.nan)}, "input_scale is nan"),
        ("mxfp4", {"input_scale": torch.ones(1)}, "MXFP4 activations have none"),
        ("nvfp4", {"activations": "fp4"}, "input_scale is None"),
        ("nvfp4", {"activations": "fp8"}, "activations is 'fp8'"),
        ("nvfp4", {"bias": torch.ones(3)}, "bias has shape"),
        ("row", {"weight": filled(0xFF, 16, 64)}, r"weight holds nan at \[0, 0\]"),
        ("row", {"weight": torch.ones(16, 64).to(torch.float8_e5m2)}, "weight has dtype float8_e5m2"),
        ("row", {"scale": torch.ones(16, 2)}, r"\[16, 1\] for one in each row, or \[1, 1\] for blocks"),
        ("row", {"scale": torch.tensor(torch.nan)}, "scale holds nan"),
        ("row", {"scale": -torch.ones(16, 1)}, "scale holds -1.0"),
    ],
)
def test_bad_input_is_refused_by_name(kind, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        made(kind, 16, 64).layer(**change)


def test_scales_of_16_bits_are_used_as_they_are():
    weight, scale = torch.randn(200, 256).to(E4M3), torch.rand(2, 2).bfloat16()
    layer = FP8Linear(weight, scale)
    assert_same_bits(layer.dequantize(), weight.float() * torch.kron(scale, torch.ones(128, 128))[:200])
    assert_same_bits(layer.state_dict()["scale"], scale)
