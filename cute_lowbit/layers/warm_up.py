"""Getting a model's kernels ready before it serves."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch

from cute_lowbit.layers.experts import Experts
from cute_lowbit.layers.fused import Projected
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.runtime import launch, workshop
from cute_lowbit.runtime.devices import Device, Unavailable, check_target, device_for
from cute_lowbit.runtime.plan import Choice, Plan


def warm_up(model: torch.nn.Module, dtype: torch.dtype, others: Iterable[tuple[Device, Plan]] = ()) -> None:
    """Compile and load every kernel that its layers can come to, at any M, and those of other plans.

    What can't be had is left to the call that needs it, which falls back or says why it can't.
    """
    recipes: dict[Device, list] = {}
    for device, plan in (*_plans(model, dtype), *others):
        recipes.setdefault(device, []).extend(plan.recipes)
    for device, wanted in recipes.items():
        workshop.compile_all(wanted, device)
        for recipe in dict.fromkeys(wanted):
            with suppress(Unavailable):
                launch.entry_point(recipe, device)


def planners_in(module: Any) -> Iterator[tuple[Any, Any, tuple]]:
    """Each module of ours that launches kernels, what has its `plans`, and a kind that those depend on."""
    if isinstance(module, PackedLinear):
        yield module, module._packed, module._packed.kind
    elif isinstance(module, Experts):
        yield module, module, module._mixture.kind
    elif isinstance(module, Projected):
        yield module, module.projection, (module.projection.gate, *_traits(module))
        if module.projection.is_packed:
            return
    elif type(module).__module__.startswith("cute_lowbit.") and hasattr(module, "plans"):
        yield module, module, _traits(module)
    for child in module.children():
        yield from planners_in(child)


def _traits(module: torch.nn.Module) -> tuple:
    return (type(module), *(each.shape for each in module.buffers()), *map(kinds_in, module.children()))


def kinds_in(model: torch.nn.Module) -> tuple:
    return tuple(kind for _, _, kind in planners_in(model))


def _plans(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[tuple[Device, Plan]]:
    planners: dict[tuple, Any] = {}
    for module, planner, kind in planners_in(model):
        with suppress(Unavailable):
            if device := device_for(next(module.buffers()), module.backend):
                planners[device, module.backend, kind] = planner
    for (device, backend, _), planner in planners.items():
        with suppress(Unavailable):
            check_target(device)
            yield from ((device, plan) for plan in planner.plans(Choice(device, backend), dtype))
