"""Running plans. An operation decides once for each kind of call, and then only allocates and launches."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cute_lowbit import sim
from cute_lowbit.runtime import settings, stamps
from cute_lowbit.runtime.devices import Unavailable, check_backend, device_for
from cute_lowbit.runtime.operators import needs_dispatcher, nothing, register_planner
from cute_lowbit.runtime.plan import Call, Choice, Plan, call
from cute_lowbit.runtime.program import ALIGNMENT, MISS, Program, kind_of

_MOST_KINDS, _MOST_PER_HINT = 4096, 4


class Operation:
    """A planner, `plan(choice, *arguments)`, and the programs that its plans have become.

    Arguments are tensors or hashable values, and the first tensor tells the device. `check` takes them as
    they came, and raises if they are bad. Kernels get contiguous tensors that start on 16 bytes, bar those
    named as `unaligned`. If that takes a copy of one that the operation `writes`, it is copied back.

    With a count of the tensors that it `returns`, it is an operator too, and a tensor has to come first.
    `hint` is anything cheap that tells most kinds of call apart; their programs' guards do the rest.
    """

    def __init__(
        self,
        plan: Callable[..., Plan],
        check: Callable[..., None] = nothing,
        hint: Callable[..., Hashable] = lambda *given: tuple(map(kind_of, given)),
        writes: Sequence[str] = (),
        unaligned: Sequence[str] = (),
        returns: int | None = None,
    ) -> None:
        self.plan, self._check, self._hint = plan, check, hint
        self._programs: dict[tuple, Program] = {}
        self._recent: dict[Hashable, tuple[Callable[..., Any], ...]] = {}
        names = list(inspect.signature(plan).parameters)[1:]
        self._written, self._unaligned = ({*map(names.index, some)} for some in (writes, unaligned))
        self._operator = None if returns is None else register_planner(plan, self._run, returns, writes)
        self._list_start = len(names) - 1 if inspect.getfullargspec(plan).varargs else 0

    def __call__(self, backend: str, *given: Any) -> Any:
        """The plan's result, or a tuple of them."""
        if not is_dynamo_compiling():
            try:
                recent = self._recent[self._hint(*given)]
            except (KeyError, AttributeError, TypeError):  # It is new, or else bad, as the check will say.
                recent = ()
            for guarded in recent:
                if (result := guarded(backend, *given)) is not MISS:
                    return result
        if self._operator is None or not needs_dispatcher(*given):
            return self._run(backend, *given)
        self._check(*given)
        start = self._list_start
        return self._operator(check_backend(backend), *(*given[:start], [*given[start:]]) if start else given)

    def run_as(self, choice: Choice, *given: Any) -> Any:
        """With that very choice, and no fallback."""
        buffers = _as_buffers(given)
        program = Program(self.plan(choice, *buffers), choice, buffers, given, self._unaligned)
        return self._execute(program, given)

    def _run(self, backend: str, *given: Any) -> Any:
        check_backend(backend)
        self._check(*given)
        key = (backend, settings.switches, getattr(sim.active(), "gpu", None), *map(kind_of, given))
        known = self._programs.get(key)
        program, is_final = (known, True) if known else self._decide(backend, given)
        if is_final:
            if len(self._programs) >= _MOST_KINDS:
                self._programs, self._recent = {}, {}
            self._programs[key], hint = program, self._hint(*given)
            others = [each for each in self._recent.get(hint, ()) if each is not program.guarded]
            self._recent[hint] = (program.guarded, *others)[:_MOST_PER_HINT]
        return self._execute(program, given)

    def _decide(self, backend: str, given: Sequence[Any]) -> tuple[Program, bool]:
        """Also whether the decision holds for later calls."""
        choice = Choice(device_for(next(a for a in given if isinstance(a, Tensor)), backend), backend)
        buffers, plan = _as_buffers(given), None
        try:
            plan = self.plan(choice, *buffers)
            holds = plan.proviso.holds() if plan.proviso else True
            if plan.proviso and not holds:
                plan = self.plan(choice._replace(backend=plan.proviso.otherwise), *buffers)
            return Program(plan, choice, buffers, given, self._unaligned), holds is not None
        except Unavailable as reason:
            # `wmma` is for machines that lack the DSL's kernels, so it needs no warning to go without them.
            if backend != "auto" and not (backend == "wmma" and plan):
                raise
            plan = self.plan(choice._replace(without_dsl=True), *buffers)
            if backend == "auto":
                slower = max(step.backend for step in plan.steps if isinstance(step, Call))
                text = f"cute_lowbit is using its slower {slower!r} backend: {reason}"
                plan = call(partial(warnings.warn, text, RuntimeWarning, stacklevel=2), ()) + plan
            return Program(plan, choice, buffers, given, self._unaligned), True

    def _execute(self, program: Program, given: Sequence[Any]) -> Any:
        """Brings about all that the program's guard would insist on."""
        values = list(given)
        for slot, a in enumerate(given):
            alignment = 1 if slot in self._unaligned else ALIGNMENT
            if isinstance(a, Tensor) and (a.data_ptr() % alignment or not a.is_contiguous()):
                values[slot] = a.clone(memory_format=torch.contiguous_format)
        stamps.fence_if_written([(values[slot], purpose) for slot, purpose in program.static.items()])
        with torch.cuda.device(program.place.index if program.place.type == "cuda" else -1):
            result = program.run(*values)
        for slot in self._written:
            if values[slot] is not given[slot]:
                given[slot].copy_(values[slot])
        return result


def operation(**options: Any) -> Callable[[Callable[..., Plan]], Operation]:
    return partial(Operation, **options)


def _as_buffers(given: Sequence[Any]) -> list[Any]:
    return [torch.empty(a.shape, dtype=a.dtype, device="meta") if isinstance(a, Tensor) else a for a in given]
