"""The rules that every layer keeps, on the reference."""

import copy
import io
import pickle

import pytest
import torch

from cute_lowbit import BitLinear, Experts, GPTQLinear
from tests.experts.made import ACTIVATIONS, MAKERS, made
from tests.support.compare import assert_same_bits

every_kind = pytest.mark.parametrize("kind", MAKERS)


@every_kind
def test_the_reference(kind):
    subject = made(kind)
    inputs = subject.inputs(9, 3)
    subject.check(subject.layer(*inputs), *inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    subject = made("mxfp4", activation=activation, hidden=160, width=96)
    inputs = subject.inputs(5)
    subject.check(subject.layer(*inputs), *inputs)


@every_kind
def test_it_gives_back_what_it_was_given(kind):
    layer, parts, _ = made(kind)
    roles = dict(zip(("gate", "up", "down"), map(torch.nn.ModuleList, parts), strict=True))
    got, wanted = layer.state_dict(), torch.nn.ModuleDict(roles).state_dict()
    assert list(got) == list(wanted)
    for name, tensor in wanted.items():
        assert_same_bits(got[name], tensor)
    for dense, layers in zip(layer.dequantize(), parts, strict=True):
        assert_same_bits(dense, torch.stack([each.dequantize() for each in layers]))
    held = {each.untyped_storage().data_ptr() for each in layer.buffers()}
    others = [*got.values(), *(buffer for each in roles.values() for buffer in each.buffers())]
    assert not held & {each.untyped_storage().data_ptr() for each in others}


@pytest.mark.parametrize("kind", ["act_order", "unlike_layouts", "nvfp4", "bitnet", "qtip"])
def test_copies_casts_and_loading(kind):
    subject = made(kind, activation="swiglu_oai")
    layer, inputs = subject.layer, subject.inputs(4)
    wanted = layer(*inputs)
    torch.save(layer, stream := io.BytesIO())
    assert b"experts_weights" not in pickle.dumps(layer) and b"fusion" not in pickle.dumps(layer)
    other, empty, assigned = (made(kind, activation="swiglu_oai").layer for _ in range(3))
    addresses = [each.data_ptr() for each in other.buffers()]
    other.load_state_dict(layer.state_dict())
    assert addresses == [each.data_ptr() for each in other.buffers()]
    empty.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assigned.to("meta").load_state_dict(layer.state_dict(), assign=True)
    twins = [pickle.loads(pickle.dumps(layer)), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)]
    for twin in (*twins, other, empty, assigned, copy.deepcopy(layer).half().double()):
        assert type(twin) is Experts
        assert_same_bits(twin(*inputs), wanted)


def test_a_bad_state_changes_nothing():
    subject = made("gptq")
    layer, inputs, state = subject.layer, subject.inputs(4), made("gptq").layer.state_dict()
    wanted = layer(*inputs)
    with pytest.raises(RuntimeError, match=r"down\.2\.scales is"):
        layer.load_state_dict(state | {"down.2.scales": torch.ones(1)})
    assert_same_bits(layer(*inputs), wanted)
    report = layer.load_state_dict({"up.7.scales": torch.ones(1)}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (list(state), ["up.7.scales"])


def test_shapes_and_autocast():
    subject = made("gptq")
    layer, (x, ids, weights) = subject.layer, subject.inputs(6)
    wanted = layer(x, ids, weights)
    assert_same_bits(layer(*(t.view(2, 3, -1) for t in (x, ids.int(), weights))), wanted.view(2, 3, -1))
    assert_same_bits(layer(*(t.T.contiguous().T for t in (x, ids, weights))), wanted)
    assert layer(x[0], ids[0], weights[0]).shape == (128,)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, 128)
    assert_same_bits(layer(x, ids[:, :0], weights[:, :0]), torch.zeros_like(x))
    with torch.autocast("cpu", torch.float16):
        assert_same_bits(layer(x.float(), ids, weights), wanted)


@pytest.mark.parametrize(("kind", "how", "ranks"), [("nvfp4", "expert", 2), ("act_order", "width", 2)])
def test_shards_add_up(kind, how, ranks):
    subject = made(kind)
    inputs = subject.inputs(8)
    shards = [subject.layer.shard(how, rank, ranks) for rank in range(ranks)]
    subject.check(sum(shard(*inputs) for shard in shards), *inputs)
    assert sum(shard.dequantize()[0].numel() for shard in shards) == subject.layer.dequantize()[0].numel()


