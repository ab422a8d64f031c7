"""A layer of experts as kernels: sort and copy, two grouped products, and the sum over each token's slots."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from cute_lowbit.gemm.grouped import Routed, Sorted, grouped_product, menu, tile_tokens
from cute_lowbit.layers.experts_weights import GATED, Mixture, Transforming
from cute_lowbit.layers.format import PackedWeights
from cute_lowbit.ops import routing
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, resized


def matrices_of(
    choice: Choice, mixture: Mixture, dtype: torch.dtype, tensors: Sequence[Buffer]
) -> dict[str, Any]:
    """Each stack as the kernels take it. It is empty unless they take all."""
    if choice.for_kernels is None:
        return {}
    matrices: dict[str, Any] = {}
    for name, stack in mixture.stacks.items():
        whole = stack.whole
        describe = whole.product_matrix if isinstance(whole, Transforming) else whole and whole.matrix
        matrices[name] = describe and describe(
            choice._replace(tile=None), dtype, mixture.tensors_of(name, tensors)
        )
    return matrices if all(matrices.values()) else {}


class Grouped:
    """Plans the steps of one call. A lone token needs no `order`, since each block looks up its own id."""

    def __init__(
        self, choice: Choice, mixture: Mixture, dtype: torch.dtype, ids: Buffer, tensors: Sequence[Buffer]
    ) -> None:
        self.choice, self.mixture, self.dtype, self.ids, self.tensors = choice, mixture, dtype, ids, tensors
        self.matrices = matrices_of(choice, mixture, dtype, tensors)
        self.routes, bare = ids.numel(), [_without_map(each) for each in self.matrices.values()]
        rows = tile_tokens(choice, bare, self.routes, mixture.count, ids.shape[-1])
        self.menu = menu(choice, bare, mixture.count)
        self.order = None if rows == 1 else routing.new_order(self.routes, mixture.count, rows)

    def plan(self, x: Buffer, weights: Buffer, residual: Buffer | None) -> Plan:
        if GATED in self.matrices:
            plan = self.rows_for(GATED, x, sorts=True)
            plan += self.product(GATED, *plan.results)
        else:
            plan = self._gate_and_up_apart(x)
        plan += self.down(plan.result)
        if plan.result.shape[-1] % 8:
            plan += resized(plan.result, plan.result.shape[-1] // 8 * 8 + 8)
        plan += routing.combine(plan.result, self.ids, self.mixture.count, weights, self.order, residual)
        return replace(plan + resized(plan.result, self.mixture.hidden), menu=self.menu)

    def rows_for(self, name: str, x: Buffer, sorts: bool = False) -> Plan:
        """That stack's activations, and any scales of them. Down's are already in the order of the rows."""
        matrix, is_down = self.matrices[name], name == "down"
        ids, order = (self._row_experts, None) if is_down else (self.ids, self.order)
        is_transformed = isinstance(whole := self.mixture.stacks[name].whole, Transforming)
        plan = resized(x, whole.k if is_transformed else matrix.k)
        if order is None and matrix.x_map is None and matrix.quantiser is None:
            return plan
        width, steps = plan.result.shape[-1], (matrix.x_map, matrix.quantiser)
        plan += resized(plan.result, width + -width % 8)
        plan += routing.dispatch(
            self.choice, plan.result, ids, self.mixture.count, order, sorts and order is not None, *steps
        )
        return plan + resized(plan.result, width) if is_transformed else plan

    def product(self, name: str, x: Buffer, scales: Buffer | None = None) -> Plan:
        count, whole = self.mixture.count, self.mixture.stacks[name].whole
        if self.order is None:
            groups: Any = Routed(count, self.ids, self.routes // x.shape[:-1].numel())
        else:
            groups = Sorted(count, self.order.tile_rows, self.order.tiles)
        if isinstance(whole, Transforming):
            names, step = (("gate", "up"), self.mixture.gate) if name == "gate" else ((name,), None)
            stacks = [
                PackedWeights(self.mixture.stacks[n].whole, self.mixture.tensors_of(n, self.tensors))
                for n in names
            ]
            return whole.grouped_plan(self.choice, x, stacks, groups, self._row_experts, step)
        matrix, gate = _without_map(self.matrices[name]), self.mixture.gate if name == GATED else None
        out = buffer(self.routes, matrix.n // count // (2 if gate else 1), dtype=self.dtype)
        return grouped_product(self.choice, matrix, x, out, groups, gate, scales, name in ("up", "down"))

    def down(self, gated: Buffer) -> Plan:
        plan = self.rows_for("down", gated)
        return plan + self.product("down", *plan.results)

    @property
    def _row_experts(self) -> Buffer:
        return self.ids if self.order is None else self.order.experts

    def _gate_and_up_apart(self, x: Buffer) -> Plan:
        rows = self.rows_for("gate", x, sorts=True)
        gate = rows + self.product("gate", *rows.results)
        if isinstance(self.mixture.stacks["gate"].whole, Transforming):
            return gate
        sources = [self.matrices[name] for name in ("gate", "up")]
        is_shared = all(each.x_map is None and each.quantiser is None for each in sources)
        rows = Plan(results=rows.results) if is_shared else self.rows_for("up", x)
        up = rows + self.product("up", *rows.results)
        return (
            gate
            + up
            + call(self.mixture.gate.reference, (gate.result, up.result), torch.empty_like(up.result))
        )


def _without_map(matrix: Any) -> Any:
    """As it is for activations that are already gathered."""
    return matrix if matrix.x_map is None else matrix._replace(k=matrix.x_map.shape[-1], x_map=None)
