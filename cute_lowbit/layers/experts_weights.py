"""Many experts' matrices in a few tensors, from which each can be had again as it was given."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from cute_lowbit.layers.format import PackedWeights, Stacked, Tensors
from cute_lowbit.ops.steps import Gate
from cute_lowbit.runtime.plan import Buffer, Choice, Plan
from cute_lowbit.runtime.program import ALIGNMENT

ROLES = ("gate", "up", "down")
GATED = "gated"
"""The stack of gate and up together, which take turns."""


@runtime_checkable
class Transforming(Protocol):
    """A format in which each matrix has work of its own around its product. Its `stack` has these too."""

    def product_matrix(self, choice: Choice, dtype: torch.dtype, tensors: Tensors) -> Any:
        """The `Matrix` of the bare product."""

    def grouped_plan(
        self,
        choice: Choice,
        x: Buffer,
        stacks: Sequence[PackedWeights],
        groups: Any,
        experts: Buffer,
        gate: Any,
    ) -> Plan:
        """A row for each of `experts` that names one: down's outputs, or the `gate` of gate's and up's."""


class _Entry(NamedTuple):
    """Where one of a matrix's tensors lies in its stack's `own` bytes."""

    start: int | None
    """None for weights that are rows of the whole."""
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape. Its tensors are the operands of the `whole`, and the matrices' `own` bytes."""

    members: tuple[tuple[Any, Mapping[str, Any]], ...]
    """Each one's format, and an `_Entry` or None for each of its tensors."""
    whole: Any
    """The format of all as one tall matrix, or None if no one kernel can read them."""

    def member(self, tensors: Tensors, index: int) -> PackedWeights:
        def view(entry: _Entry) -> torch.Tensor:
            start, shape, dtype = entry
            if start is None:
                return tensors["weights"].narrow(0, index * shape[0], shape[0])[:, : shape[1]].contiguous()
            size = torch.Size(shape).numel() * dtype.itemsize
            return tensors["own"].narrow(0, start, size).view(dtype).view(shape)

        described, entries = self.members[index]
        return PackedWeights(described, {name: entry and view(entry) for name, entry in entries.items()})


@dataclass(frozen=True)
class Mixture:
    """All of a layer of experts but its tensors, whose `names` are those of a stack and of its tensor."""

    count: int
    hidden: int
    width: int
    gate: Gate
    stacks: Mapping[str, Stack]
    names: tuple[str, ...]
    is_folded: bool
    """Whether the outputs of gate and up are stored in the order in which down reads them."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mixture":
        """It never changes, and has thousands of entries."""
        return self

    @cached_property
    def key(self) -> str:
        """Stands for all this, since an operator takes no objects."""
        key = hashlib.sha256(repr(self).encode()).hexdigest()[:32]
        _BY_KEY[key] = self
        return key

    @property
    def is_stacked(self) -> bool:
        return all(stack.whole for stack in self.stacks.values())

    @property
    def kind(self) -> tuple:
        """Layers of one kind have the same kernels."""
        wholes = [stack.whole for stack in self.stacks.values()]
        widths = {entries["weights"].shape for stack in self.stacks.values() for _, entries in stack.members}
        return (self.gate, self.names, *wholes, *sorted(widths)) if self.is_stacked else (self.key,)

    def tensors_of(self, stack: str, tensors: Sequence[Any]) -> dict[str, Any]:
        named = zip(self.names, tensors, strict=True)
        return {name.removeprefix(f"{stack}_"): each for name, each in named if name.startswith(f"{stack}_")}

    def matrices(self, tensors: Sequence[torch.Tensor], expert: int) -> list[PackedWeights]:
        """Gate, up and down. They may share memory with the stacks."""
        gated = [(GATED, 2 * expert), (GATED, 2 * expert + 1), ("down", expert)]
        places = gated if GATED in self.stacks else [(role, expert) for role in ROLES]
        *first, down = (self.stacks[name].member(self.tensors_of(name, tensors), i) for name, i in places)
        if self.is_folded and (order := down.tensors["x_map"]) is not None:
            back = order.argsort()
            first = [
                PackedWeights(each, {**held, "weights": each.reordered(held["weights"], back)})
                for each, held in first
            ]
        return [*first, down]


_BY_KEY: dict[str, Mixture] = {}


def mixture_of(key: str) -> Mixture:
    return _BY_KEY[key]


def pack(matrices: Sequence[Sequence[PackedWeights]], gate: Gate) -> tuple[Mixture, Tensors]:
    """From every expert's gate, every expert's up, and every expert's down. No memory is shared with them."""
    kind, (gates, ups, downs) = type(matrices[0][0].format), matrices
    joined = _joined(gates, ups)
    given = {"down": downs} if joined else dict(zip(ROLES, matrices, strict=True))
    stacked = {GATED: joined} if joined else {}
    stacked |= {name: kind.stack(parts) for name, parts in given.items()}
    is_folded = all(stacked.values()) and _fold(stacked)
    stacks: dict[str, Stack] = {}
    tensors: dict[str, torch.Tensor] = {}
    for name, each in stacked.items():
        members, own = _own_bytes(each.parts if each else given[name], with_weights=not each)
        stacks[name] = Stack(members, each and each.whole.format)
        held = {**(each.whole.operands if each else {}), "own": own}
        tensors |= {f"{name}_{part}": tensor for part, tensor in held.items()}
    first = gates[0].format
    return Mixture(len(gates), first.k, first.n, gate, stacks, tuple(tensors), is_folded), tensors


