"""Layers of experts: what transformers' modules compute, and where a checkpoint keeps each matrix.

A module holds all its experts in two 3-D parameters. A file has a linear layer for each matrix, or else
stacks them likewise.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.integrations.moe import _default_apply_gate

from cute_lowbit.checkpoints.methods.base import Slot
from cute_lowbit.checkpoints.names import Names
from cute_lowbit.checkpoints.tensors import Tensors
from cute_lowbit.generation import blocks
from cute_lowbit.layers.experts import Experts
from cute_lowbit.ops.steps import Gate

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_NAMINGS = (PROJECTIONS, ("w1", "w3", "w2"))
_STACKS = ("gate_up_proj", "down_proj")
_OF_AN_EXPERT = re.compile(rf"(.+)\.\d+\.({'|'.join(sum(_NAMINGS, ()))})\.[\w.]+")
_OF_A_STACK = re.compile(r"(.+)\.gate_up_proj\w*")


@dataclass
class ExpertSlots:
    """A layer of experts of the architecture."""

    name: str
    stored_name: str
    gate: Gate
    experts: list[list[Slot]]
    """Gate, up and down of each that this process holds."""
    stacks: list[str] = field(default_factory=list)
    """The stored tensors that those are slices of, if they are."""

    @property
    def slots(self) -> list[Slot]:
        return [slot for slots in self.experts for slot in slots]


def all_in(skeleton: Any) -> dict[str, Any]:
    """Every module of experts, whether or not we know what it computes."""
    return {
        name: module
        for name, module in skeleton.named_modules()
        if name.endswith("experts") and any(each.dim() == 3 for each in module.parameters())
    }


def routers(skeleton: Any) -> set[str]:
    """The matrices beside the experts, which choose among them or weigh a shared one."""
    parents = {name.rpartition(".")[0] for name in all_in(skeleton)}
    return {
        f"{parent}.{leaf}"
        for parent in parents
        for leaf, child in skeleton.get_submodule(parent).named_children()
        if getattr(getattr(child, "weight", None), "ndim", 0) == 2
    }


def gate_of(module: Any) -> Gate | None:
    """None unless `Experts` computes just what the module does."""
    tensors = {name.removesuffix("_bias") for name in module.state_dict()}
    if (
        tensors != set(_STACKS)
        or not hasattr(module, "has_gate")
        or getattr(module, "has_post_expert_norm", False)
    ):
        return None
    if type(module).__name__ == "GptOssExperts":
        return Gate("swiglu_oai", float(module.alpha), float(module.limit))
    is_plain = type(module)._apply_gate is _default_apply_gate and module.is_concatenated
    return blocks.gate_of(module) if is_plain else None


def find(
    skeleton: Any, names: Names, tensors: Tensors, suffixes: Mapping[str, str], new_slot: Callable[..., Slot]
) -> Iterator[ExpertSlots]:
    """Those that could be packed, whether or not they are. `suffixes` are a method's `stacked_parts`."""
    leaves: dict[str, str | None] = {}
    for stored in tensors.names():
        if found := _OF_AN_EXPERT.fullmatch(stored):
            leaves[found[1]] = found[2]
        elif found := _OF_A_STACK.fullmatch(stored):
            leaves.setdefault(found[1], None)
    owners: dict[str, str] = {}
    for stored, leaf in leaves.items():
        target, converted = names.in_model(f"{stored}.down_proj")
        name = target.rpartition(".")[0]
        if target not in names.expected or not (gate := gate_of(module := skeleton.get_submodule(name))):
            continue
        if (other := owners.setdefault(name, stored)) != stored:
            raise tensors.error(stored, f"and {other} are two names of one layer")
        source, stacks = tensors, []
        if leaf is None:
            stacks = [f"{stored}.{stack}{suffix}" for stack in _STACKS for suffix in suffixes]
            stacks = [each for each in stacks if each in tensors]
            # Only sizes tell the order of a converted stack's axes, and they may be equal.
            if not stacks or converted:
                continue
            source = tensors.sliced(dict(_slices(module, stored, tensors, suffixes)))
        naming = next((each for each in _NAMINGS if leaf in each), PROJECTIONS)
        count, hidden, width = _sizes(module)
        if count > len(source):
            raise tensors.error(stored, f"has fewer than the {count} experts that config.json describes")
        matrices = list(
            zip(PROJECTIONS, naming, [(width, hidden), (width, hidden), (hidden, width)], strict=True)
        )
        experts = [
            [
                new_slot(
                    f"{name}.{e}.{ours}", f"{stored}.{e}.{theirs}", *shape, module.has_bias, "expert", source
                )
                for ours, theirs, shape in matrices
            ]
            for e in range(count)
        ]
        yield ExpertSlots(name, stored, gate, experts, stacks)


