"""Hadamard transforms of each 128 values, with their scales, on the way into products and out of them.

One launch serves all the products that share an input. On their side, tokens are padded to whole blocks.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from cute_lowbit.ops import hadamard_matrices
from cute_lowbit.ops.steps import Gate
from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.arguments import Int, Optional, Pointer
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch, resized
from cute_lowbit.runtime.recipe import Recipe

BLOCK = 128
ROW_MULTIPLE = 8
"""Kernels take rows that start on 16 bytes."""
# Up to here, every warp of `NARROW` is resident at once.
_FEW_BLOCKS_PER_SM = 32


class Side(NamedTuple):
    """One transform. Its static tensors are padded, and with `Routes` hold each expert's in turn."""

    scales: Buffer
    bias: Buffer | None
    gain: Buffer
    """A power of two, which the way in multiplies by and the way out divides by."""
    width: int
    """Without the padding."""


class Routes(NamedTuple):
    """Row r is expert `ids[r]` on row `r // fan_out` of x. An id out of range writes nothing."""

    ids: Buffer
    experts: int
    fan_out: int


class Kind(NamedTuple):
    """What a kernel is compiled for."""

    inbound: bool
    interleaves: bool
    dtype: torch.dtype
    scales: torch.dtype
    bias: torch.dtype | None
    parts: int
    gate: Gate | None
    adds: bool
    is_routed: bool


class BlockTile(NamedTuple):
    vector: int
    """The values that a lane holds, side by side."""
    threads: int

    @property
    def lanes(self) -> int:
        """That share a block."""
        return BLOCK // self.vector


NARROW = BlockTile(4, 128)
"""For few tokens: the fewest instructions from a load to its store."""
WIDE = BlockTile(8, 256)
"""For many. More values to a lane would save shuffles, but an H100 is slower with so few warps."""


class Part(NamedTuple):
    padded: Pointer
    """The product's input, or its sums."""
    scales: Pointer
    bias: Pointer
    gain: Pointer
    width: Int
    first_block: Int
    """Among those of all the parts of a token."""
    first_column: Int
    """Of the plain rows."""


class RouteArguments(NamedTuple):
    ids: Pointer
    id_bytes: Int
    experts: Int
    fan_out: Int


class Arguments(NamedTuple):
    plain: Pointer
    """x, or the output."""
    residual: Pointer
    pitch: Int
    """Values in a row of those."""
    blocks: Int
    blocks_per_token: Int
    pdl: Int
    parts: Optional
    routes: Optional


def padded(size: int) -> int:
    return BLOCK * ceil_div(size, BLOCK)


def interleaved(index: Any) -> Any:
    """Where a value of a block goes, if they are interleaved: bits 1 and 2 change places with 5 and 6."""
    return index & 0b0011001 | (index & 0b0000110) << 4 | (index & 0b1100000) >> 4


def interleave(x: torch.Tensor) -> torch.Tensor:
    """The same for whole blocks along the last dimension. It is its own inverse."""
    return x.unflatten(-1, (-1, 4, 4, 4, 2)).transpose(-4, -2).reshape(x.shape)


def hadamard(x: torch.Tensor) -> torch.Tensor:
    """Of each block along the last dimension, in fp32. It is its own inverse."""
    signs = x.new_zeros((1, 1), dtype=torch.int32)  # No odd factor.
    return hadamard_matrices.transform(x.float(), signs, BLOCK)


def are_alike(sides: Sequence[Side]) -> bool:
    """Whether one launch can take them all."""
    kinds = {(side.scales.dtype, None if side.bias is None else side.bias.dtype) for side in sides}
    return len(kinds) == 1 and not any(side.width % ROW_MULTIPLE for side in sides)


