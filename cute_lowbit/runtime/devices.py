"""Where kernels run: a GPU or the simulator."""

from functools import cache
from typing import NamedTuple

import torch

from cute_lowbit import sim
from cute_lowbit.runtime.targets import TARGETS

BACKENDS = ["auto", "torch", "wmma"]
"""The selector adds the names of its mainloops."""
SIMULATED = -1


class Device(NamedTuple):
    target: str
    sm_count: int
    ordinal: int = SIMULATED
    """The CUDA device."""

    @property
    def shared_bytes(self) -> int:
        return 1024 * TARGETS[self.target].shared_kib


class Unavailable(RuntimeError):
    """A backend can't run here. `auto` moves on to a slower one, with a warning."""


@cache
def gpu(ordinal: int) -> Device:
    properties = torch.cuda.get_device_properties(ordinal)
    if torch.version.hip:  # ROCm answers to `torch.cuda`, with numbers that look like NVIDIA's.
        return Device(properties.gcnArchName, properties.multi_processor_count, ordinal)
    suffix = "a" if properties.major >= 9 else ""
    return Device(
        f"sm_{properties.major}{properties.minor}{suffix}", properties.multi_processor_count, ordinal
    )


def check_backend(backend: object) -> str:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; wanted one of {', '.join(BACKENDS)}")
    return backend


def device_for(tensor: torch.Tensor, backend: str) -> Device | None:
    """The device whose kernels should process `tensor`, or None for the PyTorch reference."""
    if backend == "torch":
        return None
    if tensor.is_cuda:
        return gpu(tensor.get_device())
    if tensor.is_cpu and (simulation := sim.active()):
        return Device(*simulation.gpu)
    if backend != "auto":
        raise Unavailable(
            f"backend {backend!r} needs CUDA tensors, or CPU tensors inside cute_lowbit.simulate(); "
            f"these are on {tensor.device}"
        )
    return None


def check_target(device: Device) -> None:
    if device.target not in TARGETS:
        raise Unavailable(f"there are no DSL kernels for {device.target}; they cover {', '.join(TARGETS)}")
