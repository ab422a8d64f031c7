"""Cells drawn from a seed: the layers of real models, whole or sharded, at any M."""

import random
from typing import NamedTuple

from cute_lowbit.measure import catalogue
from cute_lowbit.measure.cases import Cell

BANDS = (range(1, 17), range(17, 65), range(65, 257), range(257, 1025), range(1025, 8193))

_USUAL_OPS = ("w2a8", "w4a16")
_KINDS = ("qkv", "o", "gate_up", "down")
_WORLD_SIZES = (1, 2, 4, 8)
# K holds whole groups of scales, and Humming, the closest peer, takes no other N.
_GRAIN = 128


class Model(NamedTuple):
    name: str
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head_width: int

    def layer(self, kind: str, world_size: int) -> tuple[int, int] | None:
        """N and K in one of so many processes, if the model can be split so. Key heads may be repeated."""
        fewer, more = sorted((self.key_heads, world_size))
        if self.heads % world_size or more % fewer or self.inner % (world_size * _GRAIN):
            return None
        queries, inner = self.heads // world_size * self.head_width, self.inner // world_size
        keys = more // world_size * self.head_width
        n, k = {
            "qkv": (queries + 2 * keys, self.hidden),
            "o": (self.hidden, queries),
            "gate_up": (2 * inner, self.hidden),
            "down": (self.hidden, inner),
        }[kind]
        return None if n % _GRAIN or k % _GRAIN else (n, k)

    def shapes(self, kind: str) -> list[tuple[int, int]]:
        return [shape for size in _WORLD_SIZES if (shape := self.layer(kind, size))]


# By size. A sweep takes one model of each pair, so that every seed spans them all.
MODELS = (
    (Model("Qwen2.5-0.5B", 896, 4864, 14, 2, 64), Model("Qwen3-0.6B", 1024, 3072, 16, 8, 128)),
    (Model("TinyLlama-1.1B", 2048, 5632, 32, 4, 64), Model("Llama-3.2-1B", 2048, 8192, 32, 8, 64)),
    (Model("Qwen2.5-1.5B", 1536, 8960, 12, 2, 128), Model("Qwen3-1.7B", 2048, 6144, 16, 8, 128)),
    (Model("BitNet-2B", 2560, 6912, 20, 5, 128), Model("Gemma-2-2B", 2304, 9216, 8, 4, 256)),
    (Model("Qwen2.5-3B", 2048, 11008, 16, 2, 128), Model("Llama-3.2-3B", 3072, 8192, 24, 8, 128)),
    (Model("Phi-3-mini", 3072, 8192, 32, 32, 96), Model("Qwen3-4B", 2560, 9728, 32, 8, 128)),
    (Model("Llama-2-7B", 4096, 11008, 32, 32, 128), Model("Qwen2.5-7B", 3584, 18944, 28, 4, 128)),
    (Model("Llama-3-8B", 4096, 14336, 32, 8, 128), Model("Gemma-2-9B", 3584, 14336, 16, 8, 256)),
    (Model("Falcon3-10B", 3072, 23040, 12, 4, 256), Model("Mistral-Nemo-12B", 5120, 14336, 32, 8, 128)),
    (Model("Llama-2-13B", 5120, 13824, 40, 40, 128), Model("Phi-4", 5120, 17920, 40, 10, 128)),
    (Model("Mistral-Small-24B", 5120, 32768, 32, 8, 128), Model("Qwen3-32B", 5120, 25600, 64, 8, 128)),
    (Model("Llama-3-70B", 8192, 28672, 64, 8, 128), Model("Qwen2.5-72B", 8192, 29568, 64, 8, 128)),
)


def select(patterns: list[str], seed: int, shapes: list[tuple[int, int]], ms: list[int]) -> list[Cell]:
    """As `catalogue.select`. Any operation that is timed on real layers can be swept."""
    ops = dict.fromkeys(cell.op for cell in catalogue.select(patterns or _USUAL_OPS))
    drawn = (cell for op in ops if catalogue.OPS[op].on_models for cell in cells(op, seed))
    chosen = [cell for cell in drawn if (not shapes or cell[1:3] in shapes) and (not ms or cell.m in ms)]
    if not chosen:
        raise ValueError(f"no cell of the sweep with seed {seed} matches --ops, --shapes and --ms together")
    return chosen


def cells(op: str, seed: int) -> list[Cell]:
    """Each shape meets one M of every band, since making its weights costs more than timing them."""
    draws = random.Random(f"{op} {seed}")
    shapes = _shapes(draws)
    ms = [_token_counts(band, len(shapes), draws) for band in BANDS]
    return [Cell(op, n, k, m) for (n, k), *own in zip(shapes, *ms, strict=True) for m in own]


def _shapes(draws: random.Random) -> list[tuple[int, int]]:
    """All different, and equally many of each kind."""
    while True:
        kinds = draws.sample(_KINDS, len(MODELS), counts=[len(MODELS) // len(_KINDS)] * len(_KINDS))
        shapes = [
            draws.choice(draws.choice(pair).shapes(kind)) for pair, kind in zip(MODELS, kinds, strict=True)
        ]
        if len(set(shapes)) == len(shapes):
            return shapes


def _token_counts(band: range, count: int, draws: random.Random) -> list[int]:
    """Log-uniform, with one from each of so many equal parts, so that no seed leaves a gap."""
    shares = [(part + draws.random()) / count for part in draws.sample(range(count), count)]
    return [int(band.start * (band.stop / band.start) ** share) for share in shares]
