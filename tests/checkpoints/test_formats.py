"""Each format loads to the right logits, and saves to what was loaded."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from cute_lowbit import BitLinear, GPTQLinear, TrellisLinear, from_pretrained
from cute_lowbit.checkpoints.tensors import Tensors
from tests.checkpoints import made
from tests.checkpoints.made import Q_PROJ, error, logits
from tests.support import machines

FP16_ERROR = 5e-3
BITNET_VARIANTS = {
    "divides": {},
    "divides, whatever the mode": {"quantization_mode": "online"},
    "multiplies": {"linear_class": "autobitlinear"},
    "online": {"linear_class": "autobitlinear", "quantization_mode": "online"},
}


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def assert_round_trip(model, folder, same_tensors=True):
    copy = folder / "saved"
    model.save_pretrained(copy)
    assert logits(from_pretrained(copy)).equal(logits(model))
    before, after = made.tensors_in(folder), made.tensors_in(copy)
    if same_tensors:
        assert after.keys() == before.keys()
        for name, tensor in before.items():
            torch.testing.assert_close(after[name], tensor, rtol=2e-7, atol=0)
    return json.loads((copy / "config.json").read_text())


@pytest.mark.parametrize("variant", BITNET_VARIANTS)
@pytest.mark.parametrize("model_type", ["bitnet", "llama"])
def test_bitnet_matches_transformers(tmp_path, variant, model_type):
    """The Llama has biases, a norm in each projection and widths that need padding."""
    plain = model_type == "bitnet"
    dense = made.dense_model(
        model_type, **{} if plain else {"attention_bias": True, "intermediate_size": 200}
    )
    theirs = made.bitnet_model(tmp_path, dense, use_rms_norm=not plain, **BITNET_VARIANTS[variant])
    ours = from_pretrained(tmp_path)
    assert type(ours) is type(theirs)
    assert count(ours, BitLinear) == 14
    # A last-bit difference now and then moves a code, which changes that token and the later ones.
    errors = (logits(ours) - logits(theirs)).abs().amax(dim=-1) / logits(theirs).abs().max()
    assert errors.max() < 3e-2
    assert errors.min() < 1e-5
    saved = assert_round_trip(ours, tmp_path, same_tensors=variant != "online")
    assert transformers.BitNetQuantConfig(**saved["quantization_config"]).to_dict() == (
        theirs.config.quantization_config.to_dict()
    )


@pytest.mark.parametrize("variant", ["divides", "multiplies", "online"])
def test_bf16_bitnet_quantises_in_its_makers_type(tmp_path, variant):
    theirs = made.bitnet_model(tmp_path, dtype=torch.bfloat16, **BITNET_VARIANTS[variant])
    ours = from_pretrained(tmp_path)
    x = torch.randn(64, 128).bfloat16()
    layer = ours.get_submodule(Q_PROJ)
    worked = x if variant == "divides" else x.float()
    s = 127 / worked.abs().amax(dim=-1, keepdim=True)
    want = ((worked * s).round().clamp(-128, 127).double() / s.double()) @ layer.dequantize().double().T
    assert (layer(x) != want.bfloat16()).float().mean() < 0.01
    assert error(logits(ours), logits(theirs)) < 0.1
    assert_round_trip(ours, tmp_path, same_tensors=variant != "online")


@pytest.mark.parametrize(
    "options",
    [
        {"version": 1, "sym": True},
        {"version": 1, "act_order": True, "group_size": 128},
        {"bits": 2},
        {"bits": 3, "act_order": True},
        {"bits": 8, "group_size": -1},
    ],
    ids=str,
)
def test_gptq(tmp_path, options):
    dense = made.grouped_model(tmp_path, **options)
    model = from_pretrained(tmp_path)
    assert count(model, GPTQLinear) == 14
    assert model.get_submodule(Q_PROJ).dequantize().equal(dense.get_submodule(Q_PROJ).weight.half())
    assert error(logits(model), logits(dense)) < FP16_ERROR
    assert assert_round_trip(model, tmp_path)["quantization_config"]["quant_method"] == "gptq"


@pytest.mark.parametrize(("model_type", "options"), [("qwen2", {"tie_word_embeddings": True}), ("gpt2", {})])
def test_gptq_with_biases_and_tied_embeddings(tmp_path, model_type, options):
    dense = made.grouped_model(tmp_path, model=made.dense_model(model_type, **options))
    model = from_pretrained(tmp_path)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert error(logits(model), logits(dense)) < FP16_ERROR
    assert_round_trip(model, tmp_path)


def test_gptq_with_overrides_a_dense_layer_and_a_quantised_head(tmp_path):
    special = {Q_PROJ: {"bits": 8, "group_size": 64}, "model.layers.1.mlp.up_proj": None, "lm_head": {}}
    dense = made.grouped_model(tmp_path, special=special)
    rules = {
        r"-:.*1\.mlp\.up": {},
        r"+:.*\.0\..*q_proj": {"bits": 8, "group_size": 64},
        "k_proj": {"bits": 2},
    }
    made.edit_config(tmp_path, dynamic=rules, lm_head=True)
    model = from_pretrained(tmp_path)
    assert isinstance(model.lm_head, GPTQLinear)
    assert error(logits(model), logits(dense)) < FP16_ERROR
    assert_round_trip(model, tmp_path)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("awq", {}),
        ("compressed-tensors", {"act_order": True}),
        ("compressed-tensors", {"bits": 3}),
        ("compressed-tensors", {"bits": 8}),
        ("compressed-tensors", {"sym": True, "group_size": -1}),
    ],
    ids=str,
)
def test_neighbours_convert_without_loss(tmp_path, method, options):
    dense = made.grouped_model(tmp_path, method, **options)
    model = from_pretrained(tmp_path)
    for name, layer in made.projections(dense).items():
        assert model.get_submodule(name).dequantize().equal(layer.weight.half())
    assert error(logits(model), logits(dense)) < FP16_ERROR
    saved = assert_round_trip(model, tmp_path, same_tensors=False)["quantization_config"]
    assert (saved["quant_method"], saved["checkpoint_format"]) == ("gptq", "gptq_v2")


@pytest.mark.parametrize(("bits", "split_for_tp"), [(2, False), (3, True)])
def test_qtip_matches_float64(tmp_path, bits, split_for_tp):
    exact = made.qtip_model(tmp_path, bits, split_for_tp)
    model = from_pretrained(tmp_path)
    assert count(model, TrellisLinear) == 13
    assert error(logits(model), logits(exact)) < FP16_ERROR
    saved = assert_round_trip(model, tmp_path)
    assert saved["quip_params"]["K"] == bits
    assert "quantization_config" not in saved


def test_it_is_an_ordinary_model(tmp_path):
    dense = made.grouped_model(tmp_path)
    transformers.GenerationConfig(max_new_tokens=5, eos_token_id=1).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, dtype="bfloat16", attn_implementation="eager", backend="torch")
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert model.get_submodule(Q_PROJ).backend == "torch"
    assert model.model.norm.weight.equal(dense.model.norm.weight.bfloat16())
    assert error(logits(model), logits(dense)) < 8 * FP16_ERROR
    text = model.generate(made.IDS[:1])
    assert text.shape == (1, 13)
    assert text[0, 8] == logits(model)[0, -1].argmax()


def peak_bytes(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    changes = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    return torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max()


@pytest.mark.parametrize("method", ["gptq", "bitnet"])
def test_loading_takes_little_more_than_the_checkpoint(tmp_path, monkeypatch, method):
    dense = made.dense_model(num_hidden_layers=1, hidden_size=256, intermediate_size=512, vocab_size=1024)
    if method == "gptq":
        made.grouped_model(tmp_path, model=dense, act_order=True, group_size=128)
    else:
        made.bitnet_model(tmp_path, dense, torch.bfloat16)
    tensors = made.tensors_in(tmp_path)
    deep = {name.replace(".0.", f".{i}."): t.clone() for name, t in tensors.items() for i in range(12)}
    save_file(deep, tmp_path / "model.safetensors")
    size = sum(tensor.nbytes for tensor in deep.values())
    read = Tensors.read
    # The profiler sees only what PyTorch allocates.
    monkeypatch.setattr(Tensors, "read", lambda *arguments: read(*arguments).clone())
    assert 0.9 * size < peak_bytes(lambda: from_pretrained(tmp_path, num_hidden_layers=12)) < 1.3 * size


@machines.gpu_only
@pytest.mark.parametrize("method", ["gptq", "bitnet", "qtip"])
def test_loading_onto_a_gpu(tmp_path, method):
    make = {"gptq": made.grouped_model, "bitnet": made.bitnet_model, "qtip": made.qtip_model}[method]
    want = logits(make(tmp_path))
    model = from_pretrained(tmp_path, device_map=machines.GPU_DEVICE)
    got = logits(model)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"cuda"}
    assert error(got, want) < (3e-2 if method == "bitnet" else FP16_ERROR)
    assert logits(from_pretrained(tmp_path).to(machines.GPU_DEVICE)).equal(got)
    model.save_pretrained(tmp_path / "saved")
    assert logits(from_pretrained(tmp_path / "saved", device_map="auto")).equal(got)
