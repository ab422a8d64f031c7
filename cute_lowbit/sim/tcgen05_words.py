"""The descriptors of `tcgen05`, decoded from the ISA's tables, sharing no code with whatever built them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from .errors import SimulationError, unsupported
from .lanes import Array
from .machine import Block
from .products import SharedOperand

OPERAND_TYPES = {"i8": ("u8", "s8"), "f16": ("f16", "bf16")}
_ACCUMULATOR_CODES = {"i8": 2, "f16": 1}
_RESERVED_BITS = 1 << 6 | 1 << 23 | 7 << 29
_UNMODELLED_BITS = 0b111 | 3 << 13  # sparsity and negation
_SWIZZLES = {0: 16, 6: 32, 4: 64, 2: 128}
_SHARED_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 7 << 61
_SHARED_VERSION = 1 << 46
SCALED_KINDS = {"mxf4": {("ue8m0", 32)}, "mxf4nvf4": {("ue8m0", 32), ("ue8m0", 16), ("ue4m3", 16)}}
_SCALED_RESERVED_BITS = 0b1011 | 1 << 6
_SCALED_UNMODELLED_BITS = 1 << 2 | 3 << 13 | 1 << 31  # sparsity, negation and K = 96


class Shape(NamedTuple):
    """What an instruction descriptor says."""

    m: int
    n: int
    a_type: str
    b_type: str
    a_k_major: bool
    b_k_major: bool
    saturate: bool
    scale_type: str = ""
    scale_ids: tuple[int, int] = (0, 0)
    """The first byte that A's and B's scales take of their cells."""


def _is_legal(shape: Shape, kind: str, group: int, a_in_tmem: bool) -> bool:
    n_step = 8 * group
    if kind == "i8" and not (group == 1 and shape.n in (8, 24) and shape.b_k_major):
        n_step *= 2
    if kind == "f16" and (shape.saturate or shape.a_type != shape.b_type):
        return False
    if kind in SCALED_KINDS and not (shape.m >= 128 and shape.a_k_major and shape.b_k_major):
        return False
    sizes_fit = shape.m in (64 * group, 128 * group) and 0 < shape.n <= 256 and shape.n % n_step == 0
    return sizes_fit and (shape.a_k_major or not a_in_tmem)


def _plain_types(word: int, kind: str) -> dict[str, Any]:
    a_code, b_code, accumulator = word >> 7 & 7, word >> 10 & 7, word >> 4 & 3
    if word & _UNMODELLED_BITS or (kind == "f16" and accumulator == 0):
        raise unsupported(f"sparse, negated or f16-accumulating MMAs, such as {word:#010x} asks for")
    if word & _RESERVED_BITS or max(a_code, b_code) > 1 or accumulator != _ACCUMULATOR_CODES[kind]:
        raise SimulationError("descriptor", f"{word:#010x} is not an instruction descriptor of kind::{kind}")
    return {"a_type": OPERAND_TYPES[kind][a_code], "b_type": OPERAND_TYPES[kind][b_code]}


def _scaled_types(word: int, kind: str) -> dict[str, Any]:
    if word & _SCALED_UNMODELLED_BITS:
        raise unsupported(f"sparse or negated MMAs or a K of 96, such as {word:#010x} asks for")
    if word & _SCALED_RESERVED_BITS or (word >> 7 & 7, word >> 10 & 7) != (1, 1):
        raise SimulationError("descriptor", f"{word:#010x} is not an instruction descriptor of kind::{kind}")
    scale_type, scale_ids = "ue8m0" if word >> 23 & 1 else "ue4m3", (word >> 29 & 3, word >> 4 & 3)
    return {"a_type": "e2m1", "b_type": "e2m1", "scale_type": scale_type, "scale_ids": scale_ids}


@functools.cache
def decode_shape(word: int, kind: str, group: int, a_in_tmem: bool) -> Shape:
    shape = Shape(
        m=16 * (word >> 24 & 31),
        n=8 * (word >> 17 & 63),
        a_k_major=not word >> 15 & 1,
        b_k_major=not word >> 16 & 1,
        saturate=bool(word & 8),
        **(_scaled_types if kind in SCALED_KINDS else _plain_types)(word, kind),
    )
    if not _is_legal(shape, kind, group, a_in_tmem):
        raise SimulationError("descriptor", f"{word:#010x} asks kind::{kind} for the illegal {shape}")
    return shape


def shared_operand(block: Block, descriptor: int, rows: int, kind: str, k_major: bool) -> SharedOperand:
    if descriptor & ~_SHARED_FIELDS != _SHARED_VERSION or descriptor >> 61 not in _SWIZZLES:
        raise SimulationError(
            "descriptor",
            f"{descriptor:#018x} has a wrong version, reserved bits, a base offset or a bad swizzle",
        )
    return SharedOperand(block.shared, descriptor, _SWIZZLES[descriptor >> 61], rows, kind, k_major)


def copied_rows(descriptor: int) -> Array:
    """The shared addresses of 32 rows of 16 bytes, which come in groups of eight."""
    if descriptor & ~_SHARED_FIELDS != _SHARED_VERSION:
        raise SimulationError("descriptor", f"{descriptor:#018x} has a wrong version or reserved bits")
    if descriptor >> 61:
        raise unsupported("tcgen05.cp from a swizzled matrix")
    row = np.arange(32)
    return 16 * ((descriptor & 0x3FFF) + row // 8 * (descriptor >> 32 & 0x3FFF) + row % 8)
