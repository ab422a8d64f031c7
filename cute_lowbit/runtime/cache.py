"""Compiled kernels on disk.

Every file ends in a line with the DSL's version and a hash of the rest, and is put in place by a
rename. So a damaged file is noticed, and processes need no lock.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path

from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import Unavailable
from cute_lowbit.runtime.recipe import Recipe

# A comment in PTX, and trailing bytes that ELF readers ignore.
_SEAL = b"\n// cute_lowbit "


@cache
def dsl_version() -> str | None:
    if importlib.util.find_spec("cutlass") is None:
        return None
    try:
        return importlib.metadata.version("nvidia-cutlass-dsl")
    except importlib.metadata.PackageNotFoundError:
        return None


def _spare_folder(unwritable: Path) -> tempfile.TemporaryDirectory:
    warnings.warn(
        f"can't write to {unwritable}, so kernels are compiled again by every process; set CUTE_LOWBIT_CACHE",
        RuntimeWarning,
        stacklevel=2,
    )
    return tempfile.TemporaryDirectory(prefix="cute_lowbit_")


_spare_folders: dict[Path, tempfile.TemporaryDirectory] = {}


def find(name: str) -> Path | None:
    """A whole file from the installed DSL, or from any DSL where none is installed."""
    folder = settings.cache_dir()
    spare = [Path(_spare_folders[folder].name)] if folder in _spare_folders else []
    return next((place / name for place in (folder, *spare) if is_sound(place / name)), None)


def is_sound(path: Path) -> bool:
    try:
        content, _, seal = path.read_bytes().rpartition(_SEAL)
    except OSError:
        return False
    version, _, digest = seal.decode(errors="replace").strip().partition(" ")
    return digest == hashlib.sha256(content).hexdigest() and dsl_version() in (None, version)


def write(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    seal = f"{dsl_version()} {hashlib.sha256(content).hexdigest()}\n".encode()
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        draft.write_bytes(content + _SEAL + seal)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path


def keep(name: str, content: bytes) -> Path:
    folder = settings.cache_dir()
    try:
        return write(folder / name, content)
    except OSError:
        if folder not in _spare_folders:
            _spare_folders[folder] = _spare_folder(folder)
        return write(Path(_spare_folders[folder].name, name), content)


def compiled(recipe: Recipe, target: str, sm_count: int) -> tuple[Path, Path]:
    """The kernel's object file and PTX, compiled now if the cache lacks them."""
    key = recipe.key(target)
    host_object, ptx = find(f"{key}.o"), find(f"{key}.ptx")
    if host_object and ptx:
        return host_object, ptx
    if dsl_version() is None:
        raise Unavailable(
            f"{recipe.kernel} for {target} is not in {settings.cache_dir()}, and the CuTe DSL is not "
            f"installed. Where it is, run `cute-lowbit build --target {target} --sm-count {sm_count} "
            "--out FOLDER` with `--model MODEL` or `--shapes NxK...`, then copy FOLDER here and set "
            "CUTE_LOWBIT_CACHE to it"
        )
    from cute_lowbit.runtime.compiler import compile_kernel

    result = compile_kernel(recipe, target, key)
    return keep(f"{key}.o", result.host_object), keep(f"{key}.ptx", result.ptx.encode())
