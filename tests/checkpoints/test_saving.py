"""Saving loses nothing, and what any release stored still opens."""

import itertools
import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import cute_lowbit
from cute_lowbit import from_pretrained
from cute_lowbit.measure.records import Record
from tests.checkpoints import made
from tests.checkpoints.made import Q_PROJ, error, logits

STORED = Path(__file__).parents[1] / "data" / "stored"
_FILE_CALLS = ("replace", "unlink", "link", "fsync", "mkdir", "rmdir")


@pytest.fixture
def models(tmp_path):
    """An old folder in shards, the logits that it gives, and a model of another method to save onto it."""
    made.grouped_model(tmp_path / "first", model=made.dense_model(num_hidden_layers=1))
    made.bitnet_model(tmp_path / "second", made.dense_model("bitnet", num_hidden_layers=1))
    old = from_pretrained(tmp_path / "first")
    old.save_pretrained(tmp_path / "old", max_shard_size="80KB")
    (tmp_path / "old" / "quantize_config.json").write_text(json.dumps(old.config.quantization_config))
    (tmp_path / "old" / "notes.json").write_text("{}")
    return tmp_path / "old", logits(old), from_pretrained(tmp_path / "second")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def watching_the_disk(monkeypatch, before_each_call):
    for name in _FILE_CALLS:
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, call=call, **k: before_each_call() or call(*a, **k))


def test_a_save_that_is_killed_at_any_point_leaves_a_whole_model(models, monkeypatch, tmp_path):
    folder, old_logits, new = models
    moments = []
    with monkeypatch.context() as patch:
        watching_the_disk(
            patch,
            lambda: moments.append(
                {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*.*") if p.is_file()}
            ),
        )
        new.save_pretrained(folder)
    distinct = [files for files, _ in itertools.groupby(moments)]
    answers = []
    for index, files in enumerate(distinct):
        for name, content in files.items():
            (tmp_path / str(index) / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / str(index) / name).write_bytes(content)
        got = logits(from_pretrained(tmp_path / str(index)))
        answers.append("old" if got.equal(old_logits) else "new" if got.equal(logits(new)) else "neither")
        new.save_pretrained(tmp_path / str(index))
        assert contents(tmp_path / str(index)).keys() - {"quantize_config.json"} == (
            contents(folder).keys() - {"quantize_config.json"}
        )
    assert [answer for answer, _ in itertools.groupby(answers)] == ["old", "new"]
    assert any(Path("config.json") not in files for files in distinct)
    assert {"notes.json", "model.safetensors"} < contents(folder).keys()
    assert not list(folder.glob("*-of-*"))


def test_a_save_that_fails_at_any_point_changes_nothing(models, monkeypatch, tmp_path):
    original, _, new = models
    for failing in itertools.count():
        folder, calls = shutil.copytree(original, tmp_path / str(failing)), itertools.count()

        def fail(calls=calls, failing=failing):
            if next(calls) == failing:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            watching_the_disk(patch, fail)
            with pytest.raises(KeyboardInterrupt):
                new.save_pretrained(folder)
        if (folder / "model.safetensors").exists():  # It was past its last step but for tidying up.
            break
        assert {name: (folder / name).read_bytes() for name in contents(original)} == contents(original)
    assert failing > 20
    assert logits(from_pretrained(folder)).equal(logits(new))


def test_shards_replace_a_single_file_of_any_name(models, tmp_path):
    *_, new = models
    folder = tmp_path / "first"
    (folder / "model.safetensors").rename(folder / "gptq-4bit.safetensors")
    made.edit_config(folder, model_file_base_name="gptq-4bit")
    new.save_pretrained(folder, max_shard_size="80KB")
    assert logits(from_pretrained(folder)).equal(logits(new))
    assert not (folder / "gptq-4bit.safetensors").exists()


def test_rule_order_infinity_and_any_generation_config_survive(tmp_path):
    """Groups of 128 and of 160 give 192 inputs the same shapes, so only the order tells them apart."""
    down = "model.layers.0.mlp.down_proj"
    dense = made.grouped_model(
        tmp_path, share_order=False, group_size=128, special={down: {"group_size": 160}}
    )
    made.edit_tensors(tmp_path, {name: None for name in made.tensors_in(tmp_path) if "g_idx" in name})
    rules = {rf"+:{down}": {"group_size": 160}, "+:.*": {"group_size": 128}}
    made.edit_config(tmp_path, dynamic=rules)
    made.edit_model_config(tmp_path, ceiling=math.inf)
    model = from_pretrained(tmp_path)
    vars(model.generation_config).update(temperature=0.5, num_return_sequences=3)
    model.save_pretrained(tmp_path)
    again = from_pretrained(tmp_path)
    assert error(logits(again), logits(dense)) < 5e-3
    assert list(again.config.quantization_config["dynamic"]) == list(rules)
    assert again.config.ceiling == math.inf
    assert (again.generation_config.temperature, again.generation_config.num_return_sequences) == (0.5, 3)


def test_a_change_to_a_layer_is_saved(tmp_path):
    made.grouped_model(tmp_path)
    model = from_pretrained(tmp_path)
    layer = model.get_submodule(Q_PROJ)
    layer.load_state_dict({**layer.state_dict(), "scales": 2 * layer.state_dict()["scales"]})
    model.save_pretrained(tmp_path)
    assert logits(from_pretrained(tmp_path)).equal(logits(model))


@pytest.mark.parametrize("name", ["gptq", "bitnet"])
def test_stored_folders_open(name):
    expected = load_file(STORED / name / "expected" / "expected.safetensors")
    assert error(logits(from_pretrained(STORED / name), expected["input_ids"]), expected["logits"]) < 2e-2


@pytest.mark.parametrize("name", ["BitLinear", "GPTQLinear", "TrellisLinear"])
def test_stored_state_dicts_open(name):
    stored = torch.load(STORED / "layers.pt")[name]
    layer = getattr(cute_lowbit, name)(**stored["state"], **stored["keywords"])
    layer.load_state_dict(stored["state"])
    assert error(layer(stored["x"]), stored["y"]) < 2e-3
    assert all(tensor.equal(stored["state"][part]) for part, tensor in layer.state_dict().items())


def test_a_stored_benchmark_record_opens():
    rows = json.loads((STORED / "benchmark.json").read_text())["rows"]
    cells = Record.load(STORED / "benchmark.json").cells
    assert rows
    assert all(cells[row["op"], row["n"], row["k"], row["m"]][row["impl"]].us == row["us"] for row in rows)
