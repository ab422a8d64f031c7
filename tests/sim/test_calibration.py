"""Other people's kernels give exact results, and stop doing so if the simulator's semantics are changed."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.sim import SimulationError, products, program
from cute_lowbit.sim.instructions import bulk_copies, conversions, mma, tcgen05, tcgen05_mma
from tests.sim import calibration

pytestmark = pytest.mark.calibration


@pytest.mark.parametrize("name", calibration.CASES)
def test_exact_results(name):
    for schedule in calibration.case(name).schedules:
        got, expected, _ = (
            calibration.late_run(name) if schedule == "late" else calibration.run(name, schedule)
        )
        assert torch.equal(got, expected), schedule


def test_the_early_free_in_tgv_is_still_reported():
    with pytest.raises(SimulationError, match=r"(?s)\[race\].*tcgen05\.mma.*tcgen05\.dealloc"):
        calibration.run("nvidia-tgv", "eager")


def test_the_fence_rule_asks_for_each_fence_that_cudnn_has():
    *_, reference = calibration.run("cudnn-fences", "late")
    [launch] = reference.launches
    # The first and the last pair are ours, around the allocation.
    fences = list(re.finditer(r"tcgen05\.fence::\w+;", launch.ptx))[2:-2]
    assert len(fences) == 6
    for fence in fences:
        without = replace(launch, ptx=launch.ptx[: fence.start()] + launch.ptx[fence.end() :])
        with simulate("sm_100a", "late") as run, pytest.raises(SimulationError, match=r"\[tcgen05-fence\]"):
            run.waived = reference.waived
            run.execute(without)


@pytest.mark.parametrize("name", ["gluon-int8", "nvidia-int8-ragged", "nvidia-nvfp4", "cudnn-fences"])
def test_no_rule_is_waived_without_need(name, monkeypatch):
    kernel = calibration.case(name)
    waived = set(kernel.waived)
    for rule in waived:
        monkeypatch.setattr(kernel, "waived", waived - {rule})
        with pytest.raises(SimulationError):
            calibration.run(name, "late")


@pytest.mark.parametrize("quarter", range(4))
def test_every_lane_quarter_needs_the_scales(quarter, monkeypatch):
    land = tcgen05_mma._land_copy

    def land_and_spoil(block, rows, tile):
        land(block, rows, tile)
        tile.raw()[0][32 * quarter + 5] ^= 1

    monkeypatch.setattr(tcgen05_mma, "_land_copy", land_and_spoil)
    with pytest.raises(SimulationError, match=r"\[scale-copies\]"):
        calibration.run("nvidia-nvfp4", "late")


def reversed_parts(size):
    """Reverses the order of the parts of `size` bytes in each 32-bit cell of A."""
    return lambda right: lambda cells: right(cells).take(np.arange(32) ^ (4 - size), axis=1)


def no_swizzle(right):
    return lambda addresses, width: addresses


def narrower_swizzle(right):
    return lambda addresses, width: right(addresses, max(16, width // 2))


def shape(name, wrong):
    """`wrong` renumbers the threads and registers of one tcgen05.ld and tcgen05.st shape."""
    return [(tcgen05, "SHAPES", lambda right: right | {name: lambda t, j: right[name](*wrong(t, j))})]


def swap_low_bits(n):
    return n & ~3 | n >> 1 & 1 | n << 1 & 2


def offsets(change):
    """`change` takes and returns a shared-memory descriptor's leading and stride offsets."""

    def wrong(right):
        return lambda start, leading, stride, *rest: right(start, *change(leading, stride), *rest)

    return [(products, "_unit_addresses", wrong)]


def descriptor(**fields):
    return [(tcgen05_mma, "decode_shape", lambda right: lambda *word: right(*word)._replace(**fields))]


def never_adds(right):
    return lambda a, b, accumulator, adds, saturate: right(a, b, accumulator, False, saturate)


