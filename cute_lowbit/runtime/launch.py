"""From a recipe to something that can be called."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from cute_lowbit import sim
from cute_lowbit.runtime import cache as disk
from cute_lowbit.runtime import linker, toolchain
from cute_lowbit.runtime.devices import SIMULATED, Device, Unavailable, check_target
from cute_lowbit.runtime.recipe import Recipe


@cache
def entry_point(recipe: Recipe, device: Device) -> tuple[Callable[..., None], Callable[[], Any]]:
    """The kernel's host function, and what gives its last argument: the current stream.

    Raises `Unavailable` if it can be neither loaded nor compiled.
    """
    check_target(device)
    if device.ordinal == SIMULATED:
        host_object, ptx = disk.compiled(recipe, device.target, device.sm_count)
        return partial(_simulate, host_object, ptx.read_text()), lambda: None
    # The public equivalent builds a Python object, which would double the time of a launch.
    return host_function(recipe, device), partial(torch._C._cuda_getCurrentRawStream, device.ordinal)


def _simulate(host_object: Path, ptx: str, *arguments: Any) -> None:
    simulation = sim.active()
    assert simulation is not None, "a simulated device exists only inside simulate()"
    simulation.launch(host_object, host_object.stem, ptx, arguments)


def host_function(recipe: Recipe, device: Device) -> Callable[..., None]:
    """A library loads without the DSL. Where none can be linked or run, the DSL links in memory."""
    obstacle = _obstacle_to_libraries()
    if obstacle and toolchain.dsl_version() is None:
        raise Unavailable(f"{obstacle}; install the CuTe DSL, or a PyTorch for CUDA 12.8 or later")
    if not obstacle:
        with suppress(linker.LinkError):
            library = disk.library(recipe, device.target, device.sm_count)
            import tvm_ffi

            return tvm_ffi.load_module(str(library))[library.stem]
    host_object, _ = disk.compiled(recipe, device.target, device.sm_count)
    from cute_lowbit.runtime.compiler import load_object

    return load_object(host_object, host_object.stem)


@cache
def _obstacle_to_libraries() -> str | None:
    """They share the CUDA runtime that PyTorch loaded. A symbol that it lacks would end the process."""
    name = f"libcudart.so.{toolchain.runtime_major()}"
    try:
        runtime = ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    except OSError:
        return f"PyTorch has not loaded {name}"
    return None if hasattr(runtime, "cudaLibraryLoadData") else f"PyTorch's {name} lacks cudaLibraryLoadData"
