"""What a layer makes of a checkpoint: zero points, group indices, configs, and the bytes that it holds."""

import itertools
import random

import pytest
import torch

from cute_lowbit import GPTQLinear
from tests.support.compare import assert_same_bits
from tests.support.gptq import checkpoint, packed
from tests.support.machines import sampled

pytestmark = pytest.mark.filterwarnings("error")


def gptqmodel(release):
    return {"meta": {"quantizer": [f"gptqmodel{release}"]}}


def build(made, config=(), **tensors):
    given = dict(zip(("qweight", "qzeros", "scales", "g_idx"), made.tensors(), strict=True)) | tensors
    return GPTQLinear(**given, config=made.config | dict(config))


def assert_holds(layer, made):
    assert_same_bits(layer.dequantize().T, made.weights(made.scales.dtype))


def with_extreme_zeros(bits, version):
    made = checkpoint(32, 64, 32, bits=bits, version=version)
    made.zeros[:, :6] = [0, 2**bits - 1, 0, 0, 1, 0]
    return made


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_version_2_stores_the_lowest_and_highest_zeros_as_they_are(bits):
    made = with_extreme_zeros(bits, version=2)
    assert_holds(made.layer(), made)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_version_1_wraps_each_field_and_warns(bits):
    made = with_extreme_zeros(bits, version=1)
    with pytest.warns(UserWarning, match="field of all ones"):
        assert_holds(made.layer(), made)


@pytest.mark.parametrize(("bits", "ones"), [(2, 0x55555555), (4, 0x11111111), (8, 0x01010101)])
@pytest.mark.parametrize("maker", [gptqmodel(":2.2.0"), {"provider": "auto-round"}], ids=str)
def test_version_1_by_some_makers_borrows_across_a_word(bits, ones, maker):
    made = with_extreme_zeros(bits, version=1)
    qzeros = packed(made.zeros.T, bits).T - ones
    layer = build(made, maker, qzeros=qzeros)
    assert_holds(layer, made)
    assert_same_bits(layer.state_dict()["qzeros"], qzeros)
    assert_same_bits(layer.shard("column", 0, 2).dequantize(), layer.dequantize()[:16])


@pytest.mark.parametrize("sym", [False, True])
def test_3_bit_zeros_follow_the_release_of_gptqmodel(sym):
    made = checkpoint(64, 64, 32, bits=3, version=1, sym=sym)
    offsets = torch.tensor([0x24924924, 0x92492492, 0x49249249] * 2)
    old, new = (packed(made.zeros.T, 3).T - offsets).int(), made.tensors()[1]
    for release, qzeros, other in [(":1.8.0", old, new), (":6.0.3", old, new), (":7.0.0", new, old)]:
        layer = build(made, gptqmodel(release), qzeros=qzeros)
        assert_holds(layer, made)
        assert_same_bits(layer.state_dict()["qzeros"], qzeros)
        if sym:
            assert_holds(build(made, gptqmodel(""), qzeros=qzeros), made)
        with pytest.raises(ValueError, match=r"meta\.quantizer"):
            build(made, gptqmodel(release * sym), qzeros=other)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("version", "label", "meant"), [(1, "gptq_v2", "gptq"), (2, "gptq", "gptq_v2")])
def test_a_mislabelled_version(bits, version, label, meant):
    made = checkpoint(32, 64, 32, bits=bits, sym=True, version=version)
    for sym in (True, None, False):
        with pytest.raises(ValueError, match=f"should probably say '{meant}'"):
            build(made, {"checkpoint_format": label, "sym": sym})


def test_zeros_that_contradict_sym_are_refused():
    with pytest.raises(ValueError, match=r"config has sym set, but qzeros.*set sym to false"):
        build(checkpoint(16, 64, 32), {"sym": True})


@pytest.mark.parametrize("act_order", [False, True])
def test_g_idx_is_believed_over_desc_act(act_order):
    made = checkpoint(16, 256, 32, act_order=act_order)
    layer = build(made, {"desc_act": not act_order})
    assert_holds(layer, made)
    assert (layer._x_map is not None) == act_order