@pytest.mark.parametrize(
    ("kind", "activation"),
    [("act_order", "silu"), ("mxfp4", "swiglu_oai"), ("bitnet", "relu2"), ("qtip", "gelu_tanh")],
)
def test_gradients(kind, activation):
    subject = made(kind, activation=activation)
    x, ids, weights = subject.inputs(7, 3)
    learnt, upstream, kept = (x.requires_grad_(), weights.requires_grad_()), torch.randn_like(x), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = subject.layer(x, ids, weights)
    assert {t.data_ptr() for t in kept} == {t.data_ptr() for t in (x, ids, weights, *subject.layer.buffers())}
    wanted = torch.autograd.grad(subject.answer(x, ids, weights), learnt, upstream.double())
    for got, want in zip(torch.autograd.grad(y, learnt, upstream), wanted, strict=True):
        assert (got - want).float().norm() <= 8 * torch.finfo(x.dtype).eps * want.float().norm()


def test_compiling():
    subject = made("act_order")
    compiled = torch.compile(subject.layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (5, 7):
        inputs = subject.inputs(m)
        assert_same_bits(compiled(*inputs), subject.layer(*inputs))
    learnt = (inputs[0].requires_grad_(), inputs[2].requires_grad_())
    got, wanted = (torch.autograd.grad(layer(*inputs).sum(), learnt) for layer in (compiled, subject.layer))
    assert all(map(torch.equal, got, wanted))


def test_bad_layers_are_named():
    gate, up, down = made("gptq").parts
    ternary = made("bitnet").parts
    normed = BitLinear(**ternary[0][0].state_dict(), norm=torch.nn.RMSNorm(128))
    for arguments, error, words in [
        ((gate[0], up, down), TypeError, "gate is a GPTQLinear; wanted a sequence"),
        ((gate, up[:2], down), ValueError, "3, 2 and 3 layers"),
        (([], [], []), ValueError, "at least one"),
        ((gate, up, [*down[:2], torch.nn.Linear(64, 128)]), TypeError, r"down\[2\] is a Linear"),
        ((gate, ternary[1], down), TypeError, r"up\[0\] is a BitLinear; wanted a GPTQLinear"),
        ((gate, down, up), ValueError, r"up\[0\] maps 64 inputs to 128 outputs; wanted 128 to 64"),
        (([normed] * 3, *ternary[1:]), ValueError, r"gate\[0\] has a norm"),
        ((gate, up, [GPTQLinear.from_float(torch.ones(128, 64)).to("meta")] * 3), ValueError, "is on meta"),
    ]:
        with pytest.raises(error, match=words):
            Experts(*arguments)
    with pytest.raises(ValueError, match="activation is 'tanh'; wanted one of silu"):
        Experts(gate, up, down, activation="tanh")
    for arguments, words in [
        (("row", 0, 2), "'expert' or 'width'"),
        (("expert", 0, 4), "at most 3"),
        (("width", 0, 2), "ternary"),
    ]:
        with pytest.raises(ValueError, match=words):
            Experts(*ternary).shard(*arguments)


def test_bad_arguments_are_named():
    subject = made("gptq")
    x, ids, weights = subject.inputs(4)
    for arguments, error, words in [
        ((x[:, :64], ids, weights), ValueError, r"x has shape \[4, 64\]"),
        ((x, weights, ids), TypeError, "ids has dtype float32"),
        ((x, ids.tolist(), weights), TypeError, "ids is a list"),
        ((x, ids[:3], weights[:3]), ValueError, r"ids has shape \[3, 2\]; wanted \[4, k\]"),
        ((x, ids, weights[:, :1]), ValueError, r"weights has shape \[4, 1\]"),
        ((x, ids, weights.double()), TypeError, "weights has dtype float64"),
        ((x, ids.to("meta"), weights), ValueError, "ids is on meta"),
    ]:
        with pytest.raises(error, match=words):
            subject.layer(*arguments)
