"""Shards and joins of single layers, in one process."""

import pytest
import torch

from cute_lowbit import BitLinear, GPTQLinear, pack_int2, quantize_activations
from cute_lowbit.layers.sharding import join
from tests.checkpoints.made import error
from tests.support import bitnet, gptq, qtip
from tests.support.compare import assert_same_bits


@pytest.mark.parametrize("segments", [[96, 24, 24], None])
def test_bitnet_columns_split_each_segment(segments):
    _, w, _, ws = bitnet.problem(1, 144, 64, scales=3 if segments else 144)
    bias, x = torch.randn(144), torch.randn(3, 64).bfloat16()
    layer = BitLinear(pack_int2(w), ws, segments=segments, bias=bias)
    a, s = quantize_activations(x)
    want = bitnet.expected(a, w, s, ws, segments, bias).split(segments or 144, dim=1)
    for rank in range(4):
        mine = torch.cat([segment.chunk(4, dim=1)[rank] for segment in want], dim=1)
        assert_same_bits(layer.shard("column", rank, 4)(x), mine)


def test_autocast_changes_no_shard():
    made = gptq.checkpoint(32, 128, bias=True)
    with torch.autocast("cpu"):
        half = made.layer().shard("column", 1, 2)
    assert_same_bits(half.dequantize(), made.weights(torch.float16).T[16:])


def test_bitnet_rows_hold_the_bias_once():
    layer = BitLinear.from_float(torch.randn(20, 72), torch.randn(20))
    parts = [layer.shard("row", rank, 3) for rank in range(3)]
    assert torch.cat([part.dequantize() for part in parts], dim=1).equal(layer.dequantize())
    assert sum(part(torch.zeros(1, 24)) for part in parts).equal(layer(torch.zeros(1, 72)))


@pytest.mark.parametrize(
    "options",
    [
        {"act_order": True},
        {"act_order": True, "group_size": 2},
        {"version": 1, "group_size": 96},
        {"bits": 3, "group_size": -1},
        {"bits": 8, "sym": True},
    ],
    ids=str,
)
def test_gptq_shards(options):
    made = gptq.checkpoint(128, 256, **{"group_size": 32, "bias": True, **options})
    layer, x = made.layer(), torch.randn(3, 256)
    columns, rows = ([layer.shard(kind, rank, 4) for rank in range(4)] for kind in ("column", "row"))
    weights = made.weights(torch.float16).T
    assert torch.cat([part.dequantize() for part in columns]).equal(weights)
    assert torch.cat([part.dequantize() for part in rows], dim=1).equal(weights)
    want = made.answer(x).float()
    torch.testing.assert_close(torch.cat([part(x) for part in columns], dim=1), want)
    torch.testing.assert_close(
        sum(part(own) for part, own in zip(rows, x.chunk(4, dim=1), strict=True)), want
    )
    torch.testing.assert_close(join(columns)(x), want)


def test_a_row_shard_keeps_only_its_own_groups():
    part = gptq.checkpoint(16, 256, 32).layer().shard("row", 1, 4)
    assert len(part.state_dict()["scales"]) == 2


def test_gptqmodels_borrowing_zeros_survive_a_cut():
    made = gptq.checkpoint(32, 64, 32)
    made.zeros[:, ::3] = 0
    qweight, qzeros, scales, _ = made.tensors()
    config = made.config | {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:7.6.0"]}}
    layer = GPTQLinear(qweight, qzeros - 0x11111111, scales, config=config)
    parts = [layer.shard("column", rank, 4).dequantize() for rank in range(4)]
    assert torch.cat(parts).equal(made.weights(torch.float16).T)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("kind", ["column", "row"])
@pytest.mark.parametrize(("mode", "width"), [("quantlut_sym", 384), ("3inst", 64)])
def test_qtip_splits_between_its_hadamard_blocks(mode, width, kind, size):
    rcp = 2 if kind == "column" else 1
    made = qtip.problem(width, width, qtip.config(mode, 3), bias=True, rcp=rcp, tp_rank=4)
    layer, x = made.layer(), torch.randn(3, width).half()
    parts = [layer.shard(kind, rank, size) for rank in range(size)]
    if kind == "column":
        got = torch.cat([part(x) for part in parts], dim=1)
    else:
        got = sum(part(own).float() for part, own in zip(parts, x.chunk(size, dim=1), strict=True))
    assert error(got, made.expected(x)) < 2e-3


@pytest.mark.parametrize(
    ("rcp", "kind", "size", "reason"),
    [(0, "row", 2, "rcp = 1"), (1, "column", 2, "rcp = 2"), (2, "column", 8, "blocks of 32")],
)
def test_qtip_says_why_it_refuses(rcp, kind, size, reason):
    with pytest.raises(ValueError, match=f"Hadamard.*{reason}"):
        qtip.problem(128, 128, rcp=rcp, tp_rank=4).layer().shard(kind, 0, size)


def test_layers_of_different_kinds_are_not_joined():
    first, second = (gptq.checkpoint(16, 64, 32, act_order=True).layer() for _ in range(2))
    assert join([first, first]) is not None
    assert join([first, second]) is None
    assert join([first, torch.nn.Linear(64, 16)]) is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("diagonal", 0, 2), "kind is 'diagonal'"),
        (("row", 2, 2), "rank is 2"),
        (("row", 0, 0), "world_size 0"),
        (("row", 0.0, 2), "rank is 0.0"),
        (("row", 0, 3), "divides the layer's 64 inputs"),
        (("column", 0, 4), "cut a 32-bit word"),
    ],
)
def test_wrong_arguments(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        gptq.checkpoint(16, 64, 32).layer().shard(*arguments)


def test_a_norm_needs_a_group():
    layer = BitLinear(
        pack_int2(torch.ones(16, 64, dtype=torch.int8)), torch.ones(1), norm=torch.nn.RMSNorm(64)
    )
    with pytest.raises(ValueError, match="norm spans"):
        layer.shard("row", 0, 2)
