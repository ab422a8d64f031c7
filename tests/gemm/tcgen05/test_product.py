"""Tiles of every width, at the shapes that strain them. Each format's own tests add the rest."""

import pytest

from cute_lowbit import bitlinear_fused_int8xint2, simulate
from cute_lowbit.gemm.spec import UNIT_K
from cute_lowbit.sim.simulation import SCHEDULES
from tests.gemm.tcgen05.cases import BITNET, FORMATS, executed, simulating
from tests.support import golden
from tests.support.compare import assert_same_bits
from tests.support.machines import sampled

each_format = pytest.mark.parametrize("form", FORMATS, ids=str)
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def stages_run(run, form, tile):
    return executed(run, "tcgen05.mma") // (tile.depth * UNIT_K * form.encoding.operand.itemsize // 32)


@each_schedule
@pytest.mark.parametrize("case", golden.cases("bitnet", "gemm"))
def test_golden_vectors(case, schedule):
    with simulate("sm_100a", schedule):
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
