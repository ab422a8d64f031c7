"""How a broken rule is reported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any


class DescriptorError(ValueError):
    """A combination that the hardware forbids.

    `rule` names what was broken, and `nearest` holds the closest legal values, if there are any.
    """

    def __init__(self, rule: str, problem: str, nearest: Iterable[Any] = ()) -> None:
        self.rule = rule
        self.problem = problem
        self.nearest = tuple(nearest)
        super().__init__(rule, problem, self.nearest)

    def __str__(self) -> str:
        advice = f"; nearest legal: {one_of(self.nearest)}" if self.nearest else ""
        return f"rule '{self.rule}': {self.problem}{advice}"


class DescriptorWarning(UserWarning):
    """The FlashAttention interface packed a combination that the hardware forbids."""


Faults = Iterator[DescriptorError]


def raise_first(faults: Iterable[DescriptorError]) -> None:
    for fault in faults:
        raise fault


def one_of(values: Iterable[Any]) -> str:
    """Spell a choice as "a, b or c"."""
    *rest, last = map(str, values)
    return f"{', '.join(rest)} or {last}" if rest else last


def neighbours(value: int, legal: Sequence[int]) -> list[int]:
    """The members of the ascending sequence `legal` just below and just above `value`."""
    below = [v for v in legal if v < value]
    above = [v for v in legal if v > value]
    return below[-1:] + above[:1]


def check_member(rule: str, name: str, value: Any, legal: Sequence[Any], context: str) -> Faults:
    if value in legal:
        return
    if isinstance(value, int):
        problem = f"{name} is {value}, but {context} takes {one_of(legal)}"
        yield DescriptorError(rule, problem, neighbours(value, legal))
    else:
        yield DescriptorError(rule, f"{name} is {value}, which {context} does not take", legal)


def check_multiple(rule: str, name: str, value: int, step: int, low: int, high: int, why: str) -> Faults:
    """Require a multiple of `step` in `low..high`, where `low` is itself a multiple."""
    if value % step or not low <= value <= high:
        last = high // step * step
        around = (value // step * step, -(-value // step) * step)
        nearest = sorted({min(max(v, low), last) for v in around})
        problem = f"{name} is {value}, but must be a multiple of {step} in {low}..{last} ({why})"
        yield DescriptorError(rule, problem, nearest)
