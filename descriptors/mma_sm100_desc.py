"""The interface of FlashAttention's module of this name, on top of our checked descriptors.

Legal input gives the same words. A forbidden instruction gives the same word and a `DescriptorWarning`.
Input for which FlashAttention's word would not describe the operand gives the right word or raises.
"""

from __future__ import annotations

import warnings
from dataclasses import replace
from enum import IntEnum
from typing import Any

from . import instr_rules
from .arguments import as_int, as_major
from .bitfields import pack
from .dsl_objects import ACCUMULATOR_TYPES, BYTE_OR_WIDER_TYPES, ptx_type, read_op, unscaled_kind
from .errors import DescriptorError, DescriptorWarning, check_member, check_multiple, raise_first
from .instr import InstrFields
from .kinds import KINDS, SHIFT_LIMITS, instr_fields
from .layout import leading_and_stride, recast
from .smem import SmemDescriptor, swizzle_faults
from .swizzle import ADDRESS_LIMIT, UNIT, Mode, as_mode, as_triple


class Major(IntEnum):
    """Which mode of an operand is contiguous."""

    K = 0
    MN = 1


class ScaleIn(IntEnum):
    """Whether an operand is negated."""

    One = 0
    Neg = 1


class Saturate(IntEnum):
    """Whether an integer sum clamps or wraps."""

    False_ = 0
    True_ = 1


class CFormat(IntEnum):
    """Accumulator codes."""

    F16 = 0
    F32 = 1
    S32 = 2


class F16F32Format(IntEnum):
    """Operand codes of kinds f16 and tf32."""

    F16 = 0
    BF16 = 1
    TF32 = 2


class S8Format(IntEnum):
    """Operand codes of kind i8."""

    UINT8 = 0
    INT8 = 1


class MXF8F6F4Format(IntEnum):
    """Operand codes of kinds f8f6f4 and mxf8f6f4."""

    E4M3 = 0
    E5M2 = 1
    E2M3 = 3
    E3M2 = 4
    E2M1 = 5


class MaxShift(IntEnum):
    """Shift limits of `tcgen05.mma.ws`."""

    NoShift = 0
    MaxShift8 = 1
    MaxShift16 = 2
    MaxShift32 = 3


class LayoutType(IntEnum):
    """Swizzle codes of the SM100 shared-memory descriptor."""

    SWIZZLE_NONE = 0
    SWIZZLE_128B_BASE32B = 1
    SWIZZLE_128B = 2
    SWIZZLE_64B = 4
    SWIZZLE_32B = 6


def to_UMMA_format(cutlass_type: Any) -> int:
    """The code of an A or B type such as `cutlass.BFloat16`, as a member of its kind's enum."""
    operand = ptx_type("cutlass_type", cutlass_type, BYTE_OR_WIDER_TYPES)
    kind = unscaled_kind(operand)
    codes = {"i8": S8Format, "f8f6f4": MXF8F6F4Format}.get(kind, F16F32Format)
    return codes(KINDS[kind].codes.index(operand))


def to_C_format(cutlass_type: Any) -> int:
    """The `CFormat` of `cutlass.Float16`, `Float32` or `Int32`."""
    return CFormat[ptx_type("cutlass_type", cutlass_type, ACCUMULATOR_TYPES).upper()]


def make_instr_desc(
    a_type: Any,
    b_type: Any,
    c_type: Any,
    M: int,
    N: int,
    a_major: Major | int,
    b_major: Major | int,
    a_neg: ScaleIn | int = ScaleIn.One,
    b_neg: ScaleIn | int = ScaleIn.One,
    c_sat: Saturate | int = Saturate.False_,
    is_sparse: bool = False,
    max_shift: MaxShift | int = MaxShift.NoShift,
) -> int:
    """The instruction descriptor for these DSL types. Warns if no form of `tcgen05.mma` accepts it."""
    a, b = ptx_type("a_type", a_type, BYTE_OR_WIDER_TYPES), ptx_type("b_type", b_type, BYTE_OR_WIDER_TYPES)
    acc = ptx_type("c_type", c_type, ACCUMULATOR_TYPES)
    _require_packable(M, N)
    faults: list[DescriptorError] = []

    def wrapped(name: str, value: Any, codes: int = 2) -> int:
        code = Major[value.name] if getattr(value, "name", None) in Major.__members__ else int(value)
        faults.extend(check_member("flag", name, code, range(codes), "its field"))
        return code % codes

    fields = InstrFields(
        unscaled_kind(a),
        a,
        b,
        M,
        N,
        acc=acc,
        a_major=Major(wrapped("a_major", a_major)).name,
        b_major=Major(wrapped("b_major", b_major)).name,
        a_neg=bool(wrapped("a_neg", a_neg)),
        b_neg=bool(wrapped("b_neg", b_neg)),
        saturate=bool(wrapped("c_sat", c_sat)),
        sparse=bool(wrapped("is_sparse", is_sparse)),
        max_shift=SHIFT_LIMITS[wrapped("max_shift", max_shift, 4)],
        cta_group=2 if M == 256 else 1,
    )
    # The caller picks the qualifiers later, so a word that is legal with .ws deserves no warning.
    if any(instr_rules.faults(replace(fields, ws=True))):
        faults.extend(instr_rules.faults(fields))
    return _pack_and_warn(fields, faults)


