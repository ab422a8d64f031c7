"""Folders as people really have them: each gives the same model, or a message that names the cause."""

import importlib.util
import json
import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import save_file

from cute_lowbit import from_pretrained
from tests.checkpoints import made
from tests.checkpoints.made import Q_PROJ, logits


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    torch.manual_seed(0)
    made.grouped_model(folder, model=made.dense_model(num_hidden_layers=1), version=1)
    return folder, logits(from_pretrained(folder))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "my models [2] é")


def move_settings(folder, name, **renamed):
    config = json.loads((folder / "config.json").read_text())
    settings = {renamed.get(key, key): value for key, value in config.pop("quantization_config").items()}
    del settings["quant_method"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / name).write_text(json.dumps(settings | {"damp_percent": 0.01, "model_file_base_name": "old"}))


def side_file(folder):
    move_settings(folder, "quantize_config.json")
    (folder / "model.safetensors").rename(folder / "old.safetensors")
    (folder / "other.safetensors").touch()


def side_file_with_aliases(folder):
    move_settings(
        folder, "quant_config.json", bits="W_BIT", group_size="q_group_size", checkpoint_format="format"
    )


def settings_in_both(folder):
    made.edit_config(folder, group_size=None)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 8, "group_size": 32}))


def unnamed_weights(folder):
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")


def shards(folder):
    tensors = made.tensors_in(folder)
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}), "utf-8-sig")


def pickle(folder, **more):
    torch.save(made.tensors_in(folder) | more, folder / "gptq_model-4bit.bin")
    (folder / "model.safetensors").unlink()


def old_tensors(folder):
    changes = {
        f"{Q_PROJ}.bias": torch.zeros(128).half(),
        f"{Q_PROJ}.g_idx": torch.zeros(128, dtype=torch.int32),
        "model.layers.0.mlp.up_proj.g_idx": None,
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
    }
    made.edit_tensors(folder, changes)


def windows_text(folder):
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode("utf-8-sig"))
    (folder / "generation_config.json").write_bytes('{"eos_token_id": 1}\r\n'.encode("utf-16"))


@pytest.mark.parametrize(
    "change",
    [
        side_file,
        side_file_with_aliases,
        settings_in_both,
        unnamed_weights,
        shards,
        pickle,
        old_tensors,
        windows_text,
    ],
)
def test_conventions(original, folder, change):
    change(folder)
    model = from_pretrained(folder)
    assert logits(model).equal(original[1])
    model.save_pretrained(folder / "saved")
    assert logits(from_pretrained(folder, subfolder="saved")).equal(original[1])


def test_a_hub_cache_of_symbolic_links(original, tmp_path):
    repository, commit = tmp_path / "models--owner--tiny", "0" * 40
    shutil.copytree(original[0], repository / "blobs")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    for blob in list((repository / "blobs").iterdir()):
        (repository / "snapshots" / commit / blob.name).symlink_to(f"../../blobs/{blob.name[::-1]}")
        blob.rename(blob.with_name(blob.name[::-1]))
    assert logits(from_pretrained("owner/tiny", cache_dir=tmp_path, local_files_only=True)).equal(original[1])
    with pytest.raises(FileNotFoundError, match="owner/other is not a folder"):
        from_pretrained("owner/other", cache_dir=tmp_path, local_files_only=True)


def refused(folder, *words, **options):
    with pytest.raises((ValueError, OSError, TypeError)) as caught:
        from_pretrained(folder, **options)
    assert all(word in str(caught.value) for word in words), caught.value


