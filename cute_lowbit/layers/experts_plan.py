"""The one operator of every layer of experts, and its reference."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cute_lowbit.layers.experts_weights import Mixture, mixture_of
from cute_lowbit.layers.format import PackedWeights, linear
from cute_lowbit.ops import routing
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call

_IDS = (torch.int32, torch.int64)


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
    backend = "torch" if choice.without_dsl else choice.backend
    arguments = (backend, choice.device is None, mixture_of(key), x, ids, weights, residual, *tensors)
    return call(_one_by_one, arguments, x.new_empty(x.shape))


def plans(
    choice: Choice, mixture: Mixture, dtype: torch.dtype, tensors: Sequence[torch.Tensor]
) -> list[Plan]:
    buffers = [each.to("meta") for each in tensors]
    matrices = (matrix for expert in range(mixture.count) for matrix in mixture.matrices(buffers, expert))
    kinds = {(m.format, *((name, t.shape, t.dtype) for name, t in m.operands.items())): m for m in matrices}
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
        gated = mixture.gate.reference(
            multiply(backend, gate, inputs).float(), multiply(backend, up, inputs).float()
        )
        return multiply(backend, down, gated.to(x.dtype))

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
