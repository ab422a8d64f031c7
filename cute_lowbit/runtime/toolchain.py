"""What a kernel is built with, found without importing the DSL."""

import ctypes
import importlib.metadata
import importlib.util
import os
import shutil
from functools import cache

import torch

_TOOLKITS = (13, 12)
# The DSL's settings that change the code that it makes.
_OPTIONS = (
    *("COMPILER_OPT", "COMPILER_BACKEND", "DEBUG", "LINEINFO", "ENABLE_ASSERTIONS", "ENABLE_PYIR"),
    *("AUTO_M2S", "TOLERATE_M2M", "MANGLE_SCALAR_BY_TYPE", "LOC_TRACEBACKS"),
)


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@cache
def dsl_version() -> str | None:
    return version("nvidia-cutlass-dsl") if importlib.util.find_spec("cutlass") else None


def c_compiler() -> str | None:
    return next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)


def dsl_options() -> list[tuple[str, str]]:
    return [(name, value) for name in _OPTIONS if (value := os.environ.get(f"CUTE_DSL_{name}"))]


def runtime_major() -> int:
    """Of the CUDA runtime that PyTorch loads. A CPU build stands for the DSL's newest."""
    return int((torch.version.cuda or "13").partition(".")[0])


@cache
def driver_major() -> int | None:
    try:
        driver, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    return None if driver.cuDriverGetVersion(ctypes.byref(number)) else number.value // 1000


def toolkits() -> list[int]:
    """The CUDA toolkits whose kernels may be used: the DSL's own choice, or else all that the driver runs."""
    runnable = [major for major in _TOOLKITS if major <= (driver_major() or major)]
    if dsl_version() is None:
        return runnable
    return [major for major in runnable if _is_installed(major)][:1]


@cache
def _is_installed(toolkit: int) -> bool:
    return version(f"nvidia-cutlass-dsl-libs-cu{toolkit}") is not None
