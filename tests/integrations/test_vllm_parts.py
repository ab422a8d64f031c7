"""The parts of the vLLM plug-in that need no vLLM: claiming, taking delivery, cutting, joining, reloading."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import silu

import cute_lowbit
from cute_lowbit.checkpoints.checkpoint import Checkpoint
from cute_lowbit.checkpoints.plans import model_plans
from cute_lowbit.formats.gptq import layout
from cute_lowbit.integrations.vllm import RENAMED_PARTS
from cute_lowbit.integrations.vllm.claims import is_beyond_vllm
from cute_lowbit.integrations.vllm.experts import Mixture, ServedExperts, ServedStacks
from cute_lowbit.integrations.vllm.fold import Fold
from cute_lowbit.integrations.vllm.linear import ServedLinear, Share, Split
from cute_lowbit.integrations.vllm.served import Roster, served_experts, served_linear
from cute_lowbit.integrations.vllm.source import open_source
from cute_lowbit.layers.fused import Projected
from cute_lowbit.layers.warm_up import planners_in
from cute_lowbit.ops.steps import Gate
from cute_lowbit.runtime import launch
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice
from tests.checkpoints import made
from tests.checkpoints.made import error
from tests.integrations.models import llama, mixture

CPU, TWO_SMS = torch.device("cpu"), Choice(Device("sm_90a", 2))
QKV = [f"model.layers.0.self_attn.{letter}_proj" for letter in "qkv"]
GATE_UP = [f"model.layers.0.mlp.{role}_proj" for role in ("gate", "up")]
DOWN, EXPERTS = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts"
SILU = Gate("silu")
PLAIN = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


def compressed(order):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"actorder": order}}}}


@pytest.mark.parametrize(
    ("settings", "in_0_26", "in_0_36"),
    [
        (PLAIN, False, False),
        (PLAIN | {"bits": 8, "dynamic": {"-:lm_head": {}}}, False, False),
        (PLAIN | {"desc_act": True, "group_size": -1}, False, False),
        (PLAIN | {"desc_act": True}, False, True),
        (PLAIN | {"sym": False}, True, True),
        (PLAIN | {"bits": 2}, True, True),
        (PLAIN | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, True, True),
        (PLAIN | {"rotation": "hadamard"}, True, True),
        (PLAIN | {"dynamic": ["not", "rules"]}, False, False),
        (compressed("group"), False, True),
        (compressed("weight"), False, False),
        ({"quant_method": "compressed-tensors", "config_groups": {"W4A16": ["Linear"]}}, False, False),
        ({"quant_method": "bitnet"}, True, True),
        ({"quant_method": "exl3"}, True, True),
        *(({"quant_method": name, "bits": 3}, False, False) for name in ("awq", "fp8", "hqq", "")),
    ],
)
def test_only_what_vllm_cannot_serve_is_claimed(settings, in_0_26, in_0_36):
    claimed = [is_beyond_vllm(settings, version, ["gptq"]) for version in ((0, 26, 0), (0, 36, 1, "dev7"))]
    assert claimed == [in_0_26, in_0_36]


def test_another_plug_in_keeps_its_method():
    assert not is_beyond_vllm({"quant_method": "exl3"}, (0, 36), ["gptq", "exl3"])


def test_the_entry_point_imports_nothing_else_of_ours():
    root = Path(cute_lowbit.__file__).parents[1]
    pattern = r'"vllm.general_plugins"\]\n\w+ = "([\w.]+):(\w+)"'
    module, function = re.search(pattern, (root / "pyproject.toml").read_text()).groups()
    text = root.joinpath(*module.split(".")).with_suffix(".py").read_text()
    assert f"\ndef {function}()" in text
    ours = re.findall(r"^(?:from|import) cute_lowbit.*", text, re.MULTILINE)
    code = "\n".join([*ours, "import sys; print(sorted({'torch', 'cutlass'} & sys.modules.keys()))"])
    assert ours and subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "[]\n"


def source_of(folder, is_dummy=False):
    config = transformers.AutoConfig.for_model(json.loads((folder / "config.json").read_text())["model_type"])
    return open_source(folder, config, torch.float16, is_dummy)


class Rank:
    """A served layer, with the module that holds its receivers."""

    def __init__(self, served, is_dummy=False):
        self.served, self.layer, self.roster = served, torch.nn.Module(), Roster(torch.float16, is_dummy)
        self.roster.enrol(served, self.layer)

    def send(self, receiver, tensor, *arguments, **keywords):
        receiver = getattr(self.layer, receiver)
        return receiver.weight_loader(receiver, tensor, *arguments, **keywords)

    def load(self, folder, ids=(None,), without=None):
        """In any order, from buffers that are then overwritten."""
        stored = list(made.tensors_in(folder).items())
        for name, tensor in map(stored.__getitem__, torch.randperm(len(stored))):
            for owner, shard_id in zip(self.served.names, ids, strict=True):
                if name.startswith(f"{owner}.") and name != without:
                    part = name.removeprefix(f"{owner}.")
                    self.send(RENAMED_PARTS.get(part, part), tensor, shard_id)
                    tensor.reshape(-1).view(torch.uint8).zero_()
        self.roster.finish(self.served)
        return self

    def __call__(self, x):
        return served_linear(x, self.served.handle, self.served.width)


def qkv(folder, rank=0, ranks=1, **options):
    """Four query heads and two key heads, of 32 features."""
    widths = [128 // ranks, *[max(32, 64 // ranks)] * 2]
    outputs = [Share.of(whole, n, rank, ranks) for whole, n in zip((128, 64, 64), widths, strict=True)]
    split = Split(Share(128, range(128)), outputs, sum(widths))
    return Rank(ServedLinear(source_of(folder, **options), QKV, CPU, "linear", split), **options)


def down(folder, rank=0, ranks=1, k=192, gather=None):
    split = Split(Share.of(k, k // ranks, rank, ranks), [Share(128, range(128))], 128, gather)
    return Rank(ServedLinear(source_of(folder), [DOWN], CPU, "linear", split))


def gate_up(folder, width, gate=None, fold=None):
    split = Split(Share(128, range(128)), [Share(width, range(width))] * 2, 2 * width)
    served = ServedLinear(source_of(folder), GATE_UP, CPU, "linear", split, fold)
    served.gate = gate
    return Rank(served)


def dense_qkv(dense, x):
    return [dense.get_submodule(name)(x.float()) for name in QKV]


@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({"share_order": True}, 1),
        ({}, 3),
        ({"share_order": True, "special": {QKV[0]: None}}, 2),
        ({"method": "awq", "act_order": False}, 1),
    ],
    ids=["one order", "three orders", "q dense", "awq"],
)
def test_fused_layers_on_four_ranks(tmp_path, options, products):
    dense, x = llama(tmp_path, config={"num_hidden_layers": 1}, **options), torch.randn(5, 128).half()
    q, k, v = dense_qkv(dense, x)
    for rank in range(4):
        served = qkv(tmp_path, rank, 4).load(tmp_path, "qkv")
        heads = [q.chunk(4, 1)[rank], k.chunk(2, 1)[rank // 2], v.chunk(2, 1)[rank // 2]]
        assert error(served(x), torch.cat(heads, 1)) < 2e-3
        assert (len(module) if isinstance(module := served.served.module, Projected) else 1) == products


def test_a_layer_that_is_stored_fused_and_padded(tmp_path):
    dense, x = (
        llama(tmp_path, "phi3", {"pad_token_id": 0, "num_hidden_layers": 1}),
        torch.randn(3, 128).half(),
    )
    name, split = (
        "model.layers.0.mlp.gate_up_proj",
        Split(Share(128, range(128)), [Share.of(192, 96, 1, 2)] * 2, 200),
    )
    served = Rank(ServedLinear(source_of(tmp_path), [name], CPU, "linear", split)).load(tmp_path)
    _, gate, _, up = dense.get_submodule(name)(x.float()).chunk(4, 1)
    assert error(served(x), torch.cat([gate, up, torch.zeros(3, 8)], 1)) < 2e-3
    with pytest.raises(ValueError, match="delivered shard 1, which is none of"):
        served.send("scales", torch.ones(4, 192), 1)


def test_row_shards_add_up(tmp_path):
    dense, x = llama(tmp_path, config={"num_hidden_layers": 1}), torch.randn(5, 192).half()
    total = sum(down(tmp_path, r, 3).load(tmp_path)(part).float() for r, part in enumerate(x.chunk(3, 1)))
    assert error(total, dense.get_submodule(DOWN)(x.float())) < 2e-3


@pytest.mark.parametrize("kind", ["bitnet", "rotation"])
def test_layers_that_see_the_whole_token_keep_their_bits_on_two_ranks(tmp_path, kind):
    folder = made.DATA / "gptq-rotation" if kind == "rotation" else tmp_path
    if kind == "bitnet":
        made.bitnet_model(folder, use_rms_norm=True)
    whole = cute_lowbit.from_pretrained(folder, dtype="float16").get_submodule(DOWN)
    x = torch.randn(5, whole.in_features).half()
    ranks = [down(folder, rank, 2, whole.in_features, lambda _: x).load(folder) for rank in range(2)]
    with torch.no_grad():
        assert sum(served(part) for served, part in zip(ranks, x.chunk(2, 1), strict=True)).equal(whole(x))


def test_a_cut_that_the_format_forbids_names_the_layer(tmp_path):
    dense, x = made.qtip_model(tmp_path), torch.randn(2, 256).half()
    assert error(down(tmp_path, k=256).load(tmp_path)(x), dense.get_submodule(DOWN)(x.double())) < 4e-3
    with pytest.raises(ValueError, match=r"down_proj can't be split as vLLM splits it: one Hadamard"):
        down(tmp_path, 0, 2, 256).load(tmp_path)


def test_the_trace_shows_nothing_of_the_layout(tmp_path):
    x, graphs = torch.randn(5, 128).half(), []

    def backend(graph, inputs):
        graphs.append((graph.code, [each.shape for each in inputs]))
        return graph

    for options in ({}, {"share_order": True, "sym": True, "bits": 8}):
        dense = llama(tmp_path, config={"num_hidden_layers": 1}, **options)
        served = qkv(tmp_path).load(tmp_path, "qkv")
        torch.compiler.reset()
        got = torch.compile(served.__call__, backend=backend, fullgraph=True)(x)
        assert error(got, torch.cat(dense_qkv(dense, x), 1)) < 2e-3
    assert graphs[0] == graphs[1]


def test_a_reload_keeps_the_memory_or_is_refused(tmp_path):
    x, config = torch.randn(5, 128).half(), {"num_hidden_layers": 1}
    llama(tmp_path, config=config)
    served = qkv(tmp_path).load(tmp_path, "qkv")
    addresses = [each.data_ptr() for each in served.served.module.buffers()]
    wanted = torch.cat(dense_qkv(llama(tmp_path, config=config), x), 1)
    assert error(served.load(tmp_path, "qkv")(x), wanted) < 2e-3
    assert [each.data_ptr() for each in served.served.module.buffers()] == addresses
    llama(tmp_path, config=config, share_order=True)
    with pytest.raises(ValueError, match="pack into another layout"):
        served.load(tmp_path, "qkv")
    assert error(served(x), wanted) < 2e-3


@pytest.mark.parametrize(
    ("options", "is_folded"),
    [
        ({"share_order": True}, True),
        ({"bits": 3}, True),
        ({"special": {GATE_UP[1]: None}}, False),
        ({"act_order": False}, False),
    ],
    ids=["joined", "side by side", "up dense", "in order"],
)
@pytest.mark.parametrize("gate", [None, SILU], ids=["vllm gates", "we gate"])
def test_downs_order_is_folded_into_gate_and_up_through_any_reload(tmp_path, options, is_folded, gate):
    x, config = torch.randn(5, 128).half(), {"num_hidden_layers": 1, "intermediate_size": 256}
    folders = [tmp_path / name for name in "ab"]
    mlps = [llama(folder, config=config, **options).model.layers[0].mlp for folder in folders]
    fold, source, narrow, wide = Fold(), source_of(folders[0]), Share(128, range(128)), Share(256, range(256))
    first = gate_up(folders[0], 256, gate, fold)
    second = Rank(ServedLinear(source, [DOWN], CPU, "linear", Split(wide, [narrow], 128), fold))
    second.load(folders[0])
    addresses = set()
    for reloaded, holds in ((first, (0, 0)), (second, (0, 1)), (first, (1, 1)), (second, (1, 0))):
        reloaded.load(*((folders[holds[0]], range(2)) if reloaded is first else (folders[holds[1]],)))
        mlp = mlps[holds[0]]
        wanted = mlps[holds[1]].down_proj(silu(mlp.gate_proj(x.float())) * mlp.up_proj(x.float()))
        out = first(x)
        hidden = out if gate else silu(out[:, :256]) * out[:, 256:]
        assert error(second(hidden), wanted) < 3e-3
        assert (second.served.running is not second.served.module) == is_folded
        addresses.add(tuple(t.data_ptr() for each in fold.members for t in each.running.buffers()))
    assert len(addresses) == 1


def test_what_is_missing_or_would_be_ignored_is_named(tmp_path):
    llama(tmp_path, config={"num_hidden_layers": 1})
    with pytest.raises(ValueError, match=r"did not deliver \S+k_proj\.g_idx"):
        qkv(tmp_path).load(tmp_path, "qkv", without=f"{QKV[1]}.g_idx")
    served = qkv(tmp_path).load(tmp_path, "qkv")
    with pytest.raises(ValueError, match=r"did not deliver \S+q_proj"):
        served.roster.finish(served.served)
    with pytest.raises(ValueError, match="rearranges weights"):
        getattr(served.layer.qweight, "output_dim", None)
    made.edit_tensors(tmp_path, {f"{DOWN}.extra": torch.ones(1), f"{DOWN}.bias": torch.ones(128)})
    with pytest.raises(ValueError, match=r"down_proj\.bias is not zero"):
        source_of(tmp_path).check_bias(DOWN, False)
    made.edit_tensors(tmp_path, {f"{DOWN}.bias": None})
    with pytest.raises(ValueError, match=r"down_proj\.extra is no part of such a layer"):
        down(tmp_path).load(tmp_path)


def test_a_bias_that_bitnet_would_scale_is_refused(tmp_path):
    made.bitnet_model(tmp_path, made.dense_model(attention_bias=True), linear_class="autobitlinear")
    with pytest.raises(ValueError, match=r"q_proj\.bias would have to be multiplied"):
        source_of(tmp_path).check_bias(QKV[0], True)


def test_layers_are_found_under_vllms_names(tmp_path):
    llama(tmp_path, config={"num_hidden_layers": 1})
    source = source_of(tmp_path)
    source.rename(lambda names: [name.replace("self_attn", "attn") for name in names])
    assert source.find("model.layers.0.attn.q_proj") == source.find(f"outer.{QKV[0]}") == QKV[0]
    assert source.find("model.layers.1.attn.q_proj") is None


@pytest.mark.parametrize("options", [{"sym": True, "version": 1}, {"bits": 3}, {"act_order": False}])
def test_dummy_weights_from_a_config_have_the_layout_of_real_ones(tmp_path, options):
    real, bare, x = tmp_path / "real", tmp_path, torch.randn(64, 128).half()
    dense = llama(real, config={"num_hidden_layers": 1}, share_order=True, **options)
    (bare / "config.json").write_text((real / "config.json").read_text())
    served = qkv(bare, is_dummy=True)
    served.roster.finish(served.served)
    assert 0.2 < served(x).std() < 2
    assert error(served.load(real, "qkv")(x), torch.cat(dense_qkv(dense, x), 1)) < 2e-3
    with pytest.raises(FileNotFoundError):
        source_of(bare)
    made.edit_config(bare, dynamic={"-:lm_head": {}})
    with pytest.raises(ValueError, match="the files have to be there"):
        source_of(bare, is_dummy=True)


def recipes_of(plans):
    return {recipe for plan in plans for recipe in plan.recipes}


def built_ahead(folder):
    return recipes_of(model_plans(Checkpoint(folder, "float16"), [TWO_SMS]))


def warmed_up(rank):
    planners = [planner for _, planner, _ in planners_in(rank.served.running)]
    return recipes_of(plan for planner in planners for plan in planner.plans(TWO_SMS, torch.float16))


def test_building_ahead_covers_the_layers_as_vllm_joins_them(tmp_path):
    llama(tmp_path, config={"num_hidden_layers": 1}, share_order=True)
    built = built_ahead(tmp_path)
    mlps = [gate_up(tmp_path, 192, gate).load(tmp_path, range(2)) for gate in (None, SILU)]
    for each in (*mlps, qkv(tmp_path).load(tmp_path, "qkv")):
        assert set() < warmed_up(each) <= built
    assert warmed_up(mlps[0]) - warmed_up(mlps[1]), (
        "with a gate, it has no use for some of its layer's kernels"
    )


def test_gate_and_up_are_one_launch_that_follows_a_reload(tmp_path):
    options = {"config": {"num_hidden_layers": 1}, "act_order": False}
    llama(tmp_path, **options)
    served, x = gate_up(tmp_path, 192, SILU).load(tmp_path, range(2)), torch.randn(2, 128).half()
    mlp = llama(tmp_path, **options).model.layers[0].mlp
    served.load(tmp_path, range(2))
    with cute_lowbit.simulate("sm_90a") as simulation:
        got = served(x)
    assert error(got, silu(mlp.gate_proj(x.float())) * mlp.up_proj(x.float())) < 3e-3
    assert len(simulation.launches) == 1


def test_trellis_layers_share_launches_whose_kernels_are_known_and_follow_a_reload(tmp_path):
    made.qtip_model(tmp_path)
    served, x = gate_up(tmp_path, 256).load(tmp_path, range(2)), torch.randn(2, 128).half()
    dense = made.qtip_model(tmp_path)
    served.load(tmp_path, range(2))
    noting = mock.patch.object(launch, "entry_point", wraps=launch.entry_point)
    with cute_lowbit.simulate("sm_90a") as simulation, noting as loaded:
        simulation.sm_count = 2
        got = served(x)
    assert error(got, torch.cat([dense.get_submodule(name)(x.double()) for name in GATE_UP], 1)) < 4e-3
    assert len(simulation.launches) == 4
    assert (
        set() < {call.args[0] for call in loaded.call_args_list} <= warmed_up(served) <= built_ahead(tmp_path)
    )


@pytest.mark.exhaustive
def test_every_kernel_is_loaded_before_the_first_call(tmp_path):
    dense = llama(tmp_path, config={"num_hidden_layers": 1}, share_order=True, act_order=False, sym=True)
    with cute_lowbit.simulate("sm_80") as simulation:
        served = qkv(tmp_path).load(tmp_path, "qkv")
        loaded = launch.entry_point.cache_info().misses
        for x in (torch.randn(m, 128).half() for m in (1, 40)):
            assert error(served(x), torch.cat(dense_qkv(dense, x), 1)) < 2e-3
    assert len(simulation.launches) >= 2
    assert launch.entry_point.cache_info().misses == loaded


def routes(count):
    """The first token is padding, which vLLM gives the id -1."""
    ids = torch.stack([torch.randperm(count)[:2] for _ in range(9)])
    return ids.index_fill(0, torch.tensor(0), -1).int(), torch.rand(9, 2)


def experts_of(folder, mine, *rank, without=None):
    names = [f"{EXPERTS}.{e}.{role}_proj" for e in mine for role in ("gate", "up", "down")]
    served = Rank(ServedExperts(source_of(folder), names, Mixture(128, 64, "silu", 2, mine, *rank), CPU))
    for name, tensor in made.tensors_in(folder).items():
        if name != without and (found := re.fullmatch(rf"{EXPERTS}\.(\d)\.(\w+)_proj\.(\w+)", name)):
            expert, shard = int(found[1]), {"gate": "w1", "up": "w3", "down": "w2"}[found[2]]
            receiver = f"{'w2' if shard == 'w2' else 'w13'}_{found[3]}"
            assert served.send(receiver, tensor, name, shard, expert) == (expert in mine)
    served.roster.finish(served.served)
    return served


@pytest.mark.parametrize(
    "shares", [[(range(3), 0, 1), (range(3, 4), 0, 1)], [(range(4), 0, 2), (range(4), 1, 2)]]
)
def test_ranks_of_experts_add_up(tmp_path, shares):
    dense = mixture(tmp_path).model.layers[0].mlp.experts
    x, (ids, weights), total = torch.randn(9, 128).half(), routes(4), 0
    for mine, *rank in shares:
        served = experts_of(tmp_path, mine, *rank)
        total += served_experts(x, served.served.handle, ids, weights).float()
    assert not total[0].any()
    assert error(total[1:], dense(x[1:].float(), ids[1:].long(), weights[1:])) < 3e-3


def test_experts_are_repacked_together_and_a_bad_one_is_named(tmp_path):
    dense = mixture(tmp_path, act_order=False).model.layers[0].mlp.experts
    x, (ids, weights), bad = torch.randn(9, 128).half(), routes(4), f"{EXPERTS}.2.up_proj"
    with mock.patch.object(layout, "pack", wraps=layout.pack) as pack:
        served = experts_of(tmp_path, range(4))
    assert pack.call_count == 3
    got = served_experts(x, served.served.handle, ids, weights)
    assert error(got[1:], dense(x[1:].float(), ids[1:].long(), weights[1:])) < 3e-3
    with pytest.raises(ValueError, match=f"did not deliver {bad}.g_idx"):
        experts_of(tmp_path, range(4), without=f"{bad}.g_idx")
    made.edit_tensors(tmp_path, {f"{bad}.scales": torch.full((4, 64), torch.inf).half()})
    with pytest.raises(ValueError, match=f"in {bad}, scales holds inf"):
        experts_of(tmp_path, range(4))


def test_gpt_oss_stacks():
    folder = made.DATA / "gptoss-mxfp4"
    whole = cute_lowbit.from_pretrained(folder, dtype="float16").get_submodule(EXPERTS)
    sizes = Mixture(whole.hidden_size, whole.intermediate_size, "swiglu_oai", 2, range(whole.num_experts))
    served = Rank(ServedStacks(source_of(folder), EXPERTS, sizes, CPU), is_dummy=True)
    served.roster.finish(served.served)
    x, (ids, weights) = torch.randn(9, whole.hidden_size).half(), routes(whole.num_experts)
    assert served_experts(x, served.served.handle, ids, weights).isfinite().all()
    stored = load_file(folder / "model.safetensors")
    for prefix, stack in {"w13": "gate_up_proj", "w2": "down_proj"}.items():
        for part, suffix in {"weight": "blocks", "weight_scale": "scales", "bias": "bias"}.items():
            tensor = stored[f"{EXPERTS}.{stack}_{suffix}"]
            served.send(
                f"{prefix}_{part}", tensor.flatten(2) if suffix == "blocks" else tensor, shard_id=None
            )
    served.roster.finish(served.served)
    assert served_experts(x, served.served.handle, ids, weights).equal(whole(x, ids, weights))
