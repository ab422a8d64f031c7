"""Floating-point arithmetic. The `.approx` forms give the correctly rounded result."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..decoding import Instruction, Step, decodes
from ..floats import BF16, FORMATS, ROUNDINGS, Format, sticky_sum
from ..lanes import Array, any_of
from ..registers import size_of, storage
from .elementwise import Function, elementwise, in_parts


def _extreme(name: str, keeps_nan: bool) -> Function:
    choose = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}[name][keeps_nan]
    # Equal numbers differ at most in the sign of zero, and -0 is the smaller.
    merge = np.bitwise_or if name == "min" else np.bitwise_and
    return lambda a, b: np.where(
        a == b, merge(a.view(np.uint64), b.view(np.uint64)).view(float), choose(a, b)
    )


_UNARY: dict[str, Function] = {
    "neg": np.negative,
    "abs": np.abs,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
}
_BINARY: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "copysign": lambda a, b: np.copysign(b, a),
}


def _operation(instruction: Instruction, rounding: str) -> tuple[Function, int]:
    """The operation on float64 values, and its number of operands."""
    name = instruction.name
    if name in ("min", "max"):
        extreme = _extreme(name, bool(instruction.take("NaN")))
        return lambda *sources: functools.reduce(extreme, sources), len(instruction.operands) - 1
    # An exact zero sum is negative when rounding down, which negating twice arranges.
    add: Function = (lambda a, b: -sticky_sum(-a, -b)) if rounding == "rm" else sticky_sum
    if name in ("fma", "mad"):
        return lambda a, b, c: add(a * b, c), 3
    if name in ("add", "sub") and rounding != "rn":
        return add if name == "add" else lambda a, b: add(a, -b), 2
    if name not in _UNARY and name not in _BINARY:
        raise instruction.unknown()
    return (_UNARY[name], 1) if name in _UNARY else (_BINARY[name], 2)


def reader(number: Format, flushes: bool) -> Function:
    return (lambda bits: number.flush(number.decode(bits))) if flushes else number.decode


def writer(instruction: Instruction, number: Format, rounding: str, flushes: bool) -> Function:
    """Clamps, rounds and flushes a result as the instruction's modifiers ask."""
    clamps = [instruction.take(name) for name in ("sat", "relu", "satfinite")]
    if rounding == "rn" and not flushes and not any(clamps):
        return number.encode

    def write(values: Array) -> Array:
        if clamps[0]:
            values = np.where(values > 0, np.minimum(values, 1.0), 0.0)
        if clamps[1]:
            values = np.where(values <= 0, 0.0, values)
        if clamps[2]:
            values = values.clip(-number.largest, number.largest)
        bits = number.encode(values, rounding)
        return number.encode(number.flush(number.decode(bits))) if flushes else bits

    return write


def _native(operation: Function, number: Format, register: np.dtype[Any], general: Function) -> Function:
    """NumPy rounds these as the GPU does, in a fraction of the time, but has other NaNs."""
    dtype = np.dtype(f"f{number.size}")

    def function(a: Array, b: Array) -> Array:
        result = operation(a.view(dtype), b.view(dtype))
        return general(a, b) if any_of(np.isnan(result)) else result.view(register)

    return function


@decodes("fma", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "tanh", "copysign")
def arithmetic(instruction: Instruction) -> Step:
    kind, *others = instruction.types
    number, register = FORMATS[kind], storage(kind)
    plain = not others and number is not BF16 and set(instruction.modifiers) <= {"rn"}
    rounding, flushes = instruction.take(*ROUNDINGS) or "rn", bool(instruction.take("ftz"))
    instruction.take("approx", "full")
    operation, arity = _operation(instruction, rounding)
    if kind == "f64" and (arity == 3 or rounding != "rn"):
        raise instruction.unknown()
    # In the mixed forms, such as add.f32.bf16, all sources but the last are of the second type.
    kinds = [others[0] if others else kind] * (arity - 1) + [kind]
    readers = [reader(FORMATS[each], flushes) for each in kinds]
    write = writer(instruction, number, rounding, flushes)

    def function(*sources: Array) -> Array:
        values = [read(bits) for read, bits in zip(readers, sources, strict=True)]
        return write(operation(*values)).view(register)

    is_native = plain and instruction.name in ("add", "sub", "mul")
    chosen = _native(operation, number, register, function) if is_native else function
    return elementwise(instruction, chosen, kinds, in_parts(number.size, size_of(kind) // number.size))


_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
# Each of these is true for a NaN, so it is the negation of an ordered comparison.
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}


def comparison(instruction: Instruction, kind: str) -> Function:
    read = reader(FORMATS[kind], bool(instruction.take("ftz")))
    name = instruction.require(*_ORDERED, *_OPPOSITES)
    order, negated = _ORDERED[_OPPOSITES.get(name, name)], name in _OPPOSITES
    return lambda a, b: order(read(a), read(b)) ^ negated
