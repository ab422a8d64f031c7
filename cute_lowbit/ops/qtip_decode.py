"""`decode_compressed`: QTIP's trellis-coded weights as a dense matrix."""

import torch

from cute_lowbit.formats import qtip
from cute_lowbit.formats.qtip import HASH_BITS, TILE
from cute_lowbit.ops import checks
from cute_lowbit.ops.checks import dense
from cute_lowbit.ops.qtip import integer
from cute_lowbit.ops.registry import operator
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import (
    Device,
    Unavailable,
    check_backend,
    check_target,
    device_for,
    fall_back,
)
from cute_lowbit.runtime.launch import launcher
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
    return trellis_decode(compressed, expanded_lut, R, m, k, check_backend(backend))


def expand_recipe(device: Device, lut: torch.Tensor, bits: int, weights: int) -> tuple[Recipe, int]:
    """The kernel, and its blocks per SM. Every SM has to load the table, which only a large matrix repays."""
    resident = min(lut.nbytes, device.shared_bytes // _RESIDENT_STEP * _RESIDENT_STEP)
    if lut.nbytes % 16 or weights * _TABLE_BYTES_PER_WEIGHT < resident * device.sm_count:
        resident = 0
    # Anything but pairs of 16-bit weights from short strings takes more registers than a full block has.
    is_light = lut.shape[1] > 1 and lut.itemsize <= 2 and bits <= 4
    threads = _SM_THREADS if resident and is_light else _SM_THREADS // 4
    arguments = (len(lut).bit_length() - 1, bits, lut.shape[1], lut.itemsize, resident, threads)
    return Recipe("expand.Expand", arguments), 1 if resident else _SM_THREADS // threads


def _decoded_like(
    words: torch.Tensor, lut: torch.Tensor, bits: int, n: int, k: int, backend: str
) -> torch.Tensor:
    return lut.new_empty((n, k))


@operator(_decoded_like)
def trellis_decode(
    words: torch.Tensor, lut: torch.Tensor, bits: int, n: int, k: int, backend: str
) -> torch.Tensor:
    device = device_for(words, backend)
    if not n * k:
        return lut.new_empty((n, k))
    if device is not None:
        try:
            check_target(device)
            recipe, blocks_per_sm = expand_recipe(device, lut, bits, n * k)
            launch = launcher(recipe, device)
        except Unavailable as reason:
            fall_back(reason, backend)
        else:
            out = lut.new_empty((n, k))
            sizes = (n * k // _SQUARE**2, k // _SQUARE, blocks_per_sm * device.sm_count)
            launch((dense(words), dense(lut), out), (*sizes, int(settings.dependent_launch)))
            return out
    return qtip.decode_compressed(words, lut, bits, n, k)