def inbound(
    choice: Choice, x: Buffer, sides: Sequence[Side], interleaves: bool, routes: Routes | None = None
) -> Plan:
    """`H(x * scales) * gain` for each side. The reference takes only one, and no routes."""
    width = padded(x.shape[-1])
    rows = x.shape[:-1] if routes is None else (routes.ids.numel(),)
    outs = [x.new_empty((*rows, width)) for _ in sides]
    if choice.for_kernels is None:
        ((side,), (out,)) = sides, outs
        return call(_inbound, (x, side.scales, side.gain, interleaves), out)
    plan = resized(x, width if x.shape[-1] % ROW_MULTIPLE else x.shape[-1])
    sides = [side._replace(width=plan.result.shape[-1]) for side in sides]
    return plan + _launch(choice, True, interleaves, plan.result, outs, sides, None, None, routes)


def outbound(
    choice: Choice,
    sums: Sequence[Buffer],
    sides: Sequence[Side],
    interleaves: bool = False,
    gate: Gate | None = None,
    residual: Buffer | None = None,
    routes: Routes | None = None,
) -> Plan:
    """`residual + gate(H(sums) / gain * scales + bias)`, side by side, and rounded after each of the three.

    Only sides that `are_alike` may come together, or with a gate or a residual, and only for the kernel.
    """
    width = sides[0].width if gate else sum(side.width for side in sides)
    out = sums[0].new_empty((*sums[0].shape[:-1], width))
    if choice.for_kernels is None:
        ((only,), (side,)) = sums, sides
        return call(_outbound, (only, *side, interleaves), out)
    if width % ROW_MULTIPLE:
        (side,) = sides
        plan = outbound(choice, sums, [side._replace(width=padded(width))], interleaves, routes=routes)
        return plan + resized(plan.result, width)
    return _launch(choice, False, interleaves, out, sums, sides, gate, residual, routes)


def _inbound(x: torch.Tensor, scales: torch.Tensor, gain: torch.Tensor, interleaves: bool) -> torch.Tensor:
    result = hadamard(torch.nn.functional.pad(x.float(), (0, len(scales) - x.shape[-1])) * scales) * gain
    return (interleave(result) if interleaves else result).to(x.dtype)


def _outbound(sums: torch.Tensor, scales: Any, bias: Any, gain: Any, width: int, interleaves: bool) -> Any:
    result = hadamard(interleave(sums) if interleaves else sums) / gain * scales
    return (result if bias is None else result + bias)[..., :width].to(sums.dtype).contiguous()


def _launch(
    choice: Choice,
    is_inbound: bool,
    interleaves: bool,
    plain: Buffer,
    buffers: Sequence[Buffer],
    sides: Sequence[Side],
    gate: Gate | None,
    residual: Buffer | None,
    routes: Routes | None,
) -> Plan:
    assert choice.device is not None
    checks.half_operand(plain)
    # A gate's two parts are one piece of work, and all inbound parts read the same columns.
    blocks = [*accumulate((padded(side.width) // BLOCK for side in sides), initial=0)]
    columns = accumulate((side.width * (not is_inbound and not gate) for side in sides), initial=0)
    parts = tuple(
        Part(each, *side, *start) for each, side, *start in zip(buffers, sides, blocks, columns, strict=False)
    )
    per_token = blocks[1 if gate else -1]
    total = per_token * buffers[0].shape[:-1].numel()
    routed = () if routes is None else RouteArguments(routes.ids, routes.ids.itemsize, *routes[1:])
    arguments = Arguments(
        plain, residual, plain.shape[-1], total, per_token, settings.switches.pdl, parts, routed
    )
    scales, bias, *_ = sides[0]
    types = (plain.dtype, scales.dtype, None if bias is None else bias.dtype)
    kind = Kind(is_inbound, interleaves, *types, len(sides), gate, residual is not None, routes is not None)
    tile = NARROW if total <= _FEW_BLOCKS_PER_SM * choice.device.sm_count else WIDE
    static = tuple(each for side in sides for each in side[:3])
    recipe = Recipe(f"{__name__}_kernel.BlockHadamard", (kind, tile))
    return launch(recipe, arguments, *(buffers if is_inbound else [plain]), static=static)
