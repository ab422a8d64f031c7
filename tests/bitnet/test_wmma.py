"""The WMMA kernel builds for every target, and a user's bitgemm.cu is built and called safely."""

import contextlib
import shutil
import subprocess
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cute_lowbit.formats.bitnet import bitgemm, layout, wmma
from tests.support.machines import gpu_only

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def bf16(*values):
    return torch.tensor(values, dtype=torch.bfloat16)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120"])
def test_nvrtc_compiles_the_kernel(arch):
    cubin = wmma.compile_cubin(arch)
    assert cubin.startswith(b"\x7fELF")
    assert b".text.cute_lowbit_wmma" in cubin


def test_an_unknown_target_is_named():
    with pytest.raises(RuntimeError, match="for sm_9: nvrtc: error"):
        wmma.compile_cubin("sm_9")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("CUTE_LOWBIT_CACHE", str(folder))
        yield folder


@needs_nvcc
def test_c_entry_point_reports_a_bad_shape_and_returns(cache, capfd):
    entry = bitgemm._entry_point(wmma.SOURCE, "sm_80")
    entry(None, None, None, 1, 24, 32, None, None, None)
    assert "N=24" in capfd.readouterr().err


@needs_nvcc
def test_a_library_is_cached_by_content(cache, tmp_path, monkeypatch):
    library = bitgemm.build(wmma.SOURCE, "sm_80")
    copy = shutil.copy(wmma.SOURCE, tmp_path / "bitgemm.cu")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1, "", "no good"))
    assert bitgemm.build(copy, "sm_80") == library
    copy.write_text("int changed;")
    with pytest.raises(RuntimeError, match=r"could not build .*bitgemm.cu.*\nno good"):
        bitgemm.build(copy, "sm_80")
    assert list(cache.iterdir()) == [library]


def test_missing_nvcc_is_explained(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(RuntimeError, match="needs nvcc"):
        bitgemm.build(wmma.SOURCE, "sm_86")


def test_source_follows_the_setting(tmp_path, monkeypatch):
    monkeypatch.delenv(bitgemm.SETTING, raising=False)
    assert bitgemm.source() is None
    monkeypatch.setenv(bitgemm.SETTING, str(wmma.SOURCE))
    assert bitgemm.source() == wmma.SOURCE
    monkeypatch.setenv(bitgemm.SETTING, str(tmp_path / "gone.cu"))
    with pytest.raises(FileNotFoundError, match=r"CUTE_LOWBIT_BITGEMM is .*gone.cu"):
        bitgemm.source()


@pytest.mark.parametrize(
    ("ws", "segments", "n", "wanted"),
    [
        ([1, 2, 3], (2560, 640, 640), 3840, [1, 1, 1, 1, 2, 3]),
        ([1, 2, 3, 4, 5, 6], None, 3840, [1, 2, 3, 4, 5, 6]),
        ([7], None, 3840, [7] * 6),
        ([1, 2, 0, 0], None, 13824, [1, 2]),
        ([7], (13824,), 13824, [7, 7]),
        ([7, 0, 0, 0], None, 2560, [7]),
    ],
)
def test_scales_are_laid_out_as_the_original_reads_them(ws, segments, n, wanted):
    assert bitgemm.scales(bf16(*ws), segments, n).tolist() == wanted


@pytest.mark.parametrize(
    ("ws", "segments", "n"),
    [
        (bf16(1, 2, 3, 0), None, 3840),
        (bf16(1, 2), (1280, 1280), 2560),
        (bf16(1, 2), (3000, 840), 3840),
        (torch.ones(2560, dtype=torch.bfloat16), None, 2560),
        (torch.ones(1), None, 2560),
    ],
)
def test_scales_that_the_original_cannot_read_are_refused(ws, segments, n):
    with pytest.raises(ValueError, match=r"^ws .*bitgemm.cu"):
        bitgemm.scales(ws, segments, n)


def shapes_only(m, n, k, s_dtype=torch.bfloat16):
    kinds = [((m, k), torch.int8), ((n, k // 4), torch.int8), (m, s_dtype), (2, torch.bfloat16)]
    return [
        torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in [*kinds, ((m, n), torch.bfloat16)]
    ]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (shapes_only(1, 64, 2560), r"\(64, 2560\)"),
        (shapes_only(1, 2560, 2560, torch.float32), "s is torch.float32"),
        (shapes_only(1, 3840, 2560), "reads 6"),
    ],
)
def test_the_original_never_sees_what_would_make_it_throw_or_misread(tensors, message):
    with pytest.raises(ValueError, match=message):
        bitgemm.gemm(*tensors, path=wmma.SOURCE)


def test_the_original_gets_batches_that_its_offsets_can_address(monkeypatch):
    batches = []
    monkeypatch.setattr(bitgemm, "_entry_point", lambda *_: lambda *arguments: batches.append(arguments[3]))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=0))
    bitgemm.gemm(*shapes_only(400_000, 13824, 2560), path=wmma.SOURCE)
    assert sum(batches) == 400_000
    assert max(batches) * 13824 < 2**31


def problem(m, n, k):
    torch.manual_seed(m)
    a = torch.randint(-128, 128, (m, k), dtype=torch.int8, device="cuda")
    w = torch.randint(-2, 2, (n, k), dtype=torch.int8, device="cuda")
    return a, layout.pack(w), (a.double() @ w.double().T).float()


@gpu_only
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 16, 32), (65, 80, 160), (130, 144, 416), (65536 * 64 + 1, 16, 32)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_gemm_is_exact_from_a_new_thread(m, n, k, dtype):
    a, packed, sums = problem(m, n, k)
    s = (torch.rand(m, device="cuda") + 20).to(dtype)
    width = 1 if dtype == torch.float32 else 8
    ws, bias = torch.randn(n // width, device="cuda").to(dtype), torch.randn(n, device="cuda")
    scaled = sums / s.float()[:, None] * ws.float().repeat_interleave(width)
    for maybe_bias, wanted in ((None, scaled), (bias, scaled + bias)):
        out = torch.full((m, n), torch.nan, dtype=dtype, device="cuda")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(wmma.gemm, a, packed, s, ws, maybe_bias, out, width).result()
        assert torch.equal(out, wanted.to(dtype))


@gpu_only
@needs_nvcc
def test_c_entry_point_is_exact_in_a_graph(cache):
    a, packed, sums = problem(77, 3840, 2560)
    s, ws = (torch.rand(size, device="cuda").add(1).bfloat16() for size in (77, 6))
    out = torch.empty(77, 3840, dtype=torch.bfloat16, device="cuda")
    bitgemm.gemm(a, packed, s, ws, out, wmma.SOURCE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        bitgemm.gemm(a, packed, s, ws, out, wmma.SOURCE)
    out.fill_(torch.nan)
    graph.replay()
    assert torch.equal(out, (sums / s.float()[:, None] * ws.float().repeat_interleave(640)).bfloat16())
