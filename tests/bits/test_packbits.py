"""`packbits` and `unpackbits` against NumPy."""

import numpy as np
import pytest
import torch

from cute_lowbit import packbits, unpackbits
from tests.support.bits import (
    PACK_TILE,
    UNPACK_TILE,
    awkward,
    both_orders,
    flags,
    never_falls_back,
    packed,
    random_bytes,
    unpacked,
)
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, on

pytestmark = [on(ONE_OF_EACH), never_falls_back, pytest.mark.usefixtures("running")]

DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64),
    *(torch.uint64, torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


@both_orders
def test_every_length_packs(machine, order):
    for length in (0, 1, 7, 8, 9, 31, 33, 127, 129, PACK_TILE - 1, PACK_TILE, 2 * PACK_TILE + 1):
        x = flags(length)
        assert_same_bits(packbits(machine.put(x), order), packed(x, order))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_bit_but_a_floats_sign_makes_a_one(machine, dtype):
    x, is_one = awkward(dtype, 1003)
    assert_same_bits(packbits(machine.put(x)[1:]), packed(is_one[1:]))


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32, torch.int64], ids=str)
def test_wide_elements_fill_several_blocks(machine, dtype):
    x = torch.randint(-1, 2, (PACK_TILE // dtype.itemsize + 77,)).to(dtype)
    assert_same_bits(packbits(machine.put(x)[3:]), packed(x[3:]))


def test_nan_and_infinity_are_ones(machine):
    x = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf, 0.5, 256, 0])
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2):
        assert packbits(machine.put(x.to(dtype))).tolist() == [0b00111110]


def test_a_view_may_start_and_end_anywhere(machine):
    x = machine.put(flags(PACK_TILE + 100))
    short = [(start, int(torch.randint(1, 80, ()))) for start in range(1, 33, 3)]
    for start, length in [*short, (1, PACK_TILE + 5), (31, PACK_TILE)]:
        view = x[start : start + length]
        assert_same_bits(packbits(view), packed(view))


def test_strided_views_are_flattened_in_index_order(machine):
    x = machine.put(flags(5, 6, 7))
    before = x.clone()
    for view in (x, x.permute(2, 0, 1), x[:, ::2, 1:], x.flatten()[1::3], x[0, 0].expand(3, 7), x[0, 0, 0]):
        assert_same_bits(packbits(view), packed(view))
    assert_same_bits(x, before)


@pytest.mark.parametrize("shape", [(3, 9, 16), (3, 515), (1, 13), (0, 5), ()], ids=str)
def test_any_axis_packs(machine, shape):
    x = flags(*shape)
    for axis in (*range(len(shape) - 1), -1):
        y = packbits(machine.put(x), "little", axis=axis)
        assert y.is_contiguous()
        assert_same_bits(y, packed(x, "little", axis))


@pytest.mark.parametrize("place", [slice(16, 35), slice(3, 22), slice(0, 57, 3)], ids=str)
def test_out_is_filled_and_nothing_beside_it(machine, place):
    x, want = flags(147), random_bytes(64)
    whole = machine.put(want.clone())
    out = whole[place]
    assert packbits(machine.put(x), out=out) is out
    want[place] = packed(x)
    assert_same_bits(whole, want)


def test_out_may_lie_in_the_input(machine):
    x = machine.put(flags(2 * PACK_TILE).byte())
    want = packed(x)
    assert_same_bits(packbits(x, out=x[-len(want) :]), want)


@both_orders
def test_every_length_unpacks(machine, order):
    for size in (0, 1, 2, 7, 9, UNPACK_TILE // 8, UNPACK_TILE // 4 + 1):
        y = machine.put(random_bytes(size + 1))[1:]
        assert_same_bits(unpackbits(y, order), unpacked(y, order))


@both_orders
def test_count_cuts_or_pads(machine, order):
    y = random_bytes(5)
    for count in (0, 1, 7, 17, np.int64(39), 41, 70, UNPACK_TILE + 19, -1, -39, -40):
        assert_same_bits(unpackbits(machine.put(y), order, count=count), unpacked(y, order, count=count))
    assert unpackbits(machine.put(y[:0]), count=3).tolist() == [0, 0, 0]


@pytest.mark.parametrize("count", [None, 11, 16, 45, -3])
def test_any_axis_unpacks(machine, count):
    y = machine.put(random_bytes(4, 3, 5))
    for view, axis in [(y.transpose(0, 2), None), (y, 0), (y[:, ::2], -2), (y, 2), (y[:1, 1], 1)]:
        x = unpackbits(view, axis=axis, count=count)
        assert x.is_contiguous()
        assert_same_bits(x, unpacked(view, axis=axis, count=count))
