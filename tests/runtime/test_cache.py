"""The compile cache, and folders that were built ahead of time."""

import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cute_lowbit import BitLinear, cli
from cute_lowbit.cli import prebuild
from cute_lowbit.formats.bitnet import layout
from cute_lowbit.gemm import select
from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.runtime import cache, devices, launch, linker, recipe, toolchain, trust
from cute_lowbit.runtime.devices import SIMULATED, Device, Unavailable
from cute_lowbit.runtime.plan import Choice
from cute_lowbit.runtime.recipe import Recipe

SMALL = Recipe("cute_lowbit.ops.quantize_kernel.Quantize", (torch.bfloat16, torch.bfloat16))
COUNTING = """
import torch
from cute_lowbit.runtime import cache, compiler
from cute_lowbit.runtime.recipe import Recipe
compile_kernel = compiler.compile_kernel
compiler.compile_kernel = lambda *arguments: print("compiling") or compile_kernel(*arguments)
kernel = "cute_lowbit.ops.quantize_kernel.Quantize"
cache.compiled(Recipe(kernel, (torch.bfloat16, torch.bfloat16)), "sm_80", 108)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_LOWBIT_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


@pytest.fixture
def compiles(monkeypatch):
    """The targets that are compiled for."""
    from cute_lowbit.runtime import compiler

    targets, compile_kernel = [], compiler.compile_kernel

    def counting(recipe, target, entry):
        targets.append(target)
        return compile_kernel(recipe, target, entry)

    monkeypatch.setattr(compiler, "compile_kernel", counting)
    return targets


def python(code):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("target", "sm_count"), [("sm_80", 108), ("sm_90a", 132), ("sm_120a", 170)])
@pytest.mark.parametrize(("n", "k"), [(2560, 2560), (13824, 2560), (2560, 6912), (48, 64)])
def test_every_m_is_served_by_the_kernels_of_a_build(target, sm_count, n, k):
    layer = BitLinear(torch.zeros(n, k // 4, dtype=torch.int8), torch.ones(1))
    built = {
        r
        for plan in layer._packed.plans(Choice(Device(target, sm_count)), torch.bfloat16)
        for r in plan.recipes
    }
    device, encoding = Device(target, sm_count, SIMULATED), layout.encoding(k, k % 128 == 0)
    chosen = {select.choose(device, "auto", GemmSpec(encoding, n, k), m) for m in range(1, 8193)}
    assert {select.recipe(encoding, tile) for tile in chosen} | {SMALL} <= set(built)


def test_the_largest_kernel_compiles_in_under_5_seconds():
    from cute_lowbit.runtime.compiler import compile_kernel

    encoding = layout.encoding(2560, True)
    tile = select.choose(Device("sm_90a", 132, SIMULATED), "auto", GemmSpec(encoding, 13824, 2560), 8192)
    compile_kernel(SMALL, "sm_90a", "warm_up")
    started = time.process_time()
    compile_kernel(select.recipe(encoding, tile), "sm_90a", "largest")
    assert time.process_time() - started < 5


def test_two_processes_share_a_cache_and_a_third_compiles_nothing(folder):
    together = [python(COUNTING), python(COUNTING)]
    assert "compiling" in "".join(process.communicate()[0] for process in together)
    later = python(COUNTING)
    assert later.communicate()[0] == ""
    assert [process.returncode for process in (*together, later)] == [0, 0, 0]
    assert sorted(path.suffix for path in folder.iterdir()) == [".o", ".ptx"]


def test_damaged_files_are_compiled_again(folder, compiles):
    host_object, ptx = cache.compiled(SMALL, "sm_80", 108)
    for path, damage in [
        (host_object, lambda data: data[: len(data) // 2]),
        (host_object, lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]),
        (ptx, lambda data: b""),
    ]:
        path.write_bytes(damage(path.read_bytes()))
        assert all(map(cache.is_sound, cache.compiled(SMALL, "sm_80", 108)))
    cache.compiled(SMALL, "sm_80", 108)
    assert len(compiles) == 4


def test_another_target_or_dsl_is_a_miss_and_no_dsl_is_a_hit(folder, compiles, monkeypatch):
    cache.compiled(SMALL, "sm_80", 108)
    cache.compiled(SMALL, "sm_86", 84)
    for version in ("99.0", None):
        monkeypatch.setattr(toolchain, "dsl_version", lambda version=version: version)
        cache.compiled(SMALL, "sm_80", 108)
    assert compiles == ["sm_80", "sm_86", "sm_80"]
    with pytest.raises(Unavailable, match="cute-lowbit build --target sm_89 --sm-count 128"):
        cache.compiled(SMALL, "sm_89", 128)


def test_an_unwritable_cache_warns_and_still_serves(folder, compiles):
    folder.write_text("a file where the folder should be")
    with pytest.warns(RuntimeWarning, match="CUTE_LOWBIT_CACHE"):
        first = cache.compiled(SMALL, "sm_80", 108)
    assert cache.compiled(SMALL, "sm_80", 108) == first
    assert len(compiles) == 1


def test_the_key_covers_what_a_kernel_imports(monkeypatch):
    def key_after_editing(name):
        recipe._source_hash.cache_clear()
        with monkeypatch.context() as patch:
            read = Path.read_text
            patch.setattr(Path, "read_text", lambda path, **how: read(path, **how) + "#" * (path.match(name)))
            key = product.key("sm_80", 13)
        recipe._source_hash.cache_clear()
        return key

    encoding = layout.encoding(256, True)
    product = select.recipe(
        encoding, select.choose(Device("sm_80", 108, SIMULATED), "mma", GemmSpec(encoding, 16, 256), 1)
    )
    names = ["mma/kernel.py", "ptx.py", "common/epilogue.py", "bitnet/decoder.py", "compiler.py", "linker.py"]
    assert len({product.key("sm_80", 13), *map(key_after_editing, names)}) == 1 + len(names)
    assert {*map(key_after_editing, ["wgmma/kernel.py", "sim/*.py"])} == {product.key("sm_80", 13)}


def test_every_form_of_import_is_found():
    text = "import a.b as c\nfrom . import d\nfrom ..e import (\n f)\ndef g():\n    import h.i"
    assert set(recipe.imports_of(text, "top.inner")) >= {"a.b", "top.inner.d", "top.e", "top.e.f", "h.i"}


def test_the_key_says_what_was_built(folder, monkeypatch):
    from cutlass._mlir._mlir_libs import _cutlass_ir

    (toolkit,) = toolchain.toolkits()
    assert f".cu{toolkit}." in _cutlass_ir.__file__
    usual = SMALL.key("sm_80", toolkit)
    assert cache.compiled(SMALL, "sm_80", 108)[0].stem == usual
    monkeypatch.setattr(toolchain, "dsl_version", lambda: None)
    monkeypatch.setattr(toolchain, "driver_major", lambda: toolkit + 1)
    assert cache.find(SMALL, "sm_80", ".o")
    monkeypatch.setattr(toolchain, "driver_major", lambda: toolkit - 1)
    assert not cache.find(SMALL, "sm_80", ".o")
    monkeypatch.setenv("CUTE_DSL_COMPILER_OPT", "--opt-level 0")
    assert SMALL.key("sm_80", toolkit) != usual


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the launch code is portable only on x86-64")
@pytest.mark.skipif(str(toolchain.dsl_version()).startswith("4.8."), reason="DSL 4.8 can't choose a CPU")
def test_launch_code_runs_on_a_cpu_without_avx():
    encoding = layout.encoding(256, True)
    tile = select.choose(Device("sm_90a", 132), "wgmma", GemmSpec(encoding, 64, 256), 32)
    host_object, _ = cache.compiled(select.recipe(encoding, tile), "sm_90a", 132)
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", host_object], text=True)
    mnemonics = set(re.findall(r"^ *[0-9a-f]+:\s+(\w+)", listing, re.MULTILINE))
    assert "mov" in mnemonics and not [each for each in mnemonics if each.startswith("v")]


def test_a_temporary_folder_may_have_any_name(folder, tmp_path, monkeypatch):
    scratch = tmp_path / 'Ann\'s "new" files --gpu-arch $HOME'
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert ".target sm_80" in cache.compiled(SMALL, "sm_80", 108)[1].read_text()


@pytest.mark.parametrize("exposed", ["folder", "parent", "file"])
def test_nothing_is_loaded_that_another_user_could_have_written(folder, compiles, monkeypatch, exposed):
    host_object, _ = cache.compiled(SMALL, "sm_80", 108)
    assert folder.stat().st_mode & 0o777 == 0o700
    {"folder": folder, "parent": folder.parent, "file": host_object}[exposed].chmod(0o777)
    assert cache.find(SMALL, "sm_80", ".o") is None
    if exposed != "file":
        with pytest.warns(RuntimeWarning, match="other users can write"):
            assert folder not in cache.compiled(SMALL, "sm_80", 108)[0].parents
        monkeypatch.setattr(toolchain, "dsl_version", lambda: None)
        with pytest.raises(Unavailable, match="chmod"):
            cache.compiled(SMALL, "sm_86", 84)


def test_owners_and_sticky_folders(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir(0o700)
    tmp_path.chmod(0o1777)
    assert trust.exposure(tmp_path / "mine" / "new") is None
    assert "other users" in trust.exposure(tmp_path)
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
    else:
        os.chown(tmp_path / "mine", 54321, -1)
    assert "another user" in trust.exposure(tmp_path / "mine")


def test_a_runtime_that_is_too_old_for_libraries_is_never_given_one(folder, monkeypatch):
    monkeypatch.setattr(launch, "_obstacle_to_libraries", launch._obstacle_to_libraries.__wrapped__)
    monkeypatch.setattr(launch, "ctypes", SimpleNamespace(CDLL=lambda *given: object(), RTLD_GLOBAL=0))
    with pytest.raises(TypeError, match="Expects 7 parameters"):
        launch.host_function(SMALL, Device("sm_80", 108, 0))(0)
    assert not list(folder.glob("*.so"))
    monkeypatch.setattr(toolchain, "dsl_version", lambda: None)
    with pytest.raises(Unavailable, match="lacks cudaLibraryLoadData"):
        launch.host_function(SMALL, Device("sm_80", 108, 0))


def test_rocm_does_not_pass_for_nvidia(monkeypatch):
    mi250 = SimpleNamespace(major=9, minor=0, multi_processor_count=104, gcnArchName="gfx90a")
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda ordinal: mi250)
    with pytest.raises(Unavailable, match="no DSL kernels for gfx90a"):
        launch.entry_point(SMALL, devices.gpu.__wrapped__(0))


def test_kernels_load_without_a_c_compiler(folder, monkeypatch):
    monkeypatch.setattr(launch, "_obstacle_to_libraries", lambda: None)
    monkeypatch.setenv("PATH", "")
    function = launch.host_function(SMALL, Device("sm_80", 108, 0))
    with pytest.raises(TypeError, match="Expects 7 parameters"):
        function(0)
    with pytest.raises(RuntimeError, match="C compiler"):
        prebuild.build_libraries([SMALL], Device("sm_80", 108), folder)


@pytest.mark.parametrize("name", ["cc", "gcc", "clang"])
def test_kernels_link_with_any_compiler_that_the_simulator_takes(name, tmp_path, monkeypatch):
    host_object, _ = cache.compiled(SMALL, "sm_80", 108)
    (tmp_path / name).write_text(
        f'#!/bin/sh\nPATH="{os.environ["PATH"]}" exec {toolchain.c_compiler()} "$@"\n'
    )
    (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert linker.link(host_object).startswith(b"\x7fELF")


def test_a_built_folder_loads_without_the_dsl(tmp_path, monkeypatch):
    out = tmp_path / "built kernels"
    assert cli.main(["build", "--target", "sm_80", "--shapes", "80x384", "--out", str(out)]) == 0
    monkeypatch.setenv("CUTE_LOWBIT_CACHE", str(out))
    loading = python("""
import ctypes, glob, os, sys
sys.modules["cutlass"] = None
import nvidia, torch, tvm_ffi
from cute_lowbit import BitLinear
from cute_lowbit.runtime import devices, launch, plan
if not torch.version.cuda:  # A CUDA build of PyTorch has loaded the runtime already.
    found = (path for root in nvidia.__path__ for path in glob.glob(f"{root}/*/lib/libcudart.so.*"))
    ctypes.CDLL(next(found))
layer = BitLinear.from_float(torch.randn(80, 384))
for dtype in (torch.bfloat16, torch.float16, torch.float32):
    plans = layer._packed.plans(plan.Choice(devices.Device("sm_80", 108)), dtype)
    for recipe in {recipe for each in plans for recipe in each.recipes}:
        print(type(launch.host_function(recipe, devices.Device("sm_80", 108, 0))).__name__)
""")
    assert set(loading.communicate()[0].split()) == {"Function"}
    assert loading.returncode == 0
