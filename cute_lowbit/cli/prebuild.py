"""Compiling ahead of time, into a folder that serves on a machine without the DSL."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from cute_lowbit import checkpoints
from cute_lowbit.formats import registry
from cute_lowbit.gemm import tuning
from cute_lowbit.ops.packbits.plans import every_kernel
from cute_lowbit.runtime import cache, trust, workshop
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice, Plan
from cute_lowbit.runtime.recipe import Recipe


def build_all(args: argparse.Namespace, shapes: list[tuple[int, int]], sm_counts: list[int]) -> None:
    """`args` are those of `cute-lowbit build`."""
    choices = [Choice(Device(args.target, count)) for count in sm_counts]
    plans = [plan for name in args.formats for plan in _shape_plans(name, shapes, choices)]
    plans += every_kernel(choices[0]) if args.packbits else []
    if args.model:
        checkpoints.require_extra()
        from cute_lowbit.checkpoints.checkpoint import Checkpoint
        from cute_lowbit.checkpoints.plans import model_plans

        plans += model_plans(Checkpoint(args.model, args.dtype), choices)
    recipes = dict.fromkeys(recipe for plan in plans for recipe in plan.recipes)
    build_libraries(list(recipes), Device(args.target, sm_counts[0]), args.out)
    tuning.export(args.out)
    print(f"{args.out} has the {len(recipes)} kernels")


def _shape_plans(name: str, shapes: list[tuple[int, int]], choices: list[Choice]) -> Iterator[Plan]:
    """Of every sample of that name, and of its format's functions."""
    samples = [each for each in registry.samples() if each.partition(":")[0] == name]
    if not samples:
        known = ", ".join(each for each in registry.samples() if ":" not in each)
        raise ValueError(f"--formats has {name!r}; wanted some of {known}")
    for weights in (registry.random_layer(sample, *shape)._packed for sample in samples for shape in shapes):
        for choice in choices:
            yield from weights.format.function_plans(choice, weights.buffers())
            for dtype in weights.format.ACTIVATIONS:
                yield from weights.plans(choice, dtype)


def build_libraries(recipes: list[Recipe], device: Device, folder: Path) -> None:
    trust.make_folder(folder, 0o755)  # A bad --out should not cost a build.
    workshop.compile_all(recipes, device)
    for recipe in recipes:
        library = cache.library(recipe, device.target, device.sm_count)
        if not cache.is_sound(folder / library.name):
            cache.write(folder / library.name, cache.read(library))
