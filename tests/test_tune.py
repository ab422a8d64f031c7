"""`cute-lowbit tune`, with real kernels in the simulator and a clock that the test sets."""

import random
import types
from typing import NamedTuple

import pytest
import torch

import cute_lowbit
from cute_lowbit import cli, simulate
from cute_lowbit.formats import registry
from cute_lowbit.formats.bitnet import layout
from cute_lowbit.gemm import plan, select, tuning
from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.measure import tile_choice, timing, tuner
from cute_lowbit.runtime import toolchain, workshop
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import ceil_div
from tests.checkpoints.made import grouped_model
from tests.fuzz import mutations
from tests.support.machines import gpu_only

A100 = Device("sm_80", 108)
SPEC = GemmSpec(layout.encoding(256, True), 64, 256)
FOUND = ((range(3, 9), "Tile(1)"), (range(100, 2**31), "Tile(2)"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Tables go here, while kernels stay in the usual cache."""
    monkeypatch.setattr(tuning, "folder", lambda: tmp_path / "tuning")
    monkeypatch.setattr(tuning, "_tables", {})
    return tmp_path / "tuning"


def test_tables_add_up_and_a_later_one_replaces_its_own():
    other = SPEC._replace(n=128)
    for spec, found in [(SPEC, FOUND[:1]), (other, FOUND[1:]), (SPEC, FOUND)]:
        tuning.store(A100, spec, found)
    assert [tuning.winners(A100, spec) for spec in (SPEC, other)] == [FOUND, FOUND[1:]]
    with tuning.ignored():
        assert tuning.winners(A100, SPEC) == ()
    assert tuning.winners(A100, SPEC._replace(encoding=layout.encoding(256, False))) == ()


def test_a_process_keeps_the_table_that_it_first_read(folder):
    tuning.store(A100, SPEC, FOUND)
    assert tuning.winners(A100, SPEC) == FOUND
    next(folder.iterdir()).unlink()
    assert tuning.winners(A100, SPEC) == FOUND


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"[3, 8", b"[3, 9")),
        lambda path: path.write_text("[]"),
        lambda path: path.chmod(0o666),
        lambda path: path.unlink() or path.mkdir(),
        lambda path: path.rename(str(path).replace("simulated", "other")),
    ],
)
def test_a_damaged_table_is_ignored(folder, damage):
    tuning.store(A100, SPEC, FOUND)
    damage(next(folder.iterdir()))
    assert tuning.winners(A100, SPEC) == ()


@mutations.seeds
def test_no_mutation_of_a_table_changes_its_winners(folder, seed):
    tuning.store(A100, SPEC, FOUND)
    (path,), choose = folder.iterdir(), random.Random(seed)
    original = path.read_text()
    for _ in range(300):
        path.write_text(damaged := mutations.text(original, choose))
        tuning._tables.clear()
        assert tuning.winners(A100, SPEC) in ([FOUND] if damaged == original else [FOUND, ()])


@pytest.mark.parametrize(
    "change",
    [
        (cute_lowbit, "__version__", "99"),
        (tuning, "_source_digest", lambda: "edited"),
        (toolchain, "dsl_version", lambda: "99"),
        (torch.cuda, "get_device_name", lambda _: "NVIDIA A100 80GB PCIe"),
    ],
)
def test_a_foreign_table_is_ignored(change, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100-SXM4-40GB")
    tuning.store(A100._replace(ordinal=0), SPEC, FOUND)
    assert tuning.winners(A100._replace(ordinal=1), SPEC) == tuning.winners(A100, SPEC) == FOUND
    assert tuning.winners(Device("sm_80", 56, 0), SPEC) == tuning.winners(Device("sm_86", 108, 0), SPEC) == ()
    monkeypatch.setattr(*change)
    assert tuning.winners(A100._replace(ordinal=0), SPEC) == ()


class Tile(NamedTuple):
    tokens: int
    clocks: float
    """For each time that it has to run."""


def toy_choice(monkeypatch, tiles):
    def cost(tile, device, spec, m):
        return ceil_div(m, tile.tokens) * tile.clocks

    def ranked(device, backend, spec, m):
        return sorted(tiles, key=lambda tile: cost(tile, device, spec, m))

    monkeypatch.setattr(select, "mainloop_of", lambda _: types.SimpleNamespace(cost=cost))
    monkeypatch.setattr(select, "ranked", ranked)
    monkeypatch.setattr(select, "choose", lambda *given: ranked(*given)[0])
    return tile_choice.TileChoice(A100, SPEC, tile_choice.MS)


def tuned(choice, truth):
    times = {m: {tile: truth(tile, m) for tile in choice.plausible(m)} for m in choice.ms}
    return list(choice.winners(times))


def test_a_winner_serves_no_m_where_it_needs_another_wave(monkeypatch):
    underrated, usual = Tile(128, 110), Tile(192, 100)
    choice = toy_choice(monkeypatch, [underrated, usual])
    found = tuned(choice, lambda tile, m: choice.cost(tile, m) * (0.6 if tile == underrated else 1))
    assert found[0] == (range(1, 129), repr(underrated))
    assert found[1][0].start == 193
    assert tuned(choice, choice.cost) == []


@pytest.mark.parametrize("seed", range(5))
def test_tuning_gains_on_a_gpu_that_the_model_misjudges_and_loses_nowhere(seed, monkeypatch):
    draws = random.Random(seed)
    tiles = [Tile(tokens, draws.uniform(40, 60) + tokens) for tokens in range(8, 264, 16)]
    choice = toy_choice(monkeypatch, tiles)
    errors = {tile: (draws.uniform(0.7, 1.4), draws.uniform(-0.05, 0.05)) for tile in tiles}

    def truth(tile, m):
        return choice.cost(tile, m) * errors[tile][0] * m ** errors[tile][1]

    by_name, gains = {repr(tile): tile for tile in tiles}, []
    for ms, name in tuned(choice, truth):
        for m in ms[: 8192 - ms.start + 1 : 7]:
            gains.append(truth(select.choose(A100, "auto", SPEC, m), m) / truth(by_name[name], m))
    assert min(gains) > 1.029
    assert max(gains) > 1.1


@pytest.mark.parametrize("name", registry.samples())
def test_the_product_of_every_format_is_found(name, monkeypatch):
    weights, asked, menu = registry.random_layer(name, 96, 384)._packed, [], select.menu
    monkeypatch.setattr(plan.select, "menu", lambda *given: asked.append(given[2]) or menu(*given))
    assert tuner._spec(weights, A100, weights.format.ACTIVATIONS[0]) == asked[0]


@pytest.fixture
def simulated(monkeypatch):
    """Two tiles meet at M = 1 and 16. The model's choice takes 10 us, and the other 8."""
    monkeypatch.setattr(tile_choice, "MS", (1, 16))
    monkeypatch.setattr(tuner, "_gpu", lambda: ("cpu", A100))
    monkeypatch.setattr(timing, "copies_needed", lambda _: 2)
    monkeypatch.setattr(timing, "Graph", lambda calls: types.SimpleNamespace(result=calls[-1]()))
    monkeypatch.setattr(timing, "time_graphs", lambda graphs, _: [10.0, 8.0][: len(graphs)])

    def plausible(choice, m):
        tiles = select.ranked(A100, "auto", choice.spec, m)
        return [choice.modelled[m], next(tile for tile in tiles if tile not in choice.modelled.values())]

    monkeypatch.setattr(tile_choice.TileChoice, "plausible", plausible)
    with simulate("sm_80"):
        yield


def test_the_command_stores_and_prints_the_winners(simulated, capsys):
    assert cli.main(["tune", "--shapes", "64x256"]) == 0
    printed = capsys.readouterr().out
    assert "BitNet 64x256 in bfloat16: 1.25x" in printed
    assert " ".join(printed.split()).count(" 10.0 | mma(") == printed.count(" 8.0 | 1.25x |") == 2
    others = {repr(tile) for tile in select.candidates(A100, "auto", SPEC)}
    with tuning.ignored():
        others -= {repr(select.choose(A100, "auto", SPEC, m)) for m in (1, 16)}
    assert [any(m in ms and name in others for ms, name in tuning.winners(A100, SPEC)) for m in (1, 16)] == [
        True
    ] * 2


@pytest.mark.parametrize(
    "spoil", [lambda out: out[0, -1].fill_(torch.nan), lambda out: out[-1, 0].add_(out.std() / 2)]
)
@pytest.mark.parametrize(("spoiled", "status", "text"), [(3, 1, "FAILED"), (2, 2, "the untuned choice")])
def test_a_tile_with_one_wrong_output_wins_nowhere(
    simulated, spoil, spoiled, status, text, monkeypatch, capsys
):
    outputs = []

    def graph(calls):
        outputs.append(calls[-1]())
        if len(outputs) == spoiled + 1:
            spoil(outputs[-1])
        return types.SimpleNamespace(result=outputs[-1])

    monkeypatch.setattr(timing, "Graph", graph)
    plausible = tile_choice.TileChoice.plausible
    monkeypatch.setattr(
        tile_choice.TileChoice, "plausible", lambda c, m: [c.modelled[m], plausible(c, 16)[1]]
    )
    assert cli.main(["tune", "--shapes", "64x256"]) == status
    printed = "".join(capsys.readouterr())
    assert text in printed
    assert "M=16: WrongOutputError: 1 of 1024" in printed
    assert tuning.winners(A100, SPEC) == ()


def test_a_model_has_a_trial_for_each_distinct_product(simulated, tmp_path, monkeypatch):
    grouped_model(tmp_path)
    layers, tried = cute_lowbit.from_pretrained(tmp_path).model.layers[0], []
    monkeypatch.setattr(workshop, "compile_all", lambda *_: None)
    monkeypatch.setattr(tuner.Trials, "run", lambda self: tried.append((self.choice.spec, self.dtype)))
    monkeypatch.setattr(tuner.Trials, "report", lambda _: "")
    assert cli.main(["tune", str(tmp_path), "--dtype", "bfloat16"]) == 0
    assert len(set(tried)) == len(tried)
    assert {dtype for _, dtype in tried} == {torch.bfloat16}
    up = layers.mlp.up_proj.out_features
    assert {spec.n for spec, _ in tried} >= {up, 2 * up, layers.mlp.down_proj.out_features}


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", registry.samples())
def test_right_tiles_of_every_format_pass_the_check(simulated, name, dtype):
    assert cli.main(["tune", "--shapes", "64x256", "--formats", name, "--dtype", dtype]) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to tune"),
        (["--shapes", "4096"], "wanted NxK"),
        (["--shapes", "64x256", "--formats", "gguf"], "--formats has 'gguf'"),
        (["--shapes", "64x256", "--formats", "gptq", "--dtype", "float32"], "float32"),
    ],
)
def test_bad_arguments_are_explained(simulated, words, message, capsys):
    assert cli.main(["tune", *words]) == 2
    assert message in capsys.readouterr().err


def test_it_stops_at_once_without_a_gpu_or_a_place_for_the_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["tune", "--shapes", "64x256"]) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err
    monkeypatch.setattr(tuner, "_gpu", lambda: ("cpu", A100))
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUTE_LOWBIT_CACHE", str(tmp_path / "file"))
    with pytest.warns(RuntimeWarning, match="can't be written"):
        assert cli.main(["tune", "--shapes", "64x256"]) == 2
    assert "can't be kept" in capsys.readouterr().err


@gpu_only
def test_tuning_on_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(tile_choice, "MS", (1, 16, 64, 256))
    assert cli.main(["tune", "--shapes", "2560x2560", "--formats", "bitnet", "gptq:act_order"]) == 0
    assert capsys.readouterr().out.count("over these token counts") == 2
