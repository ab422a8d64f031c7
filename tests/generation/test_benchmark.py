"""`bench.models` and `bench.starting`, at toy size."""

import json
import os
import time

import pytest

from bench import models as benchmark
from bench import starting

TOY = {
    **{"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
    **{"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0},
    **{"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def test_every_model_gets_every_figure(tmp_path):
    record = benchmark.record_of("cpu", benchmark.Sizes(prompt=1, new_tokens=1, prefill=2, longest=3), **TOY)
    assert [row["impl"] for row in record["rows"]] == ["cute_lowbit", "dense"] * 2 + ["cute_lowbit"] * 2
    record["rows"][0] |= {"tokens_per_s_1": 900, "of_floor_1": 0.5}
    record["rows"][1] |= {"tokens_per_s_1": 400, "of_floor_1": 0.7}
    (tmp_path / "cpu.json").write_text(json.dumps(record))
    page = tmp_path / "generation.md"
    page.write_text(f"{benchmark.BEGIN}\nold\n{benchmark.END}")
    benchmark.update_docs(tmp_path, page)
    lines = page.read_text().splitlines()
    assert "old" not in lines
    assert lines[4].startswith("|  | BitNet-2B4T | The same, dense bfloat16 |")
    assert lines[6].startswith("| Tokens/s, batch 1 | 900 (2.25x, 50%) | 400 (70%) |")
    assert len(lines[6:-2]) == 8
    assert not any("|  |" in line for line in lines[6:-2])


def test_the_floor_counts_what_a_step_reads():
    model = benchmark.build(benchmark.MODELS["Llama-3-8B, act-order GPTQ"], False, "cpu", **TOY)
    weights = 128 * (128 + 64 + 64 + 128 + 3 * 256) + 2 * 128 + 256 * 128
    assert benchmark.step_bytes(model, 3, 10) == 2 * (weights + 3 * 10 * 2 * 64)
    mixture = benchmark.build(benchmark.MODELS["Qwen3-30B-A3B, GPTQ"], True, "cpu", **TOY)
    experts = sum(each.nbytes for each in mixture.model.layers[0].mlp.experts.buffers())
    assert benchmark.step_bytes(mixture, 99, 0) - benchmark.step_bytes(mixture, 1, 0) == pytest.approx(
        experts / 2
    )


def test_a_record_from_before_generate_was_timed_still_opens():
    row = {"model": "BitNet-2B4T", "impl": "cute_lowbit", "tokens_per_s_16": 8.0, "outside_projections": 0.52}
    rows = [row, row | {"impl": "dense", "tokens_per_s_16": 4.0}]
    sizes = {"prompt": 128, "new_tokens": 128, "prefill": 2048}
    lines = benchmark.table({"device": "H100", "versions": {}, "sizes": sizes, "rows": rows}).splitlines()
    assert "earlier" in lines[0]
    assert lines[-2:] == [
        "| Tokens/s, batch 16 | 8 (2.00x) | 4 |",
        "| Step outside the projections | 52% | 52% |",
    ]


def test_a_start_is_timed_without_the_packages_that_transformers_would_drag_in(tmp_path, monkeypatch):
    starting.write_folder(tmp_path / "model", "cpu", **TOY)
    for name in ("sklearn", "scipy", "torchvision"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    began = time.perf_counter()
    assert 0.1 < starting.seconds_to_first_word(tmp_path / "model", tmp_path) < time.perf_counter() - began
