"""Random bits, and how NumPy packs them."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from cute_lowbit.ops.packbits import plans

# Elements of one byte that a block covers.
PACK_TILE, SEGMENT_TILE = (16 * threads * loads for threads, loads in (plans.PACK_BLOCK, plans.SEGMENT_BLOCK))
UNPACK_TILE = 16 * plans.UNPACK_THREADS
both_orders = pytest.mark.parametrize("order", ["big", "little"])
never_falls_back = pytest.mark.filterwarnings("error:cute_lowbit is using:RuntimeWarning")


def flags(*shape):
    return torch.rand(shape) < 0.5


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def awkward(dtype, length):
    """Elements with one bit set or none, so that every bit has to be looked at; and which are not zero."""
    width = 8 * dtype.itemsize
    bit = torch.randperm(length) % (2 * width)
    raw = np.packbits((bit[:, None] == torch.arange(width)).numpy(), bitorder="little")
    is_minus_zero = (bit == width - 1) & dtype.is_floating_point
    return torch.from_numpy(raw).view(dtype), (bit < width) & ~is_minus_zero


def packed(x, order="big", axis=None):
    return torch.from_numpy(np.packbits(x.cpu().numpy() != 0, axis, order))


def unpacked(y, order="big", axis=None, count=None):
    return torch.from_numpy(np.unpackbits(y.cpu().numpy(), axis, count, order))


def offsets(lengths, start=0, dtype=torch.int32):
    return torch.from_numpy(np.cumsum([start, *lengths])).to(dtype)


def packed_segments(x, indptr, order="big"):
    """`y` and `new_indptr`."""
    x = x.cpu().numpy().ravel()
    parts = [np.packbits(x[start:end] != 0, bitorder=order) for start, end in pairwise(indptr.tolist())]
    return torch.from_numpy(np.concatenate([np.uint8([]), *parts])), offsets(map(len, parts))
