"""What `BitLinear` adds to the product: quantising, padding, and repeating a call by the short way."""

import copy

import numpy as np
import pytest
import torch

from cute_lowbit import BitLinear, bitlinear_fused_int8xint2, pack_int2, quantize_activations
from tests.support import bitnet
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU_WMMA, ONE_OF_EACH, on

machines = on(ONE_OF_EACH + GPU_WMMA)


@machines
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("m", [3, 150])
def test_forward_returns_the_input_dtype(machine, dtype, m):
    _, w, _, ws = bitnet.problem(1, 80, 384, scales=3)
    x, bias, segments = torch.randn(m, 384).to(dtype), torch.randn(80), [48, 16, 16]
    x[1] = 0
    x[2] *= 1e-4
    layer = BitLinear(pack_int2(w), ws, segments=segments, bias=bias, backend=machine.backend)
    with machine.running(sm_count=2):
        got = layer.to(machine.device)(machine.put(x))
    a, s = bitnet.quantised(x)
    assert_same_bits(got, bitnet.expected(a, w, s, ws, segments, bias, dtype))


@machines
@pytest.mark.parametrize(("n", "k"), [(8, 16), (75, 370), (1000, 48)])
def test_from_float_pads_any_shape(machine, n, k):
    weight, bias, x = torch.randn(n, k), torch.randn(n), torch.randn(2, 2, k).bfloat16()
    gain = 1 / weight.abs().mean()
    w, ws = torch.from_numpy(np.clip(np.rint((weight * gain).numpy()), -1, 1)), (1 / gain).reshape(1)
    layer = BitLinear.from_float(weight, bias, backend=machine.backend).to(machine.device)
    with machine.running():
        first, again = layer(machine.put(x)), layer(machine.put(x))
    a, s = bitnet.quantised(x)
    assert_same_bits(first, bitnet.expected(a, w, s, ws, bias=bias))
    assert_same_bits(again, first)
    assert torch.equal(layer.dequantize().cpu(), w * ws)
    twin = BitLinear(**layer.cpu().state_dict())
    assert_same_bits(twin(torch.nn.functional.pad(x, (0, twin.in_features - k)))[..., :n], first)
    layer.load_state_dict({**layer.state_dict(), "bias": 2 * bias})
    assert layer.bias.equal(2 * bias)


def test_the_norm_comes_first():
    _, w, _, ws = bitnet.problem(1, 16, 64)
    norm, x = torch.nn.RMSNorm(64), torch.randn(3, 64)
    torch.nn.init.normal_(norm.weight)
    a, s = bitnet.quantised(norm(x).detach())
    got = BitLinear(pack_int2(w), ws, norm=norm)(x)
    assert_same_bits(got.detach(), bitnet.expected(a, w, s, ws, dtype=torch.float32))


@machines
def test_repeated_calls_follow_their_inputs_and_the_layer(machine):
    def check(layer, w, ws, change=lambda a, s: (a, s)):
        a, _, s, _ = bitnet.problem(4, 80, 384)
        a, s = change(*machine.put(a, s))
        assert_same_bits(layer.matmul(a, s), bitnet.expected(a, w, s, ws))

    _, w, _, ws = bitnet.problem(1, 80, 384)
    _, new_w, _, new_ws = bitnet.problem(1, 80, 384, dtype=torch.float32)
    layer = BitLinear(pack_int2(w), ws, backend=machine.backend).to(machine.device)
    with machine.running():
        check(layer, w, ws)
        check(layer, w, ws)
        check(layer, w, ws, lambda a, s: (a, s.float() * 1.001))
        check(layer, w, ws, lambda a, s: (a.T.contiguous().T, s))
        check(layer, w, ws, lambda a, s: (a, s.repeat_interleave(2)[::2]))
        check(layer, w, ws, lambda a, s: (torch.cat([a[0, :1], a.flatten()])[1:].view(a.shape), s))
        with pytest.raises(TypeError, match="a has dtype uint8"):
            check(layer, w, ws, lambda a, s: (a.view(torch.uint8), s))
        twin = copy.deepcopy(layer)
        layer.load_state_dict({"packed": pack_int2(new_w), "ws": new_ws})
        check(layer, new_w, new_ws)
        check(twin, w, ws)


@pytest.mark.parametrize(("n", "k"), [(2560, 2560), (640, 6912), (576, 576)])
def test_a_layer_holds_little_more_than_its_packed_bytes(n, k):
    layer = BitLinear(torch.zeros(n, k // 4, dtype=torch.int8), torch.ones(n), bias=torch.ones(n).half())
    assert sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers()) <= 1.05 * n * k / 4


A, PACKED = torch.zeros(2, 64, dtype=torch.int8), torch.zeros(32, 16, dtype=torch.int8)
S, WS = torch.ones(2), torch.ones(1)
WIDE = torch.zeros(3840, 16, dtype=torch.int8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pack_int2(torch.zeros(16, 32)), TypeError, "w has dtype float32; wanted int8"),
        (lambda: pack_int2(PACKED[:8].repeat(1, 2)), ValueError, r"w has shape \[8, 32\].*multiple of 16"),
        (lambda: pack_int2(PACKED.repeat(1, 2) + 2), ValueError, "values from 2 to 2; wanted -2 to 1"),
        (lambda: quantize_activations(A), TypeError, "x has dtype int8"),
        (lambda: quantize_activations(torch.ones(3, 0)), ValueError, r"x has shape \[3, 0\]"),
        (lambda: bitlinear_fused_int8xint2(A.tolist(), PACKED, S, WS), TypeError, "a is a list"),
        (lambda: bitlinear_fused_int8xint2(A[:, :32], PACKED, S, WS), ValueError, r"wanted \[..., 64\]"),
        (lambda: bitlinear_fused_int8xint2(A, PACKED, WS, WS), ValueError, "a's 2 tokens"),
        (lambda: bitlinear_fused_int8xint2(A, PACKED, S.to("meta"), WS), ValueError, "s is on meta"),
        (lambda: bitlinear_fused_int8xint2(A, WIDE, S, torch.ones(4)), ValueError, "segments"),
        (lambda: bitlinear_fused_int8xint2(A, PACKED, S, S, segments=[8, 8]), ValueError, "N = 32"),
        (lambda: bitlinear_fused_int8xint2(A, PACKED, S, WS, backend="cuda"), ValueError, "backend is"),
        (lambda: bitlinear_fused_int8xint2(A, PACKED, S, WS, backend="mma"), RuntimeError, "needs CUDA"),
        (lambda: bitlinear_fused_int8xint2(A, PACKED, S[None], WS), ValueError, r"s has shape \[1, 2\]"),
        (lambda: BitLinear(PACKED[:16, :1].expand(16, 2**21), WS), ValueError, "K = 8388608"),
        (lambda: BitLinear(PACKED, WS / 0), ValueError, "ws holds inf"),
        (lambda: BitLinear.from_float(torch.zeros(2, 2) / 0), ValueError, "weight holds nan"),
        (lambda: BitLinear(WIDE, torch.ones(6)), ValueError, "segments"),
        (lambda: BitLinear(PACKED, WS, bias=S), ValueError, r"bias has shape \[2\]; wanted \[32\]"),
        (lambda: BitLinear(PACKED, WS, norm=abs), TypeError, "norm is a"),
        (lambda: BitLinear(PACKED, WS).matmul(A, 1.0), TypeError, "s is a float"),
        (lambda: BitLinear(PACKED, WS).matmul(None, S), TypeError, "a is a NoneType"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
