"""The dense head and the argmax, against float64 and `torch.argmax`."""

import math

import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.device.tickets import MARK
from cute_lowbit.ops.head import head, likeliest
from cute_lowbit.ops.head_config import Tile
from cute_lowbit.sim.simulation import SCHEDULES
from tests.ops.common import assert_near, by_kernel, normalised, on_three_generations, run
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, Machine, on, sampled

HALF, BRAIN = torch.float16, torch.bfloat16


def check_head(machine, dtype, gain_dtype, m, k, vocabulary, tile=None, **options):
    x, weight = torch.randn(m, 1, k).to(dtype), (torch.randn(vocabulary, k) / 8).to(dtype)
    gain = gain_dtype and (1 + torch.randn(k) / 4).to(gain_dtype)
    if gain_dtype:
        x[-1] *= 3000  # Neither its squares nor the product with its gain would fit fp16.
    want = (x.double() if gain is None else normalised(x.double(), gain, 0.5)) @ weight.double().T
    x, weight, gain = machine.put(x, weight, gain)
    with by_kernel(machine, settled=[weight], **options):
        logits, ids = run(head, tile, x, weight, gain, 0.5)
    assert_near(logits, want, 4 if gain_dtype else 1.01)
    assert_same_bits(ids, logits.argmax(dim=-1, keepdim=True))
    return logits


@on(ONE_OF_EACH)
@pytest.mark.parametrize(
    ("dtype", "gain", "m", "k", "vocabulary"),
    sampled(
        [
            (HALF, HALF, 1, 520, 301),
            (HALF, HALF, 3, 8, 1),
            (BRAIN, None, 9, 136, 130),
            (BRAIN, BRAIN, 17, 72, 515),
            (BRAIN, torch.float32, 61, 712, 67),
            (HALF, HALF, 5, 4104, 33),
        ],
        lambda dtype, gain, m, *_: m not in (17, 5),
    ),
    ids=str,
)
def test_head(machine, dtype, gain, m, k, vocabulary):
    check_head(machine, dtype, gain, m, k, vocabulary, sm_count=2)


@on_three_generations
def test_passes_over_several_panels_under_each_schedule(target, monkeypatch):
    monkeypatch.setattr(Tile, "most_runs", lambda *_: 2)
    machine, tile, results = Machine(target, "auto"), Tile(16, 2, 2, 64, 3), []
    for schedule in SCHEDULES:
        torch.manual_seed(0)
        results.append(check_head(machine, HALF, HALF, 11, 152, 401, tile, schedule=schedule, sm_count=3))
        assert_same_bits(results[-1], results[0])


def hard_scores(dtype, width):
    """Ties near and far, zeros of both signs, infinities and NaNs."""
    scores = -torch.rand(8, width).to(dtype) - 1
    scores[0, [width - 1, 200, 201, 208]] = 3
    scores[1, [7, 5 + width // 2]] = torch.tensor([-0.0, 0.0], dtype=dtype)
    scores[2] = -math.inf
    scores[3, [3, 150, width - 2]] = torch.tensor([math.inf, -math.nan, math.nan], dtype=dtype)
    scores[4, -1] = math.inf
    scores[5, 0] = math.nan
    return scores


@on(ONE_OF_EACH)
@pytest.mark.parametrize("dtype", [HALF, BRAIN, torch.float32], ids=str)
def test_likeliest(machine, dtype):
    scores = hard_scores(dtype, 4099)
    want = scores.argmax(dim=-1, keepdim=True)
    for marks_nan, sm_count in [(False, 3), (True, 1)]:
        with by_kernel(machine, settled=[], sm_count=sm_count):
            got = likeliest("auto", machine.put(scores), marks_nan)
        assert_same_bits(got, want.masked_fill(scores.isnan().any(dim=-1, keepdim=True) & marks_nan, -1))


@on(ONE_OF_EACH)
@pytest.mark.parametrize("marks_nan", [False, True])
@pytest.mark.oldest_dsl
def test_the_heads_argmax_is_of_the_rounded_logits(machine, marks_nan):
    """One column of the weights holds the scores. Another breaks every tie, by less than a rounding."""
    x, weight = torch.zeros(1, 8, dtype=HALF), torch.zeros(300, 8, dtype=HALF)
    x[0, 0], x[0, 1], weight[:, 1] = 1, 2**-24, torch.linspace(-0.25, 0.25, 300)
    for scores in hard_scores(HALF, 300)[:6]:
        weight[:, 0] = scores
        with by_kernel(machine, sm_count=2):
            logits, ids = head("auto", *machine.put(x, weight), None, 0.0, marks_nan)
        torch.testing.assert_close(logits[0].cpu(), scores, rtol=0, atol=0, equal_nan=True)
        assert ids.item() == (-1 if marks_nan and scores.isnan().any() else scores.argmax())


@pytest.mark.parametrize(
    ("garbage", "blocks"),
    sampled(
        [(0, 2), (1, 2), (-1, 1), (MARK - 1, 2), (MARK + 256, 3), (0, 255)], lambda _, blocks: blocks < 9
    ),
)
def test_a_ticket_needs_no_clearing_and_leaves_no_mark(garbage, blocks):
    scores, tickets = torch.randn(2048 * blocks), []
    with simulate("sm_90a") as simulation:

        def execute(launch, run=simulation.execute):
            tickets.append(launch.tensors[1].fill_(garbage))
            run(launch)

        simulation.execute = execute
        assert likeliest("auto", scores).item() == scores.argmax()
    assert simulation.launches[0].grid[1] == blocks
    assert torch.cat(tickets).tolist() == [0]
