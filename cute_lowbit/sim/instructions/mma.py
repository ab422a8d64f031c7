"""`mma.sync` and Hopper's `wgmma`, whose accumulators live in registers."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from .. import poison
from ..decoding import Instruction, Step, decodes
from ..errors import SimulationError, unsupported
from ..floats import SCALES
from ..lanes import FULL, Array
from ..machine import Warp
from ..ordering import stamp
from ..products import INTEGER_TYPES, Matrix, SharedOperand, multiply_add, undefined_outputs
from ..ptx import Operand
from ..work import Stream, Wait

_WGMMA_SWIZZLES = (16, 128, 64, 32)
_WGMMA_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 3 << 62


def _fragment(warp: Warp, slots: list[int], kind: str, rows: int) -> Matrix:
    """Four lanes share a row. Successive registers go down by 8 rows, and then along K by 16 bytes."""

    def by_row(registers: Array) -> Array:
        return registers.reshape(-1, rows, 16).transpose(1, 0, 2).reshape(rows, -1)

    values, undefined = warp.read_all(slots)
    bad_rows = None if undefined is None else poison.any_along_last(by_row(undefined))
    return Matrix(by_row(values.view(np.uint8)), kind, bad_rows)


@functools.cache
def _places(count: int) -> tuple[Array, Array]:
    """Where a matrix finds its sums among the registers, and the reverse.

    Four lanes share a row. Registers go along by one column, down by 8 rows, then along by 8 columns.
    """
    places = np.arange(count).reshape(-1, 2, 2, 8, 4).transpose(1, 3, 0, 4, 2).reshape(16, -1)
    return places, places.argsort(axis=None).reshape(-1, 32)


def _to_matrix(registers: Array) -> Array:
    return registers.take(_places(registers.size)[0])


def _to_registers(matrix: Array) -> Array:
    return matrix.take(_places(matrix.size)[1])


def _accumulate(
    warp: Warp, a: Matrix, b: Matrix, addends: list[int] | None, results: list[int], saturate: bool
) -> None:
    c, c_undefined = warp.read_all(addends) if addends else (np.zeros((len(results), 32), np.uint32), None)
    d = multiply_add(a, b, _to_matrix(c), truncates=a.scales is None, saturate=saturate)
    bad_addends = None if c_undefined is None else _to_matrix(poison.any_along_last(c_undefined))
    undefined = undefined_outputs(a, b, bad_addends)
    if undefined is not None:
        undefined = _to_registers(undefined)[:, :, None].repeat(4, axis=2)
    warp.write_all(results, _to_registers(d), FULL, undefined)


def _operand_types(instruction: Instruction) -> tuple[str, str]:
    result, a, b, *_ = [*instruction.types, "", ""]
    integers = result == "s32" and a in INTEGER_TYPES and b in INTEGER_TYPES
    if not integers and not (result == "f32" and a == b and a in ("f16", "bf16")):
        raise instruction.unknown()
    return a, b


def scale_lanes(rows: int) -> Array:
    """The lane that gives each row's scales, where both selectors are 0."""
    row = np.arange(rows)
    return 4 * (row % 8) + row // 8


def _block_scaled(instruction: Instruction) -> Step:
    kind, scale = instruction.require("kind::mxf4", "kind::mxf4nvf4"), instruction.require(*SCALES)
    count = 4 if instruction.take("scale_vec::4X") else 2
    for modifier in ("m16n8k64", "e2m1", "e2m1", *(["scale_vec::2X"] if count == 2 else [])):
        instruction.require(modifier)
    if (kind, count) == ("kind::mxf4", 4) or (scale, count) == ("ue4m3", 2):
        raise instruction.unknown()
    d, a, b, c, a_scales = (instruction.slots(operand) for operand in instruction.operands[:5])
    b_scales = instruction.slots(instruction.operands[6])
    selectors = [slot for pair in instruction.operands[5::2] for slot in instruction.slots(pair, "b16")]

    def operand(warp: Warp, codes: list[int], scales: list[int], rows: int) -> Matrix:
        (values, undefined), lanes = warp.read_all(scales), scale_lanes(rows)
        bad_rows = None if undefined is None else poison.any_along_last(undefined[0, lanes, :count])
        used = Matrix(values.view(np.uint8).reshape(32, 4)[lanes, :count], scale, bad_rows)
        return _fragment(warp, codes, "e2m1", rows).scaled(used)

    def run(warp: Warp, mask: int) -> None:
        if any(warp.values[slot].any() for slot in selectors):
            raise unsupported("a selector of scales other than 0")
        _accumulate(warp, operand(warp, a, a_scales, 16), operand(warp, b, b_scales, 8), c, d, False)

    return run


