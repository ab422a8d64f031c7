"""Compile kernels ahead of time, for a machine without the DSL."""

import argparse
from pathlib import Path

from cute_lowbit.cli import options
from cute_lowbit.runtime.targets import TARGETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", required=True, choices=TARGETS, help="`cute-lowbit check` prints a GPU's")
    add("--sm-count", type=int, nargs="+", help="of the GPUs to serve (default: the target's best-known GPU)")
    add("--out", type=Path, required=True, help="the folder to fill; CUTE_LOWBIT_CACHE will name it")
    add("--model", help="a checkpoint's folder or hub id")
    add("--dtype", choices=options.DTYPES, help="of --model (default: the checkpoint's)")
    options.add_layer_arguments(parser)
    add("--packbits", action="store_true", help="also packbits, segment_packbits and unpackbits")


def run(args: argparse.Namespace) -> int:
    shapes = options.layer_shapes(args.shapes)
    if not (args.model or shapes or args.packbits):
        raise ValueError("there is nothing to build; give --model, --shapes or --packbits")
    if not (args.sm_count or TARGETS[args.target].usual_sm_count):
        raise ValueError(f"give --sm-count: there is no default for {args.target}")
    sm_counts = args.sm_count or [TARGETS[args.target].usual_sm_count]
    if min(sm_counts) < 1:
        raise ValueError(f"--sm-count has {min(sm_counts)}; wanted at least 1")
    from cute_lowbit.cli import prebuild
    from cute_lowbit.gemm import tuning
    from cute_lowbit.runtime.devices import Device

    devices = [Device(args.target, count) for count in sm_counts]
    recipes = prebuild.recipes(
        devices, options.words(args.formats), shapes, args.packbits, args.model, args.dtype
    )
    prebuild.build_libraries(recipes, devices[0], args.out)
    tuning.export(args.out)
    print(f"{args.out} has the {len(recipes)} kernels")
    counts = " or ".join(map(str, sm_counts))
    print(f"On an {args.target} GPU with {counts} SMs, set CUTE_LOWBIT_CACHE to a copy of {args.out}")
    return 0
