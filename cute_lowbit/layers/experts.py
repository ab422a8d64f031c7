"""A mixture of experts, over packed layers of any format."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cute_lowbit.layers import experts_plan, experts_weights, sharding
from cute_lowbit.layers.experts_gradient import Mix
from cute_lowbit.layers.experts_weights import ROLES
from cute_lowbit.layers.format import PackedWeights
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.layers.module import PackedModule, autocast
from cute_lowbit.ops.steps import ACTIVATIONS, Gate
from cute_lowbit.runtime.devices import check_backend
from cute_lowbit.runtime.plan import Choice, Plan


class Experts(PackedModule):
    """`y[t] = sum(weights[t, s] * down[e](activation(gate[e](x[t]), up[e](x[t]))))`, where `e = ids[t, s]`.

    `gate`, `up` and `down` hold a packed layer for each expert, all of one class. Their weights are copied.
    `activation` is "silu", "relu2", "gelu_tanh", or gpt-oss's "swiglu_oai". The router is the caller's.
    """

    __module__ = "cute_lowbit"
    _DERIVED = ("_kind", "_mixture", "_key")
    _slots: int | None = None
    """The experts of a token, where a loader knows it. Fewer kernels are then compiled ahead."""

    def __init__(
        self,
        gate: Sequence[PackedLinear],
        up: Sequence[PackedLinear],
        down: Sequence[PackedLinear],
        *,
        activation: str | Gate = "silu",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        gating = activation if isinstance(activation, Gate) else Gate(activation)
        if gating.activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}; wanted one of {', '.join(ACTIVATIONS)}")
        self.backend = check_backend(backend)
        self._hold(_checked(gate, up, down), gating)

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """[..., H], and [..., k] twice -> [..., H]. An id that names no expert adds nothing."""
        if torch._C._is_any_autocast_enabled():
            x = autocast(x)
        learns = getattr(x, "requires_grad", False) or getattr(weights, "requires_grad", False)
        if learns and torch.is_grad_enabled():
            return Mix.apply(x, ids, weights, self.backend, self._key, *self._tensors)
        return self._added_to(None, x, ids, weights)

    def _added_to(
        self, residual: torch.Tensor | None, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """`residual + forward(...)` as a new tensor, rounded once. It has no backward pass."""
        return experts_plan.experts(self.backend, x, ids, weights, residual, self._key, *self._tensors)

    def plans(self, choice: Choice, dtype: torch.dtype) -> list[Plan]:
        """For any routing of any M."""
        return experts_plan.plans(choice, self._mixture, dtype, self._tensors, self._slots)

    def dequantize(self) -> tuple[torch.Tensor, ...]:
        """The dense weights: gate and up as [E, I, H], and down as [E, H, I]."""
        return tuple(torch.stack([layer.dequantize() for layer in layers]) for layers in self._layers())

    def shard(self, kind: str, rank: int, world_size: int, *, group: Any = None) -> Any:
        """That rank's share of the experts ("expert"), or of every expert's "width", as a new layer.

        It takes the whole layer's arguments, and the ranks' outputs add up to the whole layer's. Given a
        process group, it returns that sum.
        """
        if kind not in ("expert", "width"):
            raise ValueError(f"kind is {kind!r}; wanted 'expert' or 'width'")
        sharding.check_rank(rank, world_size, group)
        first = 0
        if kind == "expert":
            if world_size > self.num_experts:
                raise ValueError(
                    f"world_size is {world_size}; wanted at most {self.num_experts}, "
                    "so that each has an expert"
                )
            mine = sharding.share(self.num_experts, rank, world_size)
            first, layers = mine.start, self._layers(mine)
        elif torch.float32 in self._kind._FORMAT.ACTIVATIONS and world_size > 1:
            raise ValueError(
                "kind is 'width', and ternary experts quantise down's input by its largest value over the "
                "whole width; wanted 'expert'"
            )
        else:
            cuts = zip(self._layers(), ("column", "column", "row"), strict=True)
            layers = [[layer.shard(how, rank, world_size) for layer in each] for each, how in cuts]
        part = Experts(*layers, activation=self._mixture.gate, backend=self.backend)
        return sharding.ExpertsShard(part, first, group)

    def _expert(self, index: int) -> list[Any]:
        """Its gate, up and down layers, which may share memory with this one."""
        matrices = self._mixture.matrices(self._tensors, index)
        return [self._kind._holding(matrix, self.backend) for matrix in matrices]

    def _layers(self, experts: range | None = None) -> list[list[Any]]:
        """The constructor's arguments, likewise."""
        each = map(self._expert, experts or range(self.num_experts))
        return [list(layers) for layers in zip(*each, strict=True)]

    def _hold(self, layers: Sequence[Sequence[Any]], gate: Gate) -> None:
        matrices = [[layer._packed for layer in each] for each in layers]
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            mixture, tensors = experts_weights.pack(matrices, gate)
        self._kind, self._mixture, self._key = type(layers[0][0]), mixture, mixture.key
        self.num_experts, self.hidden_size = mixture.count, mixture.hidden
        self.intermediate_size = mixture.width
        self._keep(tensors)

    def _arguments(self) -> tuple:
        return self._layers(), tuple(self._mixture.gate)

    def _restore(self, arguments: tuple) -> None:
        layers, gate = arguments
        self._hold(layers, Gate(*gate))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, layer in _named(self._layers()):
            layer._save_to_state_dict(destination, f"{prefix}{name}.", keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Into copies of the layers, so that a bad tensor leaves every expert as it was."""
        layers = [[self._copy_of(layer._packed) for layer in each] for each in self._layers()]
        given: dict[str, dict[str, Any]] = {name: {} for name, _ in _named(layers)}
        for key in (key for key in state_dict if key.startswith(prefix)):
            if (name := key.removeprefix(prefix).rpartition(".")[0]) in given:
                given[name][key] = state_dict[key]
            else:
                unexpected_keys.append(key)
        errors, reports = len(error_msgs), (missing_keys, unexpected_keys, error_msgs)
        for name, layer in _named(layers):
            layer._load_from_state_dict(given[name], f"{prefix}{name}.", local_metadata, strict, *reports)
        if len(error_msgs) == errors and any(given.values()):
            self._hold(_checked(*layers), self._mixture.gate)

    def _copy_of(self, matrix: PackedWeights) -> Any:
        tensors = {name: None if held is None else held.clone() for name, held in matrix.tensors.items()}
        return self._kind._holding(matrix._replace(tensors=tensors))

    def extra_repr(self) -> str:
        names = ("num_experts", "hidden_size", "intermediate_size", "backend")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self._kind.__name__}, {settings}, activation={self._mixture.gate.activation!r}"


def _named(layers: Sequence[Sequence[Any]]) -> Iterator[tuple[str, Any]]:
    for role, each in zip(ROLES, layers, strict=True):
        yield from ((f"{role}.{index}", layer) for index, layer in enumerate(each))


def _checked(*given: Any) -> list[list[Any]]:
    for role, each in zip(ROLES, given, strict=True):
        if not isinstance(each, Sequence | torch.nn.ModuleList):
            raise TypeError(
                f"{role} is a {type(each).__name__}; wanted a sequence with a layer for each expert"
            )
    layers = [list(each) for each in given]
    if not layers[0] or len({len(each) for each in layers}) > 1:
        gates, ups, downs = map(len, layers)
        raise ValueError(
            f"gate, up and down have {gates}, {ups} and {downs} layers; wanted equal counts, at least one"
        )
    first = layers[0][0]
    for role, each in zip(ROLES, layers, strict=True):
        for index, layer in enumerate(each):
            _check_layer(f"{role}[{index}]", layer, first, is_down=role == "down")
    return layers


def _check_layer(name: str, layer: Any, first: Any, is_down: bool) -> None:
    if not isinstance(layer, PackedLinear):
        raise TypeError(f"{name} is a {type(layer).__name__}; wanted a packed layer, such as a GPTQLinear")
    if layer._FORMAT is not first._FORMAT:
        raise TypeError(f"{name} is a {type(layer).__name__}; wanted a {type(first).__name__}, like gate[0]")
    if any(True for _ in layer.children()):
        raise ValueError(f"{name} has a norm of its own, which experts can't apply; wanted norm=None")
    k, n = (first.out_features, first.in_features) if is_down else (first.in_features, first.out_features)
    if (layer.in_features, layer.out_features) != (k, n):
        raise ValueError(
            f"{name} maps {layer.in_features} inputs to {layer.out_features} outputs; "
            f"wanted {k} to {n}, to match gate[0]"
        )
    if (device := layer._weights.device) != first._weights.device:
        raise ValueError(f"{name} is on {device}; wanted {first._weights.device}, like gate[0]")
    if device.type == "meta":
        raise ValueError(
            f"{name} is on the meta device; wanted real values, since the layout depends on them"
        )
