"""From a recipe to something that can be called on tensors."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch

from cute_lowbit import sim
from cute_lowbit.runtime import cache as disk
from cute_lowbit.runtime import linker
from cute_lowbit.runtime.devices import REHEARSED, SIMULATED, Device, check_target
from cute_lowbit.runtime.recipe import Recipe, cuda_major

Launcher = Callable[[Sequence[torch.Tensor | None], Sequence[int | float]], None]
"""Takes the tensors whose addresses a kernel's `__call__` begins with, and then its scalars."""

rehearsed_recipes: set[Recipe] = set()
"""What has been launched on a rehearsed device."""

Logged = tuple[Launcher, Sequence[torch.Tensor | None], Sequence[int | float]]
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
        return _in_simulator(host_object, recipe.key(device.target), ptx.read_text())
    return _on_gpu(host_function(recipe, device), device.ordinal)


def host_function(recipe: Recipe, device: Device) -> Callable[..., None]:
    """A library loads without the DSL. Where none can be linked, the DSL links the object in memory."""
    key = recipe.key(device.target)
    library = disk.find(f"{key}.so")
    if library is None:
        host_object, _ = disk.compiled(recipe, device.target, device.sm_count)
        try:
            library = disk.keep(f"{key}.so", linker.link(host_object))
        except linker.LinkError:
            from cute_lowbit.runtime.compiler import load_object

            return load_object(host_object, key)
    import tvm_ffi

    # The library leaves the CUDA runtime's symbols open, to share the copy that PyTorch loaded.
    ctypes.CDLL(f"libcudart.so.{cuda_major()}", ctypes.RTLD_GLOBAL)
    return tvm_ffi.load_module(str(library))[key]


def _on_gpu(function: Callable[..., None], ordinal: int) -> Launcher:
    # The public equivalents build Python objects, which would double the time of a launch.
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def launch(tensors: Sequence[torch.Tensor | None], scalars: Sequence[int | float]) -> None:
        if (log := _log.get()) is not None:
            log.append((launch, tensors, scalars))
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if current_device() == ordinal:
            function(*addresses, *scalars, current_stream(ordinal))
        else:
            with torch.cuda.device(ordinal):
                function(*addresses, *scalars, current_stream(ordinal))

    return launch


def _in_simulator(host_object: Path, entry: str, ptx: str) -> Launcher:
    def launch(tensors: Sequence[torch.Tensor | None], scalars: Sequence[int | float]) -> None:
        if (log := _log.get()) is not None:
            log.append((launch, tensors, scalars))
        simulation = sim.active()
        assert simulation is not None, "a simulated device exists only inside simulate()"
        with torch._C.DisableTorchFunction():  # To whoever watches, this is a kernel and not PyTorch's work.
            simulation.launch(
                host_object, entry, ptx, [*(0 if t is None else t for t in tensors), *scalars, None]
            )

    return launch
