"""Single PTX instructions that the DSL lacks, or wraps at a higher level than decoders want.

Shared addresses are Int32, global addresses Int64, and data travels as raw 32-bit words.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Int32: "r", Uint32: "r", Int64: "l", Float32: "f", Boolean: "b"}
FLOAT_SUFFIX = {cutlass.Float16: "f16", cutlass.BFloat16: "bf16"}


def emit(
    template: str, outputs: Sequence[Any], *inputs: Any, pure: bool = False, when: Boolean | None = None
) -> list[Any]:
    """Inline one statement, whose operands are $0, $1...: the outputs, then the inputs.

    A `pure` statement may be moved, merged or dropped. One with `when` is predicated, and its
    outputs are zero where it does not run.
    """
    values = [Int32(value) if isinstance(value, int) else value for value in inputs]
    if when is not None:
        clear = "".join(f"mov.b{kind.width} ${i}, 0; " for i, kind in enumerate(outputs))
        template = f"{clear}@${len(outputs) + len(values)} {template}"
        values.append(Boolean(when))
    constraints = [f"=&{_CONSTRAINTS[kind]}" for kind in outputs] + [_CONSTRAINTS[type(v)] for v in values]
    types = [kind.mlir_type for kind in outputs]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [value.ir_value() for value in values],
        template if template.endswith(" }") else f"{template};",
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
    )
    if len(outputs) <= 1:
        return [kind(result) for kind in outputs]
    return [kind(llvm.extractvalue(types[i], result, [i])) for i, kind in enumerate(outputs)]


def compute(opcode: str, result: type, *inputs: Any) -> Any:
    """An instruction that only computes one result from its inputs."""
    operands = ", ".join(f"${i}" for i in range(len(inputs) + 1))
    return emit(f"{opcode} {operands}", [result], *inputs, pure=True)[0]


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _vector(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def bits(pattern: int) -> Int32:
    """A 32-bit pattern as a constant, whatever its top bit."""
    return Int32(pattern - (pattern >> 31 << 32))


def bitcast(value: Any, kind: Any) -> Any:
    raw: ir.Value = value.ir_value()
    return kind(raw if raw.type == kind.mlir_type else llvm.bitcast(kind.mlir_type, raw))


def quotient(dividend: Int32, divisor: Int32 | int) -> Int32:
    """Division of non-negative numbers, without the sign fix-up that `//` compiles to."""
    return Int32(Uint32(dividend) // Uint32(divisor))


def divide(dividend: Int32, divisor: Int32 | int) -> tuple[Int32, Int32]:
    """Quotient and remainder of non-negative numbers."""
    whole = quotient(dividend, divisor)
    return whole, dividend - whole * divisor


def shift_right(word: Int32, count: Int32 | int) -> Int32:
    """A shift that brings in zeros."""
    return Int32(Uint32(word) >> Uint32(count))


def mask_and_flip(word: Int32, mask: int, flip: Int32 | int) -> Int32:
    """`(word & mask) ^ flip` as one instruction; the compiler spends two on two constants."""
    flip = bits(flip) if isinstance(flip, int) else flip
    return emit("lop3.b32 $0, $1, $2, $3, 0x6a", [Int32], word, bits(mask), flip, pure=True)[0]


def pack_pair(dtype: type, low: Float32, high: Float32) -> Int32:
    """Round two floats to a 16-bit type, in one word."""
    return compute(f"cvt.rn.{FLOAT_SUFFIX[dtype]}x2.f32", Int32, high, low)


def unpack_pair(dtype: type, word: Int32) -> list[Float32]:
    """The two 16-bit floats of a word, low half first."""
    if dtype is cutlass.BFloat16:
        return [bitcast(word << 16, Float32), bitcast(word & bits(0xFFFF0000), Float32)]
    widen = "{ .reg .f16 lo, hi; mov.b32 {lo, hi}, $2; cvt.f32.f16 $0, lo; cvt.f32.f16 $1, hi; }"
    return emit(widen, [Float32, Float32], word, pure=True)


def load(space: str, address: Any, count: int = 1, kind: type = Int32, when: Boolean | None = None) -> list:
    """`count` words (1, 2 or 4) from "global", "shared" or "shared::cluster" memory."""
    return emit(
        f"ld.{space}{_vector(count)}.b32 {registers(0, count)}, [${count}]",
        [kind] * count,
        address,
        when=when,
    )


def store(space: str, address: Any, words: Sequence[Any], when: Boolean | None = None) -> None:
    emit(
        f"st.{space}{_vector(len(words))}.b32 [$0], {registers(1, len(words))}",
        [],
        address,
        *words,
        when=when,
    )


def load_narrow(space: str, address: Any, width: int, when: Boolean | None = None) -> Int32:
    """8 or 16 bits, zero-extended."""
    return emit(f"ld.{space}.u{width} $0, [$1]", [Int32], address, when=when)[0]


def store_narrow(space: str, address: Any, word: Int32, width: int, when: Boolean | None = None) -> None:
    """The low 8 or 16 bits of a word."""
    emit(f"st.{space}.u{width} [$0], $1", [], address, word, when=when)


def load_matrices(address: Int32, transposed: bool = False) -> list[Int32]:
    """Four matrices of 8 rows x 16 bytes; lane i gives the address of row i % 8 of matrix i // 8."""
    opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return emit(f"{opcode} {registers(0, 4)}, [$4]", [Int32] * 4, address)


