"""The decode loop gives the model's own logits, and the command its own text."""

import argparse
import json
import re
import subprocess
import sys

import pytest
import torch

from bench import models as benchmark
from cute_lowbit import cli, from_pretrained, simulate
from cute_lowbit.checkpoints.checkpoint import Checkpoint
from cute_lowbit.generation import positions
from cute_lowbit.generation.loop import decode
from cute_lowbit.generation.model_plans import distinct_weights, model_plans
from cute_lowbit.generation.runners import FusedRunner, PlainRunner, runner_for
from cute_lowbit.runtime import launch
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice
from tests.checkpoints import made
from tests.checkpoints.made import IDS, error, logits
from tests.support import machines

LLAMA3_ROTATION = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def stepwise(runner, ids=IDS, prompt=3):
    """The logits from the prompt's last token on."""
    with torch.inference_mode():
        first = runner.prefill(ids[:, :prompt], ids.shape[1])
        return torch.stack(
            [first, *(runner.step(token) for token in ids[:, prompt:].split(1, dim=1))], 1
        ).cpu()


@pytest.mark.parametrize(
    ("model_type", "options", "kind"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROTATION, "mlp_bias": True}, FusedRunner),
        ("bitnet", {}, FusedRunner),
        ("qwen2", {}, FusedRunner),
        ("qwen3", {"head_dim": 16}, FusedRunner),
        ("mistral", {"sliding_window": 8}, FusedRunner),
        ("mistral", {"sliding_window": 4}, PlainRunner),
        ("llama", {"hidden_act": "gelu"}, PlainRunner),
        ("gpt2", {}, PlainRunner),
        ("gemma2", {"head_dim": 16, "sliding_window": 4}, PlainRunner),
    ],
)
def test_runners_give_the_models_own_logits(model_type, options, kind):
    model = made.dense_model(model_type, **options)
    want = logits(model)[:, 2:]
    runner = runner_for(model, IDS.shape[1])
    assert type(runner) is kind
    for _ in range(2):
        assert error(stepwise(runner), want) < 1e-5
    assert runner.replayable == (options.get("sliding_window") != 4)


