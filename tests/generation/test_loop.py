"""`model.generate` gives what transformers' loop gives, whatever it is asked."""

import random
import threading
from contextlib import nullcontext

import pytest
import torch
import transformers

from cute_lowbit.generation import engine
from tests.checkpoints import made
from tests.checkpoints.made import IDS
from tests.generation import pretend
from tests.generation.common import PADDED, adopted, loops, ours, theirs


@pytest.fixture
def model():
    return adopted(made.dense_model(num_hidden_layers=1))


def assert_same(model, *arguments, runner="FusedRunner", **options):
    """From the same seed, which both must leave in the same state."""
    torch.manual_seed(1)
    want, state = theirs(model, *arguments, **options), torch.get_rng_state()
    torch.manual_seed(1)
    got = ours(model, *arguments, runner=runner, **options)
    assert got.tolist() == want.tolist()
    assert torch.get_rng_state().equal(state)
    return got


SAMPLED = {"do_sample": True, "temperature": 2.0}
CAPTURED = [
    {},
    {"repetition_penalty": 3.0},
    {"min_new_tokens": 5, "eos_token_id": list(range(2, 90))},
    {"min_length": 12, "eos_token_id": list(range(2, 90)), "remove_invalid_values": False},
    {"suppress_tokens": list(range(60)), "begin_suppress_tokens": list(range(60, 120))},
    SAMPLED,
    {**SAMPLED, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.5},
    {**SAMPLED, "top_k": 0, "top_p": 0.5, "renormalize_logits": True},
    {**SAMPLED, "top_k": 30, "min_p": 0.3, "typical_p": 0.8, "epsilon_cutoff": 0.01},
    {**SAMPLED, "num_return_sequences": 3, "eos_token_id": list(range(2, 30))},
]
CALLED = [
    {"no_repeat_ngram_size": 1, "forced_eos_token_id": 5},
    {"prefix_allowed_tokens_fn": lambda row, ids: [row + len(ids), 3]},
    {"guidance_scale": 1.5, "bad_words_ids": [[4, 5]]},
    {**SAMPLED, "eta_cutoff": 0.02, "sequence_bias": [[[7], 4.0]]},
    {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(9.0, prompt_ignore_length=8)]},
]


@pytest.mark.parametrize("options", CAPTURED + CALLED, ids=lambda options: "-".join(options) or "greedy")
def test_processors_and_sampling(model, captures, options):
    inputs = {"input_ids": IDS[:1]} if "guidance_scale" in options else PADDED
    assert_same(model, **inputs, max_new_tokens=10, **options)
    assert len(captures) == 1 + (bool(options) and options in CAPTURED)
    # Other prompts go through the same graphs.
    assert_same(model, **inputs | {"input_ids": inputs["input_ids"].flip(1)}, max_new_tokens=9, **options)
    assert len(captures) <= 2


def test_random_calls_on_one_model(model, either_way):
    draw = random.Random(0)
    for _ in range(12):
        batch, length = draw.choice([1, 2, 3]), draw.randint(1, 9)
        mask = torch.arange(length) >= torch.tensor([[draw.randrange(length)] for _ in range(batch)])
        options = draw.choice(CAPTURED) | {"max_new_tokens": draw.randint(6, 12)}
        options.setdefault("eos_token_id", draw.sample(range(1, 128), 12))
        assert_same(model, torch.randint(128, (batch, length)), attention_mask=mask.long(), **options)


def test_top_k_keeps_its_ties(model, captures):
    model.lm_head.weight[:] = model.lm_head.weight[:8].repeat(16, 1)
    got = assert_same(model, IDS, max_new_tokens=30, do_sample=True, top_k=3)
    assert got[:, 8:].max() > 3 * 8


class Witness:
    """A processor, a criterion and a streamer, which notes all that it is given."""

    def __init__(self):
        self.notes = []

    def process(self, input_ids, scores):
        self.notes.append(("process", input_ids.tolist()))
        return scores

    def stop(self, input_ids, scores):
        self.notes.append(("stop", input_ids.tolist(), scores and len(scores)))
        return torch.tensor([10, 13]) == input_ids.shape[1]

    def put(self, value):
        self.notes.append(("put", value.tolist()))

    def end(self):
        self.notes.append("end")


