"""Transforms of 128 values, one at a time. tests/exl3 has them several to a launch, and with routes."""

import pytest
import torch

from cute_lowbit.ops import hadamard_blocks
from cute_lowbit.ops.hadamard_blocks import NARROW, WIDE, Side
from cute_lowbit.runtime.operation import operation
from tests.support import exl3
from tests.support.machines import ONE_OF_EACH, on, sampled

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
# Where each value of three blocks goes.
PLACES = torch.arange(384).view(3, 4, 4, 4, 2).transpose(1, 3).flatten()


@operation()
def _transform(choice, x, scales, bias, gain, width, inbound, interleaves, tile):
    sides = [Side(scales, bias, gain, width)]
    if inbound:
        plan = hadamard_blocks.inbound(choice, x, sides, interleaves)
    else:
        plan = hadamard_blocks.outbound(choice, [x], sides, interleaves)
    assert choice.device is None or plan.recipes[0].arguments[-1] == tile
    return plan


@on(ONE_OF_EACH)
@pytest.mark.parametrize("inbound", [True, False])
@pytest.mark.parametrize(
    ("width", "dtype", "scale_dtype", "tile", "interleaves"),
    sampled(
        [
            (*case, interleaves)
            for case in [(267, FP16, FP16, NARROW), (328, BF16, FP32, WIDE), (384, FP16, BF16, WIDE)]
            for interleaves in (True, False)
        ],
        lambda width, *case: width != 384 and case[-1],
    ),
)
def test_transforms(machine, inbound, width, dtype, scale_dtype, tile, interleaves):
    m = 3 if tile == NARROW else 2001 if machine.target == "cuda" else 23
    x, scales = torch.randn(m, width if inbound else 384).to(dtype), torch.randn(384).to(scale_dtype)
    bias, gain = None if inbound else torch.randn(384).to(dtype), torch.tensor([0.25])
    with machine.running(sm_count=1):
        tensors = machine.put(x, scales, bias, gain)
        got = _transform(machine.backend, *tensors, width, inbound, interleaves, tile).cpu()
    places = PLACES if interleaves else slice(None)
    if inbound:
        want = exl3.transform(torch.nn.functional.pad(x.double(), (0, 384 - width)) * scales) / 4
        exl3.assert_close(got[:, places], want, roundings=1)
    else:
        exl3.assert_close(got, (4 * exl3.transform(x[:, places]) * scales + bias)[:, :width], roundings=1)
