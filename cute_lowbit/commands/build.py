"""`cute-lowbit build`: compile every kernel that a model or some shapes can need, for any M."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import cute_lowbit
from cute_lowbit import checkpoints
from cute_lowbit.layers.base import PackedLinear
from cute_lowbit.measure import command, qtip
from cute_lowbit.runtime import build, devices
from cute_lowbit.sim import targets

_HALVES = (torch.float16, torch.bfloat16)
_TRELLIS_BITS = {f"qtip{bits}": bits for bits in (2, 3, 4)}
_FORMATS = ("bitnet", "gptq", *_TRELLIS_BITS)
_GROUP_SIZE = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", required=True, choices=devices.TARGETS, help="`cute-lowbit check` prints a GPU's")
    add("--sm-count", type=int, nargs="+", help="of the GPUs to serve (default: the target's best-known GPU)")
    add("--out", type=Path, required=True, help="the folder to fill; CUTE_LOWBIT_CACHE will name it")
    add("--model", help="a checkpoint's folder or hub id")
    add("--dtype", choices=("float16", "bfloat16", "float32"), help="of --model (default: the checkpoint's)")
    add("--shapes", nargs="+", default=[], metavar="NxK", help="layers of N outputs and K inputs")
    add("--formats", nargs="+", choices=_FORMATS, default=["bitnet"], help="of --shapes (default: bitnet)")
    add("--packbits", action="store_true", help="also packbits, segment_packbits and unpackbits")


def run(args: argparse.Namespace) -> int:
    shapes = command.parse_shapes(args.shapes)
    if not (args.model or shapes or args.packbits):
        raise ValueError("there is nothing to build; give --model, --shapes or --packbits")
    for n, k in shapes:
        if min(n, k) < 1:
            raise ValueError(f"--shapes has {n}x{k}; wanted NxK with both at least 1")
    sm_counts = args.sm_count or [_usual_sm_count(args.target)]
    if min(sm_counts) < 1:
        raise ValueError(f"--sm-count has {min(sm_counts)}; wanted at least 1")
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
    counts = " or ".join(map(str, sm_counts))
    print(f"On an {args.target} GPU with {counts} SMs, set CUTE_LOWBIT_CACHE to a copy of {args.out}")
    return 0


def _usual_sm_count(target: str) -> int:
    if target not in targets.TARGETS:
        raise ValueError(f"give --sm-count: there is no default for {target}")
    return targets.TARGETS[target].sm_count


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
