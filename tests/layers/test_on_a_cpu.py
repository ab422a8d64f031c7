"""The compiled product that `auto` takes on a CPU."""

import ctypes
import itertools
import mmap

import pytest
import torch

from cute_lowbit import BitLinear, FP4Linear, FP8Linear, pack_int2
from cute_lowbit.formats import registry
from cute_lowbit.layers import cpu
from tests.support import bitnet, gptq, small_floats
from tests.support.compare import assert_same_bits
from tests.support.machines import Machine, sampled
from tests.support.small_floats import E4M3, assert_decodes_to, random_bytes

FP32, FP16, BF16 = DTYPES = (torch.float32, torch.float16, torch.bfloat16)
CPU = Machine("cpu", "auto")
pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="it needs AVX2"
)


@pytest.fixture(autouse=True)
def never_the_reference(monkeypatch):
    """Gives the calls that did fall back under `auto`."""
    product, missed = cpu.product, []

    def watched(decoder, backend, *operands):
        sums = product(decoder, backend, *operands)
        assert backend == "auto" or sums is None
        missed.extend([decoder] * (sums is None and backend == "auto"))
        return sums

    monkeypatch.setattr(cpu, "product", watched)
    yield missed
    assert not missed


@pytest.fixture
def afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_LOWBIT_CACHE", str(tmp_path))
    cpu._library.cache_clear()
    yield
    cpu._library.cache_clear()


_QUICK = [(4, 128, FP16, BF16), (3, 32, BF16, FP16), (2, 16, FP32, FP32), (8, 64, FP16, FP16)]


@pytest.mark.parametrize(
    ("bits", "group", "scales", "dtype"),
    sampled(itertools.product((2, 3, 4, 8), (16, 32, 64, 128), DTYPES, DTYPES), lambda *case: case in _QUICK),
)
def test_integers_decode_exactly(bits, group, scales, dtype):
    made = gptq.checkpoint(32, 288, group, bits=bits, sym=group == 64, act_order=group == 32, dtype=scales)
    assert_decodes_to(CPU, made.layer(), made.weights(dtype).T)


def test_subnormal_and_negative_scales():
    made = gptq.checkpoint(32, 256)
    made = made._replace(scales=(torch.randn(2, 32) * 2.0**-16).half())
    assert_decodes_to(CPU, made.layer(), made.weights(BF16).T)


@pytest.mark.parametrize(("block", "count"), [(16, 127), (32, 253)])
def test_every_fp4_code_and_scale(block, count):
    scales = (torch.randperm(256 * 192 // block) % count).byte().view(256, -1)
    scales = scales.view(E4M3) if block == 16 else scales
    fields = torch.rand(scales.numel(), block).argsort().remainder(16).byte().view(256, -1)
    codes = fields[:, ::2] + 16 * fields[:, 1::2]
    assert_decodes_to(CPU, FP4Linear(codes, scales), small_floats.fp4_values(codes, scales).to(BF16))


@pytest.mark.parametrize("by_block", [False, True])
def test_every_fp8_weight(by_block):
    codes = random_bytes(0, 256, 144, 128)
    weight, scale = codes.where(codes % 128 != 127, 0).view(E4M3), torch.rand(2 if by_block else 144, 1)
    each = scale.repeat_interleave(128, 0)[:144] if by_block else scale
    assert_decodes_to(CPU, FP8Linear(weight, scale), (weight.float() * each).to(BF16))


@pytest.mark.parametrize("k", [32, 576, 2048])
@pytest.mark.parametrize("m", [1, 16, 17])
def test_bitnet_keeps_its_bits(m, k):
    _, w, _, ws = bitnet.problem(1, 48, k)
    x = torch.randn(m, k).bfloat16()
    a, s = bitnet.quantised(x)
    assert_same_bits(BitLinear(pack_int2(w), ws)(x), bitnet.expected(a, w, s, ws, dtype=BF16))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 136, 288), (16, 40, 32), (17, 200, 736), (40, 1100, 1024)])
def test_ragged_products_are_as_accurate_as_dense_ones(m, n, k, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x = torch.randn(m, k).bfloat16()
    for case in (small_floats.made(kind, n, k) for kind in small_floats.KINDS):
        case.check(case.layer()(x), x)
    made, x = gptq.checkpoint(n + -n % 8, k - 8, bias=True), x[:, 8:]
    gptq.assert_as_accurate_as_torch(made.layer()(x), x, made.weights(BF16), made.bias)


@pytest.mark.parametrize("m", [1, 17])
def test_fp32_is_as_accurate_as_a_dense_product(m):
    made, x = gptq.checkpoint(256, 4096), torch.randn(m, 4096)
    gptq.assert_as_accurate_as_torch(made.layer()(x), x, made.weights(FP32))


@pytest.mark.parametrize("sample", ["nvfp4", "fp8", "bitnet"])
def test_a_unit_that_is_cut_short_is_not_read_past_its_end(sample):
    """A page that may not be read follows the weights, so such a read would end the process."""
    layer, x = registry.random_layer(sample, 16, 160), torch.randn(17, 160).bfloat16()
    want, size = [layer(x[:1]), layer(x)], layer._weights.nbytes
    pages = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=layer._weights.dtype)
    guard = ctypes.c_void_p(pages.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    layer._weights = pages[: mmap.PAGESIZE][-size:].view_as(layer._weights).copy_(layer._weights)
    assert layer(x[:1]).equal(want[0]) and layer(x).equal(want[1])


def test_a_library_is_kept_and_a_damaged_one_is_built_again(afresh, tmp_path, monkeypatch):
    layer, x = registry.random_layer("bitnet", 16, 128), torch.randn(1, 128)
    want, (path,) = layer(x), tmp_path.glob("*.so")
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(whole[:100])
    cpu._library.cache_clear()
    assert layer(x).equal(want) and path.stat().st_size == len(whole)
    monkeypatch.setenv("PATH", "")
    cpu._library.cache_clear()
    assert layer(x).equal(want)


def test_without_a_compiler_the_reference_does_and_says_so(afresh, never_the_reference, monkeypatch):
    monkeypatch.setenv("PATH", "")
    case, x = small_floats.made("nvfp4", 32, 128), torch.randn(2, 128).half()
    with pytest.warns(RuntimeWarning, match="slower 'torch' backend.*C compiler"):
        case.check(case.layer()(x), x)
    assert never_the_reference.pop()
