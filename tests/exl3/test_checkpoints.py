"""Loading and saving what exllamav3 writes. tests/checkpoints holds the real folder to its logits."""

import copy
import json
import re
import shutil
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file

from cute_lowbit import EXL3Linear, Experts, from_pretrained
from tests.checkpoints import made
from tests.checkpoints.made import Q_PROJ, error, logits
from tests.generation.common import stepwise
from tests.support import exl3
from tests.support.compare import assert_same_bits

REAL = made.DATA / "exl3"
CODES = [("mul1", 2.5), ("mcg", 4), ("3inst", 3), ("mul1", 6)]


def marker(multiplier):
    return torch.tensor(multiplier - 2**32 * (multiplier >> 31), dtype=torch.int32)


def quantised(name, weight, bias, code):
    """That layer's tensors. The dense `weight` and `bias` take their values."""
    problem = exl3.problem(*weight.shape, *code, bias=bias is not None)
    weight.copy_(problem.dense().T)
    parts = {"trellis": problem.trellis, "suh": problem.suh, "svh": problem.svh}
    if bias is not None:
        parts["bias"] = torch.nn.functional.pad(problem.bias, (0, -problem.n % 128))
        bias.copy_(problem.bias)
    if problem.codebook != "3inst":
        parts[problem.codebook] = marker(exl3.MULTIPLIERS[problem.codebook])
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}


def write(folder, model, tensors=(), skip=()):
    """Every linear layer with a code of its own. The head has too, even if it was tied."""
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    layers, tensors = made.projections(model) | {"lm_head": model.lm_head}, dict(tensors)
    for (name, layer), code in zip(layers.items(), cycle(CODES)):
        if not name.endswith(skip):
            tensors |= quantised(name, layer.weight, layer.bias, code)
    return made.write(folder, model, tensors, quantization_config={"quant_method": "exl3", "bits": 4.0})


def assert_right(folder, dense):
    """Also after a save."""
    model = from_pretrained(folder, dtype="float32")
    assert error(logits(model), logits(dense)) < 1e-4
    model.save_pretrained(folder / "saved")
    assert logits(from_pretrained(folder / "saved", dtype="float32")).equal(logits(model))
    return model


def test_the_real_folder_is_saved_as_it_came(tmp_path):
    from_pretrained(REAL).save_pretrained(tmp_path)
    given, saved = made.tensors_in(REAL), made.tensors_in(tmp_path)
    assert saved.keys() == given.keys()
    for name, tensor in given.items():
        assert_same_bits(saved[name], tensor)
    first, second = (json.loads((each / "config.json").read_text()) for each in (REAL, tmp_path))
    assert second["quantization_config"] == first["quantization_config"]


