"""Parts of K that end at different times meet without a race.

Version 2025.3 of NVIDIA's racecheck reports a false race in this tile, across its last barrier.
"""

from dataclasses import replace

import pytest
import torch

from cute_lowbit.gemm.mma.config import MmaTile
from cute_lowbit.sim import SimulationError
from cute_lowbit.sim.simulation import SCHEDULES
from tests.support import gptq, racecheck
from tests.support.machines import Machine
from tests.support.tiles import on_tile

HOPPER = Machine("sm_90a", "auto")
TILE = MmaTile(tokens=16, row_tiles=1, row_warps=2, k_warps=6, depth=1, stages=3, blocks=2)
# One block has a spare warp in each part. Two parts of six go on for a fourth stage, and wrap the ring.
N, K, SM_COUNT = 48, 2560, 2


def checked_launch(schedule):
    made, x = gptq.checkpoint(N, K, bias=True), torch.randn(TILE.tokens, K).bfloat16()
    with HOPPER.running(schedule, SM_COUNT) as run:
        got = on_tile(made.layer()._packed, x, TILE)
    gptq.assert_as_accurate_as_torch(got, x, made.weights(x.dtype), made.bias)
    return run.launches[0]


def without_the_last_barrier(launch):
    barriers = [number for number, line in enumerate(launch.ptx.split("\n")) if "bar.sync" in line]
    return replace(launch, ptx=racecheck.without_line(launch.ptx, barriers[-1]))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_simulator_finds_a_race_only_without_the_last_barrier(schedule):
    broken = without_the_last_barrier(checked_launch(schedule))
    with pytest.raises(SimulationError) as caught, HOPPER.running(schedule) as run:
        run.execute(broken)
    assert caught.value.rule == "race"


@pytest.mark.exhaustive
def test_sentryward_finds_a_race_only_without_the_last_barrier():
    launch = checked_launch("eager")
    racecheck.assert_race_free(launch)
    assert next(racecheck.reports(without_the_last_barrier(launch)))["result"] == "potential_race"
