"""Repeating a BitNet layer's product. Checking and choosing afresh would take longer than the launch."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch

from cute_lowbit.formats import bitnet
from cute_lowbit.ops.registry import is_traced
from cute_lowbit.runtime import gemm, settings
from cute_lowbit.runtime.devices import Unavailable, device_for
from cute_lowbit.runtime.launch import Launcher

_MOST_SIGNATURES = 64


def signature(a: Any, s: Any, weights: torch.Tensor, dtype: torch.dtype, backend: str) -> Hashable:
    """All that the checks and the choice of kernel depend on; None where there can be no shortcut."""
    if is_traced(a) or type(s) is not torch.Tensor or s.requires_grad:
        return None
    if not (a.is_contiguous() and s.is_contiguous()) or a.data_ptr() % 16:
        return None
    inputs = (a.shape, a.dtype, device_for(a, backend), s.shape, s.dtype, s.device)
    return inputs, weights.data_ptr(), dtype, backend, settings.dependent_launch, settings.tcgen05


class Shortcuts(dict[Hashable, tuple[tuple[int, ...], Launcher, tuple[int, ...]]]):
    """For each signature that a layer has served: the output's shape, the kernel and its scalars."""

    def __reduce__(self) -> tuple:
        """A copy of the layer starts with none."""
        return Shortcuts, ()

    def learn(
        self,
        key: Hashable,
        a: torch.Tensor,
        packed: torch.Tensor,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        scales: gemm.Scales,
        fragment_layout: bool,
        backend: str,
    ) -> None:
        """Remember the call that gave `out`, if it was one launch of a DSL kernel and nothing else."""
        device, k = device_for(a, backend), a.shape[-1]
        unpadded = packed.shape == (out.shape[-1], k / 4) and len(scales[3]) <= gemm.MAX_SCALE_EDGES
        if device is None or backend == "wmma" or not unpadded or not a.numel():
            return
        # A graph may have to make do with a stand-in for a kernel that is still unchecked.
        if a.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        if len(self) >= _MOST_SIGNATURES:
            self.clear()
        encoding = bitnet.encoding(k, fragment_layout)
        with suppress(Unavailable):
            prepared = gemm.prepare(device, backend, encoding, a, packed, out, True, bias, scales)
            self[key] = (tuple(out.shape), *prepared)
