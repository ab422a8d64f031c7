"""A plan as straight-line Python, since a loop over its steps would take longer than a small kernel."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_lowbit import sim
from cute_lowbit.runtime import arguments, launch, settings
from cute_lowbit.runtime.operators import is_observed
from cute_lowbit.runtime.plan import Call, Choice, Launch, Plan

ALIGNMENT = 16
MISS = object()

_SOURCE = """
def run({parameters}):
    {addresses}
    {body}

def guarded(backend, *given):
    try:
        {parameters}, = given
        if not ({kinds}) or is_observed():
            return MISS
        {addresses}
        if not ({memory}):
            return MISS
    except (AttributeError, RuntimeError, ValueError):
        return MISS
    {body}
"""


def kind_of(argument: Any) -> Any:
    return (argument.shape, argument.dtype, argument.device) if isinstance(argument, Tensor) else argument


class Program:
    """`run(*arguments)` trusts them. `guarded(backend, *arguments)` gives MISS unless the plan is theirs.

    Argument i is `a{i}` in the source, and the address of a tensor `t` is `p_{t}`.
    """

    def __init__(self, plan: Plan, choice: Choice, buffers: list, given: Sequence, unaligned: set) -> None:
        self._device, self.place = choice.device, next(a.device for a in given if isinstance(a, Tensor))
        self._scope: dict[str, Any] = dict(MISS=MISS, is_observed=is_observed, settings=settings, sim=sim)
        self._names = {id(each): f"a{i}" for i, each in enumerate(buffers) if isinstance(each, Tensor)}
        # The simulator takes the tensors themselves, to know which memory a kernel may touch.
        self._address = "p_{0} = {0}" if self.place.type == "cpu" else "p_{0} = {0}.data_ptr()"
        addresses, self._body = "; ".join(map(self._address.format, self._names.values())), list[str]()
        static = {id(b) for step in plan.steps if isinstance(step, Launch) for b in step.static} - {id(None)}
        self.static = {i: f"_fenced as {kind_of(a)}" for i, a in enumerate(given) if id(buffers[i]) in static}
        """The purpose of each static argument's stamp. It names the kind, so it is all that a guard needs."""
        for step in plan.steps:
            self._body.append(self._launch(step) if isinstance(step, Launch) else self._call(step))
        self._body.append(f"return {', '.join(map(self._name, plan.results))}")
        source = _SOURCE.format(
            parameters=", ".join(f"a{i}" for i in range(len(given))),
            kinds=" and ".join(self._kind_guards(choice.backend, given)),
            addresses=addresses,
            memory=" and ".join(self._memory_guards(given, unaligned)) or True,
            body="; ".join(self._body),
        )
        exec(compile(source, "<cute_lowbit plan>", "exec"), self._scope)
        self.run, self.guarded = self._scope["run"], self._scope["guarded"]

    def _kind_guards(self, backend: str, given: Sequence[Any]) -> Iterator[str]:
        name = self._name
        yield f"backend == {backend!r} and settings.switches is {name(settings.switches)}"
        if self.place.type != "cuda":
            yield f"getattr(sim.active(), 'gpu', None) == {getattr(sim.active(), 'gpu', None)}"
        elif torch.cuda.device_count() > 1:
            yield f"{name(torch.cuda.current_device)}() == {self.place.index}"
        for i, a in enumerate(given):
            if not isinstance(a, Tensor):
                yield f"(a{i} is {name(a)} or type(a{i}) is {name(type(a))} and a{i} == {name(a)})"
            elif i not in self.static:
                yield f"type(a{i}) is {name(type(a))} and a{i}.shape == {tuple(a.shape)}"
                yield f"a{i}.dtype is {name(a.dtype)} and a{i}.device == {name(self.place)}"
                yield f"a{i}.is_contiguous() and not a{i}.requires_grad"

    def _memory_guards(self, given: Sequence[Any], unaligned: set[int]) -> Iterator[str]:
        for i, a in enumerate(given):
            address = f"p_a{i}" if self.place.type == "cuda" else f"a{i}.data_ptr()"
            if i in self.static:
                yield f"a{i}.__dict__.get({self.static[i]!r}) == ({address}, a{i}._version)"
            elif isinstance(a, Tensor) and i not in unaligned:
                yield f"not {address} % {ALIGNMENT}"

    def _name(self, value: Any) -> str:
        """Of a buffer, which is allocated here if it is new, or of a constant."""
        if not isinstance(value, Tensor):
            self._scope[name := f"c{len(self._scope)}"] = value
            return name
        if id(value) not in self._names:
            name = self._names[id(value)] = f"t{len(self._names)}"
            self._body += [f"{name} = {self._name(self._allocator(value))}()", self._address.format(name)]
        return self._names[id(value)]

    def _allocator(self, like: Tensor) -> Any:
        layout = (tuple(like.shape), like.stride())
        if self.place.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            # As Inductor's code does: it takes half the time.
            return partial(torch._C._dynamo.guards._empty_strided_cuda, *layout, like.dtype)  # type: ignore[attr-defined]
        return partial(torch.empty_strided, *layout, dtype=like.dtype, device=self.place)

    def _launch(self, step: Launch) -> str:
        assert self._device is not None, "only a plan for a device has kernels"
        entry, stream = map(self._name, launch.entry_point(step.recipe, self._device))
        flat = (int(a or 0) if isinstance(a, bool | None) else a for a in arguments.flatten(step.arguments))
        return f"{entry}({', '.join('p_' * isinstance(a, Tensor) + self._name(a) for a in flat)}, {stream}())"

    def _call(self, step: Call) -> str:
        text = f"{self._name(step.function)}({', '.join(map(self._name, step.arguments))})"
        names = [self._names.setdefault(id(each), f"t{len(self._names)}") for each in step.results]
        return "; ".join([f"{', '.join(names) or '_'} = {text}", *map(self._address.format, names)])
