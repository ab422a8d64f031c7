"""Words as tables of bit fields, with a verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from . import instr_rules
from .bitfields import Field, check_reserved
from .errors import DescriptorError
from .instr import InstrDescriptor, InstrFields, read_instr
from .kinds import KINDS, instr_fields
from .smem import SMEM_FIELDS, word_faults


class Reading(NamedTuple):
    """A word, taken as one kind of descriptor."""

    word: int
    bits: int
    title: str
    fields: Sequence[Field]
    faults: list[DescriptorError]
    summary: str = ""
    notes: tuple[str, ...] = ()

    @property
    def hex(self) -> str:
        return f"0x{self.word:0{self.bits // 4}x}"


def read_smem(word: int, arch: str) -> Reading:
    title = f"shared-memory descriptor of {'wgmma' if arch == 'sm90' else 'tcgen05.mma'} ({arch})"
    return Reading(word, 64, title, SMEM_FIELDS[arch], list(word_faults(arch, word)))


def read_instruction(
    word: int, kind: str, cta_group: int | None, ws: bool | None, block: int | None
) -> Reading:
    fields, values = instr_fields(kind), read_instr(word, kind, cta_group, ws, block)
    faults = [*check_reserved(fields, word), *instr_rules.faults(InstrFields(**values))]
    reading = Reading(word, 32, f"instruction descriptor of kind {kind}", fields, faults)
    if faults:
        return reading
    d = InstrDescriptor(**values)
    summary = f"{d.opcode}, {d.a} x {d.b} -> {d.acc}, M={d.m} N={d.n} K={d.k}"
    notes = (f"targets: {', '.join(d.targets)}", *(f"caveat: {caveat}" for caveat in d.caveats))
    return reading._replace(summary=summary, notes=notes)


def likeliest_kind(words: Sequence[int], cta_group: int | None, ws: bool | None, block: int | None) -> str:
    """The first kind under which the words break the fewest rules, wrong types counting most."""

    def implausibility(kind: str) -> int:
        faults = [f for word in words for f in read_instruction(word, kind, cta_group, ws, block).faults]
        return sum(2 if fault.rule.endswith("_type") else 1 for fault in faults)

    return min(KINDS, key=implausibility)


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _with_reserved(reading: Reading) -> list[Field]:
    """The reading's fields and the gaps between them, lowest first."""
    used, fields = sum(field.mask for field in reading.fields), list(reading.fields)
    for taken, run in groupby(range(reading.bits), key=lambda bit: used >> bit & 1):
        bits = list(run)
        if not taken:
            fields.append(Field("reserved", bits[0], len(bits), range(1 << len(bits)), "always 0"))
    return sorted(fields, key=lambda field: field.low)


def _span(field: Field) -> str:
    return str(field.low) if field.width == 1 else f"{field.low}-{field.low + field.width - 1}"


def _shown(field: Field, word: int) -> str:
    value = field.value(word)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value} bytes" if field.name in ("start", "lbo", "sbo") else str(value)


def _verdict(reading: Reading) -> Iterator[str]:
    if reading.faults:
        yield from (f"ILLEGAL, {fault}" for fault in reading.faults)
    else:
        yield f"legal: {reading.summary}" if reading.summary else "legal"


def explain(reading: Reading) -> Iterator[str]:
    word = reading.word
    rows = [
        (_span(f), f.name, f"{f.code(word):0{f.width}b}", _shown(f, word), f.about)
        for f in _with_reserved(reading)
    ]
    yield from (f"{reading.hex}: {reading.title}", "")
    yield from table([("bits", "field", "binary", "value", "meaning"), *rows])
    yield from ("", *_verdict(reading), *reading.notes)


def compare(first: Reading, second: Reading) -> Iterator[str]:
    yield from (f"{first.hex}: {first.title}", f"{second.hex}: {second.title}", "")
    if first.word == second.word:
        yield "the words are equal"
    else:
        yield from table([("bits", "field", "first", "second", ""), *_differences(first, second)])
    yield ""
    for name, reading in (("first: ", first), ("second:", second)):
        yield from (f"{name} {line}" for line in _verdict(reading))


def _differences(first: Reading, second: Reading) -> Iterator[tuple[str, ...]]:
    ours, theirs = (
        {(f.name, _span(f) if f.name == "reserved" else ""): f for f in _with_reserved(reading)}
        for reading in (first, second)
    )
    for key, field in {**theirs, **ours}.items():
        left = _shown(ours[key], first.word) if key in ours else "-"
        right = _shown(theirs[key], second.word) if key in theirs else "-"
        if left != right and {left, right} != {"0", "-"}:
            step = field.code(second.word) - field.code(first.word)
            yield _span(field), field.name, left, right, f"{step:+} on the word" if key[0] == "start" else ""
