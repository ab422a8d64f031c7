"""The fused step gives transformers' logits, for every architecture and format that it takes."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from cute_lowbit import from_pretrained, simulate
from cute_lowbit.generation import engine
from cute_lowbit.runtime import launch
from cute_lowbit.sim.simulation import Simulation
from tests.checkpoints import made
from tests.checkpoints.made import DATA, IDS, error, logits
from tests.generation.common import PADDED, adopted, ours, stepwise, theirs
from tests.support import machines

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 12,
    "long_factor": [8.0] * 12,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 11,
}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"head_dim": 16, **MIXED}
ARCHITECTURES = [
    ("llama", {"rope_parameters": LLAMA3, "mlp_bias": True, "attention_bias": True}),
    ("bitnet", {}),
    ("qwen2", {"use_sliding_window": True, **MIXED}),
    ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 4}),
    ("gemma3_text", GEMMA),
    ("phi3", {"sliding_window": 5, "pad_token_id": 0}),
]
WITH_LOGITS = {"max_new_tokens": 7, "return_dict_in_generate": True, "output_logits": True}


@pytest.mark.parametrize(("model_type", "options"), ARCHITECTURES, ids=[name for name, _ in ARCHITECTURES])
def test_each_architecture_on_a_padded_batch(model_type, options, captures):
    model = adopted(made.dense_model(model_type, **options))
    want, got = theirs(model, **PADDED, **WITH_LOGITS), ours(model, **PADDED, **WITH_LOGITS)
    assert error(torch.stack(got.logits), torch.stack(want.logits)) < 1e-5
    assert [graph.replays for graph in captures] == [4]

    # The cache that it gives back serves transformers' loop.
    name = next(name for name in ("cache", "past_key_values") if name in got)
    mask = torch.nn.functional.pad(PADDED["attention_mask"], (0, 7), value=1)
    more = [
        ours(model, each.sequences, attention_mask=mask, **{name: each[name]}, **WITH_LOGITS, runner=None)
        for each in (got, want)
    ]
    assert error(*(torch.stack(each.logits) for each in more)) < 1e-5


def test_phi3_starts_afresh_where_its_frequencies_change(either_way):
    sizes = {"max_position_embeddings": 44, "original_max_position_embeddings": 11, "pad_token_id": 0}
    model = adopted(made.dense_model("phi3", rope_parameters=dict(LONGROPE), **sizes))
    ids = torch.cat([IDS, IDS.flip(1)], dim=1)
    want = torch.stack([logits(model, ids[:, :length])[:, -1] for length in range(3, 17)], 1)
    for _ in range(2):
        assert error(stepwise(model, ids), want) < 1e-5


def test_gemma3_with_a_tower_and_no_image():
    text = made.dense_model("gemma3_text", **GEMMA).config.to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=tower | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    model = adopted(transformers.Gemma3ForConditionalGeneration(config).eval())
    options = {**PADDED, **WITH_LOGITS, "token_type_ids": torch.zeros_like(IDS)}
    assert error(*(torch.stack(loop(model, **options).logits) for loop in (ours, theirs))) < 1e-5


CHECKPOINTS = {
    "gptq": (lambda folder: made.grouped_model(folder, act_order=True), 5e-3),
    "gptq of many orders": (lambda f: made.grouped_model(f, act_order=True, share_order=False), 5e-3),
    "partly dense": (lambda f: made.grouped_model(f, act_order=True, special={made.Q_PROJ: None}), 5e-3),
    "a packed head": (lambda f: made.grouped_model(f, "compressed-tensors", special={"lm_head": {}}), 5e-3),
    "phi3": (
        lambda f: made.grouped_model(f, model=made.dense_model("phi3", pad_token_id=0), act_order=True),
        5e-3,
    ),
    "gemma3": (
        lambda f: made.grouped_model(f, model=made.dense_model("gemma3_text", **GEMMA), act_order=True),
        5e-3,
    ),
    "bitnet": (lambda folder: made.bitnet_model(folder, dtype=torch.bfloat16), 0.1),
    "bitnet with norms": (lambda folder: made.bitnet_model(folder, use_rms_norm=True), 3e-2),
    "qtip": (made.qtip_model, 5e-3),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_format_against_its_twin(tmp_path, name):
    make, tolerance = CHECKPOINTS[name]
    want = logits(make(tmp_path))[:, 2:]
    assert error(stepwise(from_pretrained(tmp_path)), want) < tolerance


@pytest.mark.parametrize("name", ["mixtral-gptq", "gptoss-mxfp4", "qwen3moe-nvfp4", "exl3"])
def test_mixtures_and_exl3_give_their_makers_logits(name, captures):
    expected = load_file(DATA / name / "expected" / "expected.safetensors")
    ids, model = (
        expected["input_ids"][:, :12],
        from_pretrained(DATA / name, dtype="float32", activations="exact"),
    )
    assert error(stepwise(model, ids), expected["logits"][:, 2:12]) < 1e-2
    assert [graph.replays > 0 for graph in captures] == [True]


def launches_of(monkeypatch):
    """The names of the kernels that the simulator is asked for."""
    names, launch = [], Simulation.launch
    monkeypatch.setattr(
        Simulation, "launch", lambda run, *given: names.append(given[1]) or launch(run, *given)
    )
    return names


@pytest.mark.parametrize(("name", "model_type"), [("gptq", "llama"), ("bitnet", "bitnet")])
def test_a_block_is_five_launches_in_the_simulator(tmp_path, monkeypatch, name, model_type):
    dense = made.dense_model(model_type, num_hidden_layers=1, intermediate_size=256, num_attention_heads=2)
    if name == "gptq":
        twin = made.grouped_model(tmp_path, model=dense, act_order=True, group_size=64)
    else:
        twin = made.bitnet_model(tmp_path, dense, torch.bfloat16)
    model, ids = from_pretrained(tmp_path), IDS[:1, :3]
    names, counts, advance = launches_of(monkeypatch), [], engine.FusedRunner.advance

    def counted(runner):
        names.clear()
        advance(runner)
        counts.append(len(names))

    monkeypatch.setattr(engine.FusedRunner, "advance", counted)
    with simulate("sm_90a") as run:
        run.sm_count = 2
        got = stepwise(model, ids, prompt=1)
    assert error(got, logits(twin, ids)) < CHECKPOINTS[name][1]
    assert counts == [5 + 1] * 2  # The last is the head.


@machines.gpu_only
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_on_a_gpu(tmp_path, back_to_back, name):
    make, tolerance = CHECKPOINTS[name]
    want = logits(make(tmp_path))[:, 2:]
    model = from_pretrained(tmp_path, device_map=machines.GPU_DEVICE)
    loaded = launch.entry_point.cache_info().currsize
    eager_at_first, replayed = stepwise(model), stepwise(model)
    assert error(replayed, want) < tolerance
    assert replayed.equal(eager_at_first)
    assert launch.entry_point.cache_info().currsize == loaded
