"""The private layout of FP4 weights. Codes and scales keep their bytes, and only change places.

A unit holds, in this order:

- the codes of its first 64 inputs, as [lane][steps 0, 2, 1, 3][register of the fragment], a byte each;
- its scales, as [g][row g or g + 8][block];
- the codes of the other 64 inputs. A row's last unit goes without these if it has no such inputs.

The same bytes feed a block-scaled MMA, whose step is 64 inputs, at one `prmt` for each register. For MXFP4
a lane reads its own 16 bytes. For NVFP4, lane `4g + t` reads the 8 bytes at `8 * (t // 2)` of lanes
`4g + 2 * (t % 2)` and the next. That shuffles inputs only within a block, which the quantiser of activations
does too. Scales are ready as they lie.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from cute_lowbit.formats.fp4.numbers import MXFP4_BLOCK, NVFP4_BLOCK
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, BlockScale, Encoding
from cute_lowbit.layers import cpu
from cute_lowbit.runtime.hardware import ceil_div

HALF_K = UNIT_K // 2
HALF_BYTES = UNIT_ROWS * HALF_K // 2
BYTE_ORDER = {
    NVFP4_BLOCK: (0, 1, 4, 5, 2, 3, 6, 7),
    MXFP4_BLOCK: (0, 8, 4, 12, 1, 9, 5, 13, 2, 10, 6, 14, 3, 11, 7, 15),
}
"""In which a block-scaled MMA meets the bytes of a block."""
MOST_PLAIN_EXPONENT = 128
"""Up to this MXFP4 scale, a code needs one multiplication."""


class Layout(NamedTuple):
    block: int
    """Inputs that share a scale."""
    large_scales: bool = False
    """Whether some MXFP4 scale is over `MOST_PLAIN_EXPONENT`."""

    @property
    def scale_bytes(self) -> int:
        return UNIT_ROWS * UNIT_K // self.block

    @property
    def unit_bytes(self) -> int:
        return 2 * HALF_BYTES + self.scale_bytes


def encoding(layout: Layout, operand: torch.dtype, converts: bool, scales_features: bool) -> Encoding:
    """`converts` says whether the target has a `cvt` from E2M1."""
    name, cost = ("Nvfp4", 19) if layout.block == NVFP4_BLOCK else ("Mxfp4", 18)
    cost = 9 if converts else cost
    if layout.large_scales:
        name, cost = "LargeMxfp4", cost + 4 * (not converts) + 12 * (operand == torch.float16)
    return Encoding(
        f"{__package__}.decoder.{name}Decoder",
        (("converts", converts),),
        operand,
        layout.unit_bytes,
        cost,
        extra_registers=8 * layout.large_scales,
        scales_features=scales_features,
    )


def cpu_decoder(layout: Layout) -> cpu.Decoder:
    return cpu.Decoder(__package__, layout.unit_bytes, (("BLOCK", layout.block),))


def block_scaled(layout: Layout, plain: Encoding) -> Encoding:
    """For FP4 tensor cores, from the `encoding` of the same weights."""
    scale = "ue4m3" if layout.block == NVFP4_BLOCK else "ue8m0"
    return plain._replace(
        decoder=f"{__package__}.decoder.CodesDecoder",
        options=(("block", layout.block),),
        decode_cost=8,
        extra_registers=0,
        block_scale=BlockScale(scale, layout.block, f"{__package__}.activations_kernel.QuantiseToFp4", plain),
    )


def _parts(units: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of whole units, whose axes run as a checkpoint's do.

    Codes are [tile, row half, g, unit, half, step // 2, step % 2, input // 8, t], and scales are
    [tile, row half, g, unit, block].
    """
    halves = units.unfold(2, HALF_BYTES, HALF_BYTES + layout.scale_bytes)
    codes = halves.unflatten(3, (8, 4, 2, 2, 2, 2)).permute(0, 8, 3, 1, 2, 6, 5, 7, 4)
    return codes, units[..., HALF_BYTES:-HALF_BYTES].unflatten(2, (8, 2, -1)).permute(0, 3, 2, 1, 4)


def pack(codes: torch.Tensor, scales: torch.Tensor, layout: Layout) -> torch.Tensor:
    """uint8 [tiles, bytes] from a checkpoint's bytes."""
    n, k = len(codes), 2 * codes.shape[1]
    units = codes.new_empty((ceil_div(n, UNIT_ROWS), ceil_div(k, UNIT_K), layout.unit_bytes))
    for part, given, inputs in zip(_parts(units, layout), (codes, scales), (2, layout.block), strict=True):
        part.copy_(pad(given, (0, -k % UNIT_K // inputs, 0, -n % UNIT_ROWS)).reshape(part.shape))
    rows = units.flatten(1)
    return rows[:, :-HALF_BYTES].clone() if -k % UNIT_K >= HALF_K else rows


def unpack(weights: torch.Tensor, k: int, layout: Layout) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes of codes and scales, for all rows of the tiles."""
    units = pad(weights, (0, -weights.shape[1] % layout.unit_bytes)).unflatten(1, (-1, layout.unit_bytes))
    codes, scales = (part.reshape(len(weights) * UNIT_ROWS, -1) for part in _parts(units, layout))
    return codes[:, : k // 2], scales[:, : k // layout.block]
