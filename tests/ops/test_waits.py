"""Taking a wait out of one of the decode loop's kernels has to fail its tests."""

import re
from dataclasses import replace

import pytest
import torch

from cute_lowbit import SimulationError
from cute_lowbit.ops import attention_config, head_config
from cute_lowbit.sim.simulation import Simulation
from tests.ops.test_attention import Case, one_token
from tests.ops.test_head import check_head
from tests.ops.test_router import check_route
from tests.support.machines import Machine
from tests.support.racecheck import without_line

HOPPER, HALF = Machine("sm_90a", "auto"), torch.float16
WAIT = re.compile(r"\s*(bar\.sync|barrier\.sync|cp\.async\.wait_group [1-9]|griddepcontrol\.wait)")
RUNS = {
    "attention": lambda: [
        one_token(
            HOPPER, Case(width=16), 150, None, attention_config.Tile(2, 3, alone=32), settled, sm_count=4
        )
        for settled in (True, False)
    ],
    "head": lambda: check_head(
        HOPPER, HALF, HALF, 11, 152, 401, head_config.Tile(16, 2, 2, 64, 3), sm_count=3
    ),
    "router": lambda: check_route(HOPPER, HALF, HALF, 6, 72, 36, 5, False, sm_count=4),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "unseen"), [("attention", 1), ("head", 0), ("router", 0)])
def test_deleting_a_wait_is_caught(name, unseen, monkeypatch):
    """Bar that of a block without work."""
    execute, launches, missed = Simulation.execute, [], []
    monkeypatch.setattr(Simulation, "execute", lambda self, x: (launches.append(x), execute(self, x)))
    RUNS[name]()
    ptx = launches[0].ptx
    sites = [number for number, line in enumerate(ptx.split("\n")) if WAIT.match(line)]
    for number in sites:
        broken = without_line(ptx, number)
        monkeypatch.setattr(
            Simulation, "execute", lambda self, x, ptx=broken: execute(self, replace(x, ptx=ptx))
        )
        try:
            RUNS[name]()
            missed.append(ptx.split("\n")[number].strip())
        except SimulationError as error:
            assert error.rule in ("race", "lane-release", "dependent-launch", "poison")
    assert len(missed) == unseen < len(sites) - 2
