"""Compiling ahead of time, into a folder that serves on a machine without the DSL."""

from collections.abc import Callable
from pathlib import Path

from cute_lowbit.runtime import cache, launch, linker
from cute_lowbit.runtime.devices import rehearsing
from cute_lowbit.runtime.recipe import Recipe


def recipes_of(calls: Callable[[], object], target: str, sm_count: int) -> list[Recipe]:
    """The kernels that `calls`, made on CPU tensors, would need on that GPU for any number of tokens."""
    launch.rehearsed_recipes.clear()
    with rehearsing(target, sm_count):
        calls()
    return sorted(launch.rehearsed_recipes, key=repr)


def build_library(recipe: Recipe, target: str, sm_count: int, folder: Path) -> Path:
    host_object, _ = cache.compiled(recipe, target, sm_count)
    library = folder / f"{host_object.stem}.so"
    return library if cache.is_sound(library) else cache.write(library, linker.link(host_object), 0o755)