@pytest.mark.parametrize(
    "extra", [{}, {"eos_token_id": 1, "return_dict_in_generate": True, "output_scores": True}]
)
def test_a_programs_own_code_sees_what_it_would_see(model, either_way, extra):
    witnesses = Witness(), Witness()
    for loop, each in zip((ours, theirs), witnesses, strict=True):
        options = {"logits_processor": [each.process] * bool(extra), "stopping_criteria": [each.stop]}
        loop(model, **PADDED, max_new_tokens=20, streamer=each, **options, **extra)
    for kind in ("process", "stop", "put"):
        got, want = ([note for note in each.notes if note[0] == kind] for each in witnesses)
        assert got == want
    assert witnesses[0].notes[-1] == "end"
    assert sum(note[0] == "put" for note in witnesses[0].notes) == 1 + 5


def test_the_next_step_is_launched_before_a_token_is_read(model, captures):
    replays = []
    note = lambda ids, scores: replays.append(sum(each.replays for each in captures)) or False  # noqa: E731
    ours(model, IDS, max_new_tokens=6, stopping_criteria=[note])
    assert replays == [0, 0, 1, 2, 3, 3]


@pytest.mark.parametrize(("model_type", "runner"), [("llama", "FusedRunner"), ("gpt2", "PlainRunner")])
def test_the_cache_grows_with_the_text(model_type, runner, captures, monkeypatch):
    model, sizes, capacity_for = adopted(made.dense_model(model_type)), [], engine.capacity_for
    monkeypatch.setattr(engine, "_GRAIN", 4)
    monkeypatch.setattr(engine, "_HEADROOM", 4)
    monkeypatch.setattr(
        engine, "capacity_for", lambda *given: sizes.append(capacity_for(*given)) or sizes[-1]
    )
    assert_same(model, **PADDED, max_new_tokens=25, repetition_penalty=1.3, runner=runner)
    assert sizes == [12, 20, 32]


def test_the_cache_is_sized_by_need():
    assert engine.capacity_for(10, 30) == 256
    assert engine.capacity_for(10, 10**6) == 1280
    assert engine.capacity_for(32768, 32768 + 129) == 34816


@pytest.mark.parametrize("model_type", ["gpt2", "olmo2", "gpt_neox"])
def test_another_architecture_replays_its_own_forward(model_type, captures):
    model = adopted(made.dense_model(model_type))
    for inputs in (PADDED, {"input_ids": IDS}):
        assert_same(model, **inputs, max_new_tokens=8, runner="PlainRunner")
    assert [graph.replays for graph in captures] == [6, 5] * 2  # The choice and the step.


@pytest.mark.parametrize("is_only_cached", [True, False])
def test_a_capture_gets_the_memory_that_pytorch_has_cached(model, captures, monkeypatch, is_only_cached):
    emptied, add = [], pretend.Graph.add_operation

    def allocating(graph, *arguments):
        if len(graph.nodes) > 2 and not (emptied and is_only_cached):
            raise torch.OutOfMemoryError
        return add(graph, *arguments)

    monkeypatch.setattr(pretend.Graph, "add_operation", allocating)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    with nullcontext() if is_only_cached else pytest.raises(torch.OutOfMemoryError):
        assert_same(model, IDS, max_new_tokens=6)
    assert len(emptied) == 1
    assert [graph.replays > 0 for graph in captures] == [False, is_only_cached]


def test_a_forward_that_waits_is_not_captured(captures, monkeypatch):
    model = adopted(made.dense_model("gpt2"))
    waits = lambda x: torch.tanh(x) if x.sum().item() else x  # noqa: E731
    model.transformer.h[0].mlp.act = transformers.activations.GELUActivation()
    model.transformer.h[0].mlp.act.act = waits
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert_same(model, IDS, max_new_tokens=5, runner="PlainRunner")
    assert len(captures) == 1  # The choice.


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"use_cache": False},
        {"prompt_lookup_num_tokens": 2, "input_ids": IDS[:1]},
        {"attention_mask": torch.tensor([[1] * 8, [1, 0] + [1] * 6])},
        {"attention_mask": torch.tensor([[1] * 8, [1] * 6 + [0] * 2])},
        {"position_ids": 2 * torch.arange(8)[None]},
        {"input_ids": None, "inputs_embeds": torch.linspace(-1, 1, 384).view(1, 3, 128)},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_what_the_loop_does_not_serve_is_left_to_transformers(model, captures, options):
    options = {name: value for name, value in ({"input_ids": IDS} | options).items() if value is not None}
    assert_same(model, **options, max_new_tokens=4, runner=None)


