"""The selector, the warm-up and `build` take up what `cute-lowbit tune` stored."""

import pytest
import torch

from cute_lowbit import cli, simulate
from cute_lowbit.cli import prebuild
from cute_lowbit.formats import registry
from cute_lowbit.formats.bitnet import layout
from cute_lowbit.gemm import select, tuning
from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.layers.warm_up import warm_up
from cute_lowbit.runtime import launch, workshop
from cute_lowbit.runtime.devices import Device

H100, SPEC = Device("sm_90a", 132), GemmSpec(layout.encoding(2560, True), 2560, 2560)


@pytest.fixture
def winner(tmp_path, monkeypatch):
    """For 100 to 128 tokens, a tile that the cost model never picks."""
    monkeypatch.setenv("CUTE_LOWBIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "_tables", {})
    menu = select.menu(H100, "auto", SPEC)
    tile = next(tile for tile in select.ranked(H100, "wgmma", SPEC, 128) if tile not in menu)
    tuning.store(H100, SPEC, [(range(1, 100), "NoLongerATile(64)"), (range(100, 129), repr(tile))])
    return tile


def test_a_winner_serves_its_token_counts_where_it_is_a_candidate(winner):
    def choices(backend):
        return [select.choose(H100, backend, SPEC, m) for m in (99, 100, 128, 129)]

    with tuning.ignored():
        usual, on_mma = choices("auto"), choices("mma")
    assert choices("auto") == [usual[0], winner, winner, usual[3]]
    assert choices("mma") == on_mma


def test_a_warm_up_and_a_build_have_the_winner(winner, tmp_path, monkeypatch):
    built, loaded, out = [], [], tmp_path / "built"
    monkeypatch.setattr(workshop, "compile_all", lambda *_: None)
    monkeypatch.setattr(launch, "entry_point", lambda recipe, _: loaded.append(recipe))
    monkeypatch.setattr(prebuild, "build_libraries", lambda recipes, *_: built.extend(recipes))
    with simulate("sm_90a") as simulation:
        simulation.sm_count = H100.sm_count
        warm_up(registry.random_layer("bitnet", 2560, 2560), torch.bfloat16)
    assert cli.main(["build", "--target", "sm_90a", "--shapes", "2560x2560", "--out", str(out)]) == 0
    assert select.recipe(SPEC.encoding, winner) in set(built) & set(loaded)
    monkeypatch.setenv("CUTE_LOWBIT_CACHE", str(out))
    monkeypatch.setattr(tuning, "_tables", {})
    assert select.choose(H100, "auto", SPEC, 128) == winner
