"""`cvt`: between integers and floats of every width."""

from __future__ import annotations

import numpy as np

from .. import poison
from ..decoding import Instruction, Step, decodes
from ..floats import F32, FORMATS, ROUNDINGS, SMALL_FLOATS, nearest_small_float, sticky_sum
from ..lanes import Array
from ..registers import size_of, storage
from .elementwise import Function, Taint, dtype_of, elementwise
from .floating import reader, writer

_TO_INTEGER = {f"{name}i": function for name, function in ROUNDINGS.items()}


def _between_integers(instruction: Instruction, to: str, source: str) -> Function:
    old, new = dtype_of(source), dtype_of(to)
    if not instruction.take("sat"):
        return lambda a: a.astype(old).astype(new)
    low, high = max(np.iinfo(old).min, np.iinfo(new).min), min(np.iinfo(old).max, np.iinfo(new).max)
    return lambda a: a.astype(old).clip(low, high).astype(new)


def _float_to_integer(instruction: Instruction, to: str, source: str) -> Function:
    read = reader(FORMATS[source], bool(instruction.take("ftz")))
    to_whole, new = _TO_INTEGER[instruction.require(*_TO_INTEGER)], dtype_of(to)
    instruction.take("sat")  # It saturates in any case.
    limits = np.iinfo(new)

    def convert(a: Array) -> Array:
        whole = np.maximum(to_whole(read(a.astype(storage(source)))), limits.min)
        result = np.where(whole < limits.max, whole, 0).astype(new)
        result[whole >= limits.max] = limits.max
        return result

    return convert


def _integer_reader(source: str, to: str) -> Function:
    old = dtype_of(source)
    if old.itemsize < 8 or to == "f64":
        return lambda a: a.astype(old).astype(float)
    # In two exact halves, or the value would be rounded twice.
    return lambda a: sticky_sum((a.view(old) >> 32).astype(float) * 2**32, a.astype(np.uint32).astype(float))


def _to_float(instruction: Instruction, to: str, source: str) -> Function:
    flushes = bool(instruction.take("ftz"))
    whole = instruction.take(*_TO_INTEGER)
    write = writer(instruction, FORMATS[to], instruction.take(*ROUNDINGS) or "rn", flushes and to == "f32")
    if source not in FORMATS:
        read_integer = _integer_reader(source, to)
        return lambda a: write(read_integer(a))
    read, old = reader(FORMATS[source], flushes and source == "f32"), storage(source)
    if whole:
        return lambda a: write(_TO_INTEGER[whole](read(a.astype(old))))
    return lambda a: write(read(a.astype(old)))


def _packed(size: int) -> Taint:
    """The second source gives the lowest `size` bytes, the first the next, and any third the rest."""

    def taint(poisons: list[int], values: list[Array]) -> int:
        high, low = (poison.whole(poison.lanes_of(each), size) for each in poisons[:2])
        rest = poison.part(poison.settled(poisons[2]), 0, 4 - 2 * size) if len(poisons) > 2 else 0
        return low | high << 32 * size | rest << 64 * size

    return taint


def _from_fixed_point(instruction: Instruction) -> Step:
    """Two signed bytes with six fractional bits, each times a power of two."""
    instruction.require("scaled::n2::ue8m0")
    if instruction.types != ["bf16x2"]:
        raise instruction.unknown()
    write = writer(instruction, FORMATS["bf16"], instruction.require("rn"), flushes=False)

    def convert(pair: Array, scales: Array) -> Array:
        exponents = scales.view(np.uint8).astype(int)
        values = np.ldexp(pair.view(np.int8) / 64, exponents - 127)
        return write(np.where(exponents == 0xFF, np.nan, values)).view(np.uint32)

    return elementwise(instruction, convert, ["b16", "b16"])


def _from_small_floats(instruction: Instruction, source: str) -> Step:
    """Two numbers of 4 or 8 bits. The lower one gives the low half."""
    if instruction.types not in (["f16x2"], ["bf16x2"]):
        raise instruction.unknown()
    write = writer(instruction, FORMATS[instruction.types[0]], instruction.require("rn"), flushes=False)
    halves = write(SMALL_FLOATS[source]).astype(np.uint32)
    pairs = (halves[:, None] << 16 | halves).ravel()
    return elementwise(instruction, pairs.take, ["b8" if len(pairs) == 256 else "b16"])


def _to_small_floats(instruction: Instruction, to: str) -> Step:
    """The first source gives the upper number."""
    instruction.require("rn")
    instruction.require("satfinite")
    count, register = len(SMALL_FLOATS[to]), instruction.dtype(instruction.slot(instruction.operands[0]))

    def convert(*sources: Array) -> Array:
        codes = nearest_small_float(F32.decode(np.array(sources)), to)
        return (codes[0] * count + codes[1]).astype(register)

    return elementwise(instruction, convert, ["f32"] * 2)


@decodes("cvt")
def _convert(instruction: Instruction) -> Step:
    if small := instruction.take(*SMALL_FLOATS):
        return (_to_small_floats if instruction.types == ["f32"] else _from_small_floats)(instruction, small)
    if instruction.take("s2f6x2"):
        return _from_fixed_point(instruction)
    if len(instruction.types) != 2:
        raise instruction.unknown()
    to, source = instruction.types
    family = _to_float if to in FORMATS else _float_to_integer if source in FORMATS else _between_integers
    convert = family(instruction, to, source)
    if to.endswith("x2"):
        if FORMATS.get(source) is not F32:
            raise instruction.unknown()

        def convert_both(upper: Array, lower: Array) -> Array:
            return convert(np.array((lower, upper)).T.ravel()).view(np.uint32)

        return elementwise(instruction, convert_both, [source] * 2, _packed(2))
    # Either register may be wider than its type: the source is cut and the result is extended.
    register = instruction.dtype(instruction.slot(instruction.operands[0]))
    used = min(size_of(source), size_of(to)) if family is _between_integers else size_of(source)

    def taint(poisons: list[int], values: list[Array]) -> int:
        return poison.whole(
            poison.lanes_of(poison.part(poison.settled(poisons[0]), 0, used)), register.itemsize
        )

    return elementwise(instruction, lambda a: convert(a).astype(register), [source], taint)


@decodes("cvt.pack.sat")
def _pack_saturated(instruction: Instruction) -> Step:
    size, limits = size_of(instruction.types[0]), np.iinfo(dtype_of(instruction.types[0]))
    if instruction.types[0] == "s32":
        raise instruction.unknown()

    def narrow(a: Array) -> Array:
        return a.view(np.int32).clip(limits.min, limits.max).view(np.uint32) & 256**size - 1

    def pack(a: Array, b: Array, c: Array | int = 0) -> Array:
        return narrow(b) | narrow(a) << 8 * size | c << 16 * size

    return elementwise(instruction, pack, ["b32"] * (3 if size == 1 else 2), _packed(size))
