import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch

import cute_lowbit
from cute_lowbit import cli
from cute_lowbit.cli import prebuild
from cute_lowbit.formats.bitnet import layout
from cute_lowbit.measure import catalogue, check, tuner
from cute_lowbit.runtime import toolchain
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice
from tests.checkpoints.made import grouped_model
from tests.support.machines import gpu_only
from tests.support.subjects import MAKERS, OTHERS, subject
from tests.support.tiles import products


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def no_kinds(monkeypatch):
    """They have tests of their own."""
    monkeypatch.setattr(check.kinds, "jobs", lambda samples, device: [])


def test_check_simulates_blackwell_and_says_so(no_gpu, no_kinds, capsys):
    assert cli.main(["check"]) == 0
    report = capsys.readouterr().out
    assert "executed in the PTX simulator, not on a Blackwell GPU" in report
    assert re.findall(r"(\w+) .* tcgen05 +right, [1-9]", report) == [
        "w2a8",
        *(f"w{bits}a16" for bits in (4, 2, 3, 8)),
        *(f"qtip{bits}" for bits in (2, 3, 4)),
        *(op for op in list(catalogue.OPS)[list(catalogue.OPS).index("unpackbits") + 1 :] if "moe" not in op),
        "moe_mxfp4_layer",
    ]
    assert " us" not in report
    assert re.search(r"(?s)passed.*cute-lowbit tune.*cute-lowbit bench.*--compare.*SM80 GPU\n$", report)


def test_check_fails_on_a_wrong_answer(no_gpu, no_kinds, capsys, monkeypatch):
    rescale = layout.rescale
    monkeypatch.setattr(layout, "rescale", lambda sums, *scales: rescale(sums + 64, *scales))
    assert cli.main(["check", "--ops", "w2a8"]) == 1
    assert "1 of 1 checks FAILED" in capsys.readouterr().out


def test_check_does_not_pass_by_checking_nothing(no_gpu, capsys, monkeypatch):
    monkeypatch.setattr(toolchain, "dsl_version", lambda: None)
    assert cli.main(["check"]) == 2
    assert "the CuTe DSL is not installed" in capsys.readouterr().out


@gpu_only
def test_check_runs_every_operation_on_the_gpu(capsys):
    assert cli.main(["check"]) == 0
    timed = set(re.findall(r"(\w+) .* auto +right, [\d.]+ us", capsys.readouterr().out))
    assert timed == {cell.op for cell in check.gpu_cells(list(catalogue.OPS))}
    assert timed >= {"w2a8", "w4a16", "reconstruct", "qtip3", "decode2", "packbits", "unpackbits"}


def test_build_covers_the_layers_of_its_formats(tmp_path, monkeypatch):
    built = set()
    monkeypatch.setattr(prebuild, "build_libraries", lambda recipes, *_: built.update(recipes))
    options = ["--shapes", "96x384", "--formats", "bitnet", "gptq", "qtip2", *OTHERS, "--packbits"]
    assert cli.main(["build", "--target", "sm_90a", "--out", str(tmp_path), *options]) == 0
    for kind in MAKERS:
        made = subject(kind, n=104 if kind == "act_order" else 96)
        needed = made.layer._packed.plans(Choice(Device("sm_90a", 132)), made.dtype)
        assert products(needed)
        assert set(products(needed)) <= built
    assert {"PackBits", "PackSegments", "UnpackBits"} <= {
        recipe.kernel.rpartition(".")[2] for recipe in built
    }


def test_build_takes_a_model(tmp_path, monkeypatch):
    grouped_model(tmp_path)
    built = set()
    monkeypatch.setattr(prebuild, "build_libraries", lambda recipes, *_: built.update(recipes))
    options = ["--model", str(tmp_path), "--dtype", "bfloat16"]
    assert cli.main(["build", "--target", "sm_89", "--out", str(tmp_path), *options]) == 0
    assert {recipe.arguments[0].operand for recipe in built if recipe.kernel.endswith(".MmaGemm")} == {
        torch.bfloat16
    }
    assert "DecodeAttention" in {recipe.kernel.rpartition(".")[2] for recipe in built}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "sm_80"], "nothing to build"),
        (["--target", "sm_80", "--shapes", "16by32"], "wanted NxK"),
        (["--target", "sm_80", "--shapes", "4096"], "wanted NxK"),
        (["--target", "sm_80", "--shapes", "16x32", "--formats", "gguf"], "--formats has 'gguf'"),
        (["--target", "sm_87", "--shapes", "16x32"], "--sm-count"),
        (["--target", "sm_80", "--shapes", "16x32", "--sm-count", "0"], "at least 1"),
    ],
)
def test_build_names_a_bad_option(options, message, tmp_path, capsys):
    assert cli.main(["build", "--out", str(tmp_path), *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("value", ["-1", "nan", "inf"])
@pytest.mark.parametrize("words", ["check --timeout", "bench --timeout", "bench --budget-ms"])
def test_a_time_that_cannot_be_waited_is_refused(words, value, capsys):
    assert cli.main([*words.split(), value]) == 2
    assert f"{words.split()[1]} is {float(value)}; wanted" in capsys.readouterr().err


def test_every_command_takes_names_with_commas(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(check, "report", lambda ops, _: given.append(ops) or 0)
    monkeypatch.setattr(tuner, "tune_all", lambda formats, *_: given.append(formats) or 0)
    monkeypatch.setattr(prebuild, "recipes", lambda _, formats, *rest: given.append(formats) or [])
    names, layers = "nvfp4,fp8", ["--shapes", "128x128", "--formats"]
    assert cli.main(["check", "--ops", names]) == 0
    assert cli.main(["tune", *layers, names]) == 0
    assert cli.main(["build", "--target", "sm_80", "--out", str(tmp_path), *layers, names]) == 0
    assert given == [["nvfp4", "fp8"]] * 3


def test_help_and_the_version_import_no_torch():
    code = """
import contextlib, sys
from cute_lowbit import cli
for words in (["--version"], ["--help"], *([name, "--help"] for name in cli._COMMANDS)):
    with contextlib.suppress(SystemExit):
        cli.main(words)
assert "torch" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.startswith(f"cute-lowbit {cute_lowbit.__version__}\n")
    assert "--prompt" in printed


def test_ctrl_c_prints_no_traceback():
    """The signal reaches the whole process group, as it does from a terminal."""
    command = [sys.executable, "-u", "-m", "cute_lowbit.cli", "check"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell's background jobs ignore the signal, and would pass that on.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, text=True, start_new_session=True, env=os.environ | {"TQDM_DISABLE": "1"}, **pipes
    ) as process:
        process.stdout.readline()
        time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate()[1]
    assert (process.returncode, errors.strip()) == (130, "")
