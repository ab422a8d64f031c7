"""Everything that CUDA would have been told about one kernel launch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    ptx: str = field(repr=False)
    kernel: str
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared_bytes: int
    parameters: tuple[bytes, ...] = field(repr=False)
    # The only global memory that the kernel may touch. Holding them keeps the addresses valid.
    tensors: tuple[torch.Tensor, ...] = field(repr=False)
    # Those that the previous kernel may still be using, until a griddepcontrol.wait has returned.
    unsettled: tuple[torch.Tensor, ...] = field(default=(), repr=False)

    def spans(self) -> list[tuple[int, int]]:
        return spans(self.tensors)


def spans(tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
    """Each tensor's first address, and the address after its last element."""
    return [_span(tensor) for tensor in tensors if tensor.numel()]


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
