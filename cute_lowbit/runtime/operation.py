"""Running plans. An operation decides once for each kind of call, and then only allocates and launches."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from cute_lowbit import sim
from cute_lowbit.runtime import arguments, launch, settings, stamps
from cute_lowbit.runtime.devices import SIMULATED, Unavailable, check_backend, device_for
from cute_lowbit.runtime.operators import needs_dispatcher, nothing, register_planner
from cute_lowbit.runtime.plan import Buffer, Call, Choice, Launch, Plan, call

Runner = Callable[[Sequence[Any]], Any]
_Step = Callable[[list, list], None]
"""Takes the values of a call, and the same with addresses in place of tensors."""

_MOST_KINDS = 4096
_ALIGNMENT = 16


class Operation:
    """A planner, `plan(choice, *arguments)`, and the plans that it has made.

    Arguments are tensors or hashable values, and the first tensor tells the device. `check` takes them as
    they came, and raises if they are bad. Kernels get contiguous tensors that start on 16 bytes, bar those
    named as `unaligned`. If that takes a copy of one that the operation `writes`, it is copied back.

    With a count of the tensors that it `returns`, it is an operator too, and a tensor has to come first.
    """

    def __init__(
        self,
        plan: Callable[..., Plan],
        check: Callable[..., None] = nothing,
        writes: Sequence[str] = (),
        unaligned: Sequence[str] = (),
        returns: int | None = None,
    ) -> None:
        self.plan, self._check, self._runners = plan, check, dict[tuple, Runner]()
        names = list(inspect.signature(plan).parameters)[1:]
        self._written, self._unaligned = ({*map(names.index, some)} for some in (writes, unaligned))
        self._operator = None if returns is None else register_planner(plan, self._run, returns, writes)
        self._list_start = len(names) - 1 if inspect.getfullargspec(plan).varargs else 0

    def __call__(self, backend: str, *given: Any) -> Any:
        """The plan's result, or a tuple of them."""
        if self._operator is None or not needs_dispatcher(*given):
            return self._run(backend, *given)
        self._check(*given)
        start = self._list_start
        return self._operator(
            check_backend(backend), *(*given[:start], list(given[start:])) if start else given
        )

    def _run(self, backend: str, *given: Any) -> Any:
        kinds = [(a.shape, a.dtype, a.device) if isinstance(a, Tensor) else a for a in given]
        simulation = sim.active()
        key = (backend, settings.switches, simulation and (simulation.target, simulation.sm_count), *kinds)
        try:
            runner = self._runners[key]
        except (KeyError, TypeError):  # What can't be hashed is bad input, which the check names.
            runner, is_final = self._decide(backend, given)
            if len(self._runners) >= _MOST_KINDS:
                self._runners.clear()
            if is_final:
                self._runners[key] = runner
        return runner(given)

    def run_as(self, choice: Choice, *given: Any) -> Any:
        """With that very choice, and no fallback."""
        buffers = _as_buffers(given)
        return self._bind(self.plan(choice, *buffers), choice, buffers, given)(given)

    def _decide(self, backend: str, given: Sequence[Any]) -> tuple[Runner, bool]:
        check_backend(backend)
        self._check(*given)
        first = next(each for each in given if isinstance(each, Tensor))
        choice, buffers, plan, holds = (
            Choice(device_for(first, backend), backend),
            _as_buffers(given),
            None,
            True,
        )
        try:
            plan = self.plan(choice, *buffers)
            if plan.proviso and not (holds := plan.proviso.holds()):  # type: ignore[assignment]
                plan = self.plan(choice._replace(backend=plan.proviso.otherwise), *buffers)
            return self._bind(plan, choice, buffers, given), holds is not None
        except Unavailable as reason:
            # `wmma` is for machines that lack the DSL's kernels, so it needs no warning to go without them.
            if backend != "auto" and not (backend == "wmma" and plan):
                raise
            plan = self.plan(choice._replace(without_dsl=True), *buffers)
            if backend == "auto":
                slower = max(step.backend for step in plan.steps if isinstance(step, Call))
                text = f"cute_lowbit is using its slower {slower!r} backend: {reason}"
                plan = call(warnings.warn, (text, RuntimeWarning)) + plan
            return self._bind(plan, choice, buffers, given), True

    def _bind(self, plan: Plan, choice: Choice, buffers: list[Any], given: Sequence[Any]) -> Runner:
        place = next(each for each in given if isinstance(each, Tensor)).device
        program = _Program(plan, choice, buffers, place)
        steps, address, static, written = program.steps, program.address, program.static, self._written
        blanks = program.values[len(buffers) :]
        inputs = [
            (slot, 0 if slot in self._unaligned else _ALIGNMENT - 1)
            for slot, each in enumerate(buffers)
            if isinstance(each, Tensor)
        ]
        results = itemgetter(*program.results) if program.results else lambda values: None
        elsewhere = place.type == "cuda" and torch.cuda.device_count() > 1

        def run(given: Sequence[Any]) -> Any:
            if elsewhere and torch.cuda.current_device() != place.index:
                with torch.cuda.device(place):
                    return run(given)
            values = [*given, *blanks]
            words = values.copy()
            for slot, mask in inputs:
                tensor = values[slot]
                if tensor.data_ptr() & mask or not tensor.is_contiguous():
                    tensor = values[slot] = tensor.clone(memory_format=torch.contiguous_format)
                words[slot] = address(tensor)
            for slot in static:
                if stamps.is_fresh(values[slot], stamps.FENCED):
                    stamps.fence([values[each] for each in static])
            for step in steps:
                step(values, words)
            for slot in written:
                if values[slot] is not given[slot]:
                    given[slot].copy_(values[slot])
            return results(values)

        return run