def _sizes(module: Any) -> tuple[int, int, int]:
    """Experts, the hidden size and their width."""
    return (module.down_proj.mT if module.is_transposed else module.down_proj).shape


def _rows_of(module: Any) -> list[tuple[str, slice]]:
    """For gate, up and down: its stack, and its outputs there."""
    width = _sizes(module)[2]
    halves = (
        (slice(width), slice(width, None))
        if module.is_concatenated
        else (slice(0, None, 2), slice(1, None, 2))
    )
    return [(_STACKS[0], halves[0]), (_STACKS[0], halves[1]), (_STACKS[1], slice(None))]


def _slices(
    module: Any, stored: str, tensors: Tensors, suffixes: Mapping[str, str]
) -> Iterator[tuple[str, Any]]:
    """The names that a stack's matrices would have as linear layers, and how to cut each out."""
    count, hidden, width = _sizes(module)
    for projection, (stack, rows) in zip(PROJECTIONS, _rows_of(module), strict=True):
        for suffix, part in suffixes.items():
            if (name := f"{stored}.{stack}{suffix}") not in tensors:
                continue
            axis, outputs = (
                int(module.is_transposed and not suffix),
                hidden if stack == "down_proj" else 2 * width,
            )
            shape = tensors.shape(name)
            if shape[:1] != [count] or shape[1 + axis : 2 + axis] != [outputs]:
                raise tensors.error(name, f"has shape {shape}; wanted {count} experts of {outputs} outputs")
            for expert in range(count):
                yield f"{stored}.{expert}.{projection}.{part}", (name, expert, partial(_cut, axis, rows))


def _cut(axis: int, rows: slice, matrix: torch.Tensor) -> torch.Tensor:
    return matrix.movedim(axis, 0)[rows].contiguous()


def named_layers(name: str, experts: Experts) -> Iterator[tuple[str, Any]]:
    """Its linear layers, by the names of their slots."""
    for index in range(experts.num_experts):
        for projection, layer in zip(PROJECTIONS, experts._expert(index), strict=True):
            yield f"{name}.{index}.{projection}", layer


def dense_module(experts: Experts, empty: Any, dtype: torch.dtype) -> torch.nn.Module:
    """A copy of transformers' `empty` module, which holds those weights."""
    dense = (
        copy.deepcopy(empty, {id(empty.config): empty.config})
        .to(dtype)
        .to_empty(device=experts._tensors[0].device)
    )
    for index in range(experts.num_experts):
        for (stack, rows), layer in zip(_rows_of(dense), experts._expert(index), strict=True):
            weight = getattr(dense, stack)[index]
            (weight.T if dense.is_transposed else weight)[rows] = layer.dequantize()
            if dense.has_bias:
                getattr(dense, f"{stack}_bias")[index, rows] = layer._bias[: layer.out_features]
            elif layer._bias is not None:
                raise ValueError(f"these experts have biases, which {type(dense).__name__} can't hold")
    dense._is_hf_initialized = True
    return dense.train(experts.training)
