"""The model of a tensor core's float sums gives the bits that an H100 gave for `tensor_cores.records`."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from cute_lowbit.sim import products
from tests.sim import programs, tensor_cores
from tests.support.compare import assert_same_bits


def simulated_and_recorded(instruction, kind):
    with np.load(Path(__file__).parents[1] / "data" / "h100_sums.npz") as recorded:
        inputs, sums = (torch.from_numpy(recorded[key]) for key in (kind, f"{kind}/{instruction}"))
    return tensor_cores.multiply(partial(programs.run, target="sm_90a"), instruction, kind, inputs), sums


@pytest.mark.parametrize("kind", tensor_cores.TYPES)
@pytest.mark.parametrize("instruction", tensor_cores.INSTRUCTIONS)
def test_recorded_sums(instruction, kind):
    assert_same_bits(*simulated_and_recorded(instruction, kind))


@pytest.mark.parametrize("bits", [24, 26])
def test_the_record_tells_one_kept_bit_more_or_less(bits, monkeypatch):
    monkeypatch.setattr(products, "_KEPT_BITS", bits)
    with pytest.raises(AssertionError, match="differ"):
        assert_same_bits(*simulated_and_recorded("mma", "f16"))
