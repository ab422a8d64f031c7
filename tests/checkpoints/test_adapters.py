"""LoRA through the real PEFT, and a model that is made dense again."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bench import lora
from cute_lowbit import from_pretrained
from cute_lowbit.layers.linear import PackedLinear
from tests.checkpoints import made
from tests.checkpoints.made import DATA, IDS, error, logits
from tests.checkpoints.made_floats import float_model
from tests.generation.common import stepwise

MAKERS = {
    "gptq": made.grouped_model,
    "gpt2": lambda folder: made.grouped_model(folder, model=made.dense_model("gpt2")),
    "qtip": lambda folder: made.qtip_model(folder).float(),
    "nvfp4": lambda folder: float_model(folder, "modelopt", "nvfp4"),
    "fp8": lambda folder: float_model(folder, "fp8", "block"),
}
EXPECTED = load_file(DATA / "gptq-lora" / "expected" / "expected.safetensors")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file")


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


@pytest.fixture
def adapted(tmp_path):
    """GPTQModel's folder, with PEFT's adapter in it."""
    folder = shutil.copytree(DATA / "gptq-lora", tmp_path / "model")
    for path in (folder / "adapter").iterdir():
        shutil.copy(path, folder)
    return folder


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8-sig")


def assert_adapted(model):
    assert error(logits(model, EXPECTED["input_ids"]), EXPECTED["logits_adapter"]) < 1e-2


@pytest.mark.parametrize("kind", MAKERS)
def test_an_adapters_gradients_are_those_over_the_dense_twin(tmp_path, kind):
    dense = MAKERS[kind](tmp_path)
    gradients = []
    for model in (dense, from_pretrained(tmp_path, dtype="float32")):
        model = with_lora(model, init_lora_weights=False).eval()
        model(IDS, labels=IDS).loss.backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    assert gradients[0].keys() == gradients[1].keys() and len(gradients[0]) >= 14
    assert max(error(gradients[1][name], want) for name, want in gradients[0].items()) < 2e-2


@pytest.mark.parametrize("kind", ["gptq", "nvfp4", "bitnet"])
def test_training_lowers_the_loss_and_the_adapter_loads_again(tmp_path, kind):
    if kind == "bitnet":
        made.bitnet_model(tmp_path, use_rms_norm=True)
    else:
        MAKERS[kind](tmp_path)
    model = with_lora(from_pretrained(tmp_path, dtype="bfloat16")).train()
    model.gradient_checkpointing_enable()
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2), []
    for _ in range(6):
        losses.append(loss := model(IDS, labels=IDS).loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]
    model.eval().save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(from_pretrained(tmp_path, dtype="bfloat16"), tmp_path / "adapter")
    assert logits(again).equal(logits(model))
    assert error(logits(from_pretrained(tmp_path / "adapter", dtype="bfloat16")), logits(model)) < 0.1


def test_transformers_trainer(tmp_path):
    made.grouped_model(tmp_path)
    model = with_lora(from_pretrained(tmp_path, dtype="bfloat16"))
    arguments = transformers.TrainingArguments(
        str(tmp_path / "run"), max_steps=4, learning_rate=1e-2, logging_steps=1, use_cpu=True, report_to=[]
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in IDS]
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]
    assert (tmp_path / "run" / "checkpoint-4" / "adapter_model.safetensors").exists()


def test_the_benchmark_trains_both_models_alike():
    sizes = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "vocab_size": 256}
    sizes = lora.LLAMA_3_8B | sizes | {"num_attention_heads": 4, "num_key_value_heads": 2}
    for is_packed in (False, True):
        modules = lora.build(is_packed, "cpu", 4, sizes).modules()
        assert sum(isinstance(module, PackedLinear) for module in modules) == 14 * is_packed
    record = lora.record_of("cpu", 32, 4, 3, sizes)
    ours, dense = (torch.tensor(row["losses"]) for row in record["rows"].values())
    assert (ours - dense).abs().max() < 0.05 * (dense[0] - dense[-1])
    assert "| dense |" in lora.table(record) and "(1.00x)" in lora.table(record)


def test_an_adapter_beside_the_model_or_alone(adapted, tmp_path):
    assert_adapted(model := from_pretrained(adapted))
    model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved" / "model.safetensors").exists()
    with pytest.raises(ValueError, match="base_model_name_or_path is missing"):
        from_pretrained(adapted / "adapter")
    for folder in (adapted / "adapter", tmp_path / "saved"):
        edit_adapter(folder, base_model_name_or_path=str(DATA / "gptq-lora"))
        assert_adapted(from_pretrained(folder))


def test_dora_keeps_its_magnitudes(tmp_path):
    made.grouped_model(tmp_path)
    model = with_lora(from_pretrained(tmp_path, dtype="float32"), use_dora=True).eval()
    plain = logits(model)
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data.mul_(0.5 + torch.rand_like(parameter))
    model.save_pretrained(tmp_path / "adapter")
    got = logits(from_pretrained(tmp_path / "adapter", dtype="float32"))
    assert error(got, logits(model)) < 1e-4 and error(got, plain) > 0.1


def test_an_adapter_that_does_not_fit_is_named(adapted):
    path, stray = (
        adapted / "adapter_model.safetensors",
        "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight",
    )
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    first = next(iter(tensors))
    for changed, words in [
        (tensors | {stray: torch.ones(4, 128)}, "up_proj.lora_A.* is no tensor of the adapter"),
        ({name: tensor for name, tensor in tensors.items() if name != first}, "is missing"),
        (tensors | {first: torch.ones(3, 3)}, "does not fit"),
    ]:
        save_file(changed, path)
        with pytest.raises(ValueError, match=words):
            from_pretrained(adapted)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"no adapter_model\.safetensors"):
        from_pretrained(adapted)
    for key, value in [
        ("brand_new", True),
        ("megatron_config", {"a": 1}),
        ("r", "4"),
        ("lora_alpha", torch.nan),
        ("peft_type", "OTHER"),
    ]:
        edit_adapter(adapted, **{key: value})
        with pytest.raises(ValueError, match=rf"adapter_config\.json: {key} is"):
            from_pretrained(adapted)
        edit_adapter(adapted, **{key: None})


def test_no_save_loses_an_adapter_or_gains_one(adapted, tmp_path):
    model = from_pretrained(DATA / "gptq-lora")
    with pytest.raises(ValueError, match="loading would add that adapter"):
        model.save_pretrained(adapted)
    wrapped = with_lora(model)
    with pytest.raises(ValueError, match="save the PeftModel"):
        model.save_pretrained(tmp_path / "saved")
    wrapped.unload().save_pretrained(tmp_path / "saved")
    assert logits(from_pretrained(tmp_path / "saved")).equal(logits(model))


@pytest.mark.parametrize("kind", ["gptq", "gpt2"])
def test_merging_needs_a_dense_model(tmp_path, kind):
    MAKERS[kind](tmp_path)
    model = with_lora(from_pretrained(tmp_path, dtype="float32"), init_lora_weights=False).eval()
    want = logits(model)
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="dequantize"):
            model.merge_adapter(safe_merge=safe_merge)
    model.dequantize()
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), want) < 2e-3


def test_the_fast_loop_keeps_adapters_and_hooks(adapted):
    ids = EXPECTED["input_ids"]
    got = stepwise(from_pretrained(adapted), ids, ids.shape[1] - 1, runner=None)
    assert error(got, EXPECTED["logits_adapter"][:, -2:]) < 1e-2

    plain = from_pretrained(DATA / "gptq-lora")
    for change in (
        lambda mlp: mlp.up_proj.register_forward_hook(lambda module, inputs, y: -y),
        lambda mlp: mlp.register_forward_pre_hook(lambda module, inputs: (2 * inputs[0],)),
        lambda mlp: setattr(mlp, "forward", torch.zeros_like),
    ):
        change((model := copy.deepcopy(plain)).model.layers[0].mlp)
        want, got = logits(model, ids)[:, -2:], stepwise(model, ids, ids.shape[1] - 1, runner=None)
        assert error(got, want) < 1e-2 < error(want, EXPECTED["logits"][:, -2:])
    assert error(stepwise(plain, ids, ids.shape[1] - 1), EXPECTED["logits"][:, -2:]) < 1e-2


def with_activation_scales(folder):
    made.grouped_model(folder, "awq")
    made.edit_tensors(folder, {"model.layers.1.mlp.act_fn.scales": (0.5 + torch.rand(192)).half()})


@pytest.mark.parametrize(
    "make",
    [*MAKERS.values(), with_activation_scales, lambda f: shutil.copytree(DATA / "gptq-rotation", f)],
    ids=[*MAKERS, "awq", "rotation"],
)
def test_dequantize_gives_a_model_that_transformers_loads(tmp_path, make):
    make(tmp_path / "packed")
    model = from_pretrained(tmp_path / "packed", dtype="float32")
    want = logits(model)
    assert model.dequantize() is model
    assert not any(isinstance(module, PackedLinear) for module in model.modules())
    assert error(logits(model), want) < 2e-3
    model.save_pretrained(tmp_path / "dense")
    assert (
        not {"quantization_config", "quip_params"}
        & json.loads((tmp_path / "dense/config.json").read_text()).keys()
    )
    assert logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")).equal(logits(model))


def test_dequantize_refuses_a_norm_inside_a_layer(tmp_path):
    made.bitnet_model(tmp_path, use_rms_norm=True)
    with pytest.raises(ValueError, match="use_rms_norm"):
        from_pretrained(tmp_path).dequantize()
