"""When `auto` takes tcgen05, and the check that comes before it does."""

import random
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

from cute_lowbit import BitLinear, pack_int2, simulate
from cute_lowbit.formats import gptq_units
from cute_lowbit.formats.encoding import UNIT_K
from cute_lowbit.kernels.geometry import MmaTile, ceil_div
from cute_lowbit.kernels.tcgen05_geometry import Tcgen05Tile
from cute_lowbit.runtime import build, devices, first_use, settings, tcgen05_tiles, tiles
from cute_lowbit.runtime.devices import SIMULATED, Device, Unavailable
from cute_lowbit.sim.instructions import tcgen05_mma
from tests.support import ternary
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU_DEVICE, gpu_only
from tests.tcgen05.cases import B200_SMS, FORMATS, GPTQ, TERNARY, executed, trellis_encoding

N, K = 96, 384
each_format = pytest.mark.parametrize("form", FORMATS, ids=str)


@pytest.fixture(autouse=True)
def unchecked_devices(monkeypatch):
    monkeypatch.setattr(first_use, "verdicts", {})
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def mainloop_of(form, m, target=None):
    """The one that `auto` ran, having given the right answer."""
    with simulate(target or form.target) as run:
        form.check(m, N, K, "auto")
    [name] = [name for name in ("tcgen05.mma", "mma.sync") if executed(run, name)]
    return name


@each_format
def test_auto_takes_tcgen05_above_a_few_tokens(form):
    assert mainloop_of(form, 16) == "mma.sync"
    assert first_use.verdicts == {(form.device(), form.encoding): True}
    with mock.patch.object(first_use, "_passes", side_effect=AssertionError("checked again")):
        assert mainloop_of(form, 17) == "tcgen05.mma"


@pytest.mark.parametrize("target", ["sm_103a", "sm_120a"])
def test_auto_takes_mma_for_int8_where_tcgen05_has_none(target):
    assert mainloop_of(TERNARY, 40, target) == "mma.sync"
    assert first_use.verdicts == {}
    with (
        simulate(target),
        pytest.raises(Unavailable, match=f"only on sm_100a, sm_110a, and this is {target}"),
    ):
        TERNARY.check(40, N, K, "tcgen05")


@pytest.mark.parametrize(
    ("target", "for_int8", "for_halves"),
    [
        ("sm_100a", Tcgen05Tile, Tcgen05Tile),
        ("sm_103a", MmaTile, Tcgen05Tile),
        ("sm_110a", Tcgen05Tile, Tcgen05Tile),
        ("sm_120a", MmaTile, MmaTile),
        ("sm_121a", MmaTile, MmaTile),
    ],
)
def test_the_mainloop_of_each_blackwell(target, for_int8, for_halves):
    for form, kind in ((TERNARY, for_int8), (GPTQ, for_halves)):
        assert (
            type(tiles.choose(Device(target, 100, SIMULATED), "auto", form.encoding, 512, 4096, 4096)) is kind
        )


@each_format
def test_a_gpu_that_differs_from_the_simulator_gets_a_warning_and_mma(form, monkeypatch):
    """Here, one that reads the columns of A in another order."""
    a_bytes = tcgen05_mma.a_bytes
    monkeypatch.setattr(tcgen05_mma, "a_bytes", lambda cells: a_bytes(cells[:, ::-1]))
    with pytest.warns(RuntimeWarning, match=r"staying on its 'mma' backend.*\d+ of 2048 outputs differ"):
        assert mainloop_of(form, 17) == "mma.sync"
    assert mainloop_of(form, 17) == "mma.sync"


def test_a_kernel_that_fails_gets_a_warning_and_mma(monkeypatch):
    monkeypatch.setattr(tcgen05_mma, "a_bytes", mock.Mock(side_effect=RuntimeError("no such instruction")))
    with pytest.warns(RuntimeWarning, match="its kernel failed: no such instruction"):
        assert mainloop_of(TERNARY, 17) == "mma.sync"


def test_an_unchecked_device_uses_mma_during_capture():
    capturing = mock.patch.object(first_use, "_is_capturing", return_value=True)
    with capturing:
        assert mainloop_of(TERNARY, 17) == "mma.sync"
    assert first_use.verdicts == {}
    assert mainloop_of(TERNARY, 17) == "tcgen05.mma"
    with capturing:
        assert mainloop_of(TERNARY, 17) == "tcgen05.mma"


