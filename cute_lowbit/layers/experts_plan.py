"""The one operator of every layer of experts, and its reference."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from cute_lowbit.layers.experts_grouped import Grouped, matrices_of
from cute_lowbit.layers.experts_weights import Mixture, mixture_of
from cute_lowbit.layers.format import PackedWeights, linear
from cute_lowbit.ops import routing
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, every_plan

_IDS = (torch.int32, torch.int64)
_USUAL_SLOTS = (1, 2, 4, 6, 8)
_SLOW = (
    "cute_lowbit multiplies every token by each of these experts, since no one kernel reads them all; "
    "that needs equal bits and blocks, a format other than QTIP, and activations other than 'fp4'"
)


def _check(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, residual: Any, key: str, *tensors: torch.Tensor
) -> None:
    checks.tensor("x", x, checks.FLOATS)
    checks.width("x", x, mixture_of(key).hidden)
    checks.tensor("ids", ids, _IDS)
    checks.tensor("weights", weights, checks.FLOATS)
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        wanted = ", ".join([*map(str, x.shape[:-1]), "k"])
        raise ValueError(
            f"ids has shape {list(ids.shape)}; wanted [{wanted}], with k experts for each token of x"
        )
    if weights.shape != ids.shape:
        raise ValueError(f"weights has shape {list(weights.shape)}; wanted {list(ids.shape)}, like ids")
    if residual is not None:
        checks.tensor("residual", residual, (x.dtype,))
        if residual.shape != x.shape:
            raise ValueError(f"residual has shape {list(residual.shape)}; wanted {list(x.shape)}, like x")
    checks.same_device("the layer", tensors[0], x=x, ids=ids, weights=weights, residual=residual)


@operation(check=_check, hint=lambda x, ids, _, added, key, *__: (key, ids.numel(), added is None), returns=1)
def experts(
    choice: Choice,
    x: Buffer,
    ids: Buffer,
    weights: Buffer,
    residual: Buffer | None,
    key: str,
    *tensors: Buffer,
) -> Plan:
    mixture, plan = mixture_of(key), Plan()
    if ids.numel() and matrices_of(choice, mixture, x.dtype, tensors):
        return Grouped(choice, mixture, x.dtype, ids, tensors).plan(x, weights, residual)
    if ids.numel() and choice.for_kernels and not mixture.is_stacked:
        plan = call(partial(warnings.warn, _SLOW, RuntimeWarning, stacklevel=2), ())
    backend = "torch" if choice.without_dsl else choice.backend
    arguments = (backend, choice.device is None, mixture, x, ids, weights, residual, *tensors)
    return plan + call(_one_by_one, arguments, x.new_empty(x.shape))


def plans(
    choice: Choice, mixture: Mixture, dtype: torch.dtype, tensors: Sequence[torch.Tensor], slots: int | None
) -> list[Plan]:
    """For any M. A lone token's kernels depend on its `slots`; without that number, on any usual one."""
    buffers = [each.to("meta") for each in tensors]

    def planner(count: int, choice: Choice, m: int) -> Plan:
        x, ids = buffer(m, mixture.hidden, dtype=dtype), buffer(m, count, dtype=torch.int32)
        return experts.plan(choice, x, ids, buffer(m, count, dtype=dtype), None, mixture.key, *buffers)

    if matrices_of(choice, mixture, dtype, buffers):
        lone = [planner(count, choice, 1) for count in ([slots] if slots else _USUAL_SLOTS)]
        return [*lone, *every_plan(partial(planner, slots or 1), choice)]
    matrices = (matrix for expert in range(mixture.count) for matrix in mixture.matrices(buffers, expert))
    kinds = {matrix.kind: matrix for matrix in matrices}
    return [plan for matrix in kinds.values() for plan in matrix.plans(choice, dtype)]


def multiply(backend: str, matrix: PackedWeights, x: torch.Tensor) -> torch.Tensor:
    return linear(backend, x, matrix.key(), None, *matrix.operands.values())


def routes_by_expert(ids: torch.Tensor, count: int) -> Iterator[tuple[int, torch.Tensor]]:
    """The experts that have any, and their routes. It waits for the device."""
    keys, order = ids.flatten().sort(stable=True)
    present, sizes = (each.tolist() for each in keys.unique_consecutive(return_counts=True))
    return (each for each in zip(present, order.split(sizes), strict=True) if 0 <= each[0] < count)


def _one_by_one(
    backend: str,
    is_reference: bool,
    mixture: Mixture,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    *tensors: torch.Tensor,
) -> torch.Tensor:
    """Each expert as three layers. Where the host may not wait to see the ids, each takes every token."""

    def output(expert: int, inputs: torch.Tensor) -> torch.Tensor:
        gate, up, down = mixture.matrices(tensors, expert)
        gated = mixture.gate.reference(multiply(backend, gate, inputs), multiply(backend, up, inputs))
        return multiply(backend, down, gated)

    x, rows = x.detach(), x.new_zeros((*ids.shape, mixture.hidden))
    if is_reference and x.is_cpu:
        for expert, routes in routes_by_expert(ids, mixture.count):
            rows.view(-1, mixture.hidden)[routes] = output(
                expert, x.view(-1, mixture.hidden)[routes // ids.shape[-1]]
            )
    elif ids.numel():
        for expert in range(mixture.count):
            torch.where((ids == expert)[..., None], output(expert, x)[..., None, :], rows, out=rows)
    return routing.combined(rows, ids, mixture.count, weights.detach(), residual)
