"""ExLlama's `Q4Matrix`: putting 4-bit GPTQ weights in group order, and expanding them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cute_lowbit.formats import gptq
from cute_lowbit.ops import checks
from cute_lowbit.ops.checks import dense
from cute_lowbit.ops.gptq import check_tensors
from cute_lowbit.ops.registry import operator
from cute_lowbit.runtime import settings, stamps, tiles
from cute_lowbit.runtime.devices import Device, Unavailable, check_backend, device_for, fall_back
from cute_lowbit.runtime.launch import launcher
from cute_lowbit.runtime.recipe import Recipe

_FP16 = (torch.float16,)


class Q4Matrix:
    """4-bit GPTQ weights whose inputs are sorted by group, so that `y = x[:, x_map] @ reconstruct()`.

    A zero point is its stored field plus one, as in ExLlama. `group_size` is needed where there is
    no `g_idx` and the shapes leave it in doubt.
    """

    x_map: torch.Tensor
    """int32 [K]: the input that each row came from."""
    qweight: torch.Tensor
    """int32 [K / 8, N], in that order."""

    def __init__(
        self,
        qweight: torch.Tensor,
        qzeros: torch.Tensor,
        scales: torch.Tensor,
        g_idx: torch.Tensor | None = None,
        *,
        group_size: int | None = None,
        backend: str = "auto",
    ) -> None:
        self._backend = check_backend(backend)
        n, k = check_tensors(qweight, qzeros, scales, g_idx, 4, _FP16)
        if n % 8:
            raise ValueError(f"qweight has shape {list(qweight.shape)}; wanted N a multiple of 8")
        checks.finite("scales", scales)
        size = (
            _assumed_size(k, len(scales), g_idx) if group_size is None else gptq.check_group_size(group_size)
        )
        groups, order = gptq.input_groups(g_idx, k, size, scales).sort(stable=True)
        self._shape, self._groups, self.x_map = (k, n), groups.int(), order.int()
        self._qzeros = qzeros.clone(memory_format=torch.contiguous_format)
        self._scales = scales.detach().clone(memory_format=torch.contiguous_format)
        self.qweight = q4_make_sequential(qweight, self.x_map, backend)
        self._settle()

    def _settle(self) -> None:
        """Our tensors are ready for any stream."""
        if self.qweight.is_cuda:
            torch.cuda.current_stream(self.qweight.device).synchronize()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._settle()

    def reconstruct(self, out: torch.Tensor | None = None, *, backend: str | None = None) -> torch.Tensor:
        """The fp16 [K, N] weights, with rows in the order of `x_map`. `backend` defaults to the matrix's."""
        backend = self._backend if backend is None else check_backend(backend)
        if out is None:
            out = self._scales.new_empty(self._shape)
        checks.tensor("out", out, _FP16)
        if out.shape != self._shape:
            raise ValueError(f"out has shape {list(out.shape)}; wanted {list(self._shape)}")
        checks.same_device("the matrix", self.qweight, out=out)
        q4_reconstruct(self.qweight, self._qzeros, self._scales, self._groups, out, backend)
        return out


def _assumed_size(k: int, groups: int, g_idx: torch.Tensor | None) -> int:
    """The size of equal groups. It plays no part where `g_idx` says something."""
    if groups == 1 or (g_idx is not None and g_idx.any()):
        return -1
    size, spare = divmod(k, groups)
    if spare:
        raise ValueError(
            f"K = {k} is no multiple of the {groups} rows of scales; wanted group_size, or a g_idx"
        )
    usual = 1 << (size - 1).bit_length()
    if g_idx is not None:
        doubt = "g_idx is all zeros, which old files write for none"
    elif usual != size and gptq.group_count(k, usual) == groups:
        doubt = f"groups of {usual} with a short last one would also fit these shapes"
    else:
        return size
    raise ValueError(f"groups of {size} fit K = {k}, but {doubt}; wanted group_size")


def _sorter(device: Device) -> Recipe:
    return Recipe("q4_matrix.MakeSequential")


def _expander(device: Device) -> Recipe:
    return Recipe("q4_matrix.Reconstruct", (device.target == "sm_90a",))


def _ran(recipe: Callable[[Device], Recipe], backend: str, tensors: Sequence[torch.Tensor]) -> bool:
    """Launch a kernel whose first tensor is `qweight`, unless the work falls to the reference."""
    device = device_for(tensors[0], backend)
    if device is None:
        return False
    try:
        tiles.check_mainloop(device, backend, torch.float16)
        launch = launcher(recipe(device), device)
    except Unavailable as reason:
        fall_back(reason, backend)
        return False
    launch(tensors, (*tensors[0].shape, int(settings.dependent_launch)))
    return True


@operator(lambda qweight, x_map, backend: qweight.new_empty(qweight.shape))
def q4_make_sequential(qweight: torch.Tensor, x_map: torch.Tensor, backend: str) -> torch.Tensor:
    out = qweight.new_empty(qweight.shape)
    if _ran(_sorter, backend, (dense(qweight), dense(x_map), out)):
        return out
    return gptq.make_sequential(qweight, x_map)


@operator(lambda *arguments: None, mutates=("out",))
def q4_reconstruct(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    groups: torch.Tensor,
    out: torch.Tensor,
    backend: str,
) -> None:
    """All but `out` are dense and settled. `groups` holds each row's group, in ascending order."""
    target = out if out.is_contiguous() and out.data_ptr() % 16 == 0 else out.new_empty(out.shape)
    stamps.fence_if_written(qweight, qzeros, scales, groups)
    if not _ran(_expander, backend, (qweight, qzeros, scales, groups, target)):
        target = gptq.reconstruct(qweight, qzeros, scales, groups)
    if target is not out:
        out.copy_(target)
