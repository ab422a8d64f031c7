"""Turning what a caller passed into plain values."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

from .errors import DescriptorError


def as_int(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except Exception as error:  # The DSL raises its own error for a run-time value.
        raise TypeError(f"{name} must be an integer known at compile time, got {value!r}") from error


def as_flag(name: str, value: Any) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    return value.lower()


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """The member of `choices` that `value` spells, in any letter case."""
    spelling = as_name(name, value)
    for choice in choices:
        if choice.lower() == spelling:
            return choice
    raise DescriptorError(name, f"{name} is {value!r}, which is unknown", choices)


def as_major(name: str, value: Any) -> str:
    """Return "K" or "MN". Enums go by member name, so the DSL's and FlashAttention's both serve."""
    return as_choice(name, getattr(value, "name", value), ("K", "MN"))


def as_word(value: Any, bits: int) -> int:
    """A word as an unsigned number. Compilers print one whose top bit is set as negative."""
    word = as_int("word", value)
    if not -(1 << (bits - 1)) <= word < 1 << bits:
        raise DescriptorError("width", f"word is {word:#x}, which does not fit in {bits} bits")
    return word % (1 << bits)


def as_index(name: str, value: Any, extent: int) -> int:
    index = as_int(name, value)
    if not 0 <= index < extent:
        raise DescriptorError(
            name, f"{name} is {index}, outside 0..{extent - 1}", [0 if index < 0 else extent - 1]
        )
    return index


def store(frozen: object, **values: Any) -> None:
    """Put normalised values into a frozen dataclass that is being constructed."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
