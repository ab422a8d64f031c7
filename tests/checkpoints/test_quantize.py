"""`quantize=`: a dense checkpoint is rounded while it loads, and saved in a maker's format."""

import pickle

import pytest
import torch

from cute_lowbit import FP4Linear, GPTQLinear, cli, from_pretrained
from cute_lowbit.checkpoints.tensors import Tensors
from cute_lowbit.cli import answer
from tests.checkpoints import made
from tests.checkpoints.made import Q_PROJ, error, logits, settings_in
from tests.support.small_floats import fp4_values

# The relative RMS error of rounding Gaussian weights, with a margin of about a tenth.
ERRORS = {"int4": 0.112, "int8": 0.0068, "nvfp4": 0.105, "mxfp4": 0.128}


def saved_dense(folder, model_type="llama", **options):
    dense = made.dense_model(model_type, **{"num_hidden_layers": 1, **options})
    dense.save_pretrained(folder)
    return dense


@pytest.mark.parametrize("model_type", ["qwen2", "gpt2"])
@pytest.mark.parametrize("choice", ERRORS)
def test_rounding_saving_and_loading_again(tmp_path, choice, model_type):
    dense = saved_dense(tmp_path, model_type, tie_word_embeddings=True)
    model = from_pretrained(tmp_path, quantize=choice, dtype="float32")
    assert model.lm_head.weight is model.get_input_embeddings().weight
    for name, twin in made.projections(dense).items():
        layer, weight = model.get_submodule(name), twin.weight.T if model_type == "gpt2" else twin.weight
        assert type(layer) is (GPTQLinear if "int" in choice else FP4Linear)
        assert (layer.dequantize() - weight).norm() < ERRORS[choice] * weight.norm()
        weight.copy_(layer.dequantize())
    assert error(logits(model), logits(dense)) < 2e-3
    model.save_pretrained(tmp_path / "saved")
    assert logits(from_pretrained(tmp_path / "saved", dtype="float32")).equal(logits(model))
    assert logits(pickle.loads(pickle.dumps(model))).equal(logits(model))
    assert settings_in(tmp_path / "saved")["quant_method"] == (
        "gptq" if "int" in choice else "compressed-tensors"
    )


def test_layers_that_engines_join_share_their_global_scale(tmp_path):
    dense = made.dense_model(num_hidden_layers=1)
    dense.model.layers[0].self_attn.k_proj.weight.mul_(3)
    dense.save_pretrained(tmp_path)
    from_pretrained(tmp_path, quantize="nvfp4").save_pretrained(tmp_path / "saved")
    tensors, divisors = made.tensors_in(tmp_path / "saved"), {}
    for name, twin in made.projections(dense).items():
        divisor = divisors[name.split(".")[-1][0]] = float(tensors[f"{name}.weight_global_scale"])
        values = fp4_values(tensors[f"{name}.weight_packed"], tensors[f"{name}.weight_scale"]) / divisor
        assert (values - twin.weight).norm() < ERRORS["nvfp4"] * twin.weight.norm()
    assert divisors["q"] == divisors["k"] == divisors["v"] != divisors["g"] == divisors["u"] != divisors["d"]


@pytest.mark.parametrize("choice", ["int4", "nvfp4"])
def test_dense_layers_are_read_one_group_at_a_time(tmp_path, monkeypatch, choice):
    saved_dense(tmp_path, num_hidden_layers=3)
    read, alive, counts = Tensors.read, [], []

    def counting(self, name, *arguments, **options):
        tensor = read(self, name, *arguments, **options)
        if name.endswith("_proj.weight"):
            alive.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
            counts.append(sum(not storage.expired() for storage in alive))
        return tensor

    monkeypatch.setattr(Tensors, "read", counting)
    from_pretrained(tmp_path, quantize=choice)
    assert (len(counts), max(counts)) == (21, 3 if choice == "nvfp4" else 1)


def test_a_width_that_the_format_cannot_take_stays_dense(tmp_path):
    saved_dense(tmp_path, intermediate_size=80)
    model = from_pretrained(tmp_path, quantize="mxfp4")
    assert type(model.model.layers[0].mlp.down_proj) is torch.nn.Linear
    model.save_pretrained(tmp_path / "saved")
    assert settings_in(tmp_path / "saved")["ignore"] == ["lm_head", "model.layers.0.mlp.down_proj"]
    assert logits(from_pretrained(tmp_path / "saved")).equal(logits(model))


def test_what_cannot_be_quantised_is_named(tmp_path):
    saved_dense(tmp_path / "dense")
    saved_dense(tmp_path / "experts", "llama4_text", num_local_experts=2, intermediate_size_mlp=64)
    saved_dense(tmp_path / "narrow", hidden_size=24, intermediate_size=40)
    made.grouped_model(tmp_path / "gptq")
    made.edit_tensors(tmp_path / "dense", {f"{Q_PROJ}.weight": torch.full((128, 128), torch.nan)})
    for folder, choice, words in [
        ("dense", None, "set quantize"),
        ("dense", "int3", "quantize is 'int3'"),
        ("dense", "nvfp4", "q_proj.weight holds numbers that are not finite"),
        ("experts", "int4", "mixture of experts"),
        ("narrow", "mxfp4", "no linear layer whose width"),
        ("gptq", "int4", "already quantised"),
    ]:
        with pytest.raises(ValueError, match=words):
            from_pretrained(tmp_path / folder, quantize=choice)


def test_the_command(tmp_path, capsys):
    saved_dense(tmp_path, eos_token_id=None)
    made.add_tokenizer(tmp_path)
    options = ["--raw", "--prompt", "ab", "--max-new-tokens", "5", "--device", "cpu", "--dtype", "float32"]
    assert cli.main(["generate", str(tmp_path), "--quantize", "mxfp4", *options]) == 0
    model = from_pretrained(tmp_path, quantize="mxfp4", dtype="float32")
    tokens = model.generate(torch.tensor([[97, 98]]), max_new_tokens=5, do_sample=False)[0, 2:]
    assert capsys.readouterr().out == "".join(map(chr, tokens)) + "\n"


@pytest.mark.parametrize(
    ("options", "limit", "expands"),
    [
        ([], 2**31, True),
        ([], 2**10, False),
        (["--backend", "torch"], 2**31, False),
        (["--activations", "fp4"], 2**31, False),
    ],
)
def test_without_a_c_product_the_command_expands_a_small_model_and_says_so(
    tmp_path, capsys, monkeypatch, options, limit, expands
):
    saved_dense(tmp_path)
    made.add_tokenizer(tmp_path)
    given = []
    monkeypatch.setattr(answer.expansion.cpu, "is_available", lambda: False)
    monkeypatch.setattr(answer, "_MOST_EXPANDED_BYTES", limit)
    monkeypatch.setattr(answer._Answer, "give", lambda self: given.append(self.model))
    cli.main(["generate", str(tmp_path), "--quantize", "mxfp4", "--prompt", "a", "--device", "cpu", *options])
    assert type(given[0].get_submodule(Q_PROJ)) is (torch.nn.Linear if expands else FP4Linear)
    assert ("expanded the weights" in capsys.readouterr().err) == expands
