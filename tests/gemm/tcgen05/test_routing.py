"""When `auto` takes tcgen05, and the check that comes before it does."""

import itertools
import random
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

from cute_lowbit import BitLinear, simulate
from cute_lowbit.formats import registry
from cute_lowbit.formats.bitnet.format import _random_units
from cute_lowbit.formats.bitnet.layer import bitnet_matmul
from cute_lowbit.formats.gptq import layout as gptq_layout
from cute_lowbit.gemm import first_use, select
from cute_lowbit.gemm.spec import UNIT_K, GemmSpec
from cute_lowbit.gemm.tcgen05 import mainloop
from cute_lowbit.gemm.tcgen05.config import Tcgen05Tile
from cute_lowbit.gemm.tiled_mma.config import TiledMmaTile
from cute_lowbit.layers.format import linear
from cute_lowbit.runtime import devices, launch, settings
from cute_lowbit.runtime.devices import SIMULATED, Device, Unavailable
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import Choice
from cute_lowbit.sim.instructions import tcgen05_mma
from tests.gemm.tcgen05.cases import BITNET, FORMATS, GPTQ, WIDE_BITNET, executed, qtip_encoding
from tests.support.machines import GPU_DEVICE, gpu_only, sampled
from tests.support.tiles import encoding_of, products

N, K = 96, 384
each_format = pytest.mark.parametrize(
    "form", sampled(zip(FORMATS), lambda form: form is not WIDE_BITNET), ids=str
)


@pytest.fixture(autouse=True)
def unchecked_devices(monkeypatch):
    monkeypatch.setattr(first_use, "verdicts", {})
    for operation in (linear, bitnet_matmul):
        monkeypatch.setattr(operation, "_programs", {})
        monkeypatch.setattr(operation, "_recent", {})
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
    assert first_use.verdicts == {
        (form.device(), form.encoding): {"persistent": True, "persistent, K cut": True}
    }
    with mock.patch.object(first_use.Check, "fault", side_effect=AssertionError("checked again")):
        assert mainloop_of(form, 17) == "tcgen05.mma"


def test_auto_takes_mma_where_there_is_no_tcgen05():
    assert mainloop_of(BITNET, 40, "sm_120a") == "mma.sync"
    assert first_use.verdicts == {}
    with simulate("sm_120a"), pytest.raises(Unavailable, match=r"only on sm_100a, .*, and this is sm_120a"):
        BITNET.check(40, N, K, "tcgen05")


@pytest.mark.parametrize(
    ("target", "for_int8", "for_halves"),
    [
        ("sm_100a", Tcgen05Tile, Tcgen05Tile),
        ("sm_103a", Tcgen05Tile, Tcgen05Tile),
        ("sm_107a", Tcgen05Tile, Tcgen05Tile),
        ("sm_110a", Tcgen05Tile, Tcgen05Tile),
        ("sm_120a", TiledMmaTile, TiledMmaTile),
        ("sm_121a", TiledMmaTile, TiledMmaTile),
    ],
)
def test_the_mainloop_of_each_blackwell(target, for_int8, for_halves):
    for form, kind in ((BITNET, for_int8), (GPTQ, for_halves)):
        assert (
            type(
                select.choose(
                    Device(target, 100, SIMULATED), "auto", GemmSpec(form.encoding, 4096, 4096), 512
                )
            )
            is kind
        )


@each_format
def test_a_gpu_that_differs_from_the_simulator_gets_a_warning_and_mma(form, monkeypatch):
    """Here, one that reads the columns of A in another order."""
    a_bytes = tcgen05_mma.a_bytes
    monkeypatch.setattr(tcgen05_mma, "a_bytes", lambda cells: a_bytes(cells[:, ::-1]))
    with pytest.warns(RuntimeWarning, match=r"staying on its 'mma' backend.*\d+ of \d+ outputs differ"):
        assert mainloop_of(form, 17) == "mma.sync"
    assert mainloop_of(form, 17) == "mma.sync"


def test_a_kernel_that_fails_gets_a_warning_and_mma(monkeypatch):
    monkeypatch.setattr(tcgen05_mma, "a_bytes", mock.Mock(side_effect=RuntimeError("no such instruction")))
    with pytest.warns(RuntimeWarning, match="its kernel failed: no such instruction"):
        assert mainloop_of(BITNET, 17) == "mma.sync"


def test_an_unchecked_device_uses_mma_during_capture():
    capturing = mock.patch.object(first_use, "_is_capturing", return_value=True)
    with capturing:
        assert mainloop_of(BITNET, 17) == "mma.sync"
    assert not any(first_use.verdicts.values())
    assert mainloop_of(BITNET, 17) == "tcgen05.mma"
    with capturing:
        assert mainloop_of(BITNET, 17) == "tcgen05.mma"


