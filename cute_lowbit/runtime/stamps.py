"""Noticing that a tensor is new or has been written, without looking at the device.

PyTorch counts the writes to a tensor, bar those through `.data` and those to an inference tensor.
"""

import torch


def is_fresh(tensor: torch.Tensor, purpose: str) -> bool:
    """Whether it has changed since `stamp` was last called for that purpose."""
    return tensor.is_inference() or tensor.__dict__.get(purpose) != (tensor.data_ptr(), tensor._version)


def stamp(tensor: torch.Tensor, purpose: str) -> None:
    if not tensor.is_inference():
        tensor.__dict__[purpose] = (tensor.data_ptr(), tensor._version)


def fence_if_written(*static: torch.Tensor | None) -> None:
    """Kernels fetch static tensors while the kernel before them runs, so that one must not write them."""
    for tensor in static:
        if tensor is not None and is_fresh(tensor, "_fenced"):
            fence(tensor.device)
            for each in static:
                if each is not None:
                    stamp(each, "_fenced")
            return


def fence(device: torch.device) -> None:
    """An ordinary kernel starts only when all before it in the stream have finished."""
    torch.empty(1, device=device).fill_(1)
