"""The Hadamard transforms of 128 values, with their scales, before and after EXL3's product."""

from typing import Any, NamedTuple

import torch

from cute_lowbit.formats.exl3 import layout
from cute_lowbit.ops import hadamard_matrices
from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch, resized
from cute_lowbit.runtime.recipe import Recipe

BLOCK = 128
_ROW_MULTIPLE = 8
# Up to here, every warp of `NARROW` is resident at once.
_FEW_BLOCKS_PER_SM = 32


class Side(NamedTuple):
    """The static tensors of one transform. They are padded to whole blocks."""

    inbound: bool
    scales: Buffer
    bias: Buffer | None
    gain: Buffer


class Types(NamedTuple):
    x: torch.dtype
    """Also the output's."""
    scales: torch.dtype
    bias: torch.dtype | None


class TransformTile(NamedTuple):
    """A lane holds `pieces` of `vector` values side by side, spread evenly over a block of 128."""

    vector: int
    pieces: int
    threads: int

    @property
    def lanes(self) -> int:
        """That share a block."""
        return BLOCK // (self.vector * self.pieces)


NARROW = TransformTile(4, 1, 128)
"""For few tokens: the fewest instructions from a load to its store."""
WIDE = TransformTile(8, 4, 128)
"""For many: two shuffles for a value in place of five, and 16 bytes in every load and store."""


class Arguments(NamedTuple):
    x: Pointer
    scales: Pointer
    bias: Pointer
    gain: Pointer
    out: Pointer
    blocks: Int
    blocks_per_token: Int
    width: Int
    """Of a token without padding: x's on the way in, and the output's on the way out."""
    pdl: Int


def hadamard(x: torch.Tensor) -> torch.Tensor:
    """Of each block along the last dimension, in fp32. It is its own inverse."""
    signs = x.new_zeros((1, 1), dtype=torch.int32)  # No odd factor.
    return hadamard_matrices.transform(x.float(), signs, BLOCK)


def _reference(x: Any, inbound: bool, scales: Any, bias: Any, gain: Any, width: int) -> torch.Tensor:
    if inbound:
        padded = torch.nn.functional.pad(x.float(), (0, len(scales) - width))
        return layout.interleave(hadamard(padded * scales) * gain).to(x.dtype)
    result = hadamard(x) / gain * scales
    return (result if bias is None else result + bias)[..., :width].to(x.dtype).contiguous()


def plan(choice: Choice, x: Buffer, side: Side, width: int) -> Plan:
    """`H(x * scales) * gain`, padded and interleaved; or `H(x) / gain * scales + bias`, cut to `width`."""
    device, padded = choice.for_kernels, len(side.scales)
    if device is not None and width % _ROW_MULTIPLE:  # Such rows don't start on 16 bytes.
        if side.inbound:
            before = resized(x, padded)
            return before + plan(choice, before.result, side, padded)
        before = plan(choice, x, side, padded)
        return before + resized(before.result, width)
    out = x.new_empty((*x.shape[:-1], padded if side.inbound else width))
    if device is None:
        return call(_reference, (x, *side, width), out)
    checks.half_operand(x)
    blocks = x.shape[:-1].numel() * padded // BLOCK
    tile = NARROW if ceil_div(blocks, device.sm_count) <= _FEW_BLOCKS_PER_SM else WIDE
    types = Types(x.dtype, side.scales.dtype, None if side.bias is None else side.bias.dtype)
    recipe = Recipe(f"{__name__}_kernel.BlockHadamard", (side.inbound, types, tile))
    arguments = Arguments(x, *side[1:], out, blocks, padded // BLOCK, width, settings.switches.pdl)
    return launch(recipe, arguments, out, static=side[1:])
