"""The kinds of `tcgen05.mma`: their types, their words' fields and the targets that have them."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from .arguments import as_choice, as_name
from .bitfields import FLAG, Field, counting


class Kind(NamedTuple):
    codes: tuple[str | None, ...]  # Operand types, indexed by their code in the word.
    accumulators: tuple[str, ...]  # The default comes first.
    dense_k: int
    scales: tuple[tuple[str, int], ...] = ()  # (scale type, elements per scale)

    @property
    def operands(self) -> list[str]:
        return [name for name in self.codes if name]


_NARROW_FLOATS = ("e4m3", "e5m2", None, "e2m3", "e3m2", "e2m1")
KINDS = {
    "f16": Kind(("f16", "bf16"), ("f32", "f16"), 16),
    "tf32": Kind((None, None, "tf32"), ("f32",), 8),
    "i8": Kind(("u8", "s8"), ("s32",), 32),
    "f8f6f4": Kind(_NARROW_FLOATS, ("f32", "f16"), 32),
    "mxf8f6f4": Kind(_NARROW_FLOATS, ("f32",), 32, (("ue8m0", 32),)),
    "mxf4": Kind((None, "e2m1"), ("f32",), 64, (("ue8m0", 32),)),
    "mxf4nvf4": Kind((None, "e2m1"), ("f32",), 64, (("ue4m3", 16), ("ue8m0", 16), ("ue8m0", 32))),
}
FP4_KINDS = ("mxf4", "mxf4nvf4")
ACCUMULATORS = ("f16", "f32", "s32")
SHIFT_LIMITS = (0, 8, 16, 32)


@cache
def instr_fields(kind: str) -> tuple[Field, ...]:
    """The fields of a kind's instruction descriptor, lowest first."""
    fields = [
        Field("sparse", 2, 1, FLAG, "A is sparse"),
        Field("a", 7, 3, KINDS[kind].codes, "type of A"),
        Field("b", 10, 3, KINDS[kind].codes, "type of B"),
        Field("a_neg", 13, 1, FLAG, "negate A"),
        Field("b_neg", 14, 1, FLAG, "negate B"),
        Field("a_major", 15, 1, ("K", "MN"), "contiguous mode of A"),
        Field("b_major", 16, 1, ("K", "MN"), "contiguous mode of B"),
        counting("n", 17, 6, 8, "N / 8"),
        counting("m", 24, 5, 16, "M / 16"),
    ]
    if KINDS[kind].scales:
        fields += [
            counting("b_scale_id", 4, 2, 1, "byte of B's scale word"),
            Field("scale", 23, 1, ("ue4m3", "ue8m0"), "type of the scales"),
            counting("a_scale_id", 29, 2, 1, "byte of A's scale word"),
            Field("k96", 31, 1, FLAG, "K is 96"),
        ]
    else:
        fields += [
            counting("sparse_id", 0, 2, 1, "sparse metadata selector"),
            Field("saturate", 3, 1, FLAG, "clamp the integer sum"),
            Field("acc", 4, 2, ACCUMULATORS, "type of the accumulator"),
            Field("max_shift", 30, 2, SHIFT_LIMITS, "shift limit of .ws"),
        ]
    return tuple(sorted(fields, key=lambda field: field.low))


def targets_for(kind: str, *, sparse: bool = False) -> tuple[str, ...]:
    """The targets for which `tcgen05.mma` of this kind assembles."""
    kind = as_choice("kind", kind, KINDS)
    if kind == "i8":
        return ("sm_100a", "sm_110a")
    families = () if sparse and kind in FP4_KINDS else ("sm_100f", "sm_103f", "sm_107f", "sm_110f")
    return ("sm_100a", "sm_103a", "sm_107a", "sm_110a", *families)


def supports(target: str, kind: str, *, sparse: bool = False) -> bool:
    """Whether `tcgen05.mma` of this kind assembles for a target such as "sm_103a"."""
    return as_target(target) in targets_for(kind, sparse=sparse)


def as_target(value: str) -> str:
    match = re.fullmatch(r"sm_?(\d{2,3}[af]?)", as_name("target", value))
    if not match:
        raise ValueError(f"target is {value!r}, but must be spelled like 'sm_100a'")
    return f"sm_{match[1]}"