def test_a_checkpoint_that_says_to_use_no_cache_is_served(model):
    model.generation_config.use_cache = False
    assert_same(model, IDS, max_new_tokens=4)


def test_hidden_states_come_from_transformers_and_leave_the_loop_fast(model):
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_hidden_states": True}
    assert len(ours(model, IDS, **options, runner=None).hidden_states) == 2
    assert_same(model, IDS, max_new_tokens=2)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gemma2", {"head_dim": 16, "sliding_window": 4}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}),
        ("mamba", {"num_hidden_layers": 1}),
    ],
)
def test_so_is_a_model_whose_python_counts_the_steps(model_type, options, captures):
    assert_same(adopted(made.dense_model(model_type, **options)), IDS, max_new_tokens=4, runner=None)


@pytest.mark.parametrize(
    "options", [{}, SAMPLED, {**SAMPLED, "top_k": 5}, CALLED[0], {"use_cache": False}], ids=str
)
def test_a_nan_is_an_error_and_spoils_no_later_call(model, captures, options):
    first = ours(model, IDS, max_new_tokens=4)[1, 9]
    row = model.model.embed_tokens.weight.data[first]
    kept = row.clone()
    row[0] = torch.nan
    with pytest.raises(FloatingPointError, match="bfloat16"):
        model.generate(torch.cat([IDS, first.expand(2, 1)], 1), max_new_tokens=6, **options)
    with pytest.raises(FloatingPointError):
        model.generate(IDS, max_new_tokens=6)
    row.copy_(kept)
    assert_same(model, IDS, max_new_tokens=4)


def test_in_and_out_of_inference_mode(model, captures):
    with torch.inference_mode():
        first = assert_same(model, IDS, max_new_tokens=6, **CAPTURED[6])
    assert assert_same(model, IDS, max_new_tokens=6, **CAPTURED[6]).equal(first)
    assert len(captures) == 2


def test_two_threads_in_step_with_each_other(model, captures):
    prompts, got, barrier = [IDS, IDS.flip(1)], {}, threading.Barrier(2, timeout=60)
    want = [theirs(model, ids, max_new_tokens=8, repetition_penalty=2.0) for ids in prompts]

    def run(index):
        meet = [lambda ids, scores: barrier.wait() < 0]
        got[index] = model.generate(
            prompts[index], max_new_tokens=8, repetition_penalty=2.0, stopping_criteria=meet
        )

    for _ in range(2):
        threads = [threading.Thread(target=run, args=(index,)) for index in range(2)]
        with loops() as names:
            for action in (threading.Thread.start, threading.Thread.join):
                list(map(action, threads))
        assert names == ["FusedRunner"] * 2
        assert [got.pop(index).tolist() for index in range(2)] == [each.tolist() for each in want]
    assert len(captures) == 4


def test_nothing_is_captured_while_transformers_samples(model, captures):
    def inner(ids, scores):
        ours(model, IDS, max_new_tokens=5)
        return True

    model.generate(IDS, do_sample=True, use_cache=False, max_new_tokens=1, stopping_criteria=[inner])
    assert not captures
    ours(model, IDS, max_new_tokens=5)
    assert len(captures) == 1


def test_what_is_kept_between_calls_is_bounded(model, monkeypatch):
    row = 2 * 2 * 256 * 32 * 4
    pretend.install(monkeypatch, memory=16 * 12 * row)
    for batch, kept in [
        (1, [1]),
        (2, [2, 1]),
        (13, [2, 1]),
        (3, [3, 2, 1]),
        (4, [4, 3, 2, 1]),
        (5, [5, 4, 3]),
    ]:
        ours(model, IDS[:1].expand(batch, -1), max_new_tokens=2)
        assert [len(runner.token) for runner in engine.engine_of(model).idle] == kept
