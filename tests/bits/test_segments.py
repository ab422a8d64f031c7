"""`segment_packbits` against NumPy."""

import numpy as np
import pytest
import torch

from cute_lowbit import segment_packbits
from tests.support.bits import (
    SEGMENT_TILE,
    awkward,
    both_orders,
    flags,
    never_falls_back,
    offsets,
    packed_segments,
    random_bytes,
)
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, on

pytestmark = [on(ONE_OF_EACH), never_falls_back, pytest.mark.usefixtures("running")]

LAYOUTS = {
    "no segments": [],
    "only empty ones": [0, 0, 0],
    "every short length": range(41),
    "ends on a tile's edge": [SEGMENT_TILE - 8, 3, 0, 0, SEGMENT_TILE, 1],
    "one long among tiny": [1, 0, 2 * SEGMENT_TILE + 5, 1, 1, 9],
    "more in a tile than its window holds": [1, 0, 9, 3] * 200,
    "crowded at the start": [2] * 600 + [3 * SEGMENT_TILE],
    "crowded at the end": [3 * SEGMENT_TILE] + [2] * 600,
    "long runs of empty ones": [0] * 700 + [77] + [0] * 40_000 + [SEGMENT_TILE] + [0] * 700,
}


def check(machine, x, indptr, order="big"):
    got = segment_packbits(*machine.put(x, indptr), order)
    for mine, numpys in zip(got, packed_segments(x, indptr, order), strict=True):
        assert_same_bits(mine, numpys)


@pytest.mark.parametrize(("order", "want"), [("big", [0xC0, 0x5E]), ("little", [0x03, 0x7A])])
def test_a_worked_example(machine, order, want):
    x, indptr = machine.put(torch.tensor([1, 1, 0, 0, 1, 0, 1, 1, 1, 1]), torch.tensor([0, 3, 3, 10]))
    y, new_indptr = segment_packbits(x, indptr, order)
    assert (y.tolist(), new_indptr.tolist(), new_indptr.dtype) == (want, [0, 1, 1, 2], torch.int32)


@pytest.mark.parametrize("lengths", LAYOUTS.values(), ids=LAYOUTS)
def test_awkward_layouts(machine, lengths):
    check(machine, flags(sum(lengths)), offsets(lengths))


