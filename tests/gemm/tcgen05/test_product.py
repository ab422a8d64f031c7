"""Tiles of every width, at the shapes that strain them. Each format's own tests add the rest."""

import itertools

import pytest

from cute_lowbit import bitlinear_fused_int8xint2, pack_int2, simulate
from cute_lowbit.gemm.schedule import Cut
from cute_lowbit.gemm.spec import UNIT_K
from cute_lowbit.sim.simulation import SCHEDULES
from tests.gemm.tcgen05.cases import BITNET, FORMATS, GPTQ, QTIP, WIDE_BITNET, executed, simulating
from tests.sim import calibration
from tests.support import bitnet, golden
from tests.support.compare import assert_same_bits
from tests.support.machines import sampled
from tests.support.subjects import subject
from tests.support.tiles import on_tile

each_format = pytest.mark.parametrize(
    "form", sampled(zip(FORMATS), lambda form: form is not WIDE_BITNET and form.name != "exl3_3"), ids=str
)
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def stages_run(run, form, tile):
    return executed(run, "tcgen05.mma") // tile.steps(form.encoding)


@pytest.mark.parametrize(
    ("target", "schedule"), [*(("sm_100a", each) for each in SCHEDULES), ("sm_103a", "random")]
)
@pytest.mark.parametrize("case", golden.cases("bitnet", "gemm"))
def test_golden_vectors(case, target, schedule):
    with simulate(target, schedule):
        scales = case["s"].bfloat16(), case["ws"].bfloat16()
        got = bitlinear_fused_int8xint2(case["a"], case["gpu"], *scales, backend="tcgen05")
    assert_same_bits(got, case["out"].bfloat16())


@each_format
@each_schedule
def test_one_block_takes_many_ragged_tiles(form, schedule):
    """Six tiles of three stages wrap every ring twice."""
    tile = form.tiles()[-1]
    with simulating(form.target, schedule, sm_count=1) as run:
        form.check(tile.tokens + 5, 2 * tile.features + 32, 3 * UNIT_K, "tcgen05", tile)
    assert run.launches[-1].grid == (1, 1, 1)
    assert stages_run(run, form, tile) == 18 > 2 * tile.stages


@each_format
@each_schedule
def test_a_cluster_shares_k_unevenly(form, schedule):
    """Every block wraps its rings twice, and with two units to a stage the last stage is ragged."""
    tile = form.tiles()[0]
    stages = tile.split_k * (2 * tile.stages + 1) + 1
    with simulating(form.target, schedule) as run:
        form.check(19, 32, (tile.depth * (stages - 1) + 1) * UNIT_K, "tcgen05", tile)
    assert run.launches[-1].cluster == (4, 1, 1)
    assert stages_run(run, form, tile) == stages


@each_format
@pytest.mark.parametrize("place", [1, 2])
def test_wider_split_tiles_with_one_stage_a_block(form, place):
    tile = form.tiles()[place]
    with simulating(form.target) as run:
        form.check(tile.tokens + 33, 32, tile.split_k * tile.depth * UNIT_K, "tcgen05", tile)
    assert run.launches[-1].grid == (2 * tile.split_k, 1, 1)


@pytest.mark.parametrize("schedule", sampled(zip(SCHEDULES), "random".__eq__))
def test_a_whole_bitnet_layer(schedule):
    with simulate("sm_100a", schedule) as run:
        BITNET.check(17, 2560, 2560, "tcgen05")
    assert executed(run, "tcgen05.mma.cta_group::1.kind::i8") == 2560 // 128 * 2560 // 32
    assert run.launches[-1].cluster[0] > 1


