"""Compiling ahead of time, into a folder that serves on a machine without the DSL."""

import importlib.metadata
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from cute_lowbit.runtime import cache, launch
from cute_lowbit.runtime.devices import rehearsing
from cute_lowbit.runtime.recipe import Recipe, cuda_major

_RUNTIME_ARCHIVE = "libcuda_dialect_runtime_static.a"


def recipes_of(calls: Callable[[], object], target: str, sm_count: int) -> list[Recipe]:
    """The kernels that `calls`, made on CPU tensors, would need on that GPU for any number of tokens."""
    launch.rehearsed_recipes.clear()
    with rehearsing(target, sm_count):
        calls()
    return sorted(launch.rehearsed_recipes, key=repr)


def build_library(recipe: Recipe, target: str, sm_count: int, folder: Path) -> Path:
    """Link one kernel with the DSL's small static runtime. CUDA's own is left to the loading process."""
    library = folder / f"{recipe.key(target)}.so"
    if cache.is_sound(library):
        return library
    linker = shutil.which("cc") or shutil.which("gcc")
    if linker is None:
        raise RuntimeError("cute-lowbit build links with a C compiler, and neither cc nor gcc is on PATH")
    host_object, _ = cache.compiled(recipe, target, sm_count)
    with tempfile.TemporaryDirectory() as scratch:
        linked = Path(scratch, library.name)
        command = [
            linker,
            "-shared",
            "-Wl,-Bsymbolic",
            "-o",
            str(linked),
            str(host_object),
            _runtime_archive(),
        ]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"linking {recipe.kernel} failed:\n{result.stderr}")
        return cache.write(library, linked.read_bytes())


def _runtime_archive() -> str:
    package = f"nvidia-cutlass-dsl-libs-cu{cuda_major()}"
    try:
        files = importlib.metadata.files(package) or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name == _RUNTIME_ARCHIVE:
            return str(file.locate())
    raise RuntimeError(f"cute-lowbit build needs {_RUNTIME_ARCHIVE}; run `pip install {package}`")
