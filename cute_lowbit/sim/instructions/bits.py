"""Logic, shifts and bit fields."""

from __future__ import annotations

import functools

import numpy as np

from .. import poison
from ..decoding import Instruction, Step, decodes
from ..lanes import FULL, LANE, Array, broadcast
from ..registers import size_of, storage
from .elementwise import Function, Taint, bytewise, dtype_of, elementwise

_LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _unless_decided(deciding: int) -> Taint:
    """A defined byte of zeros decides an `and` whatever the other operand is; so do ones for an `or`."""

    def taint(poisons: list[int], values: list[Array]) -> int:
        result = bytewise(poisons)
        for undefined, value in zip(poisons, values, strict=True):
            decides = value.view(np.uint8).reshape(1, 32, -1) == deciding
            result &= ~poison.from_flags(decides)[0] | undefined
        return result

    return taint


@decodes(*_LOGIC)
def _logic(instruction: Instruction) -> Step:
    name, kind = instruction.name, instruction.types[0]
    ones = 1 if kind == "pred" else 0xFF
    taint = bytewise if name == "xor" else _unless_decided(0 if name == "and" else ones)
    return elementwise(instruction, _LOGIC[name], [kind, kind], taint)


@decodes("not")
def _not(instruction: Instruction) -> Step:
    return elementwise(instruction, np.invert, instruction.types, bytewise)


@functools.cache
def _truth_table(table: int) -> Function:
    """Builds the function as an exclusive-or of products, which is short for the tables that kernels use."""
    coefficients = [table >> row & 1 for row in range(8)]
    for bit in (1, 2, 4):
        coefficients = [c ^ coefficients[row ^ bit] if row & bit else c for row, c in enumerate(coefficients)]
    terms = [[n for n in range(3) if row & 4 >> n] for row in range(1, 8) if coefficients[row]]
    zero = np.zeros(32, np.uint32)
    start, products = ~zero if coefficients[0] else zero, [(term[0], term[1:]) for term in terms]

    def evaluate(*sources: Array) -> Array:
        result = start
        for first, others in products:
            product = sources[first]
            for other in others:
                product = product & sources[other]
            result = product if result is zero else result ^ product
        return result

    return evaluate


@decodes("lop3")
def _three_way_logic(instruction: Instruction) -> Step:
    table = instruction.immediate(instruction.operands[4])
    return elementwise(instruction, _truth_table(table), ["b32"] * 3, bytewise, constants=1)


