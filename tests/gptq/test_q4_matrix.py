"""`Q4Matrix` is bit-equal to ExLlama's q4_matrix.cu, and right where that is not."""

import copy

import numpy as np
import pytest
import torch

from cute_lowbit import Q4Matrix, simulate
from cute_lowbit.runtime.devices import Unavailable
from tests.support import golden
from tests.support.compare import assert_same_bits
from tests.support.gptq import checkpoint, packed
from tests.support.machines import GPU, GPU_DEVICE, ONE_OF_EACH, gpu_only, on

everywhere = on(ONE_OF_EACH)


def original(n, k, group_size, **options):
    """Every stored zero occurs, and 15 stands for 16."""
    made = checkpoint(n, k, group_size, version=1, **options)
    return made._replace(zeros=torch.randint(1, 17, made.zeros.shape).numpy())


def check(machine, made, with_g_idx=True, **options):
    tensors = machine.put(*made.tensors())
    with machine.running():
        matrix = Q4Matrix(*tensors[: 3 + with_g_idx], **options)
        weights = matrix.reconstruct()
    order = np.argsort(made.g_idx.numpy(), kind="stable")
    assert_same_bits(matrix.x_map, torch.from_numpy(order).int())
    assert_same_bits(matrix.qweight, packed(made.codes[order], 4))
    assert_same_bits(weights, made.weights(torch.float16)[order])


@everywhere
@pytest.mark.parametrize("case", [case for case in golden.cases("gptq") if "x_map" in case.values[0]])
def test_golden_vectors(machine, case):
    with machine.running():
        matrix = Q4Matrix(*machine.put(*(case[name] for name in ("qweight", "qzeros", "scales", "g_idx"))))
        weights = matrix.reconstruct()
    assert_same_bits(matrix.x_map, case["x_map"])
    assert_same_bits(matrix.qweight, case["qweight_seq"])
    if "w_seq" in case:
        assert_same_bits(weights, case["w_seq"])


@everywhere
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(("n", "k", "group_size"), [(8, 8, -1), (40, 576, 128), (1000, 24, 12), (16, 40, 3)])
def test_short_last_groups_and_groups_that_split_a_word(machine, n, k, group_size, act_order):
    check(machine, original(n, k, group_size, act_order=act_order))


@everywhere
def test_a_row_shard_with_uneven_and_missing_groups(machine):
    shard = original(24, 512, 16, act_order=True).inputs(slice(64, 104))
    assert len(shard.g_idx.unique()) < len(shard.scales)
    check(machine, shard)


@everywhere
def test_without_g_idx(machine):
    check(machine, original(16, 96, 32), with_g_idx=False)
    check(machine, original(16, 576, 128), with_g_idx=False, group_size=128)


@everywhere
def test_every_kind_of_scale_rounds_once(machine):
    made = original(64, 128, 8)
    scales = torch.randint(-(2**15), 2**15, (16, 64)).short().view(torch.float16)
    check(machine, made._replace(scales=scales.nan_to_num()))
    with pytest.raises(ValueError, match="wanted finite numbers"):
        check(machine, made._replace(scales=scales))


@on([machine for machine in ONE_OF_EACH if machine.values[0].target in ("cpu", "cuda")])
def test_groups_of_more_than_32767_rows(machine):
    check(machine, original(8, 70000, 35000, act_order=True))


@on(GPU[:1])
def test_real_sizes(machine):
    check(machine, original(4104, 2120, 128, act_order=True))


@everywhere
def test_the_callers_tensors_are_neither_changed_nor_kept(machine):
    made = original(16, 64, 16, act_order=True)
    tensors = machine.put(*(tensor.clone() for tensor in made.tensors()))
    with machine.running():
        first, second = copy.deepcopy(Q4Matrix(*tensors)), Q4Matrix(*tensors)
        want = first.reconstruct()
        for tensor, untouched in zip(tensors, made.tensors(), strict=True):
            assert_same_bits(tensor, untouched)
            tensor.zero_()
        assert_same_bits(second.reconstruct(), want)


