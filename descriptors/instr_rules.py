"""Which instruction descriptors the hardware accepts. Each rule yields the faults that it finds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .errors import DescriptorError, Faults, check_member, check_multiple
from .kinds import FP4_KINDS, KINDS, SHIFT_LIMITS

if TYPE_CHECKING:
    from .instr import InstrFields

_EIGHT_BIT = ("u8", "s8", "e4m3", "e5m2")
_SUB_BYTE = ("e2m3", "e3m2", "e2m1")


def faults(d: InstrFields) -> Faults:
    for rule in (_types, _qualifiers, _m, _n, _majors, _flags, _scales, _k96):
        yield from rule(d)


def _types(d: InstrFields) -> Faults:
    kind, context = KINDS[d.kind], f"kind {d.kind}"
    yield from check_member("operand_type", "a", d.a, kind.operands, context)
    yield from check_member("operand_type", "b", d.b, kind.operands, context)
    if d.kind == "f16" and "bf16" in (d.a, d.b):
        yield from check_member("accumulator_type", "acc", d.acc, ["f32"], "a bf16 product")
    else:
        yield from check_member("accumulator_type", "acc", d.acc, kind.accumulators, context)


def _qualifiers(d: InstrFields) -> Faults:
    groups, context = ([1], ".ws") if d.ws else ([1, 2], "tcgen05.mma")
    yield from check_member("cta_group", "cta_group", d.cta_group, groups, context)
    if d.ws and KINDS[d.kind].scales:
        yield DescriptorError("ws", f"ws is set, but block-scaled kind {d.kind} has no .ws form", [False])
    limits, context = (SHIFT_LIMITS, ".ws") if d.ws else ((0,), "an instruction without .ws")
    yield from check_member("max_shift", "max_shift", d.max_shift, limits, context)


def _form(d: InstrFields) -> str:
    return f"{'sparse ' * d.sparse}kind {d.kind} with {'.ws' if d.ws else f'cta_group={d.cta_group}'}"


def _m(d: InstrFields) -> Faults:
    scaled = bool(KINDS[d.kind].scales)
    if d.ws:
        legal = [32, 64, 128]
    elif d.cta_group == 2:
        legal = [256] if scaled and d.sparse else [128, 256]
    else:
        legal = [128] if scaled else [64, 128]
    for fault in check_member("M", "m", d.m, legal, _form(d)):
        hint = {256: " (256 needs cta_group=2)", 32: "" if scaled else " (32 needs ws=True)"}.get(d.m, "")
        yield DescriptorError("M", fault.problem + hint, fault.nearest)


def _n(d: InstrFields) -> Faults:
    pair = 2 if d.cta_group == 2 else 1
    if d.ws:
        yield from check_member("N", "n", d.n, [64, 128] if d.sparse else [64, 128, 256], _form(d))
    elif d.b in _EIGHT_BIT and d.b_major == "MN":
        yield from _n_multiple(d, 16 * pair, f"an 8-bit MN-major B with cta_group={d.cta_group}")
    elif d.kind == "i8" and pair == 1:
        yield from check_member("N", "n", d.n, [8, 16, 24, *range(32, 257, 16)], _form(d))
    elif d.kind == "i8":
        yield from _n_multiple(d, 32, _form(d))
    elif d.k96:
        yield from _n_multiple(d, 16, "K = 96")
    else:
        yield from _n_multiple(d, 8 * pair, _form(d))


def _n_multiple(d: InstrFields, step: int, why: str) -> Faults:
    return check_multiple("N", "n", d.n, step, step, 256, why)


def _majors(d: InstrFields) -> Faults:
    if d.kind in FP4_KINDS:
        yield from check_member("major", "a_major", d.a_major, ["K"], f"kind {d.kind}")
        yield from check_member("major", "b_major", d.b_major, ["K"], f"kind {d.kind}")
    elif d.a_in_tmem:
        yield from check_member("major", "a_major", d.a_major, ["K"], "an A in tensor memory")


def _flags(d: InstrFields) -> Faults:
    if d.kind == "i8" and (d.a_neg or d.b_neg):
        name = "a_neg" if d.a_neg else "b_neg"
        yield DescriptorError("negate", f"{name} is set, but kind i8 cannot negate an operand", [False])
    if d.saturate and d.kind != "i8":
        yield DescriptorError(
            "saturate", f"saturate is set for kind {d.kind}, but only i8 saturates", [False]
        )
    selectors = range(4) if d.kind in ("f16", "tf32") else [0]
    yield from check_member("sparse_id", "sparse_id", d.sparse_id, selectors, f"kind {d.kind}")


def _scales(d: InstrFields) -> Faults:
    scales, context = KINDS[d.kind].scales, f"kind {d.kind}"
    if not scales:
        for name in ("scale", "block", "a_scale_id", "b_scale_id"):
            if value := getattr(d, name):
                yield DescriptorError(
                    "scale", f"{name} is {value}, but {context} is not block-scaled", [type(value)()]
                )
        return
    given = (d.scale or "unset", d.block or "unset")
    yield from check_member("scale", "(scale, block)", given, scales, context)
    # An id is the first of an instruction's scale bytes in a 4-byte word, and keeps them aligned.
    scale_bytes = 1 if d.kind == "mxf8f6f4" else 4 if d.block == 16 and not d.k96 else 2
    ids = range(0, 4, scale_bytes)
    context += f" with block {d.block}"
    yield from check_member("sf_id", "a_scale_id", d.a_scale_id, ids, context)
    yield from check_member("sf_id", "b_scale_id", d.b_scale_id, ids, context)


def _k96(d: InstrFields) -> Faults:
    if d.k96 and (d.sparse or d.kind not in FP4_KINDS):
        problem = f"k96 is set for {_form(d)}, but K = 96 is only for dense mxf4 and mxf4nvf4"
        yield DescriptorError("k96", problem, [False])


def caveats(d: InstrFields) -> Iterator[str]:
    """Where a legal descriptor rests on a point on which NVIDIA's own sources differ."""
    if d.kind == "f16" and d.a != d.b:
        yield "the PTX ISA does not say whether f16 and bf16 may be mixed"
    if (d.a in _SUB_BYTE and d.a_major == "MN") or (d.b in _SUB_BYTE and d.b_major == "MN"):
        yield "the PTX ISA allows MN-major 6- and 4-bit operands in one table and omits them from another"
    if d.kind == "i8" and d.n == 24:
        yield "the PTX ISA allows N = 24 for i8, but CUTLASS C++ refuses it"
    if d.k96 and d.m != 256:
        yield "CUTLASS C++ has K = 96 with M = 128, but the PTX ISA lists only M = 256"
    cutlass_step = 32 if d.cta_group == 2 else 16 if d.m == 128 else 8
    if d.n % cutlass_step and (d.a_in_tmem or (d.sparse and d.kind == "f8f6f4")):
        yield f"the PTX ISA allows N = {d.n} here, but CUTLASS C++ may want a multiple of {cutlass_step}"
    if d.kind == "mxf8f6f4" and d.cta_group == 2 and d.m == 128:
        yield "the PTX ISA allows M = 128 for two-CTA mxf8f6f4, but CUTLASS C++ wants 256"
