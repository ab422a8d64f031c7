"""EXL3's rings, reordered for the decoders in `decoder`. No bit is added.

A *run* is 32 weights that follow each other in a ring: outputs g and g + 8 of the tile, on all 16 inputs.
An MMA would have four lanes share it, but cutting states is cheaper when one lane has it all. So lane
`4g + t` takes run g of the unit's tiles 2t and 2t + 1, and the inputs are *interleaved* to match.

A lane's two runs make `2 * bits` words. The unit holds them in *planes* of up to four words from each lane.
"""

from collections.abc import Iterator
from functools import cache

import torch

from cute_lowbit.formats.exl3 import trellis
from cute_lowbit.formats.exl3.trellis import STATE_BITS, swap_halves
from cute_lowbit.formats.trellises import TILE, banded_product, bands
from cute_lowbit.gemm.spec import UNIT_K, Encoding
from cute_lowbit.ops.hadamard_blocks import interleave
from cute_lowbit.runtime.hardware import WARP

RUN = 32
WORD_BITS = 32
# Where `mma.sync` on int8 is at least as fast as on 16-bit floats, and memory outruns the decoder.
_SUMS_ON_TENSOR_CORES = ("sm_80", "sm_90a")


def unit_bytes(bits: float) -> int:
    return int(TILE * UNIT_K * bits) // 8


def planes(bits: float) -> list[int]:
    """The words that each takes from a lane."""
    fours, rest = divmod(int(2 * bits), 4)
    return [4] * fours + [size for size in (2, 1) if rest & size]


def pack(stored: torch.Tensor) -> torch.Tensor:
    """A checkpoint's `trellis` -> a new byte matrix with a row for each tile of outputs."""
    columns, rows, length = stored.shape
    runs = swap_halves(stored).reshape(columns // 8, 4, 2, rows, 8, length // 8)
    lanes = swap_halves(runs.permute(3, 0, 4, 1, 2, 5).reshape(rows, columns // 8, WARP, length // 4))
    parts = lanes.split([2 * size for size in planes(length / TILE)], -1)
    return torch.cat([part.flatten(2) for part in parts], 2).flatten(1).view(torch.uint8)


def random_units(bits: float, n: int, k: int, generator: torch.Generator) -> tuple[torch.Tensor, None]:
    shape = (n // TILE, k // UNIT_K * unit_bytes(bits))
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8), None


def rings(units: torch.Tensor, bits: float) -> torch.Tensor:
    """[tile of outputs, tile of inputs, 16 * bits], for any rows of what `pack` gave."""
    halves = units.view(torch.int16).unflatten(1, (-1, unit_bytes(bits) // 2))
    parts = halves.split([2 * WARP * size for size in planes(bits)], -1)
    lanes = swap_halves(torch.cat([part.unflatten(-1, (WARP, -1)) for part in parts], -1))
    return lanes.reshape(len(units), -1, 8, 8, int(2 * bits)).transpose(2, 3).flatten(3).flatten(1, 2)


def unpack(units: torch.Tensor, bits: float) -> torch.Tensor:
    """The inverse of `pack`."""
    return swap_halves(rings(units, bits).transpose(0, 1)).contiguous()


def decode(units: torch.Tensor, codebook: str, bits: float, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """The matrix of weights, in bands of rows."""
    table = trellis.values(codebook, dtype, units.device)
    for band in bands(units, int(8 * units.shape[1] / bits)):
        yield trellis.decode(rings(band, bits), table)


def product(x: torch.Tensor, units: torch.Tensor, codebook: str, bits: float) -> torch.Tensor:
    """Of interleaved inputs."""
    return banded_product(interleave(x), decode(units, codebook, bits, x.dtype))


@cache
def windows(bits: float, origin: int) -> tuple[tuple[int, int], ...]:
    """For each weight of a run that starts at bit `origin`: where its window starts, and its byte there.

    A window is 32 bits. It costs a shift unless it is one of the lane's words, and serves up to three states.
    """
    reach, found = range(0, WORD_BITS - STATE_BITS + 1, 8), []
    known = list(range(0, origin + trellis.state_end(RUN - 1, bits), WORD_BITS))
    for weight in range(RUN):
        start = origin + trellis.state_end(weight, bits) - STATE_BITS
        known.append(start)
        window = next(each for each in known if start - each in reach)
        if window != start:
            known.pop()
        found.append((window, (start - window) // 8))
    return tuple(found)


@cache
def encoding(codebook: str, bits: float, operand: torch.dtype, target: str) -> Encoding:
    is_mul1, is_bf16 = codebook == "mul1", operand == torch.bfloat16
    shifts = len({window for window, _ in windows(bits, WORD_BITS) if window % WORD_BITS})
    # Each of a fragment's eight weights is cut out and hashed, and then takes the codebook's own steps.
    own_steps = 16 + 4 * is_bf16 if is_mul1 else 20 + 8 * is_bf16
    plain = Encoding(
        f"{__package__}.decoder.{'ByteSums' if is_mul1 else 'HalfSums'}",
        (("codebook", codebook), ("bits", bits)),
        operand,
        unit_bytes=unit_bytes(bits),
        decode_cost=shifts * 8 // RUN + 16 + own_steps,
        extra_registers=12 if bits <= 4 else 20,
    )
    if not is_mul1 or target not in _SUMS_ON_TENSOR_CORES:
        return plain
    streamed = plain._replace(
        decoder=f"{__package__}.decoder.TensorByteSums",
        decode_cost=plain.decode_cost - 4,  # Two MMAs, at two slots each, for eight dot products.
        extra_registers=36 if target == "sm_80" else 20,
    )
    return plain._replace(streamed=streamed)