@everywhere
def test_views_as_inputs_and_as_out(machine):
    made = original(16, 64, 16)
    qweight, qzeros, scales, g_idx = machine.put(*made.tensors())
    room = scales.new_zeros(64 * 16 + 2)
    with machine.running():
        matrix = Q4Matrix(*(tensor.T.contiguous().T for tensor in (qweight, qzeros, scales)), g_idx.long())
        for out in (scales.new_empty(64, 16), scales.new_empty(16, 64).T, room[1:-1].view(64, 16)):
            assert matrix.reconstruct(out) is out
            assert_same_bits(out, made.weights(torch.float16))
    assert room[0] == room[-1] == 0


def test_a_doubtful_group_size_is_never_guessed_in_silence():
    with pytest.raises(ValueError, match="K = 576 is no multiple of the 5 rows of scales; wanted group_size"):
        Q4Matrix(*original(8, 576, 128).tensors()[:3])
    with pytest.raises(ValueError, match=r"groups of 128 with a short last one.*wanted group_size"):
        Q4Matrix(*original(8, 192, 128).tensors()[:3])
    made = original(8, 64, 16)
    with pytest.raises(ValueError, match=r"g_idx is all zeros.*wanted group_size"):
        Q4Matrix(*made.tensors()[:3], torch.zeros_like(made.g_idx))
    matrix = Q4Matrix(*made.tensors()[:3], torch.zeros_like(made.g_idx), group_size=16)
    assert_same_bits(matrix.reconstruct(), made.weights(torch.float16))


def test_bad_arguments():
    qweight, qzeros, scales, g_idx = original(16, 64, 16).tensors()
    with pytest.raises(ValueError, match="g_idx holds values from 1 to 4; wanted 0 to 3"):
        Q4Matrix(qweight, qzeros, scales, g_idx + 1)
    with pytest.raises(ValueError, match="scales has 4 rows; wanted 2 for K = 64 and group_size 32"):
        Q4Matrix(qweight, qzeros, scales, group_size=32)
    with pytest.raises(TypeError, match="scales has dtype bfloat16; wanted float16"):
        Q4Matrix(qweight, qzeros, scales.bfloat16())
    matrix = Q4Matrix(qweight, qzeros, scales)
    with pytest.raises(ValueError, match=r"out has shape \[16, 64\]; wanted \[64, 16\]"):
        matrix.reconstruct(scales.new_empty(16, 64))
    with pytest.raises(TypeError, match="out has dtype float32"):
        matrix.reconstruct(torch.empty(64, 16))
    with pytest.raises(ValueError, match="out is on meta"):
        matrix.reconstruct(scales.new_empty(64, 16, device="meta"))
    with simulate("sm_80"), pytest.raises(Unavailable, match="needs sm_90a"):
        matrix.reconstruct(backend="wgmma")


def test_operators_are_registered_soundly_and_compile():
    made = original(16, 64, 16)
    qweight, qzeros, scales, g_idx = made.tensors()
    ours = torch.ops.cute_lowbit
    torch.library.opcheck(ours.q4_make_sequential, ("auto", qweight, torch.randperm(64).int()))
    out = scales.new_zeros(64, 16)
    torch.library.opcheck(ours.q4_reconstruct, ("auto", qweight, qzeros, scales, g_idx, out))
    matrix = Q4Matrix(qweight, qzeros, scales)
    doubled = torch.compile(lambda: 2 * matrix.reconstruct(), fullgraph=True, backend="aot_eager")
    assert_same_bits(doubled(), 2 * made.weights(torch.float16))


@gpu_only
def test_more_than_two_to_the_31_weights():
    made, repeats = original(2048, 1024, 128), 1025
    qweight, qzeros, scales = (tensor.to(GPU_DEVICE).repeat(repeats, 1) for tensor in made.tensors()[:3])
    weights = Q4Matrix(qweight, qzeros, scales).reconstruct()
    assert (weights.view(repeats, 1024, 2048) == made.weights(torch.float16).to(GPU_DEVICE)).all()