def mma_op_to_idesc(op: Any) -> int:
    """The instruction descriptor of a `tcgen05` MMA op, sparse and block-scaled ones included.

    As in FlashAttention, i8 does not saturate, and 6- and 4-bit types are refused.
    `InstrDescriptor.from_op` follows the DSL on both.
    """
    values = read_op(op, BYTE_OR_WIDER_TYPES)
    _require_packable(values["m"], values["n"])
    fields = InstrFields(**values)
    return _pack_and_warn(fields, list(instr_rules.faults(fields)))


def _require_packable(m: int, n: int) -> None:
    raise_first(check_member("M", "M", as_int("M", m), [64, 128, 256], "this interface"))
    raise_first(check_multiple("N", "N", as_int("N", n), 8, 8, 256, "the field holds N / 8"))


def _pack_and_warn(values: InstrFields, faults: list[DescriptorError]) -> int:
    # B keeps the code that it has in its own kind, even when A is of another.
    b_codes = KINDS[unscaled_kind(values.b)].codes
    fields = [f._replace(values=b_codes) if f.name == "b" else f for f in instr_fields(values.kind)]
    word = pack(fields, vars(values))
    if faults:
        broken = ". ".join(map(str, faults))
        warnings.warn(f"instruction descriptor {word:#010x} breaks {broken}", DescriptorWarning, stacklevel=3)
    return word


def _mode(swizzle: Any) -> Mode:
    try:
        return as_mode(swizzle)
    except DescriptorError as error:
        if not isinstance(swizzle, str) and as_triple(swizzle)[1:] == (4, 3):
            raise KeyError(str(error)) from None  # FlashAttention's type for this one case.
        raise


def _major(major: Any) -> str:
    if isinstance(major, int):
        raise_first(check_member("major", "major", int(major), [0, 1], "Major"))
        return Major(major).name
    return as_major("major", major)


def _layout_type(swizzle: Any) -> LayoutType:
    return LayoutType[f"SWIZZLE_{_mode(swizzle).name.upper()}"]


def make_smem_desc_base(layout: Any, swizzle: Any, major: Major | int) -> int:
    """The SM100 shared-memory descriptor, with start 0, of a (rows, K) layout in 16-byte units."""
    mode = _mode(swizzle)
    lbo, sbo = leading_and_stride(layout, mode, _major(major))
    return SmemDescriptor(0, lbo, sbo, mode.name).encode()


def make_smem_desc_start_addr(start_addr: Any) -> Any:
    """The start field for a pointer or byte address: a run-time `cutlass.Int32` for a `cute.Pointer`.

    An address that is known now must be a multiple of 16.
    """
    address = start_addr.toint() if hasattr(start_addr, "toint") else start_addr
    known = address.value if hasattr(address, "ir_value") else as_int("start_addr", address)
    if isinstance(known, int):
        why = "the field drops the low 4 bits"
        raise_first(
            check_multiple("start", "start_addr", known % ADDRESS_LIMIT, UNIT, 0, ADDRESS_LIMIT - 1, why)
        )
    return (address & (ADDRESS_LIMIT - 1)) >> 4


def smem_desc_base_from_tensor(sA: Any, major: Major | int) -> int:
    """`make_smem_desc_base` for a shared-memory tensor whose first mode is one instruction's (rows, K)."""
    if hasattr(sA.layout, "inner"):
        raise TypeError(f"sA has the composed layout {sA.layout}; move its swizzle to the pointer")
    pointer, element = sA.iterator.type, sA.element_type
    mode = _mode(pointer.swizzle_type if getattr(pointer, "is_swizzled", True) else "none")
    bits = element.width * getattr(element, "num_logical", 1)  # A sparse A stores one element for several.
    raise_first(swizzle_faults(bits, _major(major), mode.name))
    stored = recast(sA.layout[0], element.width, bits)
    return make_smem_desc_base(recast(stored, bits, 8 * UNIT), mode.name, major)
