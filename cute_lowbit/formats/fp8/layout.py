"""The private layout of FP8 weights, which keep their bytes and only change places.

A unit holds its weights as [32 inputs][lane][step][register of the fragment], two bytes each. With scales by
block, four copies of its fp32 scale follow. Without them, a row ends with its last 32 inputs.
"""

import torch
from torch.nn.functional import pad

from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.layers import cpu

BLOCK = 128
READ_K = 32
WEIGHT_BYTES, SCALE_BYTES = UNIT_ROWS * UNIT_K, 16


def encoding(by_block: bool, operand: torch.dtype, sm: int) -> Encoding:
    converts = sm >= (89 if by_block or operand == torch.float16 else 100)
    return Encoding(
        f"{__package__}.decoder.Fp8Decoder",
        (("by_block", by_block),),
        operand,
        WEIGHT_BYTES + SCALE_BYTES * by_block,
        (4 if converts else 16) + 20 * by_block,
        extra_registers=8,
        scales_features=not by_block,
    )


def cpu_decoder(by_block: bool) -> cpu.Decoder:
    return cpu.Decoder(__package__, WEIGHT_BYTES + SCALE_BYTES * by_block, (("BY_BLOCK", by_block),))


def _in_rows(weights: torch.Tensor) -> torch.Tensor:
    """[tile, ..., 512 bytes] seen as pairs [tile, row half, g, ..., 8 inputs, t]."""
    pairs = weights.view(torch.int16).unflatten(-1, (8, 4, 4, 2))
    return pairs.movedim((-1, -4, -3), (1, 2, -1))


def _reads(weights: torch.Tensor, by_block: bool) -> torch.Tensor:
    if by_block:
        weights = weights.unflatten(1, (-1, WEIGHT_BYTES + SCALE_BYTES))[..., :WEIGHT_BYTES]
    return weights.unflatten(-1, (-1, UNIT_ROWS * READ_K))


def unit_scales(weights: torch.Tensor) -> torch.Tensor:
    """A view: [tile, unit, copy]."""
    return weights.unflatten(1, (-1, WEIGHT_BYTES + SCALE_BYTES))[..., WEIGHT_BYTES:].view(torch.float32)


def pack(codes: torch.Tensor, block_scales: torch.Tensor | None) -> torch.Tensor:
    """uint8 [tiles, bytes] from a checkpoint's bytes."""
    by_block, (n, k) = block_scales is not None, codes.shape
    codes = pad(codes, (0, -k % (UNIT_K if by_block else READ_K), 0, -n % UNIT_ROWS)).contiguous()
    tiles, width = len(codes) // UNIT_ROWS, codes.shape[1]
    weights = codes.new_empty((tiles, UNIT_ROWS * width + width // UNIT_K * SCALE_BYTES * by_block))
    pairs = _in_rows(_reads(weights, by_block))
    pairs.copy_(codes.view(torch.int16).view(pairs.shape))
    if block_scales is not None:
        unit_scales(weights).copy_(block_scales.repeat_interleave(BLOCK // UNIT_ROWS, 0)[:tiles, :, None])
    return weights


def unpack(weights: torch.Tensor, by_block: bool) -> torch.Tensor:
    """float8, with the padding of both axes."""
    return _in_rows(_reads(weights, by_block)).reshape(len(weights) * UNIT_ROWS, -1).view(torch.float8_e4m3fn)
