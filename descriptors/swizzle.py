"""The five swizzle modes of shared memory."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from .arguments import as_choice, as_int
from .errors import DescriptorError

UNIT = 16  # Bytes. Descriptors count addresses and strides in these.
ADDRESS_LIMIT = UNIT << 14  # Their fields have 14 bits.


class Mode(NamedTuple):
    """A swizzle, and its atom: `lines` lines of `width` contiguous bytes."""

    name: str
    triple: tuple[int, int, int]  # CuTe's Swizzle<B, M, S>, on byte addresses.
    width: int
    lines: int
    alignment: int

    def apply(self, address: int) -> int:
        bits, base, shift = self.triple
        return address ^ ((address >> (base + shift)) % (1 << bits)) << base


MODES = {
    mode.name: mode
    for mode in (
        Mode("none", (0, 4, 3), 16, 8, 16),
        Mode("32B", (1, 4, 3), 32, 8, 256),
        Mode("64B", (2, 4, 3), 64, 8, 512),
        Mode("128B", (3, 4, 3), 128, 8, 1024),
        Mode("128B_BASE32B", (2, 5, 2), 128, 4, 1024),
    )
}
BASE32B = "128B_BASE32B"
_BY_TRIPLE = {mode.triple: mode for mode in MODES.values()}
_PRINTED = re.compile(r"S<(\d+), ?(\d+), ?(-?\d+)>")


def as_mode(swizzle: Any) -> Mode:
    """The mode for a name such as "128B", a (B, M, S) triple, a `LayoutType` or a DSL swizzle."""
    spelling = getattr(swizzle, "name", swizzle)
    if isinstance(spelling, str) and not _PRINTED.search(spelling):
        return MODES[as_choice("swizzle", spelling.removeprefix("SWIZZLE_"), MODES)]
    triple = as_triple(swizzle)
    if triple not in _BY_TRIPLE:
        raise DescriptorError("swizzle", f"swizzle is {triple}, which tensor cores cannot read", _BY_TRIPLE)
    return _BY_TRIPLE[triple]


def as_triple(swizzle: Any) -> tuple[int, ...]:
    if hasattr(swizzle, "num_bits"):
        swizzle = (swizzle.num_bits, swizzle.num_base, swizzle.num_shift)
    elif printed := _PRINTED.search(str(swizzle)):  # A pointer's swizzle type offers only its text.
        swizzle = tuple(map(int, printed.groups()))
    if not isinstance(swizzle, tuple | list) or len(swizzle) != 3:
        raise TypeError(
            f"swizzle must be a name like '128B', a (B, M, S) tuple or the DSL's, got {swizzle!r}"
        )
    return tuple(as_int("swizzle", part) for part in swizzle)
