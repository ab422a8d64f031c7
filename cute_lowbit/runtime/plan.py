"""A plan is an operation, decided: what to allocate, and what to launch with which numbers.

Planners see only shapes and dtypes, since their tensors are on the meta device. So a plan holds for any
values, and can be made for a GPU that is not there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.recipe import Recipe

Buffer: TypeAlias = torch.Tensor
"""A meta tensor. It stands for an argument or for what a call returns, or else is allocated on first use."""

# Every choice that depends on M holds for at least a doubling.
_TOKEN_COUNTS = [2**power for power in range(25)]


class Choice(NamedTuple):
    """What a plan is for."""

    device: Device | None
    """None where no kernel runs: on a CPU, or under the backend "torch"."""
    backend: str = "auto"
    tile: Any = None
    """For the product, in place of the selector's."""
    cut: Any = None
    """Of that tile's K, likewise."""
    without_dsl: bool = False
    """The kernels could not be had, and something slower has to do."""
    token_counts: tuple[int, ...] = ()
    """If these are the only M to come, `every_plan` leaves out the others."""

    @property
    def for_kernels(self) -> Device | None:
        return None if self.without_dsl else self.device


class Launch(NamedTuple):
    recipe: Recipe
    arguments: tuple
    """The NamedTuple that the kernel takes."""
    static: tuple[Buffer | None, ...] = ()
    """What it reads while the kernel before it may still be running."""


class Call(NamedTuple):
    """Work that PyTorch does. The function gets tensors in place of buffers, and returns the `results`."""

    function: Callable[..., Any]
    arguments: tuple
    results: tuple[Buffer, ...]
    backend: str = "torch"


class Proviso(NamedTuple):
    """Asked before a plan first runs. None means that it can't be answered yet."""

    holds: Callable[[], bool | None]
    otherwise: str
    """The backend to plan with unless it holds."""


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[Launch | Call, ...] = ()
    results: tuple[Buffer, ...] = ()
    menu: tuple[Any, ...] = ()
    """The tiles that its product takes at one M or another."""
    proviso: Proviso | None = None

    def __add__(self, later: "Plan") -> "Plan":
        first, second = self.proviso, later.proviso
        proviso = first or second
        if first and second:
            proviso = first._replace(holds=lambda: first.holds() and second.holds())
        return Plan(self.steps + later.steps, later.results, self.menu + later.menu, proviso)

    @property
    def result(self) -> Buffer:
        return self.results[0]

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        return tuple(step.recipe for step in self.steps if isinstance(step, Launch))


def buffer(*shape: int, dtype: torch.dtype) -> Buffer:
    return torch.empty(shape, dtype=dtype, device="meta")


def launch(recipe: Recipe, arguments: tuple, *results: Buffer, static: tuple = ()) -> Plan:
    return Plan((Launch(recipe, arguments, static),), results)


def call(function: Callable[..., Any], arguments: tuple, *results: Buffer, backend: str = "torch") -> Plan:
    """What the function returns has to be contiguous."""
    return Plan((Call(function, arguments, results, backend),), results)


def resized(x: Buffer, width: int) -> Plan:
    """Cut short or padded with zeros, along the last dimension."""
    if width == x.shape[-1]:
        return Plan(results=(x,))
    return call(_resize, (x, width), x.new_empty((*x.shape[:-1], width)))


def _resize(x: torch.Tensor, width: int) -> torch.Tensor:
    return torch.nn.functional.pad(x, (0, width - x.shape[-1])).contiguous()


def every_plan(planner: Callable[[Choice, int], Plan], choice: Choice) -> list[Plan]:
    """One plan for each set of kernels that `planner(choice, m)` can come to, at any M."""
    plans = [planner(choice, m) for m in choice.token_counts or _TOKEN_COUNTS]
    tiles = dict.fromkeys(tile for plan in plans for tile in plan.menu if not choice.token_counts)
    plans += [planner(choice._replace(tile=tile), tile.tokens) for tile in tiles]
    # A pass that large tiles take in has another kernel for many tokens than for few.
    plans += [planner(choice._replace(tile=tile), _TOKEN_COUNTS[-1]) for tile in [*tiles][:1]]
    for backend in {plan.proviso.otherwise for plan in plans if plan.proviso}:
        plans += every_plan(planner, choice._replace(backend=backend))
    return list({plan.recipes: plan for plan in plans}.values())