@gpu_only
def test_the_check_runs_on_a_gpu_but_not_in_a_graph():
    """Any GPU will do, since `mma` stands in for the candidate's launch."""
    problem = ternary.problem(17, N, K)
    a, w, s, ws = (tensor.to(GPU_DEVICE) for tensor in problem)
    layer, device = BitLinear(pack_int2(w), ws, backend="mma"), devices.gpu(a.get_device())
    assert_same_bits(layer.matmul(a, s), ternary.expected(*problem))
    stand_in = tiles.recipe(TERNARY.encoding, tiles.choose(device, "mma", TERNARY.encoding, 17, N, K))
    recipe = tiles.recipe
    with (
        mock.patch.object(tiles, "large_mainloop", return_value="tcgen05"),
        mock.patch.object(tiles, "recipe", lambda e, t: stand_in if type(t) is Tcgen05Tile else recipe(e, t)),
    ):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            layer.matmul(a, s)
            assert first_use.permitted(device, "auto", TERNARY.encoding, N, K, None) == "mma"
        assert first_use.permitted(device, "auto", TERNARY.encoding, N, K, None) == "auto"


def test_the_check_leaves_the_random_generator_alone():
    before = torch.get_rng_state()
    with simulate("sm_100a"):
        assert first_use.permitted(TERNARY.device(), "auto", TERNARY.encoding, N, K, None) == "auto"
    assert torch.equal(torch.get_rng_state(), before)


def test_a_setting_turns_it_off(monkeypatch):
    with settings.override(tcgen05=False):
        assert mainloop_of(TERNARY, 17) == "mma.sync"
        with simulate("sm_100a"), pytest.raises(Unavailable, match="CUTE_LOWBIT_TCGEN05"):
            TERNARY.check(17, N, K, "tcgen05")
    assert first_use.verdicts == {}
    monkeypatch.setenv("CUTE_LOWBIT_TCGEN05", "0")
    script = f"import runpy; print(runpy.run_path({settings.__file__!r})['tcgen05'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_build_holds_the_kernels_of_the_check_and_of_its_fallback():
    layer = BitLinear(torch.zeros(N, K // 4, dtype=torch.int8), torch.ones(1))
    built = build.recipes_of(lambda: layer(torch.ones(1, K).bfloat16()), "sm_100a", B200_SMS)
    assert first_use.verdicts == {}
    spy = mock.patch.object(first_use, "launcher", wraps=first_use.launcher)
    with spy as launcher:
        mainloop_of(TERNARY, 17)
    needed = {call.args[0] for call in launcher.call_args_list}
    assert len(needed) == 2
    for backend in ("auto", "mma"):
        chosen = {tiles.choose(TERNARY.device(), backend, TERNARY.encoding, m, N, K) for m in range(1, 5000)}
        needed |= {tiles.recipe(TERNARY.encoding, tile) for tile in chosen}
    assert needed <= set(built)


def test_every_tile_of_every_menu_fits_an_sm():
    widest_gptq = gptq_units.Layout(sets=8, zero_points=True, scale_dtype=torch.float32)
    encodings = [
        *(form.encoding for form in FORMATS),
        gptq_units.encoding(widest_gptq, torch.bfloat16),
        trellis_encoding("quantlut_sym", 4),
        trellis_encoding("1mad", 8),
    ]
    choose = random.Random(0)
    for _ in range(500):
        device, encoding = Device("sm_100a", choose.randint(1, 160), SIMULATED), choose.choice(encodings)
        n, k = (16 * round(2 ** choose.uniform(0, 12)) for _ in "nk")
        menu = tcgen05_tiles.menu(device, encoding, n, k)
        assert 1 <= len(menu) <= 4
        for tile in menu:
            assert tile.shared_bytes(encoding) <= device.shared_bytes
            assert tile.operand_slots(encoding) >= 2
            assert tile.split <= ceil_div(k, tile.depth * UNIT_K)
            assert tile.split == 1 or tile.split * ceil_div(n, tile.features) <= device.sm_count


@each_format
def test_k_is_split_only_while_tiles_are_fewer_than_sms(form):
    chosen = {
        m: tiles.choose(form.device(), "tcgen05", form.encoding, m, 4096, 4096) for m in (17, 64, 1024, 4096)
    }
    blocks = {m: ceil_div(m, tile.tokens) * 4096 // tile.features * tile.split for m, tile in chosen.items()}
    assert [tile.split > 1 for tile in chosen.values()] == [True, True, False, False]
    assert blocks[17] == blocks[64] == 128
