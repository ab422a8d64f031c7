"""Attention for a prompt and for one token, against float64."""

import math
from typing import NamedTuple

import pytest
import torch

from cute_lowbit.ops import attention_prompt
from cute_lowbit.ops.attention import Traits, attend, attend_to_prompt
from tests.ops.common import assert_near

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


@pytest.mark.parametrize(
    "case",
    [
        Case(),
        Case(torch.float16, 96, 3, 3, rotated=72, window=5, permutes=True),
        Case(torch.float32, starts=(0, 9, 3), vectors=torch.float32),
        Case(torch.float16, vectors=torch.float16),
        Case(torch.float32, starts=(2, 0), window=4, vectors=torch.float32, permutes=True),
    ],
)
@pytest.mark.parametrize("pieces", [(20,), (11, 9)])
def test_prompt_then_one_token(case, pieces, monkeypatch):
    monkeypatch.setattr(attention_prompt, "_MASKED_QUERIES", 6)
    layer = Layer(case, 22)
    qkv, traits = layer.random(21), (layer.starts, *layer.traits)
    cache = torch.full((len(qkv), 2 * case.key_heads, 22, case.width), math.nan, dtype=case.dtype)
    exact, common, got = cache.double(), (cache, *layer.tables, SCALE), []
    for piece in qkv[:, :20].clone().split(pieces, dim=1):
        got.append(attend_to_prompt(piece, *common, sum(each.shape[1] for each in got), *traits))
    got = torch.cat([*got, attend("auto", qkv[:, 20:].clone(), *common, torch.tensor([20]), *traits)], dim=1)
    assert got.isfinite().all()
    for row, start in enumerate(case.starts):
        want = [layer.answer(qkv[row, slot], exact[row], slot, start) for slot in range(start, 21)]
        assert_near(got[row, start:], torch.stack(want), 16 if case.dtype == torch.float32 else 8)
        assert_near(cache[row, :, start:21], exact[row, :, start:21], 4)