def _joined(gates: Sequence[PackedWeights], ups: Sequence[PackedWeights]) -> Stacked | None:
    """One product serves both if they meet the very same activations."""
    kind = type(gates[0].format)
    if issubclass(kind, Transforming):
        return None
    stacked = kind.stack([matrix for pair in zip(gates, ups, strict=True) for matrix in pair])
    if stacked is None or (x_map := stacked.whole.tensors.get("x_map")) is None:
        return stacked
    if not x_map[::2].equal(x_map[1::2]):
        return None
    return _with_map(stacked, x_map[::2].clone())


def _with_map(stacked: Stacked, x_map: torch.Tensor | None) -> Stacked:
    whole = stacked.whole
    return stacked._replace(whole=whole._replace(tensors={**whole.tensors, "x_map": x_map}))


def _fold(stacked: dict[str, Any]) -> bool:
    """Down's order of inputs costs nothing if gate and up give their outputs in it. Says if they now do."""
    down = stacked["down"]
    orders = down.whole.tensors.get("x_map")
    if orders is None or orders.shape[1] != down.whole.format.k:  # With padding, it is no permutation.
        return False
    for (_, whole), parts in (each for name, each in stacked.items() if name != "down"):
        for index, (described, held) in enumerate(parts):
            order, own = orders[index * len(orders) // len(parts)], held["weights"]
            rows = whole["weights"].unflatten(0, (len(parts), -1))[index]
            rows[:, : own.shape[1]] = described.reordered(own, order)
            if whole["bias"] is not None:
                bias = whole["bias"].view(len(parts), -1)[index]
                bias[: len(order)] = bias[order]
    stacked["down"] = _with_map(down, None)
    return True


def _own_bytes(parts: Sequence[PackedWeights], with_weights: bool) -> tuple[Any, torch.Tensor]:
    """One buffer is quick to move and to pass, where thousands of small ones are not."""
    gap = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=parts[0].tensors["weights"].device)
    pieces, size = [gap], ALIGNMENT

    def entries(tensors: Tensors) -> Iterator[tuple[str, _Entry | None]]:
        nonlocal size
        for name, held in tensors.items():
            is_kept = held is not None and (with_weights or name != "weights")
            yield (
                name,
                None if held is None else _Entry(size if is_kept else None, (*held.shape,), held.dtype),
            )
            if is_kept and held.numel():
                pieces.extend([held.flatten().view(torch.uint8), gap[: -held.nbytes % ALIGNMENT]])
                size += held.nbytes + len(pieces[-1])

    members = tuple((described, dict(entries(tensors))) for described, tensors in parts)
    return members, torch.cat(pieces)