def test_every_tensor_is_needed_in_its_shape(folder):
    tensors = made.tensors_in(folder)
    for name, tensor in tensors.items():
        if "_proj" in name and not name.startswith(Q_PROJ):
            continue
        for damaged in (tensor[:-1], None)[: 1 if name.endswith("g_idx") else 2]:
            made.edit_tensors(folder, tensors | {name: damaged})
            refused(folder, "model.safetensors", name, "is missing" if damaged is None else "has shape")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {f"{Q_PROJ}.{part}": None for part in ("qweight", "qzeros", "scales", "g_idx")},
            [Q_PROJ, "is missing"],
        ),
        ({f"{Q_PROJ}.qweight": torch.zeros(16, 128)}, [f"{Q_PROJ}.qweight", "float32"]),
        ({f"{Q_PROJ}.g_idx": torch.full((128,), 4)}, [Q_PROJ, "g_idx holds"]),
        ({f"{Q_PROJ}.scales": torch.full((4, 128), torch.nan)}, [Q_PROJ, "scales holds nan"]),
        ({f"{Q_PROJ}.pre_quant_scale": torch.ones(128)}, [f"{Q_PROJ}.pre_quant_scale"]),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(4, 128)}, [f"{Q_PROJ}.lora_A.weight"]),
        ({f"{Q_PROJ}.weight": torch.ones(128, 128)}, [f"{Q_PROJ}.weight is no part"]),
        ({"model.layers.0.self_attn.k_scale": torch.ones(1)}, ["k_scale is no tensor"]),
        ({"model.norm.bias": torch.ones(128)}, ["model.norm.bias is no tensor"]),
        ({"norm.weight": torch.ones(128)}, ["norm", "two names"]),
        ({"model.layers.0.mlp.experts.0.up_proj.qweight": torch.ones(1)}, ["mixture of experts"]),
        ({"model.layers.1.mlp.up_proj.qweight": torch.zeros(1)}, ["layers.1.mlp.up_proj", "no linear layer"]),
    ],
)
def test_wrong_tensors(folder, changes, words):
    made.edit_tensors(folder, changes)
    refused(folder, "model.safetensors", *words)


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"checkpoint_format": "marlin"}, "'marlin'"),
        ({"is_marlin_format": True}, "is_marlin_format"),
        ({"pack_dtype": "int16"}, "'int16'"),
        ({"bits": 5}, "bits is 5"),
        ({"group_size": None}, "group_size is missing"),
        ({"dynamic": {"(": {}}}, "dynamic"),
        ({"dynamic": {"(?:.?.?){1,40}(?<=!)": {}}}, "takes over"),
        ({"dynamic": {"mlp": {"adapter": {"rank": 8}}}}, "adapter of dynamic"),
        ({"brand_new": True}, "brand_new is True"),
        ({"act_bits": 8}, "act_bits is 8"),
        ({"rotation": "givens"}, "'givens'"),
        (
            {"quant_method": "auto-round", "rotation_config": {"size": 32}, "checkpoint_format": None},
            "rotation",
        ),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "modelopt"}, "quant_algo is missing"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"}, "'mxfp6-pack-quantized'"),
        ({"quant_method": "bitnet", "linear_class": "other"}, "'other'"),
    ],
    ids=str,
)
def test_unsupported_settings(folder, changes, word):
    made.edit_config(folder, **changes)
    refused(folder, "config.json", word)


def test_activation_order_needs_its_order(folder):
    made.edit_config(folder, desc_act=True)
    made.edit_tensors(folder, {f"{Q_PROJ}.g_idx": None})
    refused(folder, "model.safetensors", f"{Q_PROJ}.g_idx is missing")


def test_damaged_files(folder):
    weights = folder / "model.safetensors"
    content = weights.read_bytes()
    weights.write_bytes(content[:-10])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated.* model\.[\w.]+$"):
        from_pretrained(folder)
    for damaged, word in [(content[:20], "truncated"), (b"", "truncated"), (b"version https", "Git LFS")]:
        weights.write_bytes(damaged)
        refused(folder, "model.safetensors", word)
    weights.write_bytes(content)
    shards(folder)
    (folder / "model-1.safetensors").unlink()
    refused(folder, "model-1.safetensors, which holds", "is missing")
    (folder / "config.json").write_text("{")
    refused(folder, "config.json is not valid JSON")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    refused(folder, "config.json has neither")
    refused(folder / "config.json", "is a file")
    refused(folder / "absent", "neither a folder")


def test_a_pickle_may_hold_only_tensors(folder):
    pickle(folder, other=Fraction(1, 2))
    refused(folder, "gptq_model-4bit.bin", "never unpickled")
    refused(folder, "weights_only", weights_only=False)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "fast"},
        {"dtype": torch.int8},
        {"device_map": "moon"},
        {"config": {}},
        {"tensor_parallel": 2},
    ],
    ids=str,
)
def test_wrong_arguments(folder, options):
    refused(folder, *options, **options)


def test_bitnet_tensors_are_checked(tmp_path):
    made.bitnet_model(tmp_path, made.dense_model("bitnet", num_hidden_layers=1))
    tensors = made.tensors_in(tmp_path)
    for part, damaged, word in [
        ("weight_scale", None, "is missing"),
        ("weight_scale", torch.zeros(1), "infinite"),
        ("weight", torch.full((32, 128), 255, dtype=torch.uint8), "other than -1, 0 and 1"),
        ("weight", torch.randn(128, 128).clamp(-1, 1), "other than -1, 0 and 1"),
        ("weight", torch.zeros(128, 32, dtype=torch.uint8), "has shape"),
    ]:
        made.edit_tensors(tmp_path, tensors | {f"{Q_PROJ}.{part}": damaged})
        refused(tmp_path, "model.safetensors", f"{Q_PROJ}.{part}", word)


def test_a_missing_extra_gives_the_install_command(folder, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "transformers" else find(name)
    )
    with pytest.raises(ImportError, match=r"needs transformers.*pip install '\.\[models\]'"):
        from_pretrained(folder)