def folds_the_other_way(right):
    def put(tile, cells, undefined):
        right(tile, np.roll(cells, cells.shape[1] // 2 * tile._folded, axis=1), undefined)

    return put


# The case that must notice, and the changes: an owner, a name, and what makes the wrong value from the right.
MISTAKES = {
    "int8 A's byte order": ("triton-int8-a-in-tmem", [(tcgen05_mma, "a_bytes", reversed_parts(1))]),
    "16-bit A's half order": ("nvidia-mixed-int8", [(tcgen05_mma, "a_bytes", reversed_parts(2))]),
    "A's column order": ("gluon-int8", [(tcgen05_mma, "a_bytes", lambda right: lambda c: right(c[:, ::-1]))]),
    "M=64 lanes": (
        "triton-f16-m64",
        [(tcgen05_mma, "half_height_lanes", lambda _: lambda n: n + np.arange(64))],
    ),
    "no swizzle anywhere": (
        "gluon-f16",
        [(products, "swizzle", no_swizzle), (bulk_copies, "swizzle", no_swizzle)],
    ),
    "the MMA's swizzle width": ("gluon-int8", [(products, "swizzle", narrower_swizzle)]),
    "TMA's swizzle width": ("nvidia-mixed-int8", [(bulk_copies, "swizzle", narrower_swizzle)]),
    "the row stride": ("gluon-bf16", offsets(lambda leading, stride: (leading, stride // 2))),
    "the two offsets of an N-major tile": (
        "triton-f16-n-major",
        offsets(lambda leading, stride: (stride, leading)),
    ),
    "16x128b's registers": ("gluon-int8", shape("16x128b", lambda t, j: (t, j ^ 1))),
    "16x128b's threads": ("gluon-bf16", shape("16x128b", lambda t, j: (swap_low_bits(t), j))),
    "16x256b's registers": ("gluon-f16", shape("16x256b", lambda t, j: (t, swap_low_bits(j)))),
    "16x256b's threads": ("nvidia-tgv", shape("16x256b", lambda t, j: (swap_low_bits(t), j))),
    "16x64b": ("gluon-16x64b", shape("16x64b", lambda t, j: (swap_low_bits(t), j))),
    "16x32bx2": ("triton-f16-m64", shape("16x32bx2", lambda t, j: (t, j ^ 1))),
    "32x32b": ("nvidia-mixed-int8", shape("32x32b", lambda t, j: (t, j ^ 1))),
    "unsigned for signed": ("gluon-int8", descriptor(a_type="u8")),
    "f16 for bf16": ("gluon-bf16", descriptor(a_type="f16", b_type="f16")),
    "B's major": ("triton-f16-n-major", descriptor(b_k_major=True)),
    "accumulation": ("gluon-f16", [(tcgen05_mma, "_multiply", never_adds)]),
    "the order of a pair's B": (
        "nvidia-bf16-pair",
        [(tcgen05_mma, "_stack", lambda right: lambda b: right(b[::-1]))],
    ),
    "a pair's M=128 lanes": ("nvidia-f16-pair-m128", [(tcgen05_mma._Tile, "put", folds_the_other_way)]),
    "the nibbles of both operands": (
        "nvidia-to-e2m1",
        [(products, "codes_of", lambda right: lambda data: right(data << 4 | data >> 4))],
    ),
    "the order of cvt's sources": (
        "nvidia-to-e4m3",
        [
            (
                conversions,
                "elementwise",
                lambda right: lambda i, f, *rest: right(i, lambda *a: f(*a[::-1]), *rest),
            )
        ],
    ),
    "the scale ids": ("nvidia-mxfp4", descriptor(scale_ids=(0, 0))),
    "the scales' type": ("triton-nvfp4", descriptor(scale_type="ue8m0")),
    "the scales' columns": (
        "gluon-nvfp4",
        [(tcgen05_mma, "scale_rows", lambda right: lambda cells: right(cells[:, ::-1]))],
    ),
    "the scales' bytes": (
        "nvidia-nvfp4-pair",
        [(tcgen05_mma, "scale_rows", lambda right: lambda cells: right(cells)[..., ::-1])],
    ),
    "tcgen05.cp's rows": (
        "nvidia-nvfp4",
        [(tcgen05_mma, "copied_rows", lambda right: lambda word: right(word).reshape(4, 8).T.ravel())],
    ),
    "mma.sync's scale lanes": (
        "triton-mma-nvfp4",
        [(mma, "scale_lanes", lambda right: lambda rows: right(rows) & ~3)],
    ),
    "wgmma's swizzle codes": ("triton-wgmma-int8", [(mma, "_WGMMA_SWIZZLES", lambda _: (16, 32, 64, 128))]),
}


@pytest.fixture
def fresh_decoding():
    """Decoded programs and address tables hold on to the semantics that they were made with."""
    caches = (program.load, tcgen05._layout, products._unit_addresses, bulk_copies._units)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_semantics_breaks_calibration(mistake, fresh_decoding, monkeypatch):
    name, changes = MISTAKES[mistake]
    for owner, attribute, make_wrong in changes:
        monkeypatch.setattr(owner, attribute, make_wrong(getattr(owner, attribute)))
    try:
        got, expected, _ = calibration.run(name, "late")
    except SimulationError as error:
        assert error.rule in ("poison", "bounds")  # It looked for data where the kernel had put none.
    else:
        assert (got != expected).double().mean() > 0.2
