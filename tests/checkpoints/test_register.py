"""After `register()`, transformers' own loaders give our layers."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.quantizers import AutoQuantizationConfig

import cute_lowbit
from cute_lowbit.layers.linear import PackedLinear
from tests.checkpoints import made
from tests.checkpoints.made import DATA, Q_PROJ, error, logits
from tests.checkpoints.made_floats import float_model

Auto = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def registered(may_register):
    cute_lowbit.register()
    cute_lowbit.register()


def in_a_side_file(folder, make, name, wrap):
    make(folder)
    settings = made.settings_in(folder)
    (folder / name).write_text(json.dumps(wrap(settings)))
    made.edit_model_config(folder, quantization_config=None)


MAKERS = {
    **{
        name: lambda f, name=name: made.grouped_model(f, name)
        for name in ("gptq", "awq", "compressed-tensors")
    },
    "auto-round": lambda folder: shutil.copytree(DATA / "autoround-w4", folder),
    "bitnet": made.bitnet_model,
    "qtip": made.qtip_model,
    "fp8": lambda folder: float_model(folder, "fp8", "block"),
    "modelopt": lambda folder: float_model(folder, "modelopt", "nvfp4"),
    "gptq beside": lambda folder: in_a_side_file(folder, made.grouped_model, "quantize_config.json", dict),
    "modelopt beside": lambda folder: in_a_side_file(
        folder, MAKERS["modelopt"], "hf_quant_config.json", lambda settings: {"quantization": settings}
    ),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_both_doors_give_one_model(tmp_path, kind):
    MAKERS[kind](folder := tmp_path / "model")
    ours = cute_lowbit.from_pretrained(folder)
    settings = getattr(transformers.AutoConfig.from_pretrained(folder), "quantization_config", None)
    as_lm_eval = {"dtype": "auto", "revision": "main", "gguf_file": None, "device_map": {"": "cpu"}}
    as_lm_eval["quantization_config"] = settings and AutoQuantizationConfig.from_dict(settings)
    for model in (Auto.from_pretrained(folder, **as_lm_eval), type(ours).from_pretrained(str(folder))):
        assert isinstance(model.get_submodule(Q_PROJ), PackedLinear)
        assert logits(model).equal(logits(ours))
    model.save_pretrained(tmp_path / "saved")
    assert logits(Auto.from_pretrained(tmp_path / "saved")).equal(logits(ours))


def test_keywords_reach_the_model(tmp_path):
    made.grouped_model(tmp_path)
    options = {
        "dtype": torch.bfloat16,
        "attn_implementation": "eager",
        "rms_norm_eps": 0.5,
        "backend": "torch",
    }
    model = Auto.from_pretrained(tmp_path, **options)
    assert (model.config._attn_implementation, model.get_submodule(Q_PROJ).backend) == ("eager", "torch")
    assert logits(model).equal(logits(cute_lowbit.from_pretrained(tmp_path, **options)))
    with pytest.raises(TypeError, match="takes no quantization_config"):
        Auto.from_pretrained(tmp_path, quantization_config=transformers.BitNetQuantConfig())
    with pytest.raises(ValueError, match="torchrun"):
        Auto.from_pretrained(tmp_path, device_map={"model": "cpu", "lm_head": "disk"})


def test_a_model_without_its_head(tmp_path):
    dense = made.grouped_model(tmp_path)
    got = transformers.AutoModel.from_pretrained(tmp_path)(made.IDS).last_hidden_state
    assert error(got, dense.model(made.IDS).last_hidden_state) < 1e-2
    with pytest.raises(ValueError, match=r"score\.weight is missing"):
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)


def test_a_pipeline(tmp_path):
    made.grouped_model(tmp_path, model=made.dense_model(eos_token_id=None))
    made.add_tokenizer(tmp_path)
    pipeline = transformers.pipeline("text-generation", str(tmp_path), device="cpu")
    assert isinstance(pipeline.model.get_submodule(Q_PROJ), PackedLinear)
    tokens = cute_lowbit.from_pretrained(tmp_path).generate(torch.tensor([[97, 98]]), max_new_tokens=3)[0]
    assert pipeline("ab", max_new_tokens=3, do_sample=False)[0]["generated_text"] == "".join(map(chr, tokens))


def test_a_folder_that_is_only_an_adapter(tmp_path):
    folder = shutil.copytree(DATA / "gptq-lora" / "adapter", tmp_path / "adapter")
    settings = json.loads((folder / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(DATA / "gptq-lora")
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    expected = load_file(DATA / "gptq-lora" / "expected" / "expected.safetensors")
    for loader in (Auto, transformers.LlamaForCausalLM):
        assert (
            error(logits(loader.from_pretrained(folder), expected["input_ids"]), expected["logits_adapter"])
            < 1e-2
        )


def test_dense_models_load_as_before_unless_they_are_to_be_quantised(tmp_path):
    dense = made.dense_model()
    dense.save_pretrained(tmp_path)
    model = Auto.from_pretrained(tmp_path)
    assert logits(model).equal(logits(dense)) and not hasattr(model, "hf_quantizer")
    assert (
        type(Auto.from_pretrained(tmp_path, quantize="int8").get_submodule(Q_PROJ)) is cute_lowbit.GPTQLinear
    )


def test_each_process_gets_the_whole_model(tmp_path, monkeypatch):
    dense = made.grouped_model(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert error(logits(Auto.from_pretrained(tmp_path)), logits(dense)) < 1e-2


def test_nothing_changes_until_it_is_called():
    code = f"""
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING as table
before = dict(table), vars(transformers.PreTrainedModel)["from_pretrained"]
import cute_lowbit
cute_lowbit.from_pretrained({str(DATA / "ct-nvfp4")!r})
assert table.items() >= before[0].items()
assert vars(transformers.PreTrainedModel)["from_pretrained"] is before[1]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