@pytest.mark.parametrize(
    ("form", "abreast", "schedule"),
    sampled(
        itertools.product(FORMATS, (2, 4), SCHEDULES),
        lambda *case: case in [(BITNET, 2, "random"), (GPTQ, 4, "late")],
    ),
    ids=str,
)
def test_one_cluster_of_pairs_takes_many_ragged_tiles(form, abreast, schedule):
    """Six tiles of three stages wrap every ring twice. In the last two, only one block has features."""
    tile = form.tile(192, abreast=abreast)
    with simulating(form.target, schedule, sm_count=abreast) as run:
        form.check(
            tile.tokens + 37, 9 * tile.features // 4, 3 * UNIT_K - 32 * form.has_ragged_k, "tcgen05", tile
        )
    assert run.launches[-1].grid == run.launches[-1].cluster == (abreast, 1, 1)
    assert executed(run, "tcgen05.mma.cta_group::2") == executed(run, "tcgen05.mma")
    assert stages_run(run, form, tile) == 18 * abreast // 2
    assert 2 * tile.stages < 18


@pytest.mark.parametrize(
    ("form", "abreast"),
    sampled(itertools.product([BITNET, WIDE_BITNET, GPTQ], (2, 4)), lambda *case: case == (BITNET, 2)),
    ids=str,
)
def test_pairs_cut_k_and_get_the_same_bits_in_any_order(form, abreast):
    """Two tiles on five clusters: each has two parts, and the spare cluster takes what they leave."""
    tile, results = form.tile(192, abreast=abreast), []
    made = subject("gptq" if form is GPTQ else "bitnet", n=tile.features + 144, k=5 * UNIT_K)
    x = made.inputs(40)
    for schedule in SCHEDULES:
        with simulating(form.target, schedule, sm_count={2: 10, 4: 22}[abreast]) as run:
            results.append(on_tile(made.layer._packed, x, tile, cut=Cut(2, 2)))
        assert run.launches[-1].grid == (5 * abreast, 1, 1)
        assert_same_bits(results[-1], results[0])
    made.check(results[0], x)


@pytest.mark.parametrize(
    ("abreast", "schedule"),
    sampled(itertools.product((1, 2), SCHEDULES), lambda *case: case == (2, "random")),
)
def test_laps_add_up(abreast, schedule):
    """Of two stages here, so that each tile takes three, and the last is short."""
    tile = WIDE_BITNET.tile(64, abreast=abreast)._replace(depth=1, stages=2, lap=2)
    with simulating("sm_103a", schedule, sm_count=abreast):
        WIDE_BITNET.check(tile.tokens + 5, tile.features + 16, 5 * UNIT_K, "tcgen05", tile)


@pytest.mark.exhaustive
def test_bitnet_in_fp16_is_exact_where_fp32_sums_are_not():
    """The sums climb past 2^24, take in odd terms there, and come down to where an output shows them."""
    climb, middle = 2**16 + 2**10, 2**10
    a, w, s, ws = bitnet.problem(2, 16, 3 * climb + middle)
    a[:, :climb], w[:, :climb] = -128, -2
    a[:, climb : climb + middle].clamp_(-1, 1)
    a[:, climb + middle :], w[:, climb + middle :] = -128, 1
    with simulating("sm_103a", sm_count=1) as run:
        got = bitlinear_fused_int8xint2(a, pack_int2(w), s, ws, backend="tcgen05")
    assert executed(run, "tcgen05.mma.cta_group::1.kind::f16") == a.shape[1] // 16
    assert_same_bits(got, bitnet.expected(a, w, s, ws))


@pytest.mark.calibration
@pytest.mark.exhaustive
@pytest.mark.parametrize("form", [BITNET, GPTQ, QTIP], ids=str)
def test_pairs_use_only_opcodes_that_other_kernels_have_calibrated(form):
    names = [name for name in calibration.CASES if name.startswith(("gluon", "cudnn")) or "pair" in name]
    with simulating(form.target) as run:
        form.check(33, 32, UNIT_K, "tcgen05", form.tile(192, abreast=4))
    used = calibration.tcgen05_opcodes(run)
    calibrated = calibration.calibrated_forms(names)
    # NVIDIA's MMAs spell out this default.
    assert used and used - {opcode.removesuffix(".collector::a::discard") for opcode in calibrated} == set()
