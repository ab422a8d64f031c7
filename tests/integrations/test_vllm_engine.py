"""Tiny checkpoints in a real vLLM engine, against dense models that hold the same weights."""

import itertools
import json
import socket
import subprocess
import sys
import time
import urllib.request
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import made
from tests.integrations import engines
from tests.integrations.engines import answering, assert_like, run, worst_error
from tests.integrations.models import llama, mixture

pytestmark = engines.needs_vllm
OURS = {"quantization": "cute_lowbit"}
# The vision model's processor needs a tokenizer, and vLLM's latent attention has no kernel of that size.
REAL = [folder for folder in sorted(made.DATA.iterdir()) if not folder.name.startswith(("vl-", "deepseek"))]
INT8_TOLERANCE = 0.3  # Rounding activations to int8 magnifies the small differences between dtypes.


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name, value in engines.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def test_what_vllm_refuses_is_served_unasked(tmp_path):
    """In layer 0 one projection is dense and another has 3 bits, so nothing there can be joined."""
    attention = "model.layers.0.self_attn"
    dense = llama(tmp_path, special={f"{attention}.k_proj": None, f"{attention}.v_proj": {"bits": 3}})
    made.edit_config(tmp_path, dynamic={f"+:{attention}.v_proj": {"bits": 3}})
    method, answers = run(answering, tmp_path)
    assert method == "cute_lowbit"
    assert_like(answers, dense)


def test_other_checkpoints_are_left_to_vllm(tmp_path):
    llama(tmp_path / "symmetric", act_order=False, sym=True)
    method, imported = run(engines.configuring, tmp_path / "symmetric")
    assert "gptq" in method
    assert imported == {
        "integrations",
        "integrations.vllm",
        "integrations.vllm.claims",
        "integrations.vllm.plugin",
    }


@pytest.mark.parametrize("folder", REAL, ids=lambda folder: folder.name)
def test_real_folders_give_their_makers_logits(folder):
    assert_gives_its_makers_logits(folder)


def assert_gives_its_makers_logits(folder, **options):
    """With a 16-bit cache, although the folder may ask for FP8."""
    expected = load_file(folder / "expected" / "expected.safetensors")
    scores = run(engines.scoring, folder, expected["input_ids"], kv_cache_dtype="float16", **OURS | options)
    for steps, logits in zip(scores, expected["logits"], strict=True):
        assert worst_error(steps, logits[:-1]) < 0.01 * logits.abs().max()


@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("qwen2", {}, {"share_order": True, "special": {"lm_head": {}}}),
        ("phi3", {"pad_token_id": 0}, {"bits": 2}),
        ("llama", {}, {"method": "compressed-tensors"}),
    ],
    ids=["biases and a packed head", "stored fused", "compressed-tensors in order"],
)
def test_other_layouts(tmp_path, model_type, config, options):
    dense = llama(tmp_path, model_type, config | {"vocab_size": 160}, **options)
    if options.get("method"):
        settings = made.settings_in(tmp_path)["config_groups"]
        settings["group_0"]["weights"]["actorder"], settings["group_0"]["targets"] = "group", ["Linear"]
        made.edit_config(tmp_path, config_groups=settings)
    assert_like(run(answering, tmp_path)[1], dense)


@pytest.mark.parametrize(
    "settings",
    [{"use_rms_norm": True}, {"linear_class": "autobitlinear", "quantization_mode": "online"}],
    ids=["packed", "online"],
)
def test_bitnet_is_served_unasked(tmp_path, settings):
    dense = made.bitnet_model(tmp_path, **settings)
    assert_like(run(answering, tmp_path)[1], dense, INT8_TOLERANCE)


def test_qtip(tmp_path):
    dense = made.qtip_model(tmp_path)
    made.edit_model_config(tmp_path, architectures=["LlamaForCausalLM"])
    assert_like(run(answering, tmp_path, **OURS)[1], dense)