def _shifted(bits: int, size: int) -> Taint:
    """For a logical shift left by a constant number of bits, which is negative for a shift right."""

    def taint(poisons: list[int], values: list[Array]) -> int:
        source = poison.settled(poisons[0]) << 32 * 8
        return poison.part(source, 8 - bits // 8, size) | poison.part(source, 8 + -bits // 8, size)

    return taint


@decodes("shl", "shr")
def _shift(instruction: Instruction) -> Step:
    kind, left = instruction.types[0], instruction.name == "shl"
    dtype, register, size = dtype_of(kind), storage(kind), size_of(kind)
    shift = np.left_shift if left else np.right_shift
    constant = instruction.constant(instruction.operands[2])
    if constant is None:
        return elementwise(
            instruction,
            lambda a, n: shift(a.view(dtype), np.minimum(n, 64).astype(dtype)).view(register),
            [kind, "u32"],
        )
    bits = min(constant, 64)
    amount = broadcast(bits, dtype)
    if dtype != register:
        return elementwise(
            instruction, lambda a: shift(a.view(dtype), amount).view(register), [kind], constants=1
        )
    taint = _shifted(bits if left else -bits, size)
    return elementwise(instruction, lambda a: shift(a, amount), [kind], taint, constants=1)


@decodes("shf")
def _funnel_shift(instruction: Instruction) -> Step:
    left, wraps = instruction.require("l", "r") == "l", instruction.require("wrap", "clamp") == "wrap"
    limit, width = np.full(32, 31 if wraps else 32, np.uint32), np.full(32, 32, np.uint32)

    def funnel(low: Array, high: Array, amount: Array) -> Array:
        amount = amount & limit if wraps else np.minimum(amount, limit)
        return high << amount | low >> width - amount if left else low >> amount | high << width - amount

    return elementwise(instruction, funnel, ["b32"] * 3)


_NIBBLES = np.arange(0, 16, 4, dtype=np.uint32)
# Where byte n of the pair (a, b) lies, for lane 0, when the two registers are laid end to end.
_BYTE_PLACES = np.array([0, 1, 2, 3, 128, 129, 130, 131] * 2)


@functools.lru_cache(maxsize=256)
def _permutation(selectors: bytes) -> tuple[Array, Array | None]:
    """For each result byte, the byte to take, and a shift by 7 where only its sign is wanted."""
    nibbles = np.frombuffer(selectors, np.uint32)[:, None] >> _NIBBLES & 15
    signs = (nibbles.ravel() >> 3).astype(np.int8) * np.int8(7)
    return (_BYTE_PLACES[nibbles] + 4 * LANE[:, None]).ravel(), signs if signs.any() else None


@decodes("prmt")
def _permute(instruction: Instruction) -> Step:
    def permute(a: Array, b: Array, selectors: Array) -> Array:
        places, signs = _permutation(selectors.tobytes())
        taken = np.frombuffer(a.tobytes() + b.tobytes(), np.int8).take(places)
        return (taken if signs is None else taken >> signs).view(np.uint32)

    def taint(poisons: list[int], values: list[Array]) -> int:
        taken = poison.to_flags(poisons[:2], 4).ravel().take(_permutation(values[2].tobytes())[0])
        return poison.from_flags(taken.reshape(1, 32, 4))[0] | poison.whole(poison.lanes_of(poisons[2]), 4)

    return elementwise(instruction, permute, ["b32"] * 3, taint)


def _low_bits(count: Array, like: Array) -> Array:
    return ~(~np.zeros_like(like) << (count & 0xFF).astype(like.dtype))


@decodes("bfe")
def _extract_field(instruction: Instruction) -> Step:
    kind = instruction.types[0]
    dtype, register = dtype_of(kind), storage(kind)

    def extract(a: Array, start: Array, length: Array) -> Array:
        shifted = (a.view(dtype) >> (start & 0xFF).astype(dtype)).view(register)
        wanted = _low_bits(length, a)
        if dtype == register:
            return shifted & wanted
        return np.where(shifted & (wanted ^ wanted >> 1), shifted | ~wanted, shifted & wanted)

    return elementwise(instruction, extract, [kind, "u32", "u32"])


@decodes("bfi")
def _insert_field(instruction: Instruction) -> Step:
    def insert(field: Array, base: Array, start: Array, length: Array) -> Array:
        shift = (start & 0xFF).astype(base.dtype)
        place = _low_bits(length, base) << shift
        return base & ~place | field << shift & place

    def taint(poisons: list[int], values: list[Array]) -> int:
        field, base, start, length = values
        replaced = insert(~np.zeros_like(field), np.zeros_like(base), start, length)
        replaced_bytes = replaced.view(np.uint8).reshape(32, -1)
        covered, touched = poison.from_flags(np.array([replaced_bytes == 0xFF, replaced_bytes != 0]))
        result = (
            poison.settled(poisons[1]) & ~covered | poison.whole(poison.lanes_of(poisons[0]), 8) & touched
        )
        return result | poison.whole(poison.lanes_of(poisons[2] | poisons[3]), base.itemsize)

    return elementwise(instruction, insert, [*instruction.types * 2, "u32", "u32"], taint)


def _bits(a: Array) -> Array:
    """Indexed by lane and bit, the lowest first."""
    return np.unpackbits(a.view(np.uint8).reshape(32, -1), axis=1, bitorder="little")


def _leading_zeros(a: Array) -> Array:
    return (_bits(a)[:, ::-1].cumsum(axis=1) == 0).sum(axis=1, dtype=np.uint32)


_COUNTS: dict[str, Function] = {
    "popc": lambda a: _bits(a).sum(axis=1, dtype=np.uint32),
    "clz": _leading_zeros,
    "brev": lambda a: np.packbits(_bits(a)[:, ::-1].ravel(), bitorder="little").view(a.dtype),
}


@decodes(*_COUNTS)
def _count(instruction: Instruction) -> Step:
    return elementwise(instruction, _COUNTS[instruction.name], instruction.types)


@decodes("bfind")
def _find_top_bit(instruction: Instruction) -> Step:
    kind, as_shift = instruction.types[0], instruction.take("shiftamt")
    width = 8 * size_of(kind)

    def find(a: Array) -> Array:
        zeros = _leading_zeros(np.where(a.view(dtype_of(kind)) < 0, ~a, a))
        return np.where(zeros == width, np.uint32(FULL), zeros if as_shift else width - 1 - zeros)

    return elementwise(instruction, find, [kind])