def test_desc_act_needs_a_g_idx_unless_the_groups_are_static_or_one():
    made = checkpoint(16, 256, 32)
    for g_idx in (None, torch.zeros_like(made.g_idx)):
        with pytest.raises(ValueError, match="g_idx is missing or all zeros"):
            build(made, {"desc_act": True}, g_idx=g_idx)
    assert_holds(build(made, {"desc_act": True, "static_groups": True}, g_idx=None), made)
    whole = checkpoint(16, 256, -1)
    assert_holds(build(whole, {"desc_act": True}, g_idx=None), whole)


@pytest.mark.parametrize("bits", [3, 4])
def test_outputs_need_not_fill_the_last_word_of_zeros(bits):
    made = checkpoint(32, 64, 32, bits=bits)
    qweight, qzeros, scales, _ = made.tensors()
    layer = build(made, qweight=qweight[:, :27], scales=scales[:, :27], qzeros=qzeros)
    assert_same_bits(layer.dequantize().T, made.weights(torch.float16)[:, :27])
    assert_same_bits(build(made, **layer.state_dict()).dequantize(), layer.dequantize())


def test_a_g_idx_of_zeros_means_none_unless_the_layer_fits_in_one_group():
    made = checkpoint(16, 160, 64)
    blank = torch.zeros_like(made.g_idx)
    assert_holds(build(made, g_idx=None), made)
    assert_holds(build(made, g_idx=blank), made)
    assert_same_bits(build(made, g_idx=blank).state_dict()["g_idx"], blank)
    shard = made.inputs(slice(0, 32))
    assert_holds(shard.layer(), shard)
    for group_size in (32, -1):
        with pytest.raises(ValueError, match="scales has 3 rows; wanted"):
            build(made, {"group_size": group_size}, g_idx=blank)


