"""`decode_compressed` moves table entries of any kind, bit for bit."""

import numpy as np
import pytest
import torch

from cute_lowbit import decode_compressed
from tests.support import machines, qtip
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU, ONE_OF_EACH, REFERENCE, gpu_only, on


def problem(bits, log_count, m, k, dtype=torch.float16, length=16):
    """The arguments, with random bytes for a table, and the bytes of the answer."""
    words = torch.randint(-(2**15), 2**15, (bits * m * k // 16,), dtype=torch.int16)
    table = torch.randint(0, 256, (2**length, dtype.itemsize << log_count), dtype=torch.uint8)
    want = qtip.decode(words, table.numpy().view(f"V{dtype.itemsize}"), bits, m, k)
    return (length, 9, bits, log_count, m, k), words, table.view(dtype), torch.from_numpy(want.view(np.uint8))


def assert_decodes(machine, sizes, words, lut, want, **simulation):
    with machine.running(**simulation) as run:
        got = decode_compressed(*sizes, *machine.put(words, lut))
    assert got.dtype == lut.dtype
    assert_same_bits(got.view(torch.uint8), want)
    return run


@on(REFERENCE)
def test_autocast_changes_no_bit(machine):
    with torch.autocast("cpu"):
        assert_decodes(machine, *problem(2, 1, 32, 32))


@on(ONE_OF_EACH)
@pytest.mark.parametrize(
    ("bits", "log_count", "dtype"),
    [
        (1, 0, torch.float8_e4m3fn),
        (17, 1, torch.int8),
        (3, 0, torch.bfloat16),
        (8, 3, torch.float64),
        (2, 5, torch.uint16),
        (6, 1, torch.complex128),
    ],
)
def test_any_rate_and_table(machine, bits, log_count, dtype):
    assert_decodes(machine, *problem(bits, log_count, 32, 32, dtype))


@on(ONE_OF_EACH)
@pytest.mark.parametrize(("length", "bits"), [(16, 3), (9, 4), (11, 2)])
def test_a_table_that_is_partly_or_wholly_in_shared_memory(machine, length, bits):
    run = assert_decodes(machine, *problem(bits, 1, 224, 160, length=length), sm_count=1, schedule="late")
    assert run is None or run.launches[0].shared_bytes == min(4 << length, 224 * 1024)


@on(GPU[:1])
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_full_grid(machine, bits):
    assert_decodes(machine, *problem(bits, 1, 2080, 2144))


@gpu_only
def test_more_than_two_billion_weights():
    k, repeats = 4096, 2**31 // (32 * 4096) + 1
    _, words, lut, want = problem(2, 1, 32, k)
    words, lut, want = (each.to(machines.GPU_DEVICE) for each in (words, lut, want))
    got = decode_compressed(16, 9, 2, 1, 32 * repeats, k, words.repeat(repeats), lut)
    assert_same_bits(got[-64:].view(torch.uint8), want.repeat(2, 1))


@on(ONE_OF_EACH)
def test_views_and_empty_matrices(machine):
    sizes, words, lut, want = problem(2, 1, 64, 32)
    words, lut = machine.put(words, lut)
    off_by_one = torch.cat([words[:1], words])[1:]
    for view in (off_by_one, words.repeat_interleave(2)[::2], words.view(torch.uint16).view(8, -1)):
        assert_decodes(machine, sizes, view, lut.T.contiguous().T, want)
    with machine.running():
        assert decode_compressed(*sizes[:4], 0, 32, words[:0], lut).shape == (0, 32)


def test_compiling_and_the_operators_contract():
    sizes, words, lut, want = problem(2, 1, 64, 32)
    compiled = torch.compile(decode_compressed, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(compiled(*sizes, words, lut).view(torch.uint8), want)
    arguments = ("auto", words, lut.view(torch.int16), 2, 64, 32)
    torch.library.opcheck(torch.ops.cute_lowbit.qtip_decode, arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"L": 17}, ValueError, "L is 17; wanted 1 to 16"),
        ({"R": 0}, ValueError, "R is 0"),
        ({"R": 2.0}, TypeError, "R is 2.0; wanted an integer"),
        ({"R": 3}, ValueError, "compressed has 256 words; wanted .* 384"),
        ({"V": 2}, ValueError, "V is a logarithm"),
        ({"m": 128, "k": 16}, ValueError, "128 and 16; wanted multiples of 32"),
        ({"compressed": torch.zeros(256, dtype=torch.int32)}, TypeError, "compressed has dtype int32"),
        ({"expanded_lut": torch.zeros(512, 2)}, ValueError, r"expanded_lut has shape \[512, 2\]"),
        ({"expanded_lut": torch.zeros(2**16, 2, device="meta")}, ValueError, "expanded_lut is on meta"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    tensors = {"compressed": torch.zeros(256, dtype=torch.int16), "expanded_lut": torch.zeros(2**16, 2)}
    with pytest.raises(error, match=message):
        decode_compressed(**{"L": 16, "S": 9, "R": 2, "V": 1, "m": 64, "k": 32, **tensors, **changes})
