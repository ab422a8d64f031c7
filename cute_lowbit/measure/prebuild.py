"""`cute-lowbit build`: compile every kernel that a model or some shapes can need, for any M."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import cute_lowbit
from cute_lowbit import checkpoints
from cute_lowbit.layers.base import PackedLinear
from cute_lowbit.measure import qtip
from cute_lowbit.runtime import build

_HALVES = (torch.float16, torch.bfloat16)
_TRELLIS_BITS = {f"qtip{bits}": bits for bits in (2, 3, 4)}
_FORMATS = ("bitnet", "gptq", *_TRELLIS_BITS)
_GROUP_SIZE = 128


def build_all(args: argparse.Namespace, shapes: list[tuple[int, int]], sm_counts: list[int]) -> None:
    for name in set(args.formats) - set(_FORMATS):
        raise ValueError(f"--formats has {name!r}; wanted some of {', '.join(_FORMATS)}")
    uses: Iterator[Callable[[], object]] = itertools.chain(
        [partial(_use_model, args.model, args.dtype)] * bool(args.model),
        *(_uses_of_shape(name, *shape) for name in args.formats for shape in shapes),
        [_use_packbits] * args.packbits,
    )
    recipes = {
        recipe: count
        for use in uses
        for count in sm_counts
        for recipe in build.recipes_of(use, args.target, count)
    }
    for done, (recipe, sm_count) in enumerate(recipes.items(), 1):
        library = build.build_library(recipe, args.target, sm_count, args.out)
        print(f"[{done}/{len(recipes)}] {library.name}", flush=True)


def _use_layer(layer: PackedLinear) -> None:
    takes_fp32 = isinstance(layer, cute_lowbit.BitLinear)
    for dtype in (*_HALVES, torch.float32) if takes_fp32 else _HALVES:
        layer(torch.ones(1, layer.in_features, dtype=dtype))


def _use_model(model: str, dtype: str | None) -> None:
    checkpoints.require_extra()
    from cute_lowbit.generation.rehearsal import rehearse

    rehearse(model, dtype=dtype and getattr(torch, dtype))


def _uses_of_shape(name: str, n: int, k: int) -> Iterator[Callable[[], object]]:
    """Layers, and the format's functions. Which kernels they take does not depend on the weights' values."""
    if name == "bitnet":
        yield partial(_use_layer, cute_lowbit.BitLinear.from_float(torch.ones(1).expand(n, k)))
        yield partial(_use_bitnet_functions, n, k)
    elif name == "gptq":
        yield from _uses_of_gptq(n, k)
    else:
        problem = qtip.Trellis(_TRELLIS_BITS[name], n, k, "cpu")
        yield partial(_use_layer, problem.layer("auto"))
        yield partial(problem.decode, problem.trellis)


def _use_bitnet_functions(n: int, k: int) -> None:
    for dtype in (*_HALVES, torch.float32):
        a, s = cute_lowbit.quantize_activations(torch.ones(1, k, dtype=dtype))
    if n % 16 == 0 and k % 32 == 0:
        cute_lowbit.bitlinear_fused_int8xint2(a, a.new_zeros(n, k // 4), s, torch.ones(1))


def _uses_of_gptq(n: int, k: int) -> Iterator[Callable[[], object]]:
    """Four bits in groups of 128 with fp16 scales: symmetric or not, with act-order or without."""
    qweight = torch.zeros(k // 8, n, dtype=torch.int32)
    scales = torch.full((-(-k // _GROUP_SIZE), n), 0.01, dtype=torch.float16)
    shuffled = (torch.randperm(k) // _GROUP_SIZE).int()
    for stored_zeros, g_idx in itertools.product((0x77777777, 0x12345678), (None, shuffled)):
        tensors = (qweight, qweight.new_full((len(scales), n // 8), stored_zeros), scales, g_idx)
        config = {"bits": 4, "group_size": _GROUP_SIZE, "sym": stored_zeros == 0x77777777}
        yield partial(_use_layer, cute_lowbit.GPTQLinear(*tensors, config=config))
        yield partial(_use_q4_matrix, *tensors)


def _use_q4_matrix(*tensors: Any) -> None:
    cute_lowbit.Q4Matrix(*tensors, group_size=_GROUP_SIZE).reconstruct()


def _use_packbits() -> None:
    for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64):
        x = torch.ones(8, dtype=dtype)
        cute_lowbit.unpackbits(cute_lowbit.packbits(x))
        cute_lowbit.segment_packbits(x, torch.tensor([0, 8]))