CHECKPOINTS = {
    "gptq": (lambda folder: made.grouped_model(folder, act_order=True), True, 5e-3),
    "gptq of many orders": (lambda f: made.grouped_model(f, act_order=True, share_order=False), False, 5e-3),
    "bitnet": (lambda folder: made.bitnet_model(folder, dtype=torch.bfloat16), True, 0.1),
    "bitnet with norms": (lambda folder: made.bitnet_model(folder, use_rms_norm=True), False, 3e-2),
    "qtip": (made.qtip_model, False, 5e-3),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_projections_fuse_where_the_format_allows(tmp_path, name):
    make, fuses, tolerance = CHECKPOINTS[name]
    make(tmp_path)
    model = from_pretrained(tmp_path)
    want = logits(model)[:, 2:]
    runner = FusedRunner(model)
    assert any(isinstance(layer, torch.nn.ModuleList) for layer in runner.projections()) != fuses
    assert error(stepwise(runner), want) < tolerance


def test_a_model_without_a_static_cache_grows_its_own():
    model = made.dense_model("gpt2")
    model._can_compile_fullgraph = False
    runner = PlainRunner(model)
    assert error(stepwise(runner), logits(model)[:, 2:]) < 1e-5
    assert not runner.replayable


def test_the_loop_on_its_kernels():
    model = made.dense_model("bitnet", num_hidden_layers=1, hidden_size=64, intermediate_size=72)
    want = logits(model)[:1, 2:5]
    with simulate("sm_80") as run:
        run.sm_count = 1
        got = stepwise(FusedRunner(model.half()), IDS[:1, :5])
    assert any(opcode.startswith("ex2") for opcode in run.instructions)
    assert error(got, want) < 5e-3


@machines.gpu_only
@pytest.mark.parametrize(
    ("name", "kind"),
    [("gptq", FusedRunner), ("bitnet", FusedRunner), ("qtip", FusedRunner), ("gptq", PlainRunner)],
)
def test_a_graph_decodes_as_eager_calls_do(tmp_path, back_to_back, monkeypatch, name, kind):
    make, _, tolerance = CHECKPOINTS[name]
    make(tmp_path)
    model, ids = from_pretrained(tmp_path, device_map=machines.GPU_DEVICE), IDS.to(machines.GPU_DEVICE)
    want = logits(model)[:, 2:]
    runner = kind(model)
    got = stepwise(runner, ids)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    eager, graphed = ([t.tolist() for t in decode(runner, ids, 40, graph=graph)] for graph in (False, True))
    sampled = [
        token[0].item() for token in decode(runner, ids, 40, lambda x: (0 * x).softmax(-1).multinomial(1))
    ]
    assert error(got, want) < tolerance
    assert graphed == eager
    assert len(replays) == 2 * 37
    assert len(set(sampled)) > 20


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
        want = model.generate(torch.tensor([list(prompt.encode())]), max_length=16)[0, len(prompt) :]
        assert generate(folder, "--prompt", "hi", *flags) == 0
        printed = capsys.readouterr()
        assert printed.out == bytes(want.tolist()).decode() + "\n"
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
    want = model.generate(
        torch.tensor([list(b"hi")]), max_new_tokens=settings.get("max_new_tokens", 14), **overrides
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
def test_a_rotary_embedding_that_changes_reads_no_stale_cache(rope):
    rope = {**rope, "rope_theta": 100.0, "original_max_position_embeddings": 5}
    model = made.dense_model(rope_parameters=rope, max_position_embeddings=5)
    want = torch.stack([logits(model, IDS[:, :length])[:, -1] for length in range(3, 9)], 1)
    assert error(stepwise(runner_for(model, 8)), want) < 1e-5
    assert positions.limit(model.config) == 20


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


@pytest.mark.parametrize("name", ["gptq", "bitnet"])
def test_a_models_plans_hold_every_kernel_of_a_run(tmp_path, name, monkeypatch):
    CHECKPOINTS[name][0](tmp_path)
    shapes = [(weights.format.n, weights.format.k) for weights in distinct_weights(Checkpoint(tmp_path))]
    assert sorted(shapes) == [(64, 128), (128, 128), (128, 192), (192, 128), (256, 128), (384, 128)]

    needed, device = set(), Device("sm_90a", 131)  # No other test has plans for this SM count.
    monkeypatch.setattr(launch, "entry_point", lambda recipe, _: needed.add(recipe) or (lambda *_: 0, int))
    model = from_pretrained(tmp_path)
    with simulate(device.target) as run:
        run.sm_count = device.sm_count
        logits(model)
        list(decode(FusedRunner(model), IDS, 2))
    assert {"NormAct", "DecodeAttention"} < {recipe.kernel.rpartition(".")[2] for recipe in needed}
    assert needed <= {r for plan in model_plans(Checkpoint(tmp_path), [Choice(device)]) for r in plan.recipes}


def test_the_benchmark_at_toy_size(tmp_path):
    toy = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    sizes = benchmark.Sizes(prompt=2, new_tokens=2, prefill=4)
    record = benchmark.record_of("cpu", sizes, **toy, num_key_value_heads=2, **benchmark.TOY_VOCABULARY)
    record["rows"][0]["tokens_per_s_1"], record["rows"][1]["tokens_per_s_1"] = 900, 400
    (tmp_path / "cpu.json").write_text(json.dumps(record))
    page = tmp_path / "models.md"
    page.write_text(f"{benchmark.BEGIN}\nold\n{benchmark.END}")
    benchmark.update_docs(tmp_path, page)
    lines = page.read_text().splitlines()[:-2]
    assert "old" not in lines
    assert lines[-4].startswith("| BitNet-2B4T | 900 (2.25x) |")
    assert lines[-3].startswith("| the same shape, dense bfloat16 | 400 |")