def operation(**options: Any) -> Callable[[Callable[..., Plan]], Operation]:
    return partial(Operation, **options)


def _as_buffers(given: Sequence[Any]) -> list[Any]:
    return [torch.empty(a.shape, dtype=a.dtype, device="meta") if isinstance(a, Tensor) else a for a in given]


class _Program:
    """A plan's steps as closures over numbered slots. The arguments of a call come first."""

    def __init__(self, plan: Plan, choice: Choice, buffers: list[Any], place: torch.device) -> None:
        self.device, self.place, self.values = choice.device, place, list(buffers)
        self._slots = {id(each): slot for slot, each in enumerate(buffers) if isinstance(each, Tensor)}
        # The simulator takes the tensors themselves, to know which memory a kernel may touch.
        is_simulated = choice.device is not None and choice.device.ordinal == SIMULATED
        self.address: Callable[[Tensor], Any] = (lambda t: t) if is_simulated else Tensor.data_ptr
        self.steps: list[_Step] = []
        self.static: list[int] = []
        for step in plan.steps:
            self.steps.append(self._launch(step) if isinstance(step, Launch) else self._call(step))
        self.results = [self._slot(each) for each in plan.results]

    def _new_slot(self, value: Any) -> int:
        self.values.append(value)
        if isinstance(value, Tensor):
            self._slots[id(value)] = len(self.values) - 1
        return len(self.values) - 1

    def _slot(self, value: Any) -> int:
        if not isinstance(value, Tensor):
            return self._new_slot(value)
        if id(value) not in self._slots:
            self.steps.append(self._allocation(value, self._new_slot(value)))
        return self._slots[id(value)]

    def _allocation(self, like: Buffer, slot: int) -> _Step:
        empty, address = launch.allocator(like, self.place), self.address

        def allocate(values: list, words: list) -> None:
            tensor = values[slot] = empty()
            words[slot] = address(tensor)

        return allocate

    def _launch(self, step: Launch) -> _Step:
        assert self.device is not None, "only a plan for a device has kernels"
        entry, stream = launch.entry_point(step.recipe, self.device)
        flat = (int(a or 0) if isinstance(a, bool | None) else a for a in arguments.flatten(step.arguments))
        pick = itemgetter(*map(self._slot, flat))
        self.static += [self._slot(each) for each in step.static if each is not None]
        return lambda values, words: entry(*pick(words), stream())

    def _call(self, step: Call) -> _Step:
        function, address = step.function, self.address
        sources, targets = [*map(self._slot, step.arguments)], [*map(self._new_slot, step.results)]

        def work(values: list, words: list) -> None:
            returned = function(*(values[slot] for slot in sources))
            for slot, tensor in zip(targets, returned if len(targets) > 1 else [returned], strict=False):
                values[slot], words[slot] = tensor, address(tensor)

        return work
