"""The router, against float64 and transformers' own."""

import math

import pytest
import torch
import transformers
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from cute_lowbit.ops.router import route
from cute_lowbit.sim.simulation import SCHEDULES
from tests.ops.common import assert_near, by_kernel, normalised, on_three_generations
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, Machine, on, sampled

HALF, BRAIN = torch.float16, torch.bfloat16


def check_route(machine, dtype, gain_dtype, m, k, experts, count, renormalise, **options):
    x, weight = (30 * torch.randn(m, 1, k)).to(dtype), (2 * torch.randn(experts, k) / k**0.5).to(dtype)
    x, bias = x if gain_dtype else x / 32, torch.randn(experts).to(dtype) if renormalise else None
    gain = gain_dtype and (1 + torch.randn(k) / 4).to(gain_dtype)
    given = machine.put(x, weight, bias, gain)
    with by_kernel(machine, settled=given[1:], **options):
        normed, ids, shares = (each.cpu() for each in route("auto", *given, 0.5, count, renormalise))
    assert_near(normed, x.double() if gain is None else normalised(x.double(), gain, 0.5), 2)
    assert (ids.dtype, shares.dtype) == (torch.int32, torch.float32)
    assert all(len(set(row)) == count for row in ids.flatten(0, 1).tolist())

    # Logits that round alike may come in either order.
    logits = normed.double() @ weight.double().T + (0 if bias is None else bias.double())
    chosen = logits.gather(-1, ids.long())
    assert_near(chosen, logits.topk(count).values, 2)
    want = chosen - (chosen if renormalise else logits).logsumexp(dim=-1, keepdim=True)
    assert (shares.log() - want).abs().max() <= torch.finfo(dtype).eps * logits.abs().max()
    return shares


@on(ONE_OF_EACH)
@pytest.mark.parametrize(
    "case",
    sampled(
        [
            ((BRAIN, BRAIN, 1, 264, 128, 8, False),),
            ((HALF, HALF, 2, 2056, 8, 2, True),),
            ((HALF, None, 7, 64, 12, 12, True),),
            ((BRAIN, torch.float32, 5, 2880, 32, 4, True),),
            ((BRAIN, None, 1, 7168, 3, 1, False),),
        ],
        lambda case: case[3] < 2880,
    ),
    ids=str,
)
def test_route(machine, case):
    check_route(machine, *case, sm_count=max(4, case[4] // 8))


@on_three_generations
def test_the_same_bits_under_each_schedule(target):
    results = []
    for schedule in SCHEDULES:
        torch.manual_seed(0)
        results.append(
            check_route(
                Machine(target, "auto"), HALF, HALF, 6, 72, 36, 5, False, schedule=schedule, sm_count=4
            )
        )
        assert_same_bits(results[-1], results[0])


@on(ONE_OF_EACH)
@pytest.mark.oldest_dsl
def test_ties_go_to_the_first_and_a_nan_spreads(machine):
    x, weight = torch.ones(7, 64, dtype=HALF), torch.zeros(12, 64, dtype=HALF)
    weight[[9, 2, 10], 0], weight[0, 0], x[1, 5] = 1, -1, math.nan
    with by_kernel(machine, sm_count=4):
        _, ids, shares = route("auto", *machine.put(x, weight), None, None, 0.0, 5, True)
    assert ids[:2].tolist() == [[2, 9, 10, 1, 3], [0, 1, 2, 3, 4]]
    assert shares.isnan().all(dim=1).tolist() == [False, True, *[False] * 5]


@pytest.mark.parametrize(
    ("module", "config", "renormalise"),
    [
        (Qwen3MoeTopKRouter, transformers.Qwen3MoeConfig(hidden_size=64, norm_topk_prob=False), False),
        (Qwen3MoeTopKRouter, transformers.Qwen3MoeConfig(hidden_size=64, norm_topk_prob=True), True),
        (MixtralTopKRouter, transformers.MixtralConfig(hidden_size=64), True),
        (GptOssTopKRouter, transformers.GptOssConfig(hidden_size=64), True),
    ],
    ids=["qwen3", "qwen3-renormalised", "mixtral", "gpt-oss"],
)
def test_it_is_transformers_router(module, config, renormalise):
    router, x = module(config).requires_grad_(False), torch.randn(5, 64)
    for parameter in router.parameters():
        parameter.normal_(std=0.2)
    _, want_shares, want_ids = router(x)
    bias = getattr(router, "bias", None)
    _, ids, shares = route("auto", x, router.weight, bias, None, 0.0, router.top_k, renormalise)
    assert ids.tolist() == want_ids.tolist()
    torch.testing.assert_close(shares, want_shares)
