"""ExLlama's `Q4Matrix`: putting 4-bit GPTQ weights in group order, and expanding them."""

from typing import Any, NamedTuple

import torch

from cute_lowbit.formats.gptq import fields, layout
from cute_lowbit.gemm import select
from cute_lowbit.layers.module import settle
from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.devices import Device, check_backend
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, launch
from cute_lowbit.runtime.recipe import Recipe

_FP16 = (torch.float16,)


class Q4Matrix:
    """4-bit GPTQ weights whose inputs are sorted by group, so that `y = x[:, x_map] @ reconstruct()`.

    A zero point is its stored field plus one, as in ExLlama. `group_size` is needed where there is
    no `g_idx` and the shapes leave it in doubt.
    """

    __module__ = "cute_lowbit"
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
        n, k = fields.check_tensors(qweight, qzeros, scales, g_idx, 4, _FP16)
        if n % 8:
            raise ValueError(f"qweight has shape {list(qweight.shape)}; wanted N a multiple of 8")
        checks.finite("scales", scales)
        size = _assumed_size(k, len(scales), g_idx) if group_size is None else group_size
        groups, order = fields.input_groups(g_idx, k, fields.check_group_size(size), scales).sort(stable=True)
        self._shape, self._groups, self.x_map = (k, n), groups.int(), order.int()
        self._qzeros = qzeros.clone(memory_format=torch.contiguous_format)
        self._scales = scales.detach().clone(memory_format=torch.contiguous_format)
        self.qweight = q4_make_sequential(backend, qweight, self.x_map)
        settle(self.qweight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        settle(self.qweight)

    def reconstruct(self, out: torch.Tensor | None = None, *, backend: str | None = None) -> torch.Tensor:
        """The fp16 [K, N] weights, with rows in the order of `x_map`. `backend` defaults to the matrix's."""
        backend = self._backend if backend is None else check_backend(backend)
        if out is None:
            out = self._scales.new_empty(self._shape)
        checks.tensor("out", out, _FP16)
        if out.shape != self._shape:
            raise ValueError(f"out has shape {list(out.shape)}; wanted {list(self._shape)}")
        checks.same_device("the matrix", self.qweight, out=out)
        q4_reconstruct(backend, self.qweight, self._qzeros, self._scales, self._groups, out)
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
    elif usual != size and fields.group_count(k, usual) == groups:
        doubt = f"groups of {usual} with a short last one would also fit these shapes"
    else:
        return size
    raise ValueError(f"groups of {size} fit K = {k}, but {doubt}; wanted group_size")


class SortArguments(NamedTuple):
    qweight: Pointer
    x_map: Pointer
    out: Pointer
    rows: Int
    n: Int
    pdl: Int


class ReconstructArguments(NamedTuple):
    qweight: Pointer
    qzeros: Pointer
    scales: Pointer
    groups: Pointer
    out: Pointer
    rows: Int
    n: Int
    pdl: Int


def _device(choice: Choice) -> Device | None:
    """Any backend that could multiply these weights selects the same kernels."""
    if device := choice.for_kernels:
        select.mainloops(device, choice.backend, layout.encoding(layout.Layout(), torch.float16))
    return device


@operation(returns=1)
def q4_make_sequential(choice: Choice, qweight: Buffer, x_map: Buffer) -> Plan:
    out = qweight.new_empty(qweight.shape)
    if _device(choice) is None:
        return call(fields.make_sequential, (qweight, x_map), out)
    arguments = SortArguments(qweight, x_map, out, len(out), out.shape[1], settings.switches.pdl)
    return launch(Recipe(f"{__name__}_kernel.MakeSequential"), arguments, out)


@operation(returns=0, writes=["out"])
def q4_reconstruct(
    choice: Choice, qweight: Buffer, qzeros: Buffer, scales: Buffer, groups: Buffer, out: Buffer
) -> Plan:
    """`groups` holds each row's group, in ascending order."""
    static, device = (qweight, qzeros, scales, groups), _device(choice)
    if device is None:
        return call(lambda out, *tensors: out.copy_(fields.reconstruct(*tensors)), (out, *static))
    arguments = ReconstructArguments(*static, out, len(qweight), out.shape[1], settings.switches.pdl)
    return launch(
        Recipe(f"{__name__}_kernel.Reconstruct", (device.target == "sm_90a",)), arguments, static=static
    )


def plans(choice: Choice, n: int, k: int) -> list[Plan]:
    words = buffer(k // 8, n, dtype=torch.int32)
    return [q4_make_sequential.plan(choice, words, words), q4_reconstruct.plan(choice, *[words] * 5)]
