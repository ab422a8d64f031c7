"""Reading the CuTe DSL's types and MMA ops by their names and attributes, without importing it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .arguments import as_major
from .errors import check_member, one_of, raise_first
from .kinds import KINDS

BYTE_OR_WIDER_TYPES = {
    "Float16": "f16",
    "BFloat16": "bf16",
    "TFloat32": "tf32",
    "Uint8": "u8",
    "Int8": "s8",
    "Float8E4M3FN": "e4m3",
    "Float8E5M2": "e5m2",
}
OPERAND_TYPES = {
    **BYTE_OR_WIDER_TYPES,
    "Float6E2M3FN": "e2m3",
    "Float6E3M2FN": "e3m2",
    "Float4E2M1FN": "e2m1",
}
ACCUMULATOR_TYPES = {"Float16": "f16", "Float32": "f32", "Int32": "s32"}
_SCALE_TYPES = {"Float8E4M3FN": "ue4m3", "Float8E8M0FNU": "ue8m0"}


def ptx_type(name: str, dsl_type: Any, known: Mapping[str, str]) -> str:
    if not isinstance(dsl_type, type) or dsl_type.__name__ not in known:
        raise TypeError(f"{name} must be the DSL's class {one_of(known)}, got {dsl_type!r}")
    return known[dsl_type.__name__]


def unscaled_kind(operand: str) -> str:
    return next(name for name, kind in KINDS.items() if operand in kind.codes)


def read_op(op: Any, operand_types: Mapping[str, str] = OPERAND_TYPES) -> dict[str, Any]:
    """The arguments of `InstrDescriptor` for a tcgen05 MMA op."""
    if not hasattr(op, "shape_mnk") or ".warp" in type(op).__module__:
        raise TypeError(f"op must be a tcgen05 MMA op, such as a tiled MMA's .op, got {type(op)}")
    a, b = (
        ptx_type("op.a_dtype", op.a_dtype, operand_types),
        ptx_type("op.b_dtype", op.b_dtype, operand_types),
    )
    m, n, *k = op.shape_mnk
    values = {
        "kind": unscaled_kind(a),
        "a": a,
        "b": b,
        "acc": ptx_type("op.acc_dtype", op.acc_dtype, ACCUMULATOR_TYPES),
        "m": m,
        "n": n,
        "a_major": as_major("op.a_major_mode", op.a_major_mode),
        "b_major": as_major("op.b_major_mode", op.b_major_mode),
        "sparse": hasattr(op, "sparse_metadata_format"),
        "cta_group": 2 if _member_name(op, "cta_group") == "TWO" or m == 256 else 1,
        "a_in_tmem": _member_name(op, "a_src") == "TMEM",
    }
    if hasattr(op, "sf_dtype"):
        values |= {"scale": ptx_type("op.sf_dtype", op.sf_dtype, _SCALE_TYPES), "block": op.sf_vec_size}
        fp4 = a == b == "e2m1" and k != [64 if values["sparse"] else 32]
        values["kind"] = "mxf8f6f4" if not fp4 else "mxf4" if op.sf_vec_size == 32 else "mxf4nvf4"
        values["k96"] = k == [96]
    if k and k != [96]:  # sm_107 has ops with a longer K, which its words mark in bits that we keep clear.
        usual = KINDS[values["kind"]].dense_k * (2 if values["sparse"] else 1)
        raise_first(check_member("K", "the op's K", k[0], [usual], f"kind {values['kind']} on sm_100"))
    return values


def _member_name(op: Any, attribute: str) -> str | None:
    return getattr(getattr(op, attribute, None), "name", None)
