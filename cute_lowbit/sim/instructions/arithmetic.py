"""Integer arithmetic and comparisons. The float forms of the same opcodes are in `floating`."""

from __future__ import annotations

import numpy as np

from ..decoding import Instruction, Step, decodes
from ..floats import FORMATS
from ..lanes import Array
from ..registers import size_of, storage
from . import floating
from .elementwise import Function, compute, dtype_of, elementwise, signed_if


def _quotient(a: Array, b: Array) -> Array:
    quotient = (a if a.dtype.kind == "u" else a - np.fmod(a, b)) // b
    return quotient if np.count_nonzero(b) == len(b) else np.where(b == 0, ~b, quotient)


_SIGNLESS: dict[str, Function] = {"add": np.add, "sub": np.subtract, "neg": np.negative}
_SIGNED: dict[str, Function] = {
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "div": _quotient,
    "rem": np.fmod,
}


@decodes(*_SIGNLESS, *_SIGNED)
def _simple(instruction: Instruction) -> Step:
    name, kind = instruction.name, instruction.types[0]
    if kind in FORMATS:
        return floating.arithmetic(instruction)
    function = _SIGNLESS.get(name) or signed_if(kind, _SIGNED[name])
    return elementwise(instruction, function, [kind] * (1 if name in ("neg", "abs") else 2))


def _multiplier(kind: str, part: str) -> Function:
    if part == "lo":
        return np.multiply
    narrow, size = dtype_of(kind), size_of(kind)
    wide = np.dtype(object if size == 8 else f"{narrow.kind}{2 * size}")

    def full(a: Array, b: Array) -> Array:
        return a.view(narrow).astype(wide) * b.view(narrow).astype(wide)

    if part == "wide":
        result = np.dtype(f"u{2 * size}")
        return lambda a, b: full(a, b).view(result)
    return lambda a, b: (full(a, b) >> 8 * size).astype(narrow).view(storage(kind))


@decodes("mul", "mad")
def _multiply(instruction: Instruction) -> Step:
    kind = instruction.types[0]
    if kind in FORMATS:
        return floating.arithmetic(instruction)
    part = instruction.require("lo", "hi", "wide")
    multiply = _multiplier(kind, part)
    if instruction.name == "mul":
        return elementwise(instruction, multiply, [kind, kind])
    addend = f"b{16 * size_of(kind)}" if part == "wide" else kind
    return elementwise(instruction, lambda a, b, c: multiply(a, b) + c, [kind, kind, addend])


@decodes("dp4a")
def _dot_product(instruction: Instruction) -> Step:
    left, right = (np.int8 if kind == "s32" else np.uint8 for kind in instruction.types)
    ones = np.ones(4, np.int32)

    def dot(a: Array, b: Array, c: Array) -> Array:
        return ((a.view(left).astype(np.int32) * b.view(right)).reshape(32, 4) @ ones).view(np.uint32) + c

    return elementwise(instruction, dot, ["b32"] * 3)


_ORDERS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
_COMBINATIONS: dict[str, Function] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _comparison(instruction: Instruction, kind: str) -> Function:
    if kind in FORMATS:
        return floating.comparison(instruction, kind)
    order, dtype = _ORDERS[instruction.require(*_ORDERS)], dtype_of(kind)
    return (lambda a, b: order(a.view(dtype), b.view(dtype))) if kind[0] == "s" else order


@decodes("setp")
def _set_predicate(instruction: Instruction) -> Step:
    kind = instruction.types[0]
    compare = _comparison(instruction, kind)
    combination = instruction.take(*_COMBINATIONS)
    if kind.endswith("x2"):
        raise instruction.unknown()
    if combination is None:
        return elementwise(instruction, compare, [kind, kind])
    result, a, b, c = instruction.operands
    other, negated = instruction.predicate(c)
    combine = _COMBINATIONS[combination]
    sources = [instruction.slot(a, kind), instruction.slot(b, kind), other]
    return compute(
        instruction, instruction.slot(result), sources, lambda a, b, c: combine(compare(a, b), c ^ negated)
    )
