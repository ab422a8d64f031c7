"""Bit fields. One table of them drives the packing, unpacking and explaining of a word."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .errors import DescriptorError, Faults

FLAG = (False, True)


class Field(NamedTuple):
    """`width` bits from bit `low`. The code indexes `values`; a hole (None) is an invalid code."""

    name: str
    low: int
    width: int
    values: Sequence[Any]
    about: str

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) << self.low

    def code(self, word: int) -> int:
        return (word & self.mask) >> self.low

    def value(self, word: int) -> Any:
        """What the field holds, or a placeholder that no rule accepts."""
        code = self.code(word)
        value = self.values[code] if code < len(self.values) else None
        return f"code {code}" if value is None else value


def counting(name: str, low: int, width: int, step: int, about: str) -> Field:
    """A field that holds a number divided by `step`."""
    return Field(name, low, width, range(0, step << width, step), about)


def pack(fields: Sequence[Field], values: Mapping[str, Any]) -> int:
    return sum(field.values.index(values[field.name]) << field.low for field in fields)


def unpack(fields: Sequence[Field], word: int) -> dict[str, Any]:
    return {field.name: field.value(word) for field in fields}


def check_reserved(fields: Sequence[Field], word: int) -> Faults:
    stray = word & ~sum(field.mask for field in fields)
    if stray:
        bits = ", ".join(str(bit) for bit in range(stray.bit_length()) if stray >> bit & 1)
        yield DescriptorError(
            "reserved", f"reserved bits must be 0, but these are set: {bits}", [hex(word ^ stray)]
        )
