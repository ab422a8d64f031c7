"""What the benchmark times of a layer of experts."""

import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.measure import experts, timing, worker
from cute_lowbit.measure.cases import OURS


@pytest.mark.exhaustive
@pytest.mark.parametrize("m", [1, 5])
def test_the_products_alone_give_the_layers_rows(m):
    problem = experts.Int4(32, 128, "cpu")
    inputs = problem.inputs(m)
    with simulate("sm_90a") as simulation:
        simulation.sm_count = 4
        contender = problem.builders()[OURS]()
        rows = contender.calls(inputs)[-1]()
    assert rows.shape == (2 * m, 128)
    worker.check(contender.finish(rows, inputs), problem.reference(inputs), contender.tolerance)


def test_a_lone_token_meets_enough_experts_to_find_them_cold(monkeypatch):
    monkeypatch.setitem(experts._COUNTS, (32, 128), (64, 4))
    problem = experts.Int4(32, 128, "cpu")
    monkeypatch.setattr(timing, "COLD_BYTES", problem.all_bytes)
    problem.is_timed = True
    used = torch.cat(problem.inputs(1).routings).unique()
    assert timing.copies_needed(problem.all_bytes) * len(used) >= 64
    assert problem.read_bytes == problem.all_bytes // 16
