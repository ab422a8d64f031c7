"""Noticing that a tensor is new or has been written, without looking at the device.

PyTorch counts the writes to a tensor, bar those through `.data` and those to an inference tensor.
"""

import torch

FENCED = "_fenced"


def is_fresh(tensor: torch.Tensor, purpose: str) -> bool:
    """Whether it has changed since `stamp` was last called for that purpose."""
    seen = tensor.__dict__.get(purpose)
    return seen is None or tensor.is_inference() or seen != (tensor.data_ptr(), tensor._version)


def stamp(tensor: torch.Tensor, purpose: str) -> None:
    if not tensor.is_inference():
        tensor.__dict__[purpose] = (tensor.data_ptr(), tensor._version)


def fence(static: list[torch.Tensor]) -> None:
    """Kernels fetch static tensors while the kernel before them runs, so that one must not write them.

    An ordinary kernel in between starts only when all before it in the stream have finished.
    """
    static[0].new_empty(1).fill_(1)
    for tensor in static:
        stamp(tensor, FENCED)
