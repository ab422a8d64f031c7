"""Parses PTX text into kernels. It gives no instruction a meaning."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import unsupported


class Address(NamedTuple):
    """`[base + offset]`, or `[base, {coordinates}]` for a tensor map."""

    base: str
    offset: int
    coordinates: list[str]


# A name or number, a `{vector}` or `a|b` pair, or an address.
Operand = str | list[str] | Address


class Variable(NamedTuple):
    name: str
    space: str
    size: int  # 0 for dynamic shared memory
    alignment: int
    contents: bytes


@dataclass(eq=False)
class Scope:
    """The names declared between two braces. Inline assembly reuses names from one scope to the next."""

    parent: Scope | None = None
    registers: dict[str, str] = field(default_factory=dict)  # name, or `prefix<`, to type
    labels: dict[str, int] = field(default_factory=dict)
    jump_tables: dict[str, list[str]] = field(default_factory=dict)

    def find_register(self, name: str) -> tuple[Scope, str] | None:
        """The scope that declares a register, and its type."""
        kind = self.registers.get(name) or self.registers.get(name.rstrip("0123456789") + "<")
        if kind:
            return self, kind
        return self.parent.find_register(name) if self.parent else None

    def find_label(self, name: str) -> list[int]:
        """The statement that a label marks, or those that a jump table lists."""
        if name in self.jump_tables:
            return [self.find_label(label)[0] for label in self.jump_tables[name]]
        if name in self.labels:
            return [self.labels[name]]
        if self.parent is None:
            raise unsupported(f"the label {name}")
        return self.parent.find_label(name)


class Statement(NamedTuple):
    guard: str | None
    opcode: str
    operands: list[Operand]
    scope: Scope
    line: int
    text: str


@dataclass(eq=False)
class Kernel:
    name: str
    parameters: list[Variable]
    variables: list[Variable]
    attributes: dict[str, tuple[int, ...]]  # such as reqntid
    statements: list[Statement] = field(default_factory=list)


_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\b[^\n]*", re.S | re.M)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)(?=\{)")
_MODULE_VARIABLE = re.compile(r"^(?:\.(?:extern|visible|weak)\s+)?(\.(?:shared|global|const)\s[^;]*);", re.M)
_VARIABLE = re.compile(r"\.(\w+)\s.*?([\w$]+)\s*(?:\[(\d*)\])?\s*(?:=\s*\{?([^}]*)\}?)?\s*$", re.S)
_REGISTERS = re.compile(r"\.reg\s*\.(pred|[bsuf](?:8|16|32|64)|b?f16x2|bf16)\b(.*)", re.S)
_ITEM = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$%]+)\s*:(?!:)|(?P<statement>[^;]*);)")
_STATEMENT = re.compile(r"(?:@(!?)\s*([\w$%]+)\s+)?([\w.:]+)(.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,]+")
_ADDRESS = re.compile(r"\[([\w$%]+)\+?(-?\w+)?(?:,\{(.*)\})?\]")


def integer(text: str) -> int:
    try:
        return int(text.rstrip("U"), 0)
    except ValueError:
        raise unsupported(f"the number {text[:40]}") from None


def _variable(text: str) -> Variable:
    match, width = _VARIABLE.match(text.strip()), re.search(r"\.[bsuf](8|16|32|64|128)\b", text)
    if not match or not width:
        raise unsupported(f"the declaration `{text.strip()}`")
    space, name, count, values = match.groups()
    item = int(width[1]) // 8
    # After `.ptr`, an alignment describes what a parameter points to.
    alignment = re.search(r"\.align\s+(\d+)", text.partition(".ptr")[0])
    numbers = [integer(value.strip()) % 256**item for value in values.split(",")] if values else []
    size = item if count is None else item * integer(count or "0")
    contents = b"".join(number.to_bytes(item, "little") for number in numbers)
    return Variable(name, space, size, integer(alignment[1]) if alignment else item, contents)


def _operand(text: str) -> Operand:
    if text[0] == "{":
        return text[1:-1].split(",")
    if text[0] != "[":
        return text.split("|") if "|" in text else text
    match = _ADDRESS.fullmatch(text)
    if not match:
        raise unsupported(f"the address {text}")
    return Address(match[1], integer(match[2] or "0"), match[3].split(",") if match[3] else [])


def _statement(text: str, scope: Scope, line: int) -> Statement:
    match = _STATEMENT.match(text)
    if not match:
        raise unsupported(f"`{text}` on line {line}")
    negation, guard, opcode, rest = match.groups()
    operands = [_operand(part) for part in _OPERAND.findall("".join(rest.split()))]
    return Statement(guard and negation + guard, opcode, operands, scope, line, " ".join(text.split()))


def _directive(text: str, kernel: Kernel, scope: Scope, label: str) -> None:
    if declaration := _REGISTERS.match(text):
        for name in declaration[2].split(","):
            scope.registers[re.sub(r"<.*", "<", name.strip())] = declaration[1]
    elif text.startswith((".shared", ".local")):
        kernel.variables.append(_variable(text))
    elif text.startswith(".branchtargets"):
        scope.jump_tables[label] = text.replace(",", " ").split()[1:]
    elif not text.startswith(".pragma"):
        raise unsupported(f"the directive `{text}`")


def _read_body(source: str, position: int, kernel: Kernel) -> None:
    outside = scope = Scope()
    label, line, counted = "", 1, 0
    while item := _ITEM.match(source, position):
        position = item.end()
        if item["brace"] == "{":
            scope = Scope(scope)
        elif item["brace"]:
            scope = scope.parent or outside
            if scope is outside:
                return
        elif item["label"]:
            label = item["label"]
            scope.labels[label] = len(kernel.statements)
        elif item["statement"].startswith("."):
            _directive(item["statement"], kernel, scope, label)
        elif item["statement"]:
            line += source.count("\n", counted, item.start("statement"))
            counted = item.start("statement")
            kernel.statements.append(_statement(item["statement"], scope, line))
    raise unsupported(f"where {kernel.name} ends")


@functools.lru_cache(maxsize=32)
def parse(text: str) -> dict[str, Kernel]:
    """The kernels of a PTX module, by name."""
    source = _IGNORED.sub(lambda match: "\n" * match[0].count("\n"), text)
    variables = [_variable(declaration) for declaration in _MODULE_VARIABLE.findall(source)]
    kernels = {}
    for entry in _ENTRY.finditer(source):
        parameters = [_variable(part) for part in entry[2].split(",") if part.strip()]
        attributes = {
            name: tuple(map(integer, re.findall(r"\d+", numbers)))
            for name, numbers in re.findall(r"\.(\w+)([\d\s,]*)", entry[3])
        }
        kernels[entry[1]] = Kernel(entry[1], parameters, list(variables), attributes)
        _read_body(source, entry.end(), kernels[entry[1]])
    return kernels
