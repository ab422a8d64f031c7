"""From a recipe to something that can be called on tensors."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cute_lowbit import sim
from cute_lowbit.runtime import cache as disk
from cute_lowbit.runtime import linker, toolchain
from cute_lowbit.runtime.devices import REHEARSED, SIMULATED, Device, Unavailable, check_target
from cute_lowbit.runtime.recipe import Recipe

Launcher = Callable[[Sequence[torch.Tensor | None], Sequence[int | float]], None]
"""Takes the tensors whose addresses a kernel's `__call__` begins with, and then its scalars."""

rehearsed_recipes: set[Recipe] = set()
"""What has been launched on a rehearsed device."""


class Logged(NamedTuple):
    """A launch was `entry(*map(address, tensors), *scalars, stream())`, with 0 for an absent tensor."""

    entry: Callable[..., None]
    address: Callable[[torch.Tensor], Any]
    stream: Callable[[], Any]
    tensors: Sequence[torch.Tensor | None]
    scalars: Sequence[int | float]


_log: ContextVar[list[Logged] | None] = ContextVar("launch_log", default=None)


@contextmanager
def logging() -> Iterator[list[Logged]]:
    """Collect the launches that are made meanwhile."""
    log: list[Logged] = []
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)


@cache
def launcher(recipe: Recipe, device: Device) -> Launcher:
    """Load or compile a kernel. Raises `Unavailable` if neither is possible."""
    check_target(device)
    if device.ordinal == REHEARSED:
        return lambda tensors, scalars: rehearsed_recipes.add(recipe)
    if device.ordinal == SIMULATED:
        host_object, ptx = disk.compiled(recipe, device.target, device.sm_count)
        return _in_simulator(host_object, host_object.stem, ptx.read_text())
    return _on_gpu(host_function(recipe, device), device.ordinal)


def host_function(recipe: Recipe, device: Device) -> Callable[..., None]:
    """A library loads without the DSL. Where none can be linked or run, the DSL links in memory."""
    obstacle = _obstacle_to_libraries()
    if obstacle and toolchain.dsl_version() is None:
        raise Unavailable(f"{obstacle}; install the CuTe DSL, or a PyTorch for CUDA 12.8 or later")
    library = None if obstacle else disk.find(recipe, device.target, ".so")
    if library is None:
        host_object, _ = disk.compiled(recipe, device.target, device.sm_count)
        with suppress(linker.LinkError):
            library = None if obstacle else disk.keep(f"{host_object.stem}.so", linker.link(host_object))
        if library is None:
            from cute_lowbit.runtime.compiler import load_object

            return load_object(host_object, host_object.stem)
    import tvm_ffi

    return tvm_ffi.load_module(str(library))[library.stem]


@cache
def _obstacle_to_libraries() -> str | None:
    """They share the CUDA runtime that PyTorch loaded. A symbol that it lacks would end the process."""
    name = f"libcudart.so.{toolchain.runtime_major()}"
    try:
        runtime = ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    except OSError:
        return f"PyTorch has not loaded {name}"
    return None if hasattr(runtime, "cudaLibraryLoadData") else f"PyTorch's {name} lacks cudaLibraryLoadData"


def _on_gpu(entry: Callable[..., None], ordinal: int) -> Launcher:
    # The public equivalents build Python objects, which would double the time of a launch.
    current_device, stream = torch._C._cuda_getDevice, partial(torch._C._cuda_getCurrentRawStream, ordinal)

    def launch(tensors: Sequence[torch.Tensor | None], scalars: Sequence[int | float]) -> None:
        if (log := _log.get()) is not None:
            log.append(Logged(entry, torch.Tensor.data_ptr, stream, tensors, scalars))
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if current_device() == ordinal:
            entry(*addresses, *scalars, stream())
        else:
            with torch.cuda.device(ordinal):
                entry(*addresses, *scalars, stream())

    return launch


def _in_simulator(host_object: Path, name: str, ptx: str) -> Launcher:
    """The simulator takes the tensors themselves, to know which memory a kernel may touch."""

    def entry(*arguments: Any) -> None:
        simulation = sim.active()
        assert simulation is not None, "a simulated device exists only inside simulate()"
        with torch._C.DisableTorchFunction():  # To whoever watches, this is a kernel and not PyTorch's work.
            simulation.launch(host_object, name, ptx, arguments)

    def launch(tensors: Sequence[torch.Tensor | None], scalars: Sequence[int | float]) -> None:
        if (log := _log.get()) is not None:
            log.append(Logged(entry, lambda tensor: tensor, lambda: None, tensors, scalars))
        entry(*(0 if tensor is None else tensor for tensor in tensors), *scalars, None)

    return launch
