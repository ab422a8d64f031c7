"""Compiled kernels on disk.

Every file ends in a line with the DSL's version and a hash of the rest, and is put in place by a
rename. So a damaged file is noticed, and processes need no lock.
"""

import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from cute_lowbit.runtime import linker, settings, toolchain, trust
from cute_lowbit.runtime.devices import Unavailable
from cute_lowbit.runtime.recipe import Recipe

# A comment in PTX, and trailing bytes that ELF readers ignore.
_SEAL = b"\n// cute_lowbit "

_spare_folders: dict[Path, tempfile.TemporaryDirectory] = {}


def _spare_folder(unusable: Path, reason: str) -> Path:
    if unusable not in _spare_folders:
        warnings.warn(
            f"every process compiles its kernels again, since {reason}; mend that, or set CUTE_LOWBIT_CACHE",
            RuntimeWarning,
            stacklevel=2,
        )
        _spare_folders[unusable] = tempfile.TemporaryDirectory(prefix="cute_lowbit_")
    return Path(_spare_folders[unusable].name)


def folder() -> Path:
    """The cache, or a temporary folder if other users could put code in it."""
    chosen = settings.cache_dir()
    reason = trust.exposure(chosen)
    return _spare_folder(chosen, reason) if reason else chosen.resolve()


def writable_folder() -> Path:
    """`folder()`, or a temporary one if that can't be written."""
    place = folder()
    with suppress(OSError):
        trust.make_folder(place, 0o700)
        tempfile.TemporaryFile(dir=place).close()
        return place
    return _spare_folder(settings.cache_dir(), f"{settings.cache_dir()} can't be written")


def find(recipe: Recipe, target: str, suffix: str) -> Path | None:
    """A whole file from the installed DSL, or from any where none is installed. Its stem is its symbol."""
    chosen = settings.cache_dir()
    places = [] if trust.exposure(chosen) else [chosen.resolve()]
    places += [Path(_spare_folders[chosen].name)] if chosen in _spare_folders else []
    names = [f"{recipe.key(target, toolkit)}{suffix}" for toolkit in toolchain.toolkits()]
    paths = (place / name for place in places for name in names)
    return next((path for path in paths if not trust.exposure(path) and is_sound(path)), None)


def is_sound(path: Path) -> bool:
    try:
        content, _, seal = path.read_bytes().rpartition(_SEAL)
    except OSError:
        return False
    version, _, digest = seal.decode(errors="replace").strip().partition(" ")
    return digest == hashlib.sha256(content).hexdigest() and toolchain.dsl_version() in (None, version)


def read(path: Path) -> bytes:
    """What `write` was given."""
    return path.read_bytes().rpartition(_SEAL)[0]


def write(path: Path, content: bytes) -> Path:
    trust.make_folder(path.parent, 0o700)
    seal = f"{toolchain.dsl_version()} {hashlib.sha256(content).hexdigest()}\n".encode()
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        draft.touch(0o644, exist_ok=False)
        draft.write_bytes(content + _SEAL + seal)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path


def keep(name: str, content: bytes) -> Path:
    try:
        return write(folder() / name, content)
    except OSError:
        chosen = settings.cache_dir()
        return write(_spare_folder(chosen, f"{chosen} can't be written") / name, content)


def compiled(recipe: Recipe, target: str, sm_count: int) -> tuple[Path, Path]:
    """The kernel's object file and PTX, compiled now if the cache lacks them."""
    host_object, ptx = find(recipe, target, ".o"), find(recipe, target, ".ptx")
    if host_object and ptx and host_object.stem == ptx.stem:
        return host_object, ptx
    if toolchain.dsl_version() is None:
        raise Unavailable(_absence(recipe, target, sm_count))
    if not (toolkits := toolchain.toolkits()):
        raise Unavailable(f"the CuTe DSL has no toolkit for a driver of CUDA {toolchain.driver_major()}")
    from cute_lowbit.runtime.compiler import compile_kernel

    key = recipe.key(target, toolkits[0])
    result = compile_kernel(recipe, target, key)
    return keep(f"{key}.o", result.host_object), keep(f"{key}.ptx", result.ptx.encode())


def library(recipe: Recipe, target: str, sm_count: int) -> Path:
    """The kernel as it loads without the DSL, compiled and linked now if the cache lacks it."""
    if found := find(recipe, target, ".so"):
        return found
    host_object, _ = compiled(recipe, target, sm_count)
    return keep(f"{host_object.stem}.so", linker.link(host_object))


def _absence(recipe: Recipe, target: str, sm_count: int) -> str:
    chosen = settings.cache_dir()
    files = (chosen / f"{recipe.key(target, toolkit)}.so" for toolkit in toolchain.toolkits())
    if reason := next(filter(None, map(trust.exposure, (chosen, *files))), None):
        return f"kernels are not loaded from {chosen}, since {reason}, and the CuTe DSL is not installed"
    return (
        f"{recipe.kernel} for {target} and this CUDA is not in {chosen}, and the CuTe DSL is not "
        f"installed. Where it is, run `cute-lowbit build --target {target} --sm-count {sm_count} "
        "--out FOLDER` with `--model MODEL` or `--shapes NxK...`, then copy FOLDER here and set "
        "CUTE_LOWBIT_CACHE to it"
    )
