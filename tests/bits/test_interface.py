"""Bad arguments, backends, targets, and PyTorch's compiler."""

import numpy as np
import pytest
import torch

from cute_lowbit import packbits, segment_packbits, simulate, unpackbits
from cute_lowbit.ops.packbits.plans import every_kernel
from cute_lowbit.ops.packbits.segments import checked_offsets
from cute_lowbit.runtime.devices import Device, Unavailable
from cute_lowbit.runtime.plan import Choice
from tests.support.bits import (
    SEGMENT_TILE,
    flags,
    never_falls_back,
    offsets,
    packed,
    packed_segments,
    random_bytes,
    unpacked,
)
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, on

pytestmark = never_falls_back

X, Y, INDPTR = torch.ones(10, dtype=torch.bool), torch.ones(2, dtype=torch.uint8), offsets([3, 7])
BAD_CALLS = [
    (lambda: packbits([1, 0]), TypeError, "x is a list"),
    (lambda: packbits(X.cfloat()), TypeError, "x has dtype torch.complex64"),
    (lambda: packbits(X, "Big"), ValueError, "bitorder is 'Big'"),
    (lambda: packbits(X, axis=1), ValueError, "axis is 1; wanted -1 to 0"),
    (lambda: packbits(X, axis=0.0), TypeError, "axis is 0.0"),
    (lambda: packbits(X, backend="cuda"), ValueError, "backend is 'cuda'"),
    (lambda: packbits(X, out=Y.int()), TypeError, "out has dtype int32"),
    (lambda: packbits(X, out=Y[:1]), ValueError, r"out has shape \[1\]; wanted \[2\]"),
    (lambda: packbits(X, out=Y[:1].expand(2)), ValueError, r"out has strides \[0\]"),
    (lambda: packbits(X, out=Y.to("meta")), ValueError, "out is on meta"),
    (lambda: unpackbits(X), TypeError, "y has dtype bool; wanted uint8"),
    (lambda: unpackbits(Y, None), ValueError, "bitorder is None"),
    (lambda: unpackbits(Y, count=-17), ValueError, "count is -17; wanted at least -16"),
    (lambda: unpackbits(Y, count=True), TypeError, "count is True"),
    (lambda: segment_packbits(X, [0, 10]), TypeError, "indptr is a list"),
    (lambda: segment_packbits(X, INDPTR, "l"), ValueError, "bitorder is 'l'"),
    (lambda: segment_packbits(X, INDPTR.float()), TypeError, "indptr has dtype float32"),
    (lambda: segment_packbits(X, INDPTR[None]), ValueError, "indptr has shape"),
    (lambda: segment_packbits(X, INDPTR[:0]), ValueError, "indptr has 0 entries"),
    (lambda: segment_packbits(X, INDPTR[:1].expand(2**31)), ValueError, "indptr has 2147483648 entries"),
    (lambda: segment_packbits(X, INDPTR, out=Y[None]), ValueError, "out has shape"),
    (lambda: segment_packbits(X, INDPTR, out=Y[:1]), ValueError, "out has 1 bytes; wanted at least 2"),
    (lambda: segment_packbits(X, INDPTR, output_indptr=INDPTR[:2]), ValueError, "output_indptr has 2"),
    (lambda: segment_packbits(X, INDPTR, output_indptr=INDPTR), ValueError, r"output_indptr\[1\] is 3"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[case[2] for case in BAD_CALLS])
def test_bad_arguments_are_named_before_any_launch(call, error, message):
    with simulate("sm_90a") as run, pytest.raises(error, match=message):
        call()
    assert not run.launches


def all_three(x, indptr, **options):
    y = packbits(x, **options)
    return y, unpackbits(y, count=x.shape[0], **options), *segment_packbits(x, indptr, **options)


def check_all_three(got, x, indptr):
    for mine, want in zip(got, (packed(x), (x != 0).byte(), *packed_segments(x, indptr)), strict=True):
        assert_same_bits(mine, want)


@pytest.mark.parametrize("target", ["sm_80", "sm_100a", "sm_120a"])
def test_other_targets_run_one_kernel_each(target):
    x, indptr = flags(300), offsets([9, 0, 200, 88], start=3)
    with simulate(target) as run:
        check_all_three(all_three(x, indptr), x, indptr)
    assert len(run.launches) == 3


@on(ONE_OF_EACH)
def test_the_reference_can_be_asked_for_anywhere(machine):
    x, indptr = flags(300), offsets([9, 0, 200, 88])
    with machine.running() as run:
        check_all_three(all_three(*machine.put(x, indptr), backend="torch"), x, indptr)
    assert run is None or not run.launches


def test_a_kernel_asked_for_by_name_needs_a_gpu():
    with pytest.raises(Unavailable, match="needs CUDA tensors"):
        packbits(X, backend="mma")


def test_a_build_holds_every_kernel():
    recipes = {recipe for plan in every_kernel(Choice(Device("sm_90a", 132))) for recipe in plan.recipes}
    kinds = sorted(recipe.kernel.rpartition(".")[2] for recipe in recipes)
    assert kinds == ["PackBits"] * 4 + ["PackSegments"] * 4 + ["UnpackBits"]


def test_a_long_segment_is_shared_between_blocks():
    """The same bytes in one segment or in eight take the same blocks, and about the same work."""
    x, runs = flags(2 * SEGMENT_TILE), []
    for lengths in ([len(x)], [len(x) // 8] * 8):
        with simulate("sm_90a") as run:
            segment_packbits(x, offsets(lengths))
        assert [launch.grid[0] for launch in run.launches] == [2]
        runs.append(run.instructions.total())
    assert runs[0] == pytest.approx(runs[1], rel=0.25)


def test_segments_beyond_two_to_the_32_elements():
    x = torch.from_numpy(np.zeros(2**32 + 300, bool))  # Pages that are never touched take no memory.
    x[-400:] = flags(400)
    indptr = offsets([9, 0, 200, 188], start=len(x) - 397, dtype=torch.int64)
    with simulate("sm_90a"):
        assert_same_bits(segment_packbits(x, indptr)[0], packed_segments(x, indptr)[0])


@pytest.mark.parametrize(("size", "dtype"), [(2**31 - 1, torch.int32), (2**31, torch.int64)])
def test_new_offsets_are_int64_only_when_they_must_be(size, dtype):
    new_indptr, total = checked_offsets(torch.tensor([0, 1, 8 * size - 7]), 2**35)
    assert (new_indptr.tolist(), new_indptr.dtype, total) == ([0, 1, size], dtype, size)


@on(ONE_OF_EACH)
def test_inputs_may_require_gradients(machine):
    x, indptr = torch.randn(20).relu(), offsets([3, 17])
    with machine.running():
        got = all_three(machine.put(x.clone()).requires_grad_(), machine.put(indptr))
    check_all_three(got, x, indptr)


def test_meta_tensors_get_shapes():
    y = packbits(torch.empty(3, 17, device="meta"), axis=1)
    assert (y.shape, unpackbits(y, axis=0, count=-1).shape) == ((3, 3), (23, 3))


@on(ONE_OF_EACH)
def test_one_compiled_graph_serves_every_size(machine):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def compiled(x, indptr, out, output_indptr, matrix):
        segment_packbits(x, indptr, "little", out=out, output_indptr=output_indptr)
        return all_three(x, indptr), packbits(matrix, axis=0), unpackbits(matrix, "little", axis=-1)

    torch.compiler.reset()
    for stance, lengths in [("default", [9, 0, 70]), ("fail_on_recompile", [100, 1, 0, 31, 5])]:
        x, indptr, matrix = flags(sum(lengths)), offsets(lengths), random_bytes(4 * len(lengths), lengths[0])
        want, new_indptr = packed_segments(x, indptr, "little")
        arguments = machine.put(x, indptr, random_bytes(len(want)), new_indptr, matrix)
        with machine.running(), torch.compiler.set_stance(stance):
            three, columns, rows = compiled(*arguments)
        check_all_three(three, x, indptr)
        assert_same_bits(arguments[2], want)
        assert_same_bits(columns, packed(matrix, axis=0))
        assert_same_bits(rows, unpacked(matrix, "little", axis=-1))


@on([ONE_OF_EACH[0], ONE_OF_EACH[-1]])
@pytest.mark.parametrize("name", ["pack_bits", "unpack_bits", "pack_segments", "pack_new_segments"])
def test_opcheck(machine, name):
    x, y, indptr = machine.put(flags(40), random_bytes(5), offsets([16, 0, 24]))
    arguments = {
        "pack_bits": (x, y, 0),
        "unpack_bits": (y, x.byte(), 0),
        "pack_segments": (x, indptr, indptr // 8, y),
        "pack_new_segments": (x, indptr),
    }[name]
    torch.library.opcheck(getattr(torch.ops.cute_lowbit, name).default, (*arguments, True, "auto"))
