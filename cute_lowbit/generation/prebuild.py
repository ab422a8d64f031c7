"""Compiling ahead of time, into a folder that serves on a machine without the DSL."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from cute_lowbit import checkpoints
from cute_lowbit.formats import registry
from cute_lowbit.ops.packbits.plans import every_kernel
from cute_lowbit.runtime import cache, linker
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
        from cute_lowbit.generation.model_plans import model_plans

        plans += model_plans(Checkpoint(args.model, args.dtype), choices)
    recipes = dict.fromkeys(recipe for plan in plans for recipe in plan.recipes)
    for done, recipe in enumerate(recipes, 1):
        print(
            f"[{done}/{len(recipes)}] {build_library(recipe, args.target, sm_counts[0], args.out).name}",
            flush=True,
        )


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


def build_library(recipe: Recipe, target: str, sm_count: int, folder: Path) -> Path:
    host_object, _ = cache.compiled(recipe, target, sm_count)
    library = folder / f"{host_object.stem}.so"
    return library if cache.is_sound(library) else cache.write(library, linker.link(host_object), 0o755)
