"""Mixtures of experts, in each maker's naming. `test_makers.py` holds real folders to their logits."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import cute_lowbit
from cute_lowbit import Experts, GPTQLinear, from_pretrained
from cute_lowbit.checkpoints import expansion
from cute_lowbit.checkpoints.tensors import Tensors
from cute_lowbit.formats.gptq.format import Gptq
from tests.checkpoints import made
from tests.checkpoints.made import error, logits, settings_in
from tests.support import gptq
from tests.support.compare import assert_same_bits

MIXTRAL, GPT_OSS = made.DATA / "mixtral-gptq", made.DATA / "gptoss-mxfp4"
EXPERTS = "model.layers.0.block_sparse_moe.experts"


def dense_mixture(model_type="qwen3_moe", **options):
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1, "head_dim": 32}
    return made.dense_model(model_type, **sizes, moe_intermediate_size=96, **options)


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize("name", ["mixtral-gptq", "gptoss-mxfp4", "qwen3moe-nvfp4"])
def test_saving_gives_the_makers_tensors_back(name, tmp_path):
    from_pretrained(made.DATA / name).save_pretrained(tmp_path)
    saved, given = made.tensors_in(tmp_path), made.tensors_in(made.DATA / name)
    assert saved.keys() == given.keys()
    for key in (key for key in given if "experts" in key):
        assert_same_bits(saved[key], given[key])


@pytest.mark.parametrize("name", ["deepseek-w4a16", "gptoss-mxfp4"])
def test_the_other_door_and_expanding(name, may_register, monkeypatch):
    expected = load_file(made.DATA / name / "expected" / "expected.safetensors")
    cute_lowbit.register()
    model, twin = (
        transformers.AutoModelForCausalLM.from_pretrained(made.DATA / name, dtype="float32") for _ in range(2)
    )
    assert isinstance(model.model.layers[1].mlp.experts, Experts)
    count = model.num_parameters()
    monkeypatch.setattr(expansion.cpu, "is_available", lambda: True)
    assert not expansion.expand_if_small(twin, 2**30)
    monkeypatch.setattr(expansion.cpu, "is_available", lambda: False)
    assert expansion.expand_if_small(twin, 2**30)
    for dense in (model.dequantize(), twin):
        assert type(dense.model.layers[1].mlp.experts).__module__.startswith("transformers.")
        assert error(logits(dense, expected["input_ids"]), expected["logits"]) < 1e-2
        assert dense.num_parameters() == count


def test_mixtrals_other_names(tmp_path):
    folder, wanted = copy_of(MIXTRAL, tmp_path), logits(from_pretrained(MIXTRAL))
    for old, new in {"gate": "w1", "up": "w3", "down": "w2"}.items():
        made.rename_tensors(folder, rf"(experts\.\d)\.{old}_proj", rf"\1.{new}")
    assert logits(from_pretrained(folder)).equal(wanted)
    made.rename_tensors(folder, "block_sparse_moe", "mlp")
    from_pretrained(folder).save_pretrained(tmp_path)
    assert made.tensors_in(tmp_path).keys() == made.tensors_in(folder).keys()
    assert logits(from_pretrained(tmp_path)).equal(wanted)


def test_act_order_a_quantised_router_and_a_dense_layer(tmp_path):
    dense = made.dense_model("mixtral", num_local_experts=8, hidden_act="gelu_pytorch_tanh")
    block, tensors = dense.model.layers[0].mlp, {}
    matrices = {"model.layers.0.block_sparse_moe.gate": block.gate.weight}
    for e, (both, down) in enumerate(zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)):
        matrices |= {f"{EXPERTS}.{e}.w{i}": w for i, w in zip("132", (*both.chunk(2), down), strict=True)}
    for name, weight in matrices.items():
        layer = gptq.checkpoint(*weight.shape, 32, act_order=True)
        weight.copy_(layer.weights(torch.float32).T)
        tensors |= {f"{name}.weight": None} | made.named(name, made.gptq_tensors(layer))
    dense.save_pretrained(tmp_path)
    made.edit_tensors(tmp_path, tensors)
    made.edit_model_config(tmp_path, quantization_config={"quant_method": "gptq", **layer.config})
    model = from_pretrained(tmp_path, dtype="float32")
    assert [isinstance(each.mlp.experts, Experts) for each in model.model.layers] == [True, False]
    assert error(logits(model), logits(dense)) < 2e-3
    model.save_pretrained(tmp_path / "saved")
    assert logits(from_pretrained(tmp_path / "saved", dtype="float32")).equal(logits(model))


@pytest.mark.parametrize(
    ("model_type", "choice", "is_stacked"),
    [("qwen3_moe", "nvfp4", False), ("mixtral", "int8", True), ("gpt_oss", "int8", True)],
)
def test_quantising(tmp_path, monkeypatch, model_type, choice, is_stacked):
    dense = dense_mixture(model_type)
    dense.save_pretrained(tmp_path, save_original_format=not is_stacked)
    assert is_stacked == any(tensor.dim() == 3 for tensor in made.tensors_in(tmp_path).values())
    read, dims = Tensors.read, []
    monkeypatch.setattr(Tensors, "read", lambda *a, **k: dims.append((t := read(*a, **k)).dim()) or t)
    model = from_pretrained(tmp_path, quantize=choice, dtype="float32")
    assert max(dims) == 2 and isinstance(model.model.layers[0].mlp.experts, Experts)
    model.save_pretrained(tmp_path / "saved")
    wanted = logits(model)
    assert logits(from_pretrained(tmp_path / "saved", dtype="float32")).equal(wanted)
    settings = settings_in(tmp_path / "saved")
    assert any(word in str(settings.get("ignore") or settings["dynamic"]) for word in ("gate", "router"))
    assert error(logits(model.dequantize()), wanted) < 1e-2
    for name, got in model.model.layers[0].mlp.named_parameters():
        want = dense.model.layers[0].mlp.get_parameter(name)
        rounding = {"int8": 0.008, "nvfp4": 0.105}[choice] * (got.dim() == 3)
        assert (got - want).norm() <= rounding * want.norm(), name


@pytest.mark.parametrize(
    "options", [{"bits": 3, "bias": True}, {"act_order": True, "group_size": 64}], ids=str
)
def test_repacking_experts_together_gives_what_each_gives_alone(options):
    layers = [gptq.checkpoint(32, 128, **{"group_size": 32, **options}) for _ in range(3)]
    names = ("qweight", "qzeros", "scales", "g_idx", "bias", "config")
    given = [dict(zip(names, (*each.tensors(), each.bias, each.config), strict=True)) for each in layers]
    assert (Gptq.pack_together(given) is None) == ("act_order" in options)
    given = [each | {"g_idx": given[0]["g_idx"]} for each in given]
    for weights, arguments in zip(Gptq.pack_together(given), given, strict=True):
        together, alone = GPTQLinear._holding(weights), GPTQLinear(**arguments)
        assert together.dequantize().equal(alone.dequantize())
        assert all(tensor.equal(arguments[name]) for name, tensor in together.state_dict().items())
        assert together.state_dict().keys() == alone.state_dict().keys()


def test_an_adapter_of_the_experts_is_refused(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    peft.get_peft_model(from_pretrained(MIXTRAL).dequantize(), config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="adapter"):
        from_pretrained(tmp_path)


def test_adapters_learn_through_the_experts():
    ids, gradients = made.IDS, []
    for model in (
        from_pretrained(MIXTRAL, dtype="float32"),
        from_pretrained(MIXTRAL, dtype="float32").dequantize(),
    ):
        torch.manual_seed(1)
        tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "o_proj"]))
        tuned(ids, labels=ids).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in tuned.parameters() if p.requires_grad]))
    assert error(*gradients) < 1e-2


@pytest.mark.parametrize(
    ("folder", "tensors", "config", "words"),
    [
        (
            MIXTRAL,
            {f"{EXPERTS}.4.up_proj.weight": torch.ones(128, 128)},
            {},
            r"experts\.4\.up_proj\.weight has no place",
        ),
        (MIXTRAL, {f"{EXPERTS}.2.up_proj.scales": None}, {}, r"experts\.2\.up_proj\.scales is missing"),
        (MIXTRAL, {f"{EXPERTS}.2.up_proj.shift": torch.ones(1)}, {}, "shift is no part of such a layer"),
        (MIXTRAL, {"model.layers.0.mlp.experts.0.w1.qweight": torch.ones(1)}, {}, "two names of one layer"),
        (
            MIXTRAL,
            {f"{EXPERTS}.2.up_proj.scales": torch.full((2, 128), torch.inf).half()},
            {},
            "2.up_proj, scales holds inf",
        ),
        (MIXTRAL, {}, {"num_local_experts": 5}, r"experts\.4\.gate_proj\.qweight is missing"),
        (MIXTRAL, {}, {"num_local_experts": 60000}, "fewer than the 60000 experts"),
        (MIXTRAL, {}, {"hidden_act": "tanh"}, "none that Experts implements"),
        (GPT_OSS, {"model.layers.1.mlp.experts.down_proj_bias": None}, {}, "down_proj.bias is missing"),
        (GPT_OSS, {}, {"intermediate_size": 64}, r"gate_up_proj_blocks has shape \[4, 192, 5, 16\]"),
        (MIXTRAL, {}, {"quantization_config": {"quant_method": "mxfp4"}}, "only for gpt_oss"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, folder, tensors, config, words):
    made.edit_tensors(folder := copy_of(folder, tmp_path), tensors)
    made.edit_model_config(folder, **config)
    with pytest.raises(ValueError, match=words):
        from_pretrained(folder)