def test_generate_gives_the_real_folders_logits():
    expected = load_file(REAL / "expected" / "expected.safetensors")
    model, ids = from_pretrained(REAL, dtype="float32"), expected["input_ids"][:1]
    output = model.generate(
        ids[:, :4],
        max_new_tokens=ids.shape[1] - 4,
        prefix_allowed_tokens_fn=lambda _, so_far: [int(ids[0, len(so_far)])],
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert error(torch.cat(output.logits), expected["logits"][0, 3:-1]) < 2e-3


def test_padding_biases_and_a_head_that_was_tied(tmp_path):
    sizes = {"vocab_size": 203, "hidden_size": 160, "intermediate_size": 200, "tie_word_embeddings": True}
    model = assert_right(tmp_path, write(tmp_path, made.dense_model("qwen2", **sizes)))
    assert isinstance(model.lm_head, EXL3Linear)
    assert made.tensors_in(tmp_path / "saved").keys() == made.tensors_in(tmp_path).keys()


def test_a_dense_layer_is_padded_too(tmp_path):
    dense = write(tmp_path, made.dense_model("qwen2"), skip="k_proj")
    plain = {name: t for name, t in made.tensors_in(tmp_path).items() if "k_proj" in name}
    made.edit_tensors(tmp_path, {name: torch.cat([t, torch.zeros_like(t)]) for name, t in plain.items()})
    assert_right(tmp_path, dense)


@pytest.mark.parametrize("model_type", ["phi3", "glm4"])
def test_joined_projections_are_stored_apart(tmp_path, model_type):
    dense, tensors = made.dense_model(model_type, pad_token_id=0), {}
    widths = {"qkv": {"q": 128, "k": 64, "v": 64}, "gate_up": {"gate": 192, "up": 192}}
    joined = {name: each for name, each in made.projections(dense).items() if re.search("qkv|gate_up", name)}
    for name, layer in joined.items():
        parent, leaf = name.removesuffix("_proj").rsplit(".", 1)
        for part, rows, code in zip(
            widths[leaf], layer.weight.split([*widths[leaf].values()]), CODES, strict=False
        ):
            tensors |= quantised(f"{parent}.{part}_proj", rows, None, code)
    write(tmp_path, dense, tensors, skip=tuple(joined))
    made.edit_tensors(tmp_path, {f"{name}.weight": None for name in joined})
    model = assert_right(tmp_path, dense)
    assert made.tensors_in(tmp_path / "saved").keys() == made.tensors_in(tmp_path).keys()
    assert logits(copy.deepcopy(model)).equal(logits(model))
    runner = "FusedRunner" if model_type == "phi3" else None
    assert error(stepwise(model, runner=runner), logits(dense)[:, 2:]) < 1e-4
    assert model.dequantize().state_dict().keys() == dense.state_dict().keys()
    assert error(logits(model), logits(dense)) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "leaves", "codes"),
    [
        ("qwen3_moe", ("gate_proj", "up_proj", "down_proj"), CODES[:1]),
        ("mixtral", ("w1", "w3", "w2"), CODES),
        ("gpt_oss", ("gate_proj", "up_proj", "down_proj"), CODES[:3]),
    ],
)
def test_experts_are_layers_of_their_own(tmp_path, model_type, leaves, codes):
    """Mixtral's here have a rate for each expert, and gpt-oss's have biases."""
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1, "head_dim": 32}
    dense, tensors, codes = made.dense_model(model_type, **sizes, moe_intermediate_size=192), {}, cycle(codes)
    name = "model.layers.0.mlp.experts"
    experts = dense.get_submodule(name)
    for index in range(3):
        first, down = experts.gate_up_proj[index], experts.down_proj[index]
        matrices = [*((each, None) for each in first.chunk(2)), (down, None)]
        if model_type == "gpt_oss":
            matrices = [(first.T[i::2], experts.gate_up_proj_bias[index, i::2]) for i in range(2)]
            matrices.append((down.T, experts.down_proj_bias[index]))
        for leaf, matrix in zip(leaves, matrices, strict=True):
            tensors |= quantised(f"{name}.{index}.{leaf}", *matrix, next(codes))
    write(tmp_path, dense, tensors)
    made.edit_tensors(tmp_path, {f"{name}.{stack}": None for stack in experts.state_dict()})
    if model_type == "mixtral":
        made.rename_tensors(tmp_path, r"\.mlp\.", ".block_sparse_moe.")
    assert isinstance(assert_right(tmp_path, dense).get_submodule(name), Experts)
    assert made.tensors_in(tmp_path / "saved").keys() == made.tensors_in(tmp_path).keys()


def test_old_files_hold_signs(tmp_path):
    write(tmp_path, made.dense_model())
    bits = torch.randint(2, (8, 16))
    signs, scales = (bits << torch.arange(16)).sum(1).to(torch.int16), (1 - 2 * bits).flatten().half()
    made.edit_tensors(tmp_path, {f"{Q_PROJ}.svh": None, f"{Q_PROJ}.sv": signs})
    assert_same_bits(from_pretrained(tmp_path).get_submodule(Q_PROJ).state_dict()["svh"], scales)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q_PROJ}.mul1": marker(0x83DCD12F)}, "mul1 holds the multiplier 0x83dcd12f"),
        ({f"{Q_PROJ}.mcg": marker(0xCBAC1FED)}, "at most one codebook"),
        ({f"{Q_PROJ}.mul2": marker(1)}, "mul2 is no part of such a layer"),
        ({f"{Q_PROJ}.suh": None}, "suh is missing"),
        ({f"{Q_PROJ}.trellis": None}, "trellis is missing"),
        ({f"{Q_PROJ}.trellis": torch.zeros(16, 8, 48, dtype=torch.int16)}, r"wanted \[8, 16, 16 \* bits\]"),
        ({"model.layers.0.mlp.gate_proj.mul1": None}, "gate_proj, .*2.5 bits"),
        ({"model.embed_tokens.trellis": torch.zeros(1)}, "embed_tokens.trellis belongs to no linear layer"),
        ({"model.layers.0.mlp.up_proj.slice.0.trellis": torch.zeros(1)}, r"up_proj\.slice\.0\.trellis"),
    ],
)
def test_tensors_that_are_refused(tmp_path, changes, words):
    made.edit_tensors(folder := shutil.copytree(REAL, tmp_path / "model"), changes)
    with pytest.raises(ValueError, match=f"model.safetensors: .*{words}"):
        from_pretrained(folder)


def test_settings_are_harmless_or_refused(tmp_path):
    folder = shutil.copytree(REAL, tmp_path / "model")
    made.edit_config(folder, vision_bits=6, original_quantization_config={"quant_method": "fp8"})
    from_pretrained(folder)
    made.edit_config(folder, hadamard_size=64)
    with pytest.raises(ValueError, match="hadamard_size is 64"):
        from_pretrained(folder)


def test_a_model_whose_weights_exllamav3_rescales_is_refused(tmp_path):
    made.edit_model_config(folder := shutil.copytree(REAL, tmp_path / "model"), model_type="mistral4")
    with pytest.raises(ValueError, match="model_type is 'mistral4', whose weights"):
        from_pretrained(folder)
