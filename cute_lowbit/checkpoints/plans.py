"""Every plan that a checkpoint can need, however it is run, and having their kernels ready."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from cute_lowbit.checkpoints.checkpoint import Checkpoint
from cute_lowbit.checkpoints.methods.base import SHARED_INPUTS
from cute_lowbit.checkpoints.wrappers import Rotated, Rotation
from cute_lowbit.generation.blocks import gate_of
from cute_lowbit.generation.decoder import decoder_of
from cute_lowbit.generation.engine import engine_of
from cute_lowbit.layers.format import PackedWeights
from cute_lowbit.layers.fused import Projection
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.layers.sharding import join
from cute_lowbit.layers.warm_up import kinds_in, planners_in, warm_up
from cute_lowbit.runtime import workshop
from cute_lowbit.runtime.devices import Unavailable, check_target, device_for
from cute_lowbit.runtime.plan import Choice, Plan


class Digest:
    """A model on the meta device, which takes in layers as they are read and keeps a block of each kind."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._rotated = checkpoint, dict(checkpoint.rotated)
        self._model = copy.deepcopy(checkpoint.skeleton).to(checkpoint.config.dtype)
        names = [slot.name for slot in checkpoint.linear_slots] + [each.name for each in checkpoint.mixtures]
        self._lacking = Counter(map(_block_of, names))
        self._planners: dict[tuple, Any] = {}
        self.blocks: dict[tuple, Any] = {}

    def add(self, name: str, layer: Any) -> None:
        if name in self._rotated:
            layer = Rotated(Rotation(self._rotated[name], "auto"), layer)
        self._planners |= {
            kind: planner for _, planner, kind in planners_in(layer) if kind not in self._planners
        }
        self._model.set_submodule(name, layer)
        block = _block_of(name)
        self._lacking[block] -= 1
        if block and not self._lacking[block]:
            whole = self._model.get_submodule(block)
            self._model.set_submodule(block, torch.nn.Identity())
            if type(whole).__name__.endswith("DecoderLayer"):  # Not a tower's.
                self.blocks.setdefault((_traits_of(whole), *kinds_in(whole)), whole)

    def plans(self, choice: Choice, only_generates: bool = False) -> Iterator[Plan]:
        decoder = decoder_of(self._model, [*self.blocks.values()]) if self.blocks else None
        for planner in self._planners.values():
            if not (only_generates and decoder and isinstance(planner, PackedWeights)):
                yield from planner.plans(choice, self._checkpoint.config.dtype)
        if decoder:
            yield from decoder.plans(choice)


def _traits_of(block: Any) -> tuple:
    """What sets blocks apart, bar their packed layers."""
    attention = getattr(block, "self_attn", None)
    return (getattr(attention, "sliding_window", None), *(name for name, _ in block.named_parameters()))


def _block_of(name: str) -> str:
    """The name up to its first index, or nothing if it has none."""
    parts = name.split(".")
    return next((".".join(parts[: at + 1]) for at, part in enumerate(parts) if part.isdigit()), "")


def model_plans(checkpoint: Checkpoint, choices: list[Choice]) -> Iterator[Plan]:
    """All layers are read, since a layout depends on the values."""
    digest = Digest(checkpoint)
    for name, layer in checkpoint.packed_layers(torch.device("cpu"), "auto"):
        digest.add(name, layer)
    served = [planner for block in digest.blocks.values() for planner in _as_served(block)]
    for choice in choices:
        yield from digest.plans(choice)
        for planner in served:
            yield from planner.plans(choice, checkpoint.config.dtype)


def _as_served(block: Any) -> Iterator[Any]:
    """vLLM joins layers too, but has its own norms. Whether it keeps its gate depends on its settings."""
    mlp = getattr(block, "mlp", None)
    stored_fused, *halves = (getattr(mlp, f"{role}_proj", None) for role in ("gate_up", "gate", "up"))
    for group in _by_input(block.named_modules()):
        layers = [whole] if len(group) > 1 and (whole := join(group)) else group
        if len(group) > 1:
            yield layers[0]._packed if len(layers) == 1 else Projection(layers, joins=False)
        if group in ([stored_fused], halves) and (gate := gate_of(mlp)):
            yield Projection(layers, gate=gate, joins=False)


def choice_for(place: torch.device, backend: str) -> Choice | None:
    """The GPU that our kernels will run on, if any."""
    with suppress(Unavailable):
        if place.type == "cuda" and (device := device_for(torch.empty(0, device=place), backend)):
            check_target(device)
            return Choice(device, backend)
    return None


def compiling(digest: Digest, choice: Choice, only_generates: bool) -> AbstractContextManager[None]:
    """Other processes compile the kernels of what it has so far, while this one goes on reading."""
    assert choice.device is not None
    with suppress(Unavailable):
        recipes = [each for plan in digest.plans(choice, only_generates) for each in plan.recipes]
        return workshop.compiling(recipes, choice.device)
    return nullcontext()


def warm_up_model(model: Any, choice: Choice, only_generates: bool = False) -> None:
    """Fuse it, and load every kernel that it can come to. A third of them serve only its `forward`."""
    assert choice.device is not None
    decoder, steps = engine_of(model).decoder, []
    with suppress(Unavailable):
        steps = [(choice.device, plan) for plan in decoder.plans(choice)] if decoder else []
    modules = [module for module, _, _ in planners_in(model)]
    if only_generates and decoder:
        modules = [module for module in modules if not isinstance(module, PackedLinear)]
    warm_up(torch.nn.ModuleList(modules), model.dtype, steps)


def distinct_weights(checkpoint: Checkpoint, place: str = "cpu") -> list[PackedWeights]:
    """One of each kind, fused projections included. All are read, since a layout depends on the values."""
    groups = _by_input(checkpoint.packed_layers(torch.device(place), "auto"))
    layers = (join(group) if len(group) > 1 else group[0] for group in groups)
    return list({layer._packed.kind: layer._packed for layer in layers if layer}.values())


def _by_input(layers: Iterable[tuple[str, Any]]) -> Iterator[list[PackedLinear]]:
    """Each packed layer alone, and again with those that share its input."""
    siblings: dict[str, PackedLinear] = {}
    parent = None
    for name, layer in layers:
        if not isinstance(layer, PackedLinear):
            continue
        yield [layer]
        owner, _, leaf = name.rpartition(".")
        siblings, parent = {**(siblings if owner == parent else {}), leaf: layer}, owner
        for names in SHARED_INPUTS:
            if leaf in names and siblings.keys() >= set(names):
                yield [siblings[each] for each in names]
