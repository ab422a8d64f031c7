"""Attention for a prompt and for one token, against float64."""

import math
import random
from typing import NamedTuple

import pytest
import torch

from cute_lowbit import SimulationError, simulate
from cute_lowbit.ops import attention_prompt
from cute_lowbit.ops.attention import Traits, attend
from cute_lowbit.ops.attention_config import Tile
from cute_lowbit.ops.attention_prompt import attend_to_prompt
from cute_lowbit.ops.gather import gather
from cute_lowbit.ops.rotary import rotate
from cute_lowbit.sim.simulation import SCHEDULES
from tests.ops.common import assert_near, by_kernel, on_three_generations, run
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, Machine, crossed, gpu_only, on, sampled

SCALE, EPS = 0.2, 0.05


class Case(NamedTuple):
    dtype: torch.dtype = torch.bfloat16
    width: int = 64
    heads: int = 4
    key_heads: int = 2
    starts: tuple = (0,)
    """One for each row. A lone 0 stands for no padding."""
    rotated: int | None = None
    window: int | None = None
    vectors: torch.dtype | None = None
    """Of the sinks and gains, if it has them."""
    permutes: bool = False


class Layer:
    """Random tensors for a case, and its answers in float64."""

    def __init__(self, case, capacity):
        self.case, width = case, case.width
        angles = 3 * torch.randn(capacity, (case.rotated or width) // 2)
        cos, sin = angles.cos().to(case.dtype), angles.sin().to(case.dtype)
        self.turns = torch.complex(cos.double(), sin.double())
        self.tables = torch.cat([cos, cos], dim=1), torch.cat([-sin, sin], dim=1)
        self.starts = None if case.starts == (0,) else torch.tensor(case.starts, dtype=torch.int32)
        vectors = (2 + torch.randn(case.heads), 1 + torch.randn(width) / 4, 1 + torch.randn(width) / 4)
        sinks, q_gain, k_gain = (case.vectors and each.to(case.vectors) for each in vectors)
        places = torch.randperm(case.heads * width, dtype=torch.int32) if case.permutes else None
        self.traits = Traits(case.window, sinks, q_gain, k_gain, EPS, places)

    def random(self, tokens):
        case = self.case
        return torch.randn(len(case.starts), tokens, case.heads + 2 * case.key_heads, case.width).to(
            case.dtype
        )

    def _turned(self, heads, gain, position):
        if gain is not None:
            heads = heads / (heads.square().mean(-1, keepdim=True) + EPS).sqrt() * gain.double()
        half = self.turns.shape[1]
        turned = torch.complex(heads[:, :half], heads[:, half : 2 * half]) * self.turns[position]
        return torch.cat([turned.real, turned.imag, heads[:, 2 * half :]], dim=1)

    def answer(self, token, cache, slot, start):
        """For one token of one row, which it adds to that row's float64 cache."""
        case, traits = self.case, self.traits
        q, k, v = token.double().split([case.heads, case.key_heads, case.key_heads])
        cache[:, slot] = torch.cat([self._turned(k, traits.k_gain, slot - start), v])
        seen = cache[:, start : slot + 1][:, -(case.window or slot + 1) :]
        keys, values = seen.repeat_interleave(case.heads // case.key_heads, dim=0).chunk(2)
        scores = torch.einsum("hd,hpd->hp", self._turned(q, traits.q_gain, slot - start), keys) * SCALE
        sinks = torch.full((case.heads,), -math.inf) if traits.sinks is None else traits.sinks
        weights = torch.cat([scores, sinks.double()[:, None]], dim=1).softmax(dim=1)[:, :-1]
        out = torch.einsum("hp,hpd->hd", weights, values).flatten()
        return out if traits.places is None else out[traits.places.argsort()]


def moved(machine, *given):
    return [machine.put(each.clone()) if torch.is_tensor(each) else each for each in given]


def prompt(qkv, cache, cos, sin, scale, starts, *given):
    traits = Traits(*given)
    q = rotate("auto", qkv, cache, cos, sin, starts, traits.q_gain, traits.k_gain, traits.eps)
    out = attend_to_prompt(q, cache, scale, starts, traits.window, traits.sinks)
    return out if traits.places is None else gather("auto", out, traits.places.argsort().int())


PROMPTS = {
    "plain": Case(),
    "window": Case(torch.float16, 96, 3, 3, rotated=72, window=5, permutes=True),
    "fp32": Case(torch.float32, starts=(0, 9, 3), vectors=torch.float32),
    "sinks": Case(torch.float16, vectors=torch.float16),
    "all": Case(torch.float32, starts=(2, 0), window=4, vectors=torch.float32, permutes=True),
    "padded": Case(width=80, heads=6, key_heads=3, starts=(7, 0), rotated=32, vectors=torch.float32),
}


@pytest.mark.parametrize(
    ("machine", "name"),
    crossed(ONE_OF_EACH, [(name,) for name in PROMPTS], keep=[("sm_90a", "padded"), ("sm_90a", "all")]),
)
def test_prompt_then_one_token(machine, name, monkeypatch):
    monkeypatch.setattr(attention_prompt, "_MASKED_QUERIES", 6)
    layer = Layer(case := PROMPTS[name], 22)
    qkv, traits = layer.random(21), moved(machine, layer.starts, *layer.traits)
    cache = torch.full((len(qkv), 2 * case.key_heads, 22, case.width), math.nan, dtype=case.dtype)
    exact, common = cache.double(), moved(machine, cache, *layer.tables, SCALE)
    first, last, position = moved(machine, qkv[:, :20], qkv[:, 20:], torch.tensor([20]))
    with machine.running():
        got = prompt(first, *common, *traits)
    got = torch.cat([got, attend("auto", last, *common, position, *traits)], dim=1)
    assert got.isfinite().all()
    for row, start in enumerate(case.starts):
        want = [layer.answer(qkv[row, slot], exact[row], slot, start) for slot in range(start, 21)]
        assert_near(got[row, start:], torch.stack(want), 32 if case.dtype == torch.float32 else 8)
        assert_near(common[0][row, :, start:21], exact[row, :, start:21], 4)


def one_token(machine, case, position, capacity=None, tile=None, settled=True, **options):
    """Checks the result and the cache, and gives the result. What a row should not see is NaN."""
    layer = Layer(case, capacity := capacity or position + 1)
    qkv = layer.random(1)
    cache = torch.full((len(qkv), 2 * case.key_heads, capacity, case.width), math.nan, dtype=case.dtype)
    for row, start in zip(cache, case.starts, strict=True):
        row[:, max(start, position + 1 - (case.window or capacity)) : position].normal_()
    exact = cache.double()
    want = torch.stack([layer.answer(qkv[i, 0], exact[i], position, at) for i, at in enumerate(case.starts)])

    given = (qkv, cache, *layer.tables, SCALE, torch.tensor([position]), layer.starts, *layer.traits, settled)
    given = moved(machine, *given)
    with by_kernel(machine, settled=given[1:] if settled else [], **options):
        got = run(attend, tile, *given)
    assert_near(got.view(len(qkv), case.heads, -1), want.view(len(qkv), case.heads, -1), 8)
    assert_near(given[1][:, :, position], exact[:, :, position], 4)
    cache[:, :, position] = given[1][:, :, position]
    assert_same_bits(given[1], cache)
    return got


LLAMA = Case(torch.float16, 128, 4, 1)
MODELS = {
    "llama": LLAMA,
    "qwen3": Case(width=128, heads=16, key_heads=1, vectors=torch.bfloat16, permutes=True),
    "gemma3": Case(width=256, heads=2, key_heads=1, window=37, vectors=torch.float32, starts=(70, 3)),
    "phi3": Case(torch.float16, 96, 2, 2, rotated=48, starts=(5, 75)),
    "gpt_oss": Case(heads=8, key_heads=1, window=64, vectors=torch.bfloat16),
    "odd": Case(width=80, heads=14, key_heads=2, rotated=32, permutes=True),
    "wide": Case(torch.float16, 256, 8, 1, vectors=torch.float16, permutes=True),
    "narrow": Case(width=16),
}


@on(ONE_OF_EACH)
@pytest.mark.parametrize("name", sampled([(name,) for name in MODELS], lambda name: name != "wide"))
def test_one_token(machine, name):
    one_token(machine, MODELS[name], 75, 90, sm_count=3)


@on(ONE_OF_EACH)
@pytest.mark.parametrize("position", [0, 15, 16, 319, 320, 700])
@pytest.mark.oldest_dsl
def test_one_plan_serves_every_length(machine, position):
    one_token(machine, MODELS["narrow"], position, 701, settled=position % 2 == 0, sm_count=8)


@on_three_generations
def test_splits_give_the_same_bits_whichever_is_last(target):
    """One row has more splits than are merged at a time, and the other has two."""
    case, tile, results = Case(width=16, heads=3, key_heads=1, starts=(1, 590)), Tile(2, 3, alone=32), []
    for schedule in SCHEDULES:
        torch.manual_seed(0)
        results.append(
            one_token(Machine(target, "auto"), case, 630, None, tile, schedule=schedule, sm_count=40)
        )
        assert_same_bits(results[-1], results[0])


@on(ONE_OF_EACH)
@pytest.mark.parametrize("seed", sampled([(seed,) for seed in range(16)], lambda seed: seed == 0))
def test_random_cases(machine, seed):
    draw = random.Random(seed)
    width, key_heads, position = 16 * draw.randint(1, 16), draw.randint(1, 2), draw.randint(0, 150)
    dtype = draw.choice([torch.float16, torch.bfloat16])
    case = Case(
        dtype=dtype,
        width=width,
        heads=key_heads * draw.randint(1, 10),
        key_heads=key_heads,
        starts=tuple(draw.randint(0, position) for _ in range(draw.randint(1, 2))),
        rotated=16 * draw.randint(1, width // 16),
        window=draw.choice([None, 1, draw.randint(2, 200)]),
        vectors=draw.choice([None, dtype, torch.float32]),
        permutes=draw.random() < 0.5,
    )
    tile = Tile(draw.choice([2, 4]), draw.randint(2, 4), alone=draw.randint(0, 64))
    one_token(machine, case, position, position + draw.randint(1, 99), tile, sm_count=12)


@pytest.mark.parametrize("position", [-1, 4, 2**32])
def test_a_position_outside_the_cache_stops_the_kernel(position):
    layer, cache = Layer(MODELS["narrow"], 4), torch.zeros(1, 4, 4, 16, dtype=torch.bfloat16)
    with pytest.raises(SimulationError, match=r"\[trap\]"), simulate("sm_90a"):
        attend("auto", layer.random(1), cache, *layer.tables, SCALE, torch.tensor([position]))


@pytest.mark.parametrize(
    ("slot", "value", "message"),
    [
        (0, torch.zeros(1, 1, 7, 64), "7 heads"),
        (2, torch.zeros(3, 64), r"cos has shape \[3, 64\]; wanted \[4, 64\]"),
        (5, torch.tensor([0], dtype=torch.int32), "position has dtype int32"),
        (6, torch.zeros(2, dtype=torch.int32), r"starts has shape \[2\]"),
        (7, 0, "window is 0"),
        (9, torch.ones(64), "both or neither"),
    ],
)
def test_bad_arguments(slot, value, message):
    layer = Layer(Case(torch.float32), 4)
    given = [layer.random(1), torch.zeros(1, 4, 4, 64), *layer.tables, SCALE, torch.tensor([0]), None]
    given += layer.traits
    given[slot] = value
    with pytest.raises((TypeError, ValueError), match=message):
        attend("auto", *given)


@gpu_only
def test_one_graph_serves_a_growing_text(back_to_back):
    """Its scratch is never cleared, and each launch overlaps the one before."""
    layer, layers = Layer(LLAMA, 700), 3
    tokens, tables = layer.random(700).cuda(), [each.cuda() for each in layer.tables]
    caches = torch.zeros(layers, 1, 2, 700, 128, dtype=LLAMA.dtype, device="cuda")
    position, graph = torch.zeros(1, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()

    def step():
        qkv, rest = tokens.index_select(1, position), (*tables, SCALE, position, None, *Traits(), True)
        return [attend("auto", qkv, cache, *rest) for cache in caches]

    step()
    with torch.cuda.graph(graph):
        outs = step()
        position.add_(1)
    got = []
    for _ in range(700):
        graph.replay()
        got.append(torch.cat(outs))
    exact = torch.zeros(2, 700, 128, dtype=torch.float64)
    want = torch.stack([layer.answer(token, exact, slot, 0) for slot, token in enumerate(tokens[0].cpu())])
    assert_near(torch.cat(got, dim=1), want.expand(layers, -1, -1), 8)


@gpu_only
@pytest.mark.parametrize("case", [Case(), Case(starts=(5,)), Case(window=128, vectors=torch.bfloat16)])
def test_a_long_prompt_takes_little_memory(case):
    """A byte for each pair of tokens would be a gibibyte."""
    layer = Layer(case, tokens := 2**15)
    given = (layer.random(tokens), torch.zeros(1, 4, tokens, 64, dtype=case.dtype), *layer.tables, SCALE)
    given = moved(Machine("cuda", "auto"), *given, layer.starts, *layer.traits)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert prompt(*given).isfinite().all()
    assert torch.cuda.max_memory_allocated() - before < 2**29