@pytest.mark.parametrize("seed", range(8))
def test_random_segments_of_a_part_of_x(machine, seed):
    random = np.random.default_rng(seed)
    longest = 4 ** (1 + seed)
    count = min(3 * SEGMENT_TILE // longest + 2, 400)
    lengths = random.integers(longest, size=count) * (random.random(count) < 0.8)
    indptr = offsets(lengths, random.integers(100), (torch.int32, torch.int64)[seed % 2])
    check(machine, flags(int(indptr[-1] + random.integers(40))), indptr, random.choice(["big", "little"]))


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int16, torch.bfloat16, torch.int32, torch.float32, torch.float64], ids=str
)
def test_any_bit_but_a_floats_sign_makes_a_one(machine, dtype):
    indptr = offsets([5, 0, SEGMENT_TILE // dtype.itemsize, 70], start=3)
    x, is_one = awkward(dtype, int(indptr[-1]))
    assert_same_bits(segment_packbits(*machine.put(x, indptr))[0], packed_segments(is_one, indptr)[0])


def test_views_of_x_and_of_the_offsets(machine):
    x = machine.put(flags(20, 30))
    indptr = machine.put(offsets([9, 50, 0, 101]).repeat_interleave(2))[::2]
    for view in (x, x.T, x.flatten()[5:], x.flatten()[::3]):
        assert_same_bits(segment_packbits(view, indptr)[0], packed_segments(view, indptr)[0])


def test_offsets_on_the_cpu_stay_there(machine):
    x, indptr = flags(100), offsets([9, 0, 91], dtype=torch.int64)
    y, new_indptr = segment_packbits(machine.put(x), indptr)
    assert (y.device.type, new_indptr.device.type) == (machine.device, "cpu")
    assert_same_bits(y, packed_segments(x, indptr)[0])


@pytest.mark.parametrize("place", [slice(16, 60), slice(3, 60), slice(0, 80, 2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_roomy_out_keeps_its_other_bytes(machine, place, dtype):
    x, indptr, want = flags(200), offsets([9, 0, 150, 41]), random_bytes(80)
    y, new_indptr = packed_segments(x, indptr)
    x, indptr, new_indptr, whole = machine.put(x, indptr, new_indptr.to(dtype), want.clone())
    out = whole[place]
    got = segment_packbits(x, indptr, out=out, output_indptr=new_indptr)
    assert got[0] is out
    assert got[1] is new_indptr
    want[place][: len(y)] = y
    assert_same_bits(whole, want)


@both_orders
def test_slices_of_the_offsets_fill_their_own_parts_of_out(machine, order):
    indptr = offsets([20, SEGMENT_TILE + 30, 3, 200, 9])
    x = flags(int(indptr[-1]))
    want, new_indptr = packed_segments(x, indptr, order)
    x, indptr, new_indptr, out = machine.put(x, indptr, new_indptr, random_bytes(len(want)))
    for part in (slice(0, 2), slice(4, 6), slice(1, 3), slice(2, 5)):
        segment_packbits(x, indptr[part], order, out=out, output_indptr=new_indptr[part])
    assert_same_bits(out, want)


def test_spare_room_after_a_segment_is_zeroed(machine):
    x, indptr, spaced = flags(100), offsets([9, 60, 31]), offsets([16, SEGMENT_TILE // 8, 16])
    y, new_indptr = packed_segments(x, indptr)
    want = torch.zeros(int(spaced[-1]), dtype=torch.uint8)
    for start, part in zip(spaced, y.split(new_indptr.diff().tolist()), strict=False):
        want[start : start + len(part)] = part
    x, indptr, spaced, out = machine.put(x, indptr, spaced, random_bytes(len(want)))
    assert_same_bits(segment_packbits(x, indptr, out=out, output_indptr=spaced)[0], want)


def test_either_result_may_be_given_alone(machine):
    x, indptr = flags(100), offsets([9, 0, 91])
    want, new_indptr = packed_segments(x, indptr)
    for given in ({"out": machine.put(random_bytes(len(want)))}, {"output_indptr": machine.put(new_indptr)}):
        got = segment_packbits(*machine.put(x, indptr), **given)
        assert_same_bits(got[0], want)
        assert_same_bits(got[1], new_indptr)


@pytest.mark.parametrize("seed", range(12))
def test_bad_offsets_stay_inside_the_tensors(machine, seed):
    """The simulator faults on any stray access. Elsewhere, the bytes around `out` show stray stores."""
    random = np.random.default_rng(seed)
    dtype, count = (torch.int32, torch.int64)[seed % 2], (2, 30, 600)[seed % 3]
    good = offsets(random.integers(3000 // count, size=count), dtype=dtype)
    x, before = flags(int(good[-1])), random_bytes(32 + 16 + int(good[-1]) // 8)
    indptr, output_indptr = good.clone(), packed_segments(x, good)[1].to(dtype)
    limits = torch.iinfo(dtype)
    wild = [limits.min, limits.max, limits.max // 8, -1, 0, 7, len(before), len(x) + 1, 2**30]
    for spoilt in ([indptr], [output_indptr], [indptr, output_indptr])[seed // 4]:
        places = random.integers(count + 1, size=1 + count // 2)
        spoilt[places] = torch.tensor(random.choice(wild, len(places)), dtype=dtype)
    output_indptr[0], output_indptr[-1] = -(seed % 4), limits.max  # Or there would be nothing to write.
    x, indptr, output_indptr, whole = machine.put(x, indptr, output_indptr, before.clone())
    segment_packbits(x, indptr, out=whole[16:-16], output_indptr=output_indptr)
    assert not torch.equal(whole.cpu(), before)
    assert_same_bits(whole[:16], before[:16])
    assert_same_bits(whole[-16:], before[-16:])


def test_an_empty_x_is_not_read_whatever_the_offsets_say(machine):
    x, indptr, out = machine.put(flags(0), offsets([16, 16]), random_bytes(4))
    assert segment_packbits(x, indptr, out=out, output_indptr=indptr // 8)[0].tolist() == [0] * 4


@pytest.mark.parametrize(
    ("indptr", "message"),
    [
        ([0, 5, 3, 10], "indptr falls from 5 to 3 at entry 2"),
        ([0, 2**31 - 1, -(2**31), 10], "indptr falls from 2147483647 to -2147483648"),
        ([0, 4, 11], "indptr runs from 0 to 11; wanted it within 0 to 10"),
        ([-1, 4], "indptr runs from -1 to 4"),
    ],
)
def test_bad_offsets_are_named(machine, indptr, message):
    with pytest.raises(ValueError, match=message):
        segment_packbits(*machine.put(flags(10), torch.tensor(indptr, dtype=torch.int32)))
