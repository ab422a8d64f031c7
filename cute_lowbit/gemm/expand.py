"""Packed weights as dense 16-bit ones, through their own decoder, for the product that a gradient needs."""

from typing import NamedTuple

import torch

from cute_lowbit.gemm.arguments import MAX_SCALE_EDGES, Matrix
from cute_lowbit.gemm.common.smem import Regions, whole_lines
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.devices import check_target
from cute_lowbit.runtime.hardware import ceil_div, shared_room
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, launch
from cute_lowbit.runtime.recipe import Recipe

PITCH, SKEW = 2 * UNIT_K + 16, 32
"""Bytes for each feature of a patch, and after every eighth. They spread both of its sides over all banks."""
BLOCKS_PER_SM = 4
"""At most. While one waits at a barrier, the others keep the memory busy."""
_TILES = 8


class Arguments(NamedTuple):
    weights: Pointer
    table: Pointer
    scales: Pointer
    x_map: Pointer
    out: Pointer
    n: Int
    columns: Int
    pitch: Int
    """Bytes per tile of weights."""
    scale_width: Int
    scale_edges: tuple[Int, Int, Int]
    patches_down: Int
    patches: Int
    blocks: Int
    pdl: Int


def regions(encoding: Encoding, tiles: int) -> Regions:
    patch = tiles * (UNIT_ROWS * PITCH + 2 * SKEW)
    return Regions(table=whole_lines(encoding.table_bytes), units=tiles * encoding.unit_bytes, patch=patch)


def expanded(choice: Choice, matrix: Matrix, k: int, dtype: torch.dtype) -> Plan:
    """The first k inputs' weights, as [k, N], with their scales and without the bias.

    An input's weights lie together, so undoing an `x_map` costs nothing: it only names the row to write.
    """
    device, encoding, n = choice.for_kernels, matrix.encoding, matrix.n
    assert device is not None
    check_target(device)
    _, scales, width, edges = matrix.scales or (None, None, n, ())
    first, second, third = (*edges, *[n] * MAX_SCALE_EDGES)[:MAX_SCALE_EDGES]
    columns, down = k if matrix.x_map is None else len(matrix.x_map), ceil_div(n, _TILES * UNIT_ROWS)
    size, patches = regions(encoding, _TILES).total, down * ceil_div(columns, UNIT_K)
    resident = max(b for b in range(1, BLOCKS_PER_SM + 1) if size <= shared_room(device.shared_bytes, b))
    arguments = Arguments(
        *(matrix.weights, matrix.table, scales, matrix.x_map, buffer(k, n, dtype=dtype)),
        n=n,
        columns=columns,
        pitch=matrix.weights.nbytes * UNIT_ROWS // n,
        scale_width=width,
        scale_edges=(first, second, third),
        patches_down=down,
        patches=patches,
        blocks=min(patches, resident * device.sm_count),
        pdl=settings.switches.pdl,
    )
    options = (encoding, dtype, None if scales is None else scales.dtype, _TILES)
    return launch(Recipe(f"{__name__}_kernel.Expand", options), arguments, arguments.out)


def transposed_product(choice: Choice, matrix: Matrix, y: Buffer, k: int) -> Plan:
    """`y[..., N] @ weights[N, k]` by cuBLAS, for 16-bit y. It may lack the features that are padding."""
    plan = expanded(choice, matrix, k, y.dtype)
    return plan + dense_product(y, plan.result)


def dense_product(y: Buffer, turned: Buffer) -> Plan:
    """With weights as `expanded` gives them."""
    return call(_multiply, (y, turned), y.new_empty((*y.shape[:-1], len(turned))))


def _multiply(y: torch.Tensor, turned: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(y, turned[:, : y.shape[-1]])
