"""Reading a word as PTX, C and debuggers print it."""

from __future__ import annotations

import re
from typing import NamedTuple

from .arguments import as_word

_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?P<prefix>0x|0b(?=[01]+(?:[ul]|$))|0n|)(?P<digits>[0-9a-f]+)"
    r"(?P<suffix>h|u?l{0,2}|l{1,2}u|[uis](?:32|64))"
)
_HALVES = re.compile(r"\{([^,]+),([^,]+)\}")
_SEPARATORS = re.compile(r"[\s_,'`]")


class Word(NamedTuple):
    value: int  # Signed if it was written so.
    wide: bool  # Whether its size or its spelling says 64 bits.

    def unsigned(self, bits: int) -> int:
        # A 64-bit register shows a 32-bit word sign-extended.
        sign_extended = bits == 32 and self.value >> 31 == (1 << 33) - 1
        return as_word(self.value - (1 << 64) if sign_extended else self.value, bits)


def parse_word(text: str) -> Word:
    """Plain digits are decimal. A 0x, a leading zero, a letter, a backtick or a final h makes them hex."""
    cleaned = text.lower().replace("\N{MINUS SIGN}", "-").strip("\ufeff \t\r\n;")
    if halves := _HALVES.fullmatch(cleaned):
        low, high = (parse_word(half).unsigned(32) for half in halves.groups())
        return Word(high << 32 | low, True)
    match = _NUMBER.fullmatch(_SEPARATORS.sub("", cleaned))
    if not match or (match["prefix"] == "0n" and not match["digits"].isdecimal()):
        raise ValueError(f"{text!r} is not a word; write it like 0x08210490, 136381584 or -2011102064")
    sign, prefix, digits, suffix = match.groups()
    looks_hex = digits[0] == "0" or not digits.isdecimal() or "`" in cleaned or suffix == "h"
    base = {"0x": 16, "0b": 2, "0n": 10}.get(prefix, 16 if looks_hex else 10)
    value = int(sign + digits, base)
    spelled_wide = (base == 16 and len(digits) > 8) or "ll" in suffix or "64" in suffix
    return Word(value, spelled_wide or not -(1 << 31) <= value < 1 << 32)
