"""The Hadamard matrices are QTIP's, and the kernels transform as float64 does."""

import hashlib

import numpy as np
import pytest
import torch

from cute_lowbit.ops import hadamard, hadamard_matrices
from cute_lowbit.ops.hadamard import scaled_hadamard
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.targets import TARGETS
from tests.support import qtip
from tests.support.machines import GPU, ONE_OF_EACH, on

# The first half of the SHA-256 of `numpy.packbits(H > 0)`, for QTIP's own tables.
DIGESTS = {
    12: "5ed24dfa527572b5b0e5d109a4f76020",
    20: "f1f0309c0a997831c5b14dbddf3fa563",
    28: "388c0b2f668d130fd0fab2ba5d9abdac",
    36: "d56db1cfa5877c3f70a790c8f7e5fb4e",
    52: "f80473403896af663db872b78366e32c",
    60: "73c41ef814c170ec7b66c1964ff818e2",
    108: "a213b05e570867de86d61435dc1a2d3d",
    116: "c1d8481cac4c3c6ecfb8358677021a2d",
    124: "80789dd632daacb7c3e2347141a0ef00",
    140: "3c0c825cdc56ba9e289bdb297769bf8e",
    156: "a53703a157ee01fb3492b9b1adf96485",
    172: "891685e890ac3afdc2b0b9515edd890e",
}
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize("order", DIGESTS)
def test_the_factors_are_qtips(order):
    matrix = hadamard_matrices.matrix(order)
    assert hashlib.sha256(np.packbits(matrix > 0).tobytes()).hexdigest()[:32] == DIGESTS[order]
    assert np.array_equal(matrix @ matrix.T, order * np.eye(order))


def test_a_width_has_a_transform_exactly_if_it_is_a_power_of_two_times_a_factor():
    widths = {factor << shift for factor in (1, *DIGESTS) for shift in range(13)}
    assert set(filter(hadamard_matrices.exists, range(1, 5000))) == {
        width for width in widths if width < 5000
    }


def assert_transforms(machine, width, inbound, m=2, runs=1, dtype=FP16, scale_dtype=FP32, **simulation):
    """Within one rounding, plus the 16 bits that the tensor cores get."""
    x, scales = torch.randn(m, runs * width).to(dtype), torch.randn(runs * width).to(scale_dtype)
    bias = None if inbound else torch.randn(runs * width).to(dtype)
    signs = hadamard_matrices.packed_signs(hadamard_matrices.dense_order(width), inbound)
    tensors = machine.put(x, signs, scales, bias, torch.tensor([0.25]))
    with machine.running(**simulation):
        got = scaled_hadamard(machine.backend, *tensors, width, inbound)
    x, scales = x.double().numpy(), scales.double().numpy()
    if inbound:
        want = qtip.transform(x * scales, width, transposed=True) / 4
    else:
        want = qtip.transform(x, width) * 4 * scales + bias.double().numpy()
    assert got.dtype == dtype
    np.testing.assert_allclose(got.cpu().double(), want, torch.finfo(dtype).eps / 2, 2**-16 * abs(want).max())


@on(ONE_OF_EACH)
@pytest.mark.parametrize(("index", "order"), list(enumerate(DIGESTS)))
def test_every_factor(machine, index, order):
    assert_transforms(machine, order << 5 * index % 7, inbound=index % 2 == 0, m=1, runs=2)


@on(ONE_OF_EACH)
@pytest.mark.parametrize(("width", "inbound"), [(1, False), (2, True), (8, False), (4096, True)])
def test_powers_of_two(machine, width, inbound):
    assert_transforms(machine, width, inbound, runs=3, dtype=BF16, scale_dtype=BF16)


@on(ONE_OF_EACH)
@pytest.mark.parametrize(("width", "inbound"), [(4096, False), (28672, True), (11008, False)])
def test_many_tokens_for_the_gpu(machine, width, inbound):
    """A simulated GPU of one SM counts a single token as many."""
    assert_transforms(machine, width, inbound, m=300 if machine.target == "cuda" else 1, sm_count=1)


@on(GPU[:1])
@pytest.mark.parametrize("inbound", [True, False])
@pytest.mark.parametrize("width", [3072, 5120, 8192, 13824, 14336, 28672, 53248])
def test_the_widths_of_llama_models(machine, width, inbound):
    for m in (1, 16, 140):
        assert_transforms(machine, width, inbound, m)


def test_every_tile_fits_every_gpu():
    room = min(Device(target, 1, 0).shared_bytes for target in TARGETS)
    for width in filter(hadamard_matrices.exists, range(1, 2**17 + 1)):
        order = hadamard_matrices.dense_order(width)
        for tile in (hadamard.spread_tile(order, width), hadamard.wide_tile(order, width)):
            assert order * tile.pitch <= room and tile.threads(order) <= 1024
            assert width % (order * tile.columns) == 0 and tile.columns % tile.lanes == 0
