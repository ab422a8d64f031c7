"""`decode_compressed`: QTIP's trellis-coded weights as a dense matrix."""

from typing import NamedTuple

import torch

from cute_lowbit.formats.qtip import trellis
from cute_lowbit.formats.qtip.trellis import HASH_BITS, TILE
from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.checks import integer
from cute_lowbit.runtime.devices import Device, check_target
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch
from cute_lowbit.runtime.recipe import Recipe

_WORDS = (torch.int16, torch.uint16, torch.float16, torch.bfloat16)
_SQUARE = 2 * TILE
# A state of more than 32 weights would span rows of a tile.
_MAX_LOG_PER_STATE = 5
_MAX_BITS = 32
_RESIDENT_STEP = 32 * 1024
# An SM loads this much of the table in the time that it then saves on one weight.
_TABLE_BYTES_PER_WEIGHT = 8
_SM_THREADS = 1024


def decode_compressed(
    L: int,
    S: int,
    R: int,
    V: int,
    m: int,
    k: int,
    compressed: torch.Tensor,
    expanded_lut: torch.Tensor,
    *,
    backend: str = "auto",
) -> torch.Tensor:
    """The [m, k] weights of `compressed`, which is in QTIP's kernel layout, in the table's dtype.

    States have L bits and give 2**V weights of R bits each; `expanded_lut` is [2**L, 2**V]. S is ignored.
    """
    L, R = integer("L", L, 1, HASH_BITS), integer("R", R, 1, _MAX_BITS)
    V, m, k = integer("V", V, 0, _MAX_LOG_PER_STATE), integer("m", m, 0), integer("k", k, 0)
    if m % _SQUARE or k % _SQUARE:
        raise ValueError(f"m and k are {m} and {k}; wanted multiples of {_SQUARE}")
    checks.tensor("compressed", compressed, _WORDS)
    checks.tensor("expanded_lut", expanded_lut)
    if compressed.numel() != R * m * k // 16:
        raise ValueError(
            f"compressed has {compressed.numel()} words; wanted R * m * k / 16 = {R * m * k // 16}"
        )
    if expanded_lut.shape != (2**L, 2**V):
        raise ValueError(
            f"expanded_lut has shape {list(expanded_lut.shape)}; wanted [2**L, 2**V] = {[2**L, 2**V]} "
            "(V is a logarithm here, unlike in quip_params)"
        )
    checks.same_device("compressed", compressed, expanded_lut=expanded_lut)
    return qtip_decode(backend, compressed, expanded_lut, R, m, k)


def _recipe(device: Device, lut: torch.Tensor, bits: int, weights: int) -> tuple[Recipe, int]:
    """The kernel, and its blocks per SM. Every SM has to load the table, which only a large matrix repays."""
    resident = min(lut.nbytes, device.shared_bytes // _RESIDENT_STEP * _RESIDENT_STEP)
    if lut.nbytes % 16 or weights * _TABLE_BYTES_PER_WEIGHT < resident * device.sm_count:
        resident = 0
    # Anything but pairs of 16-bit weights from short strings takes more registers than a full block has.
    is_light = lut.shape[1] > 1 and lut.itemsize <= 2 and bits <= 4
    threads = _SM_THREADS if resident and is_light else _SM_THREADS // 4
    arguments = (len(lut).bit_length() - 1, bits, lut.shape[1], lut.itemsize, resident, threads)
    return Recipe(f"{__name__}_kernel.Decode", arguments), 1 if resident else _SM_THREADS // threads


class Arguments(NamedTuple):
    words: Pointer
    lut: Pointer
    out: Pointer
    squares: Int
    across: Int
    most_blocks: Int
    pdl: Int


@operation(returns=1)
def qtip_decode(choice: Choice, words: Buffer, lut: Buffer, bits: int, n: int, k: int) -> Plan:
    out, device = lut.new_empty((n, k)), choice.for_kernels
    if not n * k:
        return Plan(results=(out,))
    if device is None:
        return call(trellis.decode_compressed, (words, lut, bits, n, k), out)
    check_target(device)
    recipe, blocks_per_sm = _recipe(device, lut, bits, n * k)
    sizes = (n * k // _SQUARE**2, k // _SQUARE, blocks_per_sm * device.sm_count)
    return launch(recipe, Arguments(words, lut, out, *sizes, settings.switches.pdl), out)
