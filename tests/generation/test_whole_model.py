"""Generating leaves a model as it was, and heeds whatever is done to it afterwards."""

import copy
import gc
import io
import weakref

import peft
import pytest
import torch
import transformers

import cute_lowbit
from cute_lowbit import from_pretrained
from cute_lowbit.generation import engine, graphs
from tests.checkpoints import made
from tests.checkpoints.made import IDS, error, logits
from tests.generation.common import loops, ours, stepwise, theirs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, dense = tmp_path_factory.mktemp("model"), [f"model.layers.1.mlp.{n}_proj" for n in ("gate", "up")]
    torch.manual_seed(0)
    made.grouped_model(folder, act_order=True, special=dict.fromkeys(dense))
    made.add_tokenizer(folder)
    return folder


@pytest.fixture
def model(folder, captures):
    """It has generated once."""
    model = from_pretrained(folder, dtype="float32")
    stepwise(model)
    return model


def held_bytes(model):
    storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_the_model_stays_whole(model, folder, tmp_path):
    fresh = from_pretrained(folder, dtype="float32")
    want, state = logits(fresh), model.state_dict()
    assert state.keys() == fresh.state_dict().keys()
    assert all(state[name].equal(tensor) for name, tensor in fresh.state_dict().items())
    assert held_bytes(model) == held_bytes(fresh)
    model.save_pretrained(tmp_path)
    torch.save(model, pickled := io.BytesIO())
    unpickled = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    for each in (model, copy.deepcopy(model), unpickled, from_pretrained(tmp_path, dtype="float32")):
        assert logits(each).equal(want)
        assert error(stepwise(each), want[:, 2:]) < 1e-5


class Negated(torch.nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def reload(layer):
    state = layer.state_dict()
    layer.load_state_dict(state | {"scales": -state["scales"]})


def lora(model, _):
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)


CHANGES = {
    "reloaded": (lambda _, block: reload(block.self_attn.k_proj), "FusedRunner"),
    "written": (lambda _, block: block.input_layernorm.weight.mul_(2), "FusedRunner"),
    "written unseen": (lambda model, _: model.model.layers[1].mlp.up_proj.weight.data.mul_(2), "FusedRunner"),
    "new data": (
        lambda model, _: setattr(model.lm_head.weight, "data", -model.lm_head.weight),
        "FusedRunner",
    ),
    "new layer": (lambda _, block: setattr(block.mlp, "up_proj", torch.nn.Linear(128, 192)), "FusedRunner"),
    "swapped": (lambda model, _: model.model.layers.insert(0, model.model.layers.pop(1)), "FusedRunner"),
    "a setting": (lambda _, block: setattr(block.self_attn, "scaling", 1.0), "FusedRunner"),
    "fewer layers": (lambda model, _: setattr(model.config, "num_hidden_layers", 1), "FusedRunner"),
    "frequencies": (lambda model, _: model.model.rotary_emb.inv_freq.mul_(3), "FusedRunner"),
    "activation": (lambda _, block: setattr(block.mlp, "act_fn", torch.nn.Tanh()), "PlainRunner"),
    "no norm": (lambda _, block: setattr(block, "input_layernorm", torch.nn.Identity()), "PlainRunner"),
    "adapter": (lora, "PlainRunner"),
    "own class": (lambda _, block: setattr(block.mlp, "up_proj", Negated(128, 192)), None),
    "hook": (lambda _, block: block.mlp.up_proj.register_forward_hook(lambda m, x, y: -y), None),
    "pre-hook": (lambda _, block: block.mlp.register_forward_pre_hook(lambda m, x: (2 * x[0],)), None),
    "forward": (lambda _, block: setattr(block.mlp, "forward", torch.zeros_like), None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_a_call_is_heeded(model, name):
    (change, runner), before = CHANGES[name], logits(model)
    with torch.no_grad():
        change(model, model.model.layers[0])
    want = logits(model)
    assert error(stepwise(model, runner=runner), want[:, 2:]) < 1e-4 < 1e-2 < error(want, before)


def test_an_adapter_that_is_switched_off_and_on(model):
    plain = logits(model)[:, 2:]
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    want = logits(tuned)[:, 2:]
    assert error(stepwise(tuned, runner="PlainRunner"), want) < 1e-4 < 1e-2 < error(want, plain)
    with tuned.disable_adapter():
        assert error(stepwise(tuned, runner="PlainRunner"), plain) < 1e-4
    assert error(stepwise(tuned.unload()), plain) < 1e-4


def test_training_mode_and_autocast_go_to_transformers(model):
    ours(model.train(), IDS, max_new_tokens=1, runner=None)
    with torch.autocast("cpu"):
        ours(model.eval(), IDS, max_new_tokens=1, runner=None)


@pytest.mark.parametrize("end", ["bfloat16", "dequantize", "del"])
def test_what_the_loop_holds_is_freed_at_once(quick_collections, folder, captures, end):
    model = from_pretrained(folder, dtype="float32")
    ours(model, IDS, max_new_tokens=4, do_sample=True)
    gc.collect()
    gc.disable()
    try:
        cache = weakref.ref(engine.engine_of(model).idle[0].caches[0])
        graphs.lane_for(model.device)._newest = None  # A real graph holds no tensor.
        assert model.to("cpu") and cache() is not None
        if end == "del":
            del model
        else:
            getattr(model, end)()
        assert cache() is None
    finally:
        gc.enable()


def test_a_pipeline_from_a_folder_takes_the_loop(folder, may_register):
    cute_lowbit.register()
    pipeline = transformers.pipeline("text-generation", str(folder), dtype=torch.float32)
    pipeline.tokenizer.pad_token_id, pipeline.tokenizer.padding_side = 0, "left"
    options = {"do_sample": False, "max_new_tokens": 6}
    with loops() as names:
        got = pipeline(["a", "longer"], batch_size=2, **options)
    assert names == ["FusedRunner"]
    for prompt, (answer,) in zip([b"a", b"longer"], got, strict=True):
        want = theirs(pipeline.model, torch.tensor([list(prompt)]), **options)[0]
        assert answer["generated_text"] == pipeline.tokenizer.decode(want, skip_special_tokens=True)