@decodes("mma")
def _mma(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    instruction.ignore(("row", "col"))
    if instruction.take("block_scale"):
        return _block_scaled(instruction)
    instruction.require("m16n8k8", "m16n8k16", "m16n8k32")
    saturate = bool(instruction.take("satfinite"))
    a_type, b_type = _operand_types(instruction)
    d, a, b, c = (instruction.slots(operand) for operand in instruction.operands)
    return lambda warp, mask: _accumulate(
        warp, _fragment(warp, a, a_type, 16), _fragment(warp, b, b_type, 8), c, d, saturate
    )


def _warpgroup(warp: Warp) -> list[Warp]:
    first = warp.index // 4 * 4
    if len(warp.block.warps) < first + 4:
        raise SimulationError("divergence", "wgmma needs a group of four warps")
    return warp.block.warps[first : first + 4]


def _stream(warp: Warp) -> Stream:
    """Each warp counts its own wgmmas, but the four are one agent, as they finish together."""
    if "wgmma" not in warp.streams:
        agent = warp.cluster.agents.add(f"the wgmma of warpgroup {warp.index // 4} of {warp.block.name}")
        for member in _warpgroup(warp):
            member.streams["wgmma"] = Stream(agent)
    return warp.streams["wgmma"]


def _shared_matrix(
    instruction: Instruction, operand: Operand, rows: int, kind: str, transposed: bool
) -> Callable[[Warp, int], Matrix]:
    read_descriptor = instruction.uniform(operand, "b64", "the descriptor")

    def read(warp: Warp, at: int) -> Matrix:
        descriptor = read_descriptor(warp, FULL)
        if descriptor & ~_WGMMA_FIELDS:
            raise SimulationError("descriptor", f"{descriptor:#018x} has reserved bits or a base offset")
        width = _WGMMA_SWIZZLES[descriptor >> 62]
        matrix = SharedOperand(warp.block.shared, descriptor, width, rows, kind, not transposed)
        matrix.announce(warp, at)
        return matrix.read()

    return read


def _a_matrix(instruction: Instruction, kind: str, transposed: bool) -> Callable[[Warp, int], Matrix]:
    operand = instruction.operands[1]
    if isinstance(operand, list):
        slots = instruction.slots(operand)
        return lambda warp, at: _fragment(warp, slots, kind, 16)
    read_all_rows = _shared_matrix(instruction, operand, 64, kind, transposed)

    def read(warp: Warp, at: int) -> Matrix:
        data, _, undefined, _ = read_all_rows(warp, at)
        rows = slice(warp.index % 4 * 16, warp.index % 4 * 16 + 16)
        return Matrix(data[rows], kind, None if undefined is None else undefined[rows])

    return read


@decodes("wgmma.mma_async")
def _wgmma(instruction: Instruction) -> Step:
    """Computes at once, and marks the results and shared operands as in use until a wait covers them."""
    instruction.needs_whole_warp()
    n, saturate = int(instruction.match(r"m64n(\d+)k(16|32)")[1]), bool(instruction.take("satfinite"))
    a_type, b_type = _operand_types(instruction)
    accumulators = instruction.slots(instruction.operands[0])
    options = [instruction.immediate(operand) for operand in instruction.operands[4:]]
    if any(scale != 1 for scale in options[:2]) or len(accumulators) != n // 2:
        raise instruction.unknown()
    read_a = _a_matrix(instruction, a_type, len(options) == 4 and bool(options[2]))
    read_b = _shared_matrix(instruction, instruction.operands[2], n, b_type, bool(options and options[-1]))
    read_adds = instruction.uniform(instruction.operands[3], "pred", "whether to accumulate")

    def run(warp: Warp, mask: int) -> None:
        if not warp.wgmma_fenced:
            raise SimulationError("wgmma-fence", "no wgmma.fence precedes this")
        stream = _stream(warp)
        stream.issued += 1
        at = stamp(stream.agent, stream.issued, instruction.line)
        a, b = read_a(warp, at), read_b(warp, at)
        for slot in accumulators:
            warp.poison[slot] &= poison.BYTES  # wgmmas on one accumulator run in order
        _accumulate(warp, a, b, accumulators if read_adds(warp, mask) else None, accumulators, saturate)
        in_flight = stream.issued << poison.IN_FLIGHT_SHIFT
        for slot in accumulators:
            warp.poison[slot] |= in_flight

    return run


@decodes("wgmma.fence")
def _wgmma_fence(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()

    def run(warp: Warp, mask: int) -> None:
        warp.wgmma_fenced = True

    return run


@decodes("wgmma.commit_group")
def _wgmma_commit(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    return lambda warp, mask: _stream(warp).commit(mask)


@decodes("wgmma.wait_group")
def _wgmma_wait(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    instruction.blocks = True
    allowed = instruction.immediate(instruction.operands[0])

    def run(warp: Warp, mask: int) -> Wait:
        stream, group = _stream(warp), _warpgroup(warp)
        time = stream.awaited(mask, allowed)

        def finish() -> None:
            warp.await_stream(stream, time)
            low, high = poison.BYTES, time + 1 << poison.IN_FLIGHT_SHIFT
            warp.poison = [each & low if low < each < high else each for each in warp.poison]

        def issued_by_all() -> bool:
            return all(_stream(member).issued >= time for member in group)

        return Wait(issued_by_all, finish, lambda: "the rest of its warpgroup to issue the same wgmmas")

    return run
