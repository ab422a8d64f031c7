"""Compiling ahead of time, into a folder that serves on a machine without the DSL."""

from collections.abc import Iterator
from pathlib import Path

from cute_lowbit import checkpoints
from cute_lowbit.formats import registry
from cute_lowbit.ops.packbits.plans import every_kernel
from cute_lowbit.runtime import cache, trust, workshop
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice, Plan
from cute_lowbit.runtime.recipe import Recipe


def recipes(
    devices: list[Device],
    formats: list[str],
    shapes: list[tuple[int, int]],
    packbits: bool,
    model: str | None,
    dtype: str | None,
) -> list[Recipe]:
    """All that those layers, the operations on bits and a checkpoint can need, at any M."""
    choices = [Choice(device) for device in devices]
    plans = [plan for name in formats for plan in _shape_plans(name, shapes, choices)]
    plans += every_kernel(choices[0]) if packbits else []
    if model:
        checkpoints.require_extra()
        from cute_lowbit.checkpoints.checkpoint import Checkpoint
        from cute_lowbit.checkpoints.plans import model_plans

        plans += model_plans(Checkpoint(model, dtype), choices)
    return list(dict.fromkeys(recipe for plan in plans for recipe in plan.recipes))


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
