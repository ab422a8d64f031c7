"""The command prints what transformers generates, and holds a chat."""

import argparse
import io
import json
import re
import subprocess
import sys

import pytest
import torch

from cute_lowbit import cli, from_pretrained
from tests.checkpoints import made
from tests.checkpoints.made import logits
from tests.generation.common import loops, theirs


def generate(*arguments):
    parser = argparse.ArgumentParser()
    cli.generate.add_arguments(parser)
    return cli.generate.run(parser.parse_args([*map(str, arguments), "--device", "cpu"]))


@pytest.fixture
def folder(tmp_path):
    made.grouped_model(tmp_path, model=made.dense_model(max_position_embeddings=16, eos_token_id=None))
    made.add_tokenizer(tmp_path)
    return tmp_path


def test_the_command_streams_what_transformers_generates(folder, capsys):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig", newline="\r\n")
    model = from_pretrained(folder)
    for prompt, flags in [("<hi>", []), ("hi", ["--raw"])]:
        want = theirs(model, torch.tensor([list(prompt.encode())]), max_length=16)[0, len(prompt) :]
        with loops() as names:
            assert generate(folder, "--prompt", "hi", *flags) == 0
        assert names == ["FusedRunner"]
        printed = capsys.readouterr()
        assert printed.out == bytes(want.tolist()).decode() + "\n"
        assert "it/s" not in printed.err  # Progress is for a terminal.
        assert re.search(rf"{len(want)} new tokens at [\d.]+ tokens/s on cpu; memory: weights", printed.err)

    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [1, {want[0]}]}}')
    generate(folder, "--prompt", "hi", "--raw")
    assert capsys.readouterr().out == "\n"


@pytest.mark.parametrize(
    ("settings", "flags", "overrides"),
    [
        ({"repetition_penalty": 0.1, "max_new_tokens": 9}, [], {}),
        ({"no_repeat_ngram_size": 1, "suppress_tokens": list(range(100))}, [], {}),
        ({"num_beams": 3, "begin_suppress_tokens": list(range(100))}, [], {}),
        ({"do_sample": True, "temperature": 3.0, "top_k": 20}, [], {}),
        ({"do_sample": True, "temperature": 3.0}, ["--temperature", 0], {"do_sample": False}),
        (
            {"temperature": 0.1},
            ["--temperature", 2, "--top-p", 0.9],
            {"do_sample": True, "temperature": 2.0, "top_p": 0.9, "top_k": 0},
        ),
    ],
    ids=str,
)
def test_the_generation_config_and_the_options_over_it(folder, capsys, settings, flags, overrides):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model = from_pretrained(folder)
    torch.manual_seed(0)
    want = theirs(
        model, torch.tensor([list(b"hi")]), max_new_tokens=settings.get("max_new_tokens", 14), **overrides
    )
    generate(folder, "--prompt", "hi", "--raw", *flags)
    assert capsys.readouterr().out == bytes(want[0, 2:].tolist()).decode() + "\n"


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16, "factor": 4.0},
    ],
    ids=["dynamic", "longrope"],
)
def test_a_rotary_embedding_that_changes_reads_no_stale_cache(tmp_path, capsys, rope):
    rope = {**rope, "rope_theta": 100.0, "original_max_position_embeddings": 5}
    dense = made.dense_model(rope_parameters=rope, max_position_embeddings=5, eos_token_id=None)
    twin, ids = made.grouped_model(tmp_path, model=dense), torch.tensor([list(b"hi")])
    made.add_tokenizer(tmp_path)
    while ids.shape[1] < 4 * 5:
        ids = torch.cat([ids, logits(twin, ids)[:, -1:].argmax(dim=-1)], dim=1)
    generate(tmp_path, "--prompt", "hi", "--raw", "--dtype", "float32")
    assert capsys.readouterr().out == bytes(ids[0, 2:].tolist()).decode() + "\n"


def test_a_chat_remembers_its_turns_while_they_fit(folder, capsys, monkeypatch):
    (folder / "chat_template.jinja").write_text(
        "{% for each in messages %}{{ each['content'] }}|{% endfor %}"
    )
    model, answers = from_pretrained(folder, dtype="float32"), []
    for prompt in ("a|", "a|{0}|b|", "b|{1}|cde|"):
        ids = torch.tensor([list(prompt.format(*answers).encode())])
        answers.append(bytes(theirs(model, ids, max_new_tokens=3)[0, -3:].tolist()).decode())
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"\ufeffa\r\n\nb\n{'x' * 20}\ncde"))
    assert generate(folder, "--max-new-tokens", 3, "--dtype", "float32") == 0
    printed = capsys.readouterr()
    assert printed.out == "".join(f"{answer}\n" for answer in answers)
    assert printed.err.count("forgot the oldest") == printed.err.count("that has 21 tokens") == 1
    with pytest.raises(ValueError, match="give --prompt"):
        generate(folder, "--raw")


def test_stop_strings_end_the_answer(folder, capsys):
    generate(folder, "--prompt", "hi")
    whole = capsys.readouterr().out
    (folder / "generation_config.json").write_text(json.dumps({"stop_strings": [whole[2:4]]}))
    generate(folder, "--prompt", "hi")
    assert capsys.readouterr().out == whole[:4] + "\n" != whole


def spoil_weights(folder):
    made.edit_tensors(folder, {"model.norm.weight": torch.full((128,), torch.nan).half()})


def overflow(folder):
    tensors = made.tensors_in(folder)
    made.edit_tensors(
        folder, {name: 2**10 * t for name, t in tensors.items() if "mlp" in name and "scales" in name}
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (spoil_weights, "NaN"),
        (overflow, "--dtype bfloat16"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% for"), "chat template"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 // 0 }}"), "chat template"),
        (lambda folder: made.edit_model_config(folder, hidden_act="swoosh"), "config.json.*swoosh"),
        (
            lambda f: (f / "generation_config.json").write_text('{"bad_words_ids": 3}'),
            "generation_config.json",
        ),
    ],
)
def test_the_command_stops_with_a_message_and_no_token(folder, capsys, spoil, words):
    spoil(folder)
    assert cli.main(["generate", str(folder), "--prompt", "hi", "--device", "cpu"]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert re.search(f"error: .*{words}", printed.err)


def test_the_tokenizer_may_come_from_the_base_model(folder, tmp_path_factory, capsys):
    bare = tmp_path_factory.mktemp("bare")
    made.grouped_model(bare)
    with pytest.raises(FileNotFoundError, match="--tokenizer"):
        generate(bare, "--prompt", "hi")
    generate(bare, "--prompt", "hi", "--max-new-tokens", 4, "--tokenizer", folder)
    named = capsys.readouterr().out
    config = bare / "config.json"
    config.write_text(config.read_text().replace("{", f'{{"_name_or_path": "{folder}", ', 1))
    generate(bare, "--prompt", "hi", "--max-new-tokens", 4)
    assert capsys.readouterr().out == named != "\n"


@pytest.mark.parametrize(
    "flags",
    [
        ["--prompt", "", "--raw"],
        ["--prompt", "x" * 20],
        ["--max-new-tokens", 0],
        ["--temperature", "nan"],
        ["--top-p", 0],
        ["--prompt", "caf\udce9"],
    ],
    ids=str,
)
def test_wrong_options_are_named(folder, flags):
    with pytest.raises(ValueError, match=flags[0]):
        generate(folder, "--prompt", "hi", *flags)


def test_the_command_imports_without_transformers():
    code = "import sys; sys.modules['transformers'] = None; import cute_lowbit.cli.generate"
    subprocess.run([sys.executable, "-c", code], check=True)