def test_latent_attention_and_shared_experts(tmp_path):
    """On a CPU, vLLM's own dense DeepSeek is far from transformers', so vLLM runs the dense twin too."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    routing = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    config = sizes | routing | {"q_lora_rank": 64, "num_key_value_heads": 4, "num_hidden_layers": 1}
    dense = mixture(tmp_path, model_type="deepseek_v3", config=config)
    dense.save_pretrained(twin := tmp_path / "dense")
    for folder in (tmp_path, twin):
        made.edit_model_config(folder, topk_method="noaux_tc", scoring_func="sigmoid")
    got, want = (run(engines.scoring, folder, engines.PROMPTS) for folder in (tmp_path, twin))
    for ours, theirs in zip(itertools.chain(*got), itertools.chain(*want), strict=True):
        assert max(ours, key=ours.get) in theirs
        assert max(abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys()) < 0.03


def test_two_ranks(tmp_path):
    """Both hold the one key head. The output head is packed, and the second rank's share of it is padded."""
    config = {"num_key_value_heads": 1, "vocab_size": 160}
    dense = llama(tmp_path, "qwen2", config, special={"lm_head": {}})
    assert_like(run(answering, tmp_path, tensor_parallel_size=2)[1], dense)


def test_two_ranks_of_bitnet(tmp_path):
    dense = made.bitnet_model(tmp_path, made.dense_model())
    assert_like(run(answering, tmp_path, tensor_parallel_size=2)[1], dense, INT8_TOLERANCE)