@gpu_only
def test_the_check_runs_on_a_gpu_but_not_in_a_graph(monkeypatch):
    """Any GPU will do, since `mma` stands in for the candidate's launch."""
    layer, device = BitLinear.from_float(torch.randn(N, K)).to(GPU_DEVICE), devices.gpu(0)
    spec, x = GemmSpec(BITNET.encoding, N, K), torch.ones(1, K, device=GPU_DEVICE)
    check = first_use.Check(device, spec, select.menu(BITNET.device(), "tcgen05", spec)[:1], _random_units)
    product, stand_in = first_use.Check.product, Choice(device, tile=select.choose(device, "mma", spec, 4096))
    monkeypatch.setattr(first_use.Check, "product", lambda self, trial, _: product(self, trial, stand_in))
    layer(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(x)
        assert check() is None
    assert check() is True


def test_the_check_leaves_the_random_generator_alone():
    layer, x = BitLinear.from_float(torch.randn(N, K)), torch.ones(1, K).bfloat16()
    before = torch.get_rng_state()
    with simulate("sm_100a"):
        layer(x)
    assert [all(each.values()) for each in first_use.verdicts.values() if each] == [True]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_setting_turns_it_off(monkeypatch):
    with settings.override(tcgen05=False):
        assert mainloop_of(BITNET, 17) == "mma.sync"
        with simulate("sm_100a"), pytest.raises(Unavailable, match="CUTE_LOWBIT_TCGEN05"):
            BITNET.check(17, N, K, "tcgen05")
    assert first_use.verdicts == {}
    monkeypatch.setenv("CUTE_LOWBIT_TCGEN05", "0")
    script = f"import runpy; print(runpy.run_path({settings.__file__!r})['switches'].tcgen05)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_build_holds_the_kernels_of_the_check_and_of_its_fallback():
    layer = BitLinear(torch.zeros(N, K // 4, dtype=torch.int8), torch.ones(1))
    built = products(layer._packed.plans(Choice(BITNET.device()), torch.bfloat16))
    assert first_use.verdicts == {}
    with mock.patch.object(launch, "entry_point", wraps=launch.entry_point) as entry_point:
        mainloop_of(BITNET, 17)
    needed, spec = {call.args[0] for call in entry_point.call_args_list}, GemmSpec(BITNET.encoding, N, K)
    assert len(needed) == 2
    for backend in ("auto", "mma"):
        chosen = {select.choose(BITNET.device(), backend, spec, m) for m in range(1, 5000)}
        needed |= {select.recipe(BITNET.encoding, tile) for tile in chosen}
    assert needed <= set(built)


def test_every_candidate_fits_an_sm():
    widest_gptq = gptq_layout.Layout(sets=8, zero_points=True, scale_dtype=torch.float32)
    encodings = [
        *(form.encoding for form in FORMATS),
        gptq_layout.encoding(widest_gptq, torch.bfloat16),
        qtip_encoding("quantlut_sym", 4),
        qtip_encoding("1mad", 8),
    ]
    choose = random.Random(0)
    for _ in range(500):
        device = Device(choose.choice(["sm_100a", "sm_103a"]), choose.randint(1, 160), SIMULATED)
        encoding, (n, k) = choose.choice(encodings), (16 * round(2 ** choose.uniform(0, 13)) for _ in "nk")
        menu = select.candidates(device, "tcgen05", GemmSpec(encoding, n, k))
        assert menu
        for tile in menu:
            assert tile.shared_bytes(encoding) <= device.shared_bytes
            assert tile.operand_slots(encoding) >= 2 and tile.abreast <= device.sm_count
            assert not tile.widens or (tile.lap * tile.depth * UNIT_K or k) * 128 * 2 < 2**24
            assert tile.split_k <= ceil_div(k, tile.depth * UNIT_K)
            assert tile.split_k == 1 or tile.split_k * ceil_div(n, tile.features) <= device.sm_count


@each_format
def test_k_is_split_only_while_tiles_are_fewer_than_sms(form):
    chosen = {
        m: select.choose(form.device(), "tcgen05", GemmSpec(form.encoding, 4096, 4096), m)
        for m in (17, 64, 1024, 4096)
    }
    blocks = {
        m: ceil_div(m, tile.tokens) * 4096 // tile.features * tile.split_k for m, tile in chosen.items()
    }
    assert [tile.split_k > 1 for tile in chosen.values()] == [True, True, False, False]
    assert blocks[17] == blocks[64] == 128


@pytest.mark.parametrize("name", [name for name in registry.samples() if ":" not in name])
@pytest.mark.parametrize("target", ["sm_100a", "sm_103a"])
def test_many_tokens_ask_at_most_45_bytes_a_clock_of_l2(name, target):
    weights, device = registry.random_layer(name, 128, 128)._packed, Device(target, 148)
    encoding = encoding_of(weights, device, weights.format.ACTIVATIONS[0])
    for (n, k), m in itertools.product([(4096, 4096), (14336, 4096), (4096, 14336)], (2048, 4096, 16384)):
        tile = select.choose(device, "tcgen05", GemmSpec(encoding, n, k), m)
        assert mainloop.l2_demand(tile, encoding) <= 45, (n, k, m, tile)


def test_k_is_cut_only_for_a_clear_gain():
    tile, device = GPTQ.tile(192, abreast=2), GPTQ.device()

    def pieces(n, k, m):
        spec, tcgen05 = GemmSpec(GPTQ.encoding, n, k), select.mainloop_of(tile)
        return tcgen05.grid(tile, device, spec, m).pieces(tcgen05.cheapest(tile, device, spec, m)[1])

    assert pieces(4096, 14336, 5 * 192) > 1, "the second wave would keep 6 of 74 pairs busy"
    assert pieces(4096, 14336, 9 * 192) == 1, "the second wave is nearly full"
    assert pieces(4096, 14336, 84 * 192) == 1, "one wave in nineteen"
    assert pieces(4096, 512, 5 * 192) == 1, "meeting takes longer than multiplying"