def transpose(word: Int32) -> Int32:
    """Of the 8 x 8 matrix of 16-bit values that a warp holds, a word to a lane."""
    return emit("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1", [Int32], word)[0]


def store_matrices_transposed(address: Int32, words: Sequence[Int32]) -> None:
    """The reverse of `load_matrices`, with each 8 x 8 matrix of 16-bit values transposed."""
    emit("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $2, $3, $4}", [], address, *words)


def copy_async(target: Int32, source: Int64, past_end: Boolean, when: Boolean | None = None) -> None:
    """Start copying 16 bytes to shared memory, or 16 zeros if the source is `past_end`."""
    emit("cp.async.cg.shared.global [$0], [$1], 16, $2", [], target, source, past_end, when=when)


def copy_bulk(target: Int32, source: Int64, size: Int32, barrier: Int32) -> None:
    """Start copying `size` bytes to shared memory, which count towards an mbarrier. From sm_90."""
    # On sm_120, `shared::cluster` becomes a call of the driver, which reserves gigabytes for its stack.
    opcode = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
    emit(f"{opcode} [$0], [$1], $2, [$3]", [], target, source, size, barrier)


def send(target: Int32, words: Sequence[Any], barrier: Int32, when: Boolean | None = None) -> None:
    """Start storing four words in a block of the cluster, where they count towards an mbarrier."""
    opcode = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
    emit(f"{opcode} [$0], {registers(1, 4)}, [$5]", [], target, *words, barrier, when=when)


def mma(operand: type, a: Sequence[Int32], b: Sequence[Int32], sums: Sequence[Any]) -> list[Any]:
    """One warp-wide 16 x 8 product over 32 bytes of K, added to `sums`."""
    if operand in (cutlass.Int8, cutlass.Uint8):
        shape = "m16n8k32.row.col.s32.{0}8.{0}8.s32".format("s" if operand is cutlass.Int8 else "u")
    else:
        shape = "m16n8k16.row.col.f32.{0}.{0}.f32".format(FLOAT_SUFFIX[operand])
    operands = ", ".join([registers(0, 4), registers(4, 4), registers(8, 2), registers(10, 4)])
    return emit(f"mma.sync.aligned.{shape} {operands}", [type(sums[0])] * 4, *a, *b, *sums)


def address_in_block(address: Int32, rank: Int32 | int) -> Int32:
    """Where another block of the cluster keeps what this one keeps at `address`."""
    return compute("mapa.shared::cluster.u32", Int32, address, rank)


def funnel(high: Int32, low: Int32, count: Int32 | int) -> Int32:
    """The word that starts `count % 32` bits below the top of `high` and runs on into `low`."""
    return compute("shf.l.wrap.b32", Int32, low, high, count)


def exp2(value: Float32) -> Float32:
    return compute("ex2.approx.ftz.f32", Float32, value)


def select(condition: Boolean, chosen: Any, otherwise: Any) -> Any:
    """Between words, without a branch. It has the type of `chosen`."""
    return compute("selp.b32", type(chosen), chosen, type(chosen)(otherwise), Boolean(condition))


def select_fields(condition: Boolean, chosen: Any, otherwise: Any) -> Any:
    """Between two NamedTuples of a kernel's arguments, which can't be indexed as it runs."""
    pairs = zip(chosen, otherwise, strict=True)
    return type(chosen)(*(type(new)(cutlass.select_(condition, new, old)) for new, old in pairs))


def either(condition: Boolean, first: Any, second: Any) -> Int32:
    """As `select`, for integers, in a form that the compiler can see through."""
    return Int32(cutlass.select_(condition, Int32(first), Int32(second)))


def even_share(count: Int32, parts: Int32, part: Int32) -> tuple[Int32, Int32]:
    """Where a part starts, and its size."""
    share, spare = divide(count, parts)
    return part * share + cutlass.min(part, spare), share + Int32(part < spare)


def larger(first: Float32, second: Float32) -> Float32:
    """It passes over a NaN."""
    return compute("max.f32", Float32, first, second)


def rsqrt(value: Float32) -> Float32:
    return compute("rsqrt.approx.f32", Float32, value)


def reciprocal(value: Float32) -> Float32:
    return compute("rcp.approx.ftz.f32", Float32, value)
