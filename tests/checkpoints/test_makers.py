"""Folders that real quantisers wrote, and the conventions of each maker and architecture."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from cute_lowbit import from_pretrained
from cute_lowbit.checkpoints.wrappers import Rotation
from cute_lowbit.ops import hadamard_matrices
from tests.checkpoints import made
from tests.checkpoints.made import Q_PROJ, error, logits
from tests.generation.common import stepwise
from tests.support import gptq
from tests.support.machines import ONE_OF_EACH, on

REAL = sorted(made.DATA.iterdir())


def assert_right(folder, dense):
    """Also after a save, and under the names that the tensors came with."""
    model = from_pretrained(folder)
    assert error(logits(model), logits(dense)) < 1e-2
    model.save_pretrained(folder / "saved")
    assert logits(from_pretrained(folder / "saved")).equal(logits(model))
    owners = [{name.rpartition(".")[0] for name in made.tensors_in(f)} for f in (folder, folder / "saved")]
    assert owners[0] == owners[1]
    return model


@pytest.mark.parametrize("folder", REAL, ids=lambda folder: folder.name)
def test_real_folders_give_their_makers_logits(folder, tmp_path):
    expected = load_file(folder / "expected" / "expected.safetensors")
    model = from_pretrained(folder, dtype="float16")
    got = logits(model, expected["input_ids"])
    assert error(got, expected["logits"]) < 1e-2
    model.save_pretrained(tmp_path)
    assert logits(from_pretrained(tmp_path), expected["input_ids"]).equal(got)
    ids = expected["input_ids"]
    runner = None if model.config.model_type in ("deepseek_v3", "qwen2_5_vl") else "FusedRunner"
    assert error(stepwise(model, ids, ids.shape[1] - 1, runner), expected["logits"][:, -2:]) < 1e-2


@on(ONE_OF_EACH)
@pytest.mark.parametrize(("width", "order", "doubled"), [(192, 12, False), (160, 20, True), (128, 1, False)])
def test_a_rotation_is_its_makers_matrix(machine, width, order, doubled):
    """GPTQModel doubles the matrix of order 20 on the left, and any other on the right."""
    two, matrix = (
        torch.tensor([[1.0, 1.0], [1.0, -1.0]]),
        torch.tensor(hadamard_matrices.matrix(order)).float(),
    )
    matrix = torch.kron(two, matrix) if doubled else matrix
    while len(matrix) < width:
        matrix = torch.kron(matrix, two)
    x = torch.randn(3, width).half()
    with machine.running():
        got = Rotation(width, "auto").half().to(machine.device)(machine.put(x))
    assert error(got.cpu(), x.float() @ matrix.T / width**0.5) < 2e-3


@pytest.mark.parametrize(
    ("model_type", "options", "renaming"),
    [
        ("gpt2", {}, (r"^transformer\.", "")),
        ("gpt_neox", {"intermediate_size": 128}, (r"^lm_head\.", "embed_out.")),
        ("mamba", {"time_step_rank": 32, "state_size": 16}, None),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, None),
    ],
)
def test_renamed_tensors_and_code_that_reads_weights(tmp_path, model_type, options, renaming):
    model = made.dense_model(model_type, **options)
    dense = made.grouped_model(
        tmp_path, model=model, special={"lm_head": {}} if model_type == "gpt_neox" else {}
    )
    if renaming:
        made.rename_tensors(tmp_path, *renaming)
    assert assert_right(tmp_path, dense).num_parameters() == dense.num_parameters()


def test_awq_activation_scales(tmp_path):
    dense = made.grouped_model(tmp_path, "awq")
    scales = (0.5 + torch.rand(192)).half()
    made.edit_tensors(tmp_path, {"model.layers.1.mlp.act_fn.scales": scales})
    dense.model.layers[1].mlp.down_proj.weight.div_(scales)
    model = assert_right(tmp_path, dense)
    assert all(t.equal(made.tensors_in(tmp_path)[n]) for n, t in made.tensors_in(tmp_path / "saved").items())
    assert error(stepwise(model, runner=None), logits(dense)[:, 2:]) < 1e-2


def test_awq_without_zero_points_has_to_store_eights(tmp_path):
    made.grouped_model(tmp_path, "awq")
    made.edit_config(tmp_path, zero_point=False)
    with pytest.raises(ValueError, match="set zero_point to true"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("packing", "method", "version"),
    [("auto_round:auto_gptq", "gptq", 1), ("auto_round", "gptq", 2), ("auto_round:auto_awq", "awq", 2)],
)
def test_auto_round_with_settings_for_single_layers(tmp_path, packing, method, version):
    special = {Q_PROJ: {"group_size": 64}, "model.layers.1.mlp.up_proj": {"group_size": 128}}
    dense = made.grouped_model(tmp_path, method, special=special, version=version)
    extra = {Q_PROJ: {"group_size": 64}, r"1\.mlp\.up.*": {"group_size": 128}, "lm_head": {"bits": 16}}
    settings = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32}
    made.edit_model_config(tmp_path, quantization_config={**settings, "sym": False, "extra_config": extra})
    assert_right(tmp_path, dense)


@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
def test_a_quantised_embedding(tmp_path, method):
    model = made.dense_model(vocab_size=160, tie_word_embeddings=True)
    assert_right(tmp_path, made.grouped_model(tmp_path, method, model, {"model.embed_tokens": {}}))


def test_older_spellings_of_compressed_tensors(tmp_path):
    dense = made.grouped_model(tmp_path, "compressed-tensors", bits=3)
    layer = gptq.checkpoint(128, 128, 32, bits=3)
    dense.get_submodule(Q_PROJ).weight.copy_(layer.weights(torch.float16).T)
    tens = torch.nn.functional.pad(torch.tensor(layer.codes.T), (0, 2)).view(128, 13, 10)
    old = {
        "weight_packed": (tens << 3 * torch.arange(10)).sum(-1).int(),
        "weight_zero_point": torch.tensor(layer.zeros.T - 4).to(torch.int8),
        "weight_scale": layer.scales.T,
        "weight_g_idx": torch.full((128,), -1),
    }
    made.edit_tensors(tmp_path, {f"{Q_PROJ}.{part}": tensor for part, tensor in old.items()})
    settings = made.settings_in(tmp_path)
    del settings["config_groups"]["group_0"]["weights"]["strategy"]
    made.edit_model_config(tmp_path, quantization_config=None, compression_config=settings)
    assert_right(tmp_path, dense)

    settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    made.edit_model_config(tmp_path, compression_config=settings)
    with pytest.raises(ValueError, match="weight_g_idx is missing"):
        from_pretrained(tmp_path)
    settings["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8}
    made.edit_model_config(tmp_path, compression_config=settings)
    with pytest.raises(ValueError, match="input_activations of group_0"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": "owner/kernel"},
        {"_attn_implementation_internal": "owner/kernel"},
        {"attn_implementation": {"": "owner/kernel"}},
        {"attribute_map": {"x": "_attn_implementation_internal"}, "x": "owner/kernel"},
        {"experts_implementation": "owner/kernel"},
    ],
    ids=str,
)
def test_a_config_chooses_no_code(tmp_path, monkeypatch, settings):
    made.grouped_model(tmp_path, model=made.dense_model(num_hidden_layers=1))
    made.edit_model_config(tmp_path, **settings)
    monkeypatch.setattr(transformers.integrations.hub_kernels, "get_kernel", pytest.fail)
    config = from_pretrained(tmp_path).config
    assert config._attn_implementation == "sdpa"
    assert config._experts_implementation != "owner/kernel"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000; wanted at most 4096"),
        ({"text_config": {"n_routed_experts": 10**7}}, "n_routed_experts"),
        ({"hidden_act": "SILU"}, "hidden_act is 'SILU'"),
        ({"num_labels": 10**10}, "num_labels"),
        ({"vocab_size": 10**12}, "vocab_size"),
        ({"num_hidden_layers": 4000}, "4000 layers"),
        ({"num_hidden_layers": 3}, "model.layers.1.* is missing"),
        ({"intermediate_size": 2**24}, "has shape"),
        (
            {"model_type": "gpt_neo", "max_position_embeddings": 10**6, "attention_types": [[["global"], 1]]},
            "bytes of buffers",
        ),
    ],
    ids=str,
)
def test_sizes_past_the_limits_or_the_files_are_refused(tmp_path, settings, words):
    made.grouped_model(tmp_path, model=made.dense_model(num_hidden_layers=1))
    made.edit_model_config(tmp_path, **settings)
    with pytest.raises(ValueError, match=words):
        from_pretrained(tmp_path)
