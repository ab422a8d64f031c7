"""`ldmatrix`, `stmatrix` and `movmatrix`, which move 8 x 8 matrices of 16-bit elements."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..decoding import Instruction, Step, decodes
from ..lanes import FULL, Array
from ..machine import Warp
from ..memory import WINDOW_SHIFT, WINDOWS
from .loads_stores import load_shared, store_shared


def _matrix_rows(instruction: Instruction, operand: int) -> tuple[Callable[[Warp], Array], bool]:
    """Reads the row addresses of ldmatrix or stmatrix, and says whether it transposes."""
    instruction.needs_whole_warp()
    instruction.require("m8n8")
    rows = 8 * int(instruction.require("x1", "x2", "x4")[1])
    window = 0 if instruction.take("shared", "shared::cta") else WINDOWS["shared"] << WINDOW_SHIFT
    read = instruction.address(instruction.operands[operand])
    mask, start = FULL >> 32 - rows, np.array(window)
    return lambda warp: read(warp, mask)[:rows] - start, bool(instruction.take("trans"))


def _arrange(matrices: Array, transposed: bool, *shape: int) -> Array:
    """Eight rows of eight 16-bit elements are also 32 lanes of two, so this serves in both directions."""
    if transposed:
        matrices = (
            matrices.ravel().view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).ravel().view(matrices.dtype)
        )
    return matrices.reshape(-1, *shape)


@decodes("ldmatrix")
def _load_matrices(instruction: Instruction) -> Step:
    results, (rows, transposed) = instruction.slots(instruction.operands[0]), _matrix_rows(instruction, 1)

    def run(warp: Warp, mask: int) -> None:
        data, undefined = load_shared(warp, rows(warp), 16, instruction.line)
        undefined = None if undefined is None else _arrange(undefined, transposed, 32, 4)
        warp.write_all(results, _arrange(data, transposed, 128).view(np.uint32), mask, undefined)

    return run


@decodes("stmatrix")
def _store_matrices(instruction: Instruction) -> Step:
    sources, (rows, transposed) = instruction.slots(instruction.operands[1]), _matrix_rows(instruction, 0)

    def run(warp: Warp, mask: int) -> None:
        values, undefined = warp.read_all(sources)
        undefined = None if undefined is None else _arrange(undefined, transposed, 16)
        data = _arrange(values.view(np.uint8), transposed, 16)
        store_shared(warp, rows(warp), (data, undefined), instruction.line)

    return run


@decodes("movmatrix")
def _transpose_matrix(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    instruction.ignore(("m8n8", "trans"))
    result, source = (instruction.slots(operand) for operand in instruction.operands)

    def run(warp: Warp, mask: int) -> None:
        values, undefined = warp.read_all(source)
        undefined = None if undefined is None else _arrange(undefined, True, 32, 4)
        warp.write_all(result, _arrange(values.view(np.uint8), True, 128).view(np.uint32), mask, undefined)

    return run
