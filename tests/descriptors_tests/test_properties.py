"""Seeded properties of words and tiles."""

import dataclasses
import itertools
import random

import pytest

from descriptors import DescriptorError, InstrDescriptor, SmemDescriptor, Tile

NARROW = ["e4m3", "e5m2", "e2m3", "e3m2", "e2m1"]
OPERANDS = {
    "f16": ["f16", "bf16"],
    "tf32": ["tf32"],
    "i8": ["u8", "s8"],
    "f8f6f4": NARROW,
    "mxf8f6f4": NARROW,
    "mxf4": ["e2m1"],
    "mxf4nvf4": ["e2m1"],
}
SWIZZLES = ["none", "32B", "64B", "128B"]
STORAGE = [
    *itertools.product([4, 8, 16, 32], ["K"], SWIZZLES),
    *itertools.product([8, 16], ["MN"], SWIZZLES),
    (32, "MN", "128B_BASE32B"),
]
OPTIONS = {
    **dict.fromkeys(["a_neg", "b_neg", "saturate", "sparse", "ws", "k96"], (True,)),
    **dict.fromkeys(["a_major", "b_major"], ("MN",)),
    **dict.fromkeys(["sparse_id", "a_scale_id", "b_scale_id"], (1, 2, 3)),
    "acc": ("f16",),
    "max_shift": (8, 16, 32),
    "cta_group": (2,),
    "scale": ("ue4m3", "ue8m0"),
    "block": (16, 32),
    "m": (32, 64, 128, 256),
    "n": (8, 24, 64, 96, 128, 200, 256),
}


def walk(kind, rng, steps=400):
    """Change one thing at a time. Yields (the last legal descriptor, the change, the outcome)."""
    scale = {"scale": "ue4m3"} if kind == "mxf4nvf4" else {}
    d = InstrDescriptor(kind, OPERANDS[kind][0], OPERANDS[kind][0], 128, 64, **scale)
    defaults, options = vars(d), {**OPTIONS, "a": OPERANDS[kind], "b": OPERANDS[kind]}
    for _ in range(steps):
        name = rng.choice(list(options))
        try:
            changed = dataclasses.replace(d, **{name: rng.choice([*options[name], defaults[name]])})
        except DescriptorError as error:
            yield d, name, error
        else:
            yield d, name, changed
            d = changed


@pytest.mark.parametrize("kind", OPERANDS)
def test_decode_inverts_encode(kind):
    legal = {d for _, _, d in walk(kind, random.Random(1)) if isinstance(d, InstrDescriptor)}
    assert len(legal) > 30
    for d in legal:
        for word in (d.encode(), d.encode() - (d.encode() >> 31 << 32)):
            assert InstrDescriptor.decode(word, kind, cta_group=d.cta_group, ws=d.ws, block=d.block) == d


@pytest.mark.parametrize("kind", OPERANDS)
def test_the_nearest_shape_is_legal_and_nothing_nearer_is(kind):
    rng = random.Random(2)
    for d, _, _ in itertools.islice(walk(kind, rng), 0, None, 10):
        for name, step in (("m", 16), ("n", 8)):
            wanted = rng.randrange(-20, 300) | 1
            with pytest.raises(DescriptorError) as caught:
                dataclasses.replace(d, **{name: wanted})
            nearest = caught.value.nearest
            assert nearest
            span = range(min(*nearest, wanted), max(*nearest, wanted) + 1)
            assert [v for v in span if v % step == 0 and is_legal(d, **{name: v})] == list(nearest)


def is_legal(d, **changes):
    try:
        dataclasses.replace(d, **changes)
    except DescriptorError:
        return False
    return True


def count_decodable(words, decode):
    count = 0
    for word in words:
        try:
            decoded = decode(word)
        except DescriptorError as error:
            assert error.rule in str(error)
        else:
            assert decoded.encode() == word
            count += 1
    return count


@pytest.mark.parametrize("kind", OPERANDS)
def test_any_instruction_word_decodes_to_itself_or_raises(kind):
    rng = random.Random(3)
    words = [d.encode() ^ 1 << rng.randrange(32) for d, _, _ in walk(kind, rng)]
    words += [rng.getrandbits(32) for _ in range(400)]
    assert 50 < count_decodable(words, lambda word: InstrDescriptor.decode(word, kind)) < 500


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_any_shared_memory_word_decodes_to_itself_or_raises(arch):
    rng, words = random.Random(4), []
    for _ in range(500):
        swizzle = rng.choice(SWIZZLES + ["128B_BASE32B"] * (arch == "sm100"))
        offset = 0 if swizzle == "none" else rng.randrange(8)
        start, lbo, sbo = (16 * rng.getrandbits(14) for _ in range(3))
        d = SmemDescriptor(start, lbo, sbo, swizzle, base_offset=offset, arch=arch)
        assert SmemDescriptor.decode(d.encode(), arch) == d
        assert SmemDescriptor.decode(d.encode() - (d.encode() >> 63 << 64), arch) == d
        words += [d.encode() ^ 1 << rng.randrange(64), rng.getrandbits(64)]
    assert 250 < count_decodable(words, lambda word: SmemDescriptor.decode(word, arch)) < 500


def random_tile(rng, bits, major, swizzle, order):
    width = 16 if swizzle == "none" else int(swizzle.partition("B")[0])
    sparse = rng.random() < 0.4 and (major, swizzle) != ("K", "32B")
    line, k_slice = width * 8 // bits, (512 if sparse else 256) // bits
    rows, k = (8, max(line, k_slice)) if major == "K" else (max(line, 8), k_slice)
    tile = Tile(bits, rows * 2, k * rng.choice([1, 2, 3]), major, swizzle, atom_order=order, sparse=sparse)
    return tile, tile.alignment * rng.randrange(100)


@pytest.mark.parametrize("order", ["MN", "K"])
@pytest.mark.parametrize(("bits", "major", "swizzle"), STORAGE)
def test_addresses_cover_the_tile_exactly_once(bits, major, swizzle, order):
    tile, start = random_tile(random.Random(f"{bits}{swizzle}{order}"), bits, major, swizzle, order)
    addresses = sorted(tile.address(row, k, start) for row in range(tile.rows) for k in range(tile.k))
    assert addresses == [start + index * bits // 8 for index in range(tile.rows * tile.k)]


@pytest.mark.parametrize("order", ["MN", "K"])
@pytest.mark.parametrize(("bits", "major", "swizzle"), STORAGE)
def test_a_stepped_word_reads_the_elements_of_its_slice(bits, major, swizzle, order):
    rng = random.Random(f"{bits}{major}{order}")
    tile, start = random_tile(rng, bits, major, swizzle, order)
    for first_row, j in itertools.product([0, tile.rows // 2], range(len(tile.k_steps))):
        d = SmemDescriptor.decode(tile.descriptor(start).encode() + tile.step(j, row=first_row))
        assert d == tile.descriptor(start, k_slice=j, row=first_row)
        for _ in range(8):
            row, k = rng.randrange(tile.rows - first_row), rng.randrange(tile.slice_k)
            expected = tile.address(first_row + row, j * tile.slice_k + k, start)
            assert d.address(row, k, elem_bits=bits, major=major) == expected
