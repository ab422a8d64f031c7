"""Layers that share an input, with the norm before them and the gate or residual after, as one operation."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from cute_lowbit.gemm.arguments import Matrix, Order, Scales
from cute_lowbit.gemm.plan import product
from cute_lowbit.gemm.spec import UNIT_ROWS
from cute_lowbit.layers.format import PackedWeights, feature_scales, from_key, joined_biases
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.ops import rowwise
from cute_lowbit.ops.steps import Gate, Norm, Source
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, every_plan

# Which layers can be joined does not depend on the GPU.
_ANY_GPU = Choice(Device("sm_80", 1), "mma")


class _Joined(NamedTuple):
    """What differs between layers that make one matrix."""

    weights: torch.Tensor
    bias: torch.Tensor | None
    scales: torch.Tensor | None
    """One for each feature."""


class _Described(NamedTuple):
    """All of a projection but its tensors."""

    parts: tuple[tuple[str, int], ...]
    """Each layer's key, and how many operands it has."""
    gate: Gate | None
    norm: tuple[float, float]


class Projection:
    """`residual + gate(cat(layer(norm(x))))`, for inference. Modules that aren't packed are called."""

    def __init__(
        self, layers: Sequence[Any], norm: Norm | None = None, gate: Gate | None = None, joins: bool = True
    ) -> None:
        """Layers that it `joins` into one matrix leave copies of their biases and scales here."""
        self.layers, self.gate = list(layers), gate
        self.norm = norm and norm._replace(weight=norm.weight.detach())
        # One with a norm of its own has to be called.
        packed = [layer for layer in layers if isinstance(layer, PackedLinear) and not [*layer.children()]]
        self._backend = packed[0].backend if packed else "auto"
        self.is_packed = [layer.backend for layer in packed] == [self._backend] * len(layers)
        """Whether it plans for its layers, and calls none."""
        self._joined = _share_storage(layers) if joins or len(layers) == 1 else None
        self._order: Order | None = None
        self._input_places: torch.Tensor | None = None

    def take_order(self) -> Order | None:
        """The order of its inputs, if it gathers them. From now on the caller has to give them so."""
        matrix = _matrices(self.layers)[0] if self.is_packed and self._joined and not self.norm else None
        if matrix is None or matrix.x_map is None or len(matrix.x_map) != matrix.k:
            return None
        self._input_places = matrix.x_map.argsort().int()
        return Order(matrix.x_map, self._input_places)

    def feed(self, later: "Projection") -> None:
        """Leave the outputs in the order that spares `later` its gather. Nothing else may then read them."""
        if self.is_packed:
            self._order = later.take_order()

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        if self.is_packed:
            return _project(self._backend, x, residual, *self._arguments())
        backend = "torch" if self._backend in ("torch", "wmma") else "auto"
        x = rowwise.rowwise(backend, x, None, None, *self.norm) if self.norm else x
        out = _side_by_side(*(layer(x) for layer in self.layers))
        return rowwise.rowwise(backend, out, self.gate, residual, None, 0.0, 0.0)

    def plans(self, choice: Choice, dtype: torch.dtype, adds: bool = False) -> list[Plan]:
        """For any M, of calls with a residual or of those without."""
        k, n = self.layers[0].in_features, sum(layer.out_features for layer in self.layers)
        held = [each.to("meta") if isinstance(each, torch.Tensor) else each for each in self._arguments()]

        def plan(choice: Choice, m: int) -> Plan:
            x = buffer(m, k, dtype=dtype)
            residual = buffer(m, n // (2 if self.gate else 1), dtype=dtype) if adds else None
            if self.is_packed:
                return _project.plan(choice, x, residual, *held)
            before = rowwise.plan(choice, x, Source(self.norm and self.norm._replace(weight=held[1])))
            return before + rowwise.plan(choice, x.new_empty(m, n), Source(), self.gate, residual)

        return every_plan(plan, choice)

    def _arguments(self) -> tuple:
        weight, eps, offset = self.norm or (None, 0.0, 0.0)
        operands = [layer._packed.operands.values() for layer in self.layers * self.is_packed]
        parts = tuple((layer._key, len(each)) for layer, each in zip(self.layers, operands, strict=False))
        described = _Described(parts, self.gate, (eps, offset))
        tensors = (self._input_places, *(self._order or [None] * 2), *(self._joined or [None] * 3))
        return (described, weight, *tensors, *(each for held in operands for each in held))


class Projected(torch.nn.ModuleList):
    """A `Projection` that owns its layers. It holds no copy, so their tensors may be overwritten."""

    backend = "auto"

    def __init__(self, layers: Sequence[Any], gate: Gate | None = None) -> None:
        super().__init__(layers)
        self.projection = Projection(layers, gate=gate, joins=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.projection(x)


def _share_storage(layers: Sequence[Any]) -> _Joined | None:
    """If the layers can be one matrix, make their weights views of it. Unless they already are, they move."""
    matrices = _matrices(layers)
    if not matrices:
        return None
    first, widths = matrices[0], [matrix.n for matrix in matrices]
    if len(layers) == 1:
        return _Joined(first.weights, None, None)
    with torch.inference_mode(False):
        weights = _adjoining([matrix.weights for matrix in matrices])
        if weights is None:
            weights = torch.cat([matrix.weights for matrix in matrices])
            for layer, view in zip(layers, weights.split([len(m.weights) for m in matrices]), strict=True):
                layer._weights = view
        biases = [None if matrix.bias is None else matrix.bias.float() for matrix in matrices]
        scales = torch.cat(list(map(_feature_scales, matrices))) if first.scales else None
        joined = _Joined(weights, joined_biases(biases, widths), scales)
    layers[0]._settle()
    return joined


def _matrices(layers: Sequence[Any]) -> list[Matrix]:
    """Empty unless all are packed alike, with no padding."""
    if not all(isinstance(layer, PackedLinear) for layer in layers):
        return []
    found = [_matrix(_ANY_GPU, layer._packed, torch.bfloat16, 1) for layer in layers]
    matrices = [matrix for matrix in found if matrix]
    kinds = {
        (m.encoding, m.k, m.quantiser, m.weights.shape[1:], m.weights.device, not m.scales) for m in matrices
    }
    if len(matrices) < len(layers) or len(kinds) > 1 or any(matrix.table is not None for matrix in matrices):
        return []
    maps = [matrix.x_map for matrix in matrices]
    is_alike = all(a is b or (not (a is None or b is None) and a.equal(b)) for a, b in pairwise(maps))
    return matrices if is_alike else []


def _matrix(choice: Choice, weights: PackedWeights, dtype: torch.dtype, m: int) -> Matrix | None:
    matrix = weights.format.matrix(choice, dtype, weights.tensors, m)
    return matrix if matrix and (matrix.n, matrix.k) == (weights.format.n, weights.format.k) else None


def _adjoining(parts: list[torch.Tensor]) -> torch.Tensor | None:
    """The tensor that they are the views of, in order."""
    whole = parts[0]._base
    if (
        whole is None
        or any(part._base is not whole for part in parts)
        or whole.shape[1:] != parts[0].shape[1:]
    ):
        return None
    starts = list(accumulate((part.numel() for part in parts), initial=0))
    return whole if [*(part.storage_offset() for part in parts), whole.numel()] == starts else None


def _feature_scales(matrix: Matrix) -> torch.Tensor:
    assert matrix.scales is not None
    return feature_scales(matrix.scales.features, matrix.n, matrix.scales.width, matrix.scales.edges)


def _side_by_side(*outputs: torch.Tensor) -> torch.Tensor:
    return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]


@operation(hint=lambda x, residual, described, *_: (x.numel(), described))
def _project(
    choice: Choice,
    x: Buffer,
    residual: Buffer | None,
    described: _Described,
    gains: Buffer | None,
    input_places: Buffer | None,
    x_map: Buffer | None,
    places: Any,
    weights: Any,
    bias: Buffer | None,
    scales: Any,
    *operands: Buffer,
) -> Plan:
    starts = accumulate((count for _, count in described.parts), initial=0)
    parts = [
        from_key(key, operands[at : at + count])
        for (key, count), at in zip(described.parts, starts, strict=False)
    ]
    norm, gate = None if gains is None else Norm(gains, *described.norm), described.gate
    n, m = sum(part.format.n for part in parts), x.shape[:-1].numel()
    matrix = _matrix(choice, parts[0], x.dtype, m) if weights is not None else None
    if matrix and not (gate and n % (2 * UNIT_ROWS)):
        if len(parts) > 1:
            matrix = matrix._replace(
                n=n, weights=weights, bias=bias, scales=matrix.scales and Scales(None, scales, 1)
            )
        source = Source(norm, matrix.x_map if input_places is None else None, matrix.quantiser)
        out, order = (
            x.new_empty((*x.shape[:-1], n // (2 if gate else 1))),
            None if x_map is None else Order(x_map, places),
        )
        fused = matrix.operands(x, out, source=source, gate=gate, residual=residual, order=order)
        return product(choice, matrix.encoding, fused, matrix.sample)

    kind, *others = {type(part.format) for part in parts}
    if m and not others and (shared := kind.projection(choice, x, parts, norm, gate, residual)):
        return shared + rowwise.plan(choice, shared.result, Source(x_map=x_map))
    plan = rowwise.plan(choice, x, Source(norm, input_places))
    plans = [part.format.plan(choice, plan.result, x.dtype, part.tensors) for part in parts]
    plan = sum(plans, plan) + call(
        _side_by_side, tuple(each.result for each in plans), x.new_empty((*x.shape[:-1], n))
    )
    plan += rowwise.plan(choice, plan.result, Source(), gate, residual)
    return plan + rowwise.plan(choice, plan.result, Source(x_map=x_map))