@pytest.mark.parametrize(
    "config",
    [
        {"w_bit": 4, "q_group_size": 32, "sym": False},
        {"WBITS": 4, "Group_Size": 32, "Format": "GPTQ", "damp_percent": 0.1, "meta": None},
        {"bits": 4, "group_size": 32, "method": "gptq", "pack_dtype": torch.int32, "is_marlin_format": False},
    ],
)
def test_other_spellings_and_unknown_keys(config):
    made = checkpoint(16, 64, 32, version=1)
    assert_holds(GPTQLinear(*made.tensors(), config=config), made)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bits": 5}, "bits 5; wanted 2, 3, 4 or 8"),
        ({"bits": 8}, r"qzeros has shape \[2, 2\]; wanted \[2, 4\]"),
        ({"group_size": 0}, "group_size is 0"),
        ({"group_size": None}, "group_size is None"),
        ({"sym": "false"}, "sym 'false'"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"format": "bitblas"}, "format 'bitblas'"),
        ({"is_marlin_format": True}, "is_marlin_format"),
        ({"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ({"rotation": "hadamard"}, "rotation 'hadamard', which a layer alone can't apply"),
        ({"quant_method": "awq"}, "quant_method 'awq'"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(ValueError, match=message):
        build(checkpoint(16, 64, 32), config)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("g_idx", lambda t: t + 1, ValueError, "g_idx holds values from 1 to 2; wanted 0 to 1"),
        ("g_idx", lambda t: t - 1, ValueError, "g_idx holds values from -1 to 0"),
        ("g_idx", lambda t: t.long() << 32, ValueError, "g_idx holds values from 0 to 4294967296"),
        ("g_idx", lambda t: t[:-8], ValueError, r"g_idx has shape \[56\]; wanted \[64\]"),
        ("g_idx", lambda t: t.float(), TypeError, "g_idx has dtype float32"),
        ("qweight", lambda t: t.T, ValueError, r"scales has shape \[2, 16\]; wanted \[groups, 8\]"),
        ("scales", lambda t: t / torch.arange(16), ValueError, r"scales holds inf at \[0, 0\]"),
        ("qweight", lambda t: t[:0], ValueError, r"qweight has shape \[0, 16\]"),
        ("qweight", lambda t: t.long(), TypeError, "qweight has dtype int64"),
        ("qzeros", lambda t: t[:1], ValueError, r"qzeros has shape \[1, 2\]; wanted \[2, 2\]"),
        ("qzeros", lambda t: None, TypeError, "qzeros is a NoneType"),
        ("scales", lambda t: t[0], ValueError, "scales has shape .*; wanted 2 dimensions"),
        ("scales", lambda t: t.to("meta"), ValueError, "scales is on meta"),
        ("bias", lambda t: t[1:], ValueError, r"bias has shape \[15\]; wanted \[16\]"),
    ],
)
def test_bad_tensors(name, spoil, error, message):
    made = checkpoint(16, 64, 32, bias=True)
    with pytest.raises(error, match=message):
        build(made, **{name: spoil(made.layer().state_dict()[name])})


def test_bad_inputs():
    layer = checkpoint(16, 64, 32).layer()
    with pytest.raises(ValueError, match=r"x has shape \[2, 72\]; wanted \[..., 64\]"):
        layer(torch.zeros(2, 72).half())
    with pytest.raises(TypeError, match="x has dtype int8"):
        layer(torch.zeros(2, 64, dtype=torch.int8))
    with pytest.raises(ValueError, match="x is on meta"):
        layer(torch.zeros(2, 64, device="meta").half())


@pytest.mark.parametrize("seed", range(24))
def test_any_layer_gives_back_its_checkpoint_and_keeps_no_part_of_it(seed):
    choose = random.Random(seed)
    made = checkpoint(
        32 * choose.randint(1, 3),
        32 * choose.randint(2, 12),
        choose.choice([-1, 5, 16, 48, 64, 128]),
        bits=choose.choice([2, 3, 4, 8]),
        sym=choose.random() < 0.5,
        act_order=choose.random() < 0.5,
        dtype=choose.choice([torch.float16, torch.bfloat16, torch.float32]),
        version=choose.choice([1, 2]),
    )
    made = made.inputs(slice(choose.choice([0, 32, -32]), None))
    given = [tensor.clone() for tensor in made.tensors()]
    layer = GPTQLinear(*given, config=made.config)
    for tensor, untouched in zip(given, made.tensors(), strict=True):
        assert_same_bits(tensor, untouched)
        tensor.zero_()
    assert_holds(layer, made)
    for saved, original in zip(layer.state_dict().values(), made.tensors(), strict=True):
        assert_same_bits(saved, original)


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize(
    ("group_size", "backend"),
    # `auto` compiles C for each layout.
    sampled(
        itertools.product([16, 32, 64, 128, -1], ["auto", "torch"]),
        lambda size, backend: (size == 128) == (backend == "auto"),
    ),
)
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_a_layer_holds_little_more_than_its_checkpoint(bits, group_size, backend, sym, act_order):
    """A zero point takes a byte, which tells only on narrow codes in small groups."""
    made = checkpoint(128, 4096, group_size, bits=bits, sym=sym, act_order=act_order)
    layer = made.layer(backend)
    layer(torch.zeros(1, 4096).half())
    held = [*layer.buffers(), *(value for value in vars(layer).values() if isinstance(value, torch.Tensor))]
    size = sum(tensor.untyped_storage().nbytes() for tensor in held)
    most = 1.13 if bits < 4 and group_size in (16, 32) and not sym else 1.05
    assert size <= most * sum(tensor.nbytes for tensor in made.tensors())


def test_order_within_groups_spares_the_gather_most_bank_conflicts():
    """In input order, the worst bank of a warp's read would serve 3.5 lanes on average."""
    reads = checkpoint(16, 4096, act_order=True).layer()._x_map.view(-1, 32, 8).transpose(1, 2)
    lanes_per_bank = torch.nn.functional.one_hot((reads // 2 % 32).long()).sum(2)
    assert lanes_per_bank.amax(-1).float().mean() < 2.5
