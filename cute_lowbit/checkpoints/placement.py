"""Where a model goes: on which device, and among which processes."""

import os
from typing import Any

import torch
import torch.distributed as dist


def place(device_map: Any, tensor_parallel: Any) -> tuple[torch.device, Any]:
    """This process's device, and the group that shares the model, if one does."""
    device = _device(device_map)
    is_group = dist.is_available() and isinstance(tensor_parallel, dist.ProcessGroup)
    if not is_group and tensor_parallel not in (None, True, False):
        raise TypeError(f"tensor_parallel is {tensor_parallel!r}; wanted True, False or a process group")
    started = dist.is_available() and dist.is_initialized()
    size = dist.get_world_size() if started else int(os.environ.get("WORLD_SIZE") or 1)
    if tensor_parallel is False or size == 1:
        return device or torch.device("cpu"), None
    if device is None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        torch.cuda.set_device(device)
    if not started:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device, tensor_parallel if is_group else dist.group.WORLD


def _device(device_map: Any) -> torch.device | None:
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if places == {None}:
        return None
    if places == {"auto"}:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        (place,) = places
        device = torch.device("cuda", place) if isinstance(place, int) else torch.device(place)
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"device_map is {device_map!r}; wanted one device or 'auto'. To spread a model over GPUs, "
            "leave it out and run `torchrun --nproc-per-node N`, which splits every layer"
        ) from error
    if device.type == "meta":
        raise ValueError(
            f"device_map is {device_map!r}; wanted a real device, since repacking reads the values"
        )
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device_map is {device_map!r}, and PyTorch sees no GPU")
    return device
