"""The norm and gate kernels, against float64."""

import pytest
import torch

from cute_lowbit.ops.norm_act import norm_act
from tests.ops.common import assert_near, by_kernel, normalised
from tests.support.machines import ONE_OF_EACH, on


@on(ONE_OF_EACH)
@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 72), (torch.bfloat16, 4104)], ids=str)
def test_residual_and_norm(machine, dtype, width):
    x, y, weight = (torch.randn(shape).to(dtype) for shape in [(2, 1, width), (2, 1, width), (width,)])
    x[1] *= 300  # Its squares overflow fp16.
    residual, addend, held = machine.put(x.clone(), y, weight)
    with by_kernel(machine):
        alone = norm_act("auto", "copy", residual, None, held, 0.5)
        added = norm_act("auto", "add", residual, addend, held, 0.5)
    assert residual.cpu().equal(x + y)
    assert_near(alone, normalised(x.double(), weight, 0.5), 2)
    assert_near(added, normalised((x + y).double(), weight, 0.5), 2)


@on(ONE_OF_EACH)
@pytest.mark.parametrize(
    ("activation", "dtype"), [("silu", torch.float16), ("relu2", torch.bfloat16)], ids=str
)
def test_gate(machine, activation, dtype):
    x, weight = (3 * torch.randn(2, 2 * 1032)).to(dtype), torch.randn(1032).to(dtype)
    x[0, 0] = -200
    gates, up = x.double().chunk(2, dim=-1)
    norm = machine.put(weight) if activation == "relu2" else None
    with by_kernel(machine):
        got = norm_act("auto", activation, machine.put(x), None, norm, 1e-5)
    if norm is not None:
        assert_near(got, normalised(gates.clamp(min=0) ** 2 * up, weight, 1e-5), 4)
    else:
        assert_near(got, gates / (1 + (-gates).exp()) * up, 2)