@pytest.mark.parametrize("by_expert", [False, True], ids=["by width", "by expert"])
def test_two_ranks_of_experts(tmp_path, by_expert):
    dense, options = mixture(tmp_path), {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    assert_like(run(answering, tmp_path, **options)[1], dense)


def test_two_ranks_of_gpt_oss():
    """Its experts' three blocks of width are split two and one."""
    assert_gives_its_makers_logits(made.DATA / "gptoss-mxfp4", tensor_parallel_size=2)


def test_a_cached_graph_serves_weights_of_another_layout(tmp_path):
    folder, cache = tmp_path / "model", tmp_path / "cache"
    dense = llama(folder)
    assert_like(run(engines.compiling, folder, cache), dense)
    config, (entry,) = (folder / "config.json").read_text(), cache.glob("*/torch_aot_compile/*")
    dense = llama(folder, share_order=True, sym=True)
    (folder / "config.json").write_text(config)
    assert_like(run(engines.compiling, folder, cache), dense)
    assert list(entry.parent.iterdir()) == [entry]


def test_no_kernel_is_compiled_or_loaded_while_serving(tmp_path):
    dense = llama(tmp_path, config={"num_hidden_layers": 1, "intermediate_size": 128}, share_order=True)
    answers, launches, newly_loaded = run(engines.simulating, tmp_path)
    assert_like(answers, dense)
    assert launches >= 4 * engines.NEW_TOKENS
    assert newly_loaded == 0


@pytest.mark.parametrize(
    ("model_type", "config", "options", "counts"),
    [
        ("llama", {}, {}, (2, 2)),
        ("llama", {}, {"model_impl": "transformers"}, (2, 2)),
        ("gemma3_text", {"head_dim": 32}, {"dtype": "bfloat16"}, (2, 2)),
        ("llama", {"hidden_act": "gelu"}, {"model_impl": "transformers"}, (2, 0)),
        ("llama", {"mlp_bias": True}, {}, (0, 0)),
        ("llama", {}, {"enable_lora": True}, (0, 0)),
    ],
    ids=["llama", "through transformers", "gemma", "another activation", "biases", "adapters"],
)
def test_which_mlps_are_folded_and_gated(tmp_path, model_type, config, options, counts):
    dense = llama(tmp_path, model_type, config)
    found, answers = run(engines.folding, tmp_path, **options)
    assert found == counts
    assert_like(answers, dense, 0.03 * (8 if "dtype" in options else 1))  # bf16 has three bits fewer.


def test_a_lora_adapter(tmp_path):
    dense, rank, tensors, changes = llama(tmp_path / "model"), 8, {}, {}
    for name, layer in made.projections(dense).items():
        a, b = (
            0.1 * torch.randn(shape).half()
            for shape in ((rank, layer.in_features), (layer.out_features, rank))
        )
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        changes[layer] = b.float() @ a.float()
    targets = sorted({name.rpartition(".")[2] for name in made.projections(dense)})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    plain, adapted = run(engines.adapting, tmp_path / "model", tmp_path)
    assert_like(plain, dense)
    for layer, change in changes.items():
        layer.weight += change
    assert_like(adapted, dense)


def test_lora_on_experts_is_refused_and_beside_them_is_not(tmp_path):
    dense = mixture(tmp_path)
    with pytest.raises(ValueError, match="LoRA on experts"):
        run(answering, tmp_path, enable_lora=True)
    assert_like(run(answering, tmp_path, enable_lora=True, lora_target_modules=["o_proj"])[1], dense)


@pytest.mark.parametrize("make", [partial(llama, model_type="qwen2"), mixture], ids=["dense", "experts"])
def test_a_reload_goes_into_the_old_memory(tmp_path, make):
    models = [make(tmp_path / name) for name in "ab"]
    first, second, is_in_place = run(engines.reloading, tmp_path / "a", tmp_path / "b")
    assert_like(first, models[0])
    assert_like(second, models[1])
    assert is_in_place


def test_a_reload_into_another_layout_is_refused(tmp_path):
    llama(tmp_path / "a")
    llama(tmp_path / "b", share_order=True)
    with pytest.raises(ValueError, match="pack into another layout"):
        run(engines.reloading, tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("has_files", [True, False])
def test_dummy_weights_run_and_can_be_replaced(tmp_path, has_files):
    dense = [mixture(tmp_path / name, share_order=True) for name in "ab"][1]
    if not has_files:
        (tmp_path / "a" / "model.safetensors").unlink()
    first, second, _ = run(engines.reloading, tmp_path / "a", tmp_path / "b", load_format="dummy")
    assert all(value <= 0 for _, steps in first for step in steps for value in step.values())
    assert_like(second, dense)


def test_a_missing_order_is_refused(tmp_path):
    llama(tmp_path)
    made.edit_tensors(tmp_path, {f"{made.Q_PROJ}.g_idx": None})
    with pytest.raises(ValueError, match=r"q_proj\.g_idx is missing"):
        run(answering, tmp_path)


def test_a_model_that_shuffles_its_weights_is_refused(tmp_path):
    llama(tmp_path, "falcon")
    with pytest.raises(ValueError, match="rearranges weights"):
        run(answering, tmp_path)


def test_offloading_is_refused(tmp_path):
    llama(tmp_path)
    with pytest.raises(ValueError, match="can't serve with --cpu-offload-gb"):
        run(answering, tmp_path, cpu_offload_gb=1)


def test_a_request_to_the_server(tmp_path, monkeypatch):
    dense = llama(tmp_path)
    made.add_tokenizer(tmp_path)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [f"--{name.replace('_', '-')}={value}" for name, value in engines.OPTIONS.items()]
    options += ["--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--return-tokens-as-token-ids"]
    server = subprocess.Popen(
        [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={tmp_path}", *options]
    )
    request = {"prompt": engines.PROMPTS.tolist(), "max_tokens": engines.NEW_TOKENS, "temperature": 0}
    try:
        reply = post(server, port, request | {"logprobs": engines.CANDIDATES, "ignore_eos": True})
    finally:
        server.terminate()
        server.wait()

    def number(token):
        return int(token.removeprefix("token_id:"))

    answers = []
    for each in (choice["logprobs"] for choice in reply["choices"]):
        steps = [{number(token): value for token, value in step.items()} for step in each["top_logprobs"]]
        answers.append((list(map(number, each["tokens"])), steps))
    assert_like(answers, dense)


def post(server, port, body):
    """Once the server is up."""
    address, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    direct, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 900
    while server.poll() is None and time.monotonic() < deadline:
        try:
            with direct.open(urllib.request.Request(address, json.dumps(body).encode(), headers)) as reply:
                return json.load(reply)
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
        time.sleep(1)
    pytest.fail(f"the server did not come up; its status is {server.poll()}")


def test_the_benchmark_of_an_engine():
    likeliest, row = run(engines.benchmarking)
    first, again, *others = ([token for token, _ in each] for each in likeliest)
    assert first == again not in others
    assert row.keys() == {"tokens_per_s_1", "tokens_per_s_3", "prefill_ms"}
    assert min(row.values()) > 0
