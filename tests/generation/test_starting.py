"""A checkpoint's kernels are known before it runs, and are compiled while it loads."""

import gc
from contextlib import contextmanager, nullcontext

import pytest
import torch

from cute_lowbit import from_pretrained, simulate
from cute_lowbit.checkpoints import plans
from cute_lowbit.checkpoints.checkpoint import Checkpoint
from cute_lowbit.generation import runners
from cute_lowbit.runtime import launch, workshop
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.operation import Operation
from cute_lowbit.runtime.plan import Choice
from tests.checkpoints import made
from tests.checkpoints.made import DATA, IDS, logits
from tests.generation.common import ours
from tests.generation.test_fused_step import CHECKPOINTS
from tests.support import machines

DEVICE = Device("sm_90a", 131)


@pytest.fixture
def needed(monkeypatch):
    """The recipes that are asked for. Their kernels do nothing."""
    recipes = set()
    monkeypatch.setattr(launch, "entry_point", lambda recipe, _: recipes.add(recipe) or (lambda *_: 0, int))
    # So they leave poison for tokens.
    monkeypatch.setattr(runners.Runner, "advance", lambda runner: runner._step(runner.token.zero_()))
    for operation in (each for each in gc.get_objects() if type(each) is Operation):
        monkeypatch.setattr(operation, "_programs", {})
        monkeypatch.setattr(operation, "_recent", {})
    with simulate(DEVICE.target) as run:
        run.sm_count = DEVICE.sm_count
        yield recipes


def folder_of(name, tmp_path):
    if name not in CHECKPOINTS:
        return DATA / name
    CHECKPOINTS[name][0](tmp_path)
    return tmp_path


NAMES = ["gptq", "bitnet", "gemma3", "a packed head", "gptoss-mxfp4", "mixtral-gptq", "gptq-rotation"]


@pytest.mark.parametrize("name", machines.sampled(zip(NAMES), lambda name: name in NAMES[::4]))
def test_a_models_plans_hold_every_kernel_of_a_run(tmp_path, name, request):
    folder = folder_of(name, tmp_path)
    model, needed = from_pretrained(folder), request.getfixturevalue("needed")
    logits(model)
    for batch, options in ((1, {}), (2, {"min_new_tokens": 1, "eos_token_id": 1}), (40, {})):
        ours(model, IDS[:1].expand(batch, -1), max_new_tokens=2, do_sample=False, **options)
    assert any("attention" in recipe.kernel for recipe in needed)
    assert needed <= {
        each for plan in plans.model_plans(Checkpoint(folder), [Choice(DEVICE)]) for each in plan.recipes
    }


def test_tuning_sees_the_joined_layers(tmp_path):
    shapes = [
        (each.format.n, each.format.k)
        for each in plans.distinct_weights(Checkpoint(folder_of("gptq", tmp_path)))
    ]
    assert sorted(shapes) == [(64, 128), (128, 128), (128, 192), (192, 128), (256, 128), (384, 128)]


def test_one_prompt_takes_only_the_kernels_of_its_length(tmp_path, needed, monkeypatch):
    made.grouped_model(tmp_path, act_order=True)
    monkeypatch.setattr(plans, "choice_for", lambda *_: Choice(DEVICE))
    monkeypatch.setattr(workshop, "compiling", lambda *_: nullcontext())
    ids = torch.ones(1, 37, dtype=torch.int64)
    model = from_pretrained(tmp_path, _only_generates=True, _token_counts=(1, 37))
    loaded = set(needed)
    ours(model, ids, max_new_tokens=2)
    assert needed == loaded
    from_pretrained(tmp_path, _only_generates=True)
    assert len(needed) > 2 * len(loaded)


@pytest.mark.parametrize("only_generates", [False, True])
def test_compiling_starts_after_the_first_block_and_misses_nothing(
    tmp_path, needed, monkeypatch, only_generates
):
    made.grouped_model(tmp_path, act_order=True)
    events, compiled, build = [], [], Checkpoint._build

    @contextmanager
    def compiling(recipes, device):
        events.append("start")
        compiled.append(set(recipes))
        yield
        events.append("wait")

    monkeypatch.setattr(plans, "choice_for", lambda *_: Choice(DEVICE))
    monkeypatch.setattr(workshop, "compiling", compiling)
    monkeypatch.setattr(Checkpoint, "_build", lambda *given: events.append("layer") or build(*given))
    model = from_pretrained(tmp_path, _only_generates=only_generates)
    assert events[:16] == ["layer"] * 7 + ["start"] + ["layer"] * 7 + ["wait"]
    assert compiled[0] == compiled[1] == needed != set()
    ours(model, IDS, max_new_tokens=2)
    assert needed == compiled[0]


def test_mapped_files_give_the_same_tensors_and_stay_as_they_were(tmp_path):
    stored = (folder_of("gptq", tmp_path) / "model.safetensors").read_bytes()
    states = []
    for maps in (False, True):
        checkpoint = Checkpoint(tmp_path, "bfloat16", maps=maps)  # That cast is made in place.
        layers = torch.nn.ModuleList(
            layer for _, layer in checkpoint.packed_layers(torch.device("cpu"), "auto")
        )
        states.append(layers.state_dict() | checkpoint.dense_tensors())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert (tmp_path / "model.safetensors").read_bytes() == stored
