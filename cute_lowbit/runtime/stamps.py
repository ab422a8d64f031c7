"""Noticing that a tensor is new or has been written, without looking at the device.

PyTorch counts the writes to a tensor, bar those through `.data` and those to an inference tensor.
"""

import torch


def is_fresh(tensor: torch.Tensor, purpose: str) -> bool:
    """Whether it has changed since `stamp` was last called for that purpose."""
    seen = tensor.__dict__.get(purpose)
    return seen is None or tensor.is_inference() or seen != (tensor.data_ptr(), tensor._version)


def stamp(tensor: torch.Tensor, purpose: str) -> None:
    if not tensor.is_inference():
        tensor.__dict__[purpose] = (tensor.data_ptr(), tensor._version)


def fence_if_written(static: list[tuple[torch.Tensor, str]]) -> None:
    """Kernels fetch static tensors while the kernel before them runs, so that one must not write them."""
    if any(is_fresh(*each) for each in static):
        fence(static[0][0].device)
        for each in static:
            stamp(*each)


def fence(device: torch.device) -> None:
    """An ordinary kernel starts only when all before it in the stream have finished."""
    torch.empty(1, device=device).fill_(1)
