"""The decode loop's kernels, against float64."""

import pytest
import torch

from cute_lowbit.ops.attention import attend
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


@on(ONE_OF_EACH)
@pytest.mark.parametrize(
    ("dtype", "width", "batch", "position", "sm_count"),
    [(torch.float16, 16, 1, 0, 132), (torch.float16, 16, 1, 530, 132), (torch.bfloat16, 128, 2, 70, 1)],
    ids=str,
)
def test_attention(machine, dtype, width, batch, position, sm_count):
    heads, key_heads, capacity = 4, 2, position + 2
    if machine.target == "cuda" and sm_count == 1:
        batch = 64  # Enough to fill the GPU without splitting the positions.
    qkv = torch.randn(batch, 1, heads + 2 * key_heads, width).to(dtype)
    cache = torch.randn(batch, 2 * key_heads, capacity, width).to(dtype)
    angles = torch.randn(capacity, width // 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    first, second = qkv[:, 0].double().chunk(2, dim=-1)
    turned = torch.complex(first, second) * torch.complex(cos[position].double(), sin[position].double())
    turned = torch.cat([turned.real, turned.imag], dim=-1)
    filled = cache.double()
    filled[:, :, position] = torch.cat([turned[:, heads:-key_heads], qkv[:, 0, -key_heads:]], dim=1)
    keys, values = (t.repeat_interleave(2, dim=1) for t in filled[:, :, : position + 1].chunk(2, dim=1))
    weights = (torch.einsum("bhd,bhpd->bhp", turned[:, :heads], keys) * 0.3).softmax(dim=-1)
    want = torch.einsum("bhp,bhpd->bhd", weights, values).view(batch, 1, -1)

    tables = machine.put(torch.cat([cos, cos], dim=1), torch.cat([-sin, sin], dim=1))
    given, held, at = machine.put(qkv.clone(), cache.clone(), torch.tensor([position]))
    with by_kernel(machine, sm_count=sm_count):
        got = attend("auto", given, held, *tables, 0.3, at)
    assert_near(got, want, 8)
    assert_near(held[:, :, position], filled[:, :, position], 3)
    others = torch.arange(capacity) != position
    assert held.cpu()[:, :, others].equal(cache[:, :, others])
