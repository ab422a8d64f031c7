"""Compiling in parallel, and warming a model up."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from cute_lowbit import from_pretrained, simulate
from cute_lowbit.checkpoints import plans
from cute_lowbit.generation.runners import Runner
from cute_lowbit.layers import warm_up
from cute_lowbit.runtime import cache, launch, toolchain, workshop
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice
from cute_lowbit.runtime.recipe import Recipe
from tests.checkpoints.made import grouped_model
from tests.runtime.recipes import A100, FLOATS, SMALL

UNGUARDED = """
import torch
from cute_lowbit.runtime import workshop
from tests.runtime.recipes import A100, SMALL, Recipe
import sys
sys.stderr.isatty = lambda: True
print("started", flush=True)
workshop.usable_cores = lambda: 2
workshop.compile_all({recipes}, A100)
assert "cutlass" not in sys.modules
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_LOWBIT_CACHE", str(tmp_path / "a cache"))
    monkeypatch.setattr(workshop, "usable_cores", lambda: 2)
    return tmp_path / "a cache"


def script(tmp_path, recipes):
    path = tmp_path / "script.py"
    path.write_text(f"import sys; sys.path.insert(0, {os.getcwd()!r})" + UNGUARDED.format(recipes=recipes))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, path], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    )


def test_a_script_with_no_main_guard_compiles_elsewhere_and_only_once(folder, tmp_path, capsys, monkeypatch):
    process = script(tmp_path, "SMALL * 2")
    printed, errors = process.communicate()
    assert (process.returncode, printed) == (0, "started\n")
    assert "3/3" in errors
    assert all(cache.find(recipe, "sm_80", suffix) for recipe in SMALL for suffix in (".o", ".ptx", ".so"))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    workshop.compile_all(SMALL, A100)
    assert capsys.readouterr().err == ""


def test_the_compiling_processes_leave_the_driver_alone(folder, tmp_path):
    marker = tmp_path / "started"
    recipes = [Recipe("tests.runtime.recipes.noting_the_driver", (str(marker), dtype)) for dtype in FLOATS]
    workshop.compile_all(recipes, A100)
    assert all(cache.find(recipe, "sm_80", ".o") for recipe in recipes)
    assert not marker.exists()


def test_a_server_that_stands_by_takes_the_first_job_or_is_sent_away(folder, monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    monkeypatch.setattr(workshop, "usable_cores", lambda: 3)
    for _ in range(2):
        with workshop.standing_by():
            workshop.compile_all(SMALL[:1], A100)
    assert cache.find(SMALL[0], "sm_80", ".so")
    assert [each.poll() is not None for each in started] == [True, True]


def test_a_failure_is_raised_after_the_rest_are_done_even_in_a_spare_folder(folder):
    folder.write_text("a file where the folder should be")
    broken = SMALL[0]._replace(arguments=("too few",))
    with (
        pytest.warns(RuntimeWarning, match="can't be written"),
        pytest.raises(workshop.CompileError, match=r"(?s)1 of 3 .*too few.*TypeError"),
    ):
        workshop.compile_all([broken, *SMALL[1:]], A100)
    assert all(cache.find(recipe, "sm_80", ".so") for recipe in SMALL[1:])


@pytest.mark.parametrize(
    "kernel",
    ["os._exit", pytest.param("tests.runtime.recipes.killing_the_server", marks=pytest.mark.exhaustive)],
)
def test_a_process_that_dies_is_an_error(folder, kernel):
    with pytest.raises(workshop.CompileError, match="ended early"):
        workshop.compile_all([Recipe(kernel, (status,)) for status in (1, 2, 3)], A100)


@pytest.mark.exhaustive
def test_ctrl_c_leaves_no_process(folder, tmp_path):
    marker = tmp_path / "pid"
    stalls = f"[Recipe('tests.runtime.recipes.stalling', ({str(marker)!r}, i)) for i in range(3)]"
    process = script(tmp_path, stalls)
    while process.poll() is None and not marker.exists():
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    # A process that was left would hold the pipes open.
    assert "KeyboardInterrupt" in process.communicate(timeout=20)[1]


@pytest.mark.parametrize(
    ("quota", "ranks", "cores"),
    [("max 100000", "", 64), ("1650000 100000", "", 16), ("50000 100000", "", 1), (None, "8", 8)],
)
def test_the_usable_cores(quota, ranks, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(workshop, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    if quota:
        workshop._CPU_QUOTA.write_text(quota)
    assert workshop.usable_cores() == cores


@pytest.mark.parametrize("target", ["sm_89", "sm_90a"])
def test_nothing_is_loaded_after_a_warm_up(target, tmp_path, monkeypatch):
    grouped_model(tmp_path)
    model, compiled, loaded = from_pretrained(tmp_path), set(), []
    monkeypatch.setattr(workshop, "compile_all", lambda recipes, _: compiled.update(recipes))
    monkeypatch.setattr(launch, "entry_point", lambda recipe, _: loaded.append(recipe) or (lambda *_: 0, int))

    def needs_nothing_new(work):
        assert set(loaded) == compiled
        warm = len(loaded)
        work()
        assert set() < set(loaded[warm:]) <= compiled

    with simulate(target) as simulation, torch.no_grad():
        simulation.sm_count = 97  # No other test has it, so these idle programs serve no other.
        warm_up.warm_up(model, model.dtype)
        layers = [*model.model.layers[0].mlp.children()][:3]
        ms = (1, 2, 9, 17, 40, 72, 136, 264, 700, 1100, 9000)
        needs_nothing_new(
            lambda: [f(torch.zeros(m, f.in_features, dtype=model.dtype)) for f in layers for m in ms]
        )
        plans.warm_up_model(model, Choice(Device(target, 97)))
        # Idle kernels leave poison for tokens.
        monkeypatch.setattr(Runner, "advance", lambda runner: runner._step(runner.token.zero_()))
        ids = torch.zeros(3, 5, dtype=torch.int64)
        needs_nothing_new(lambda: model.generate(ids, max_new_tokens=2))


def test_a_warm_up_leaves_what_it_cannot_have_to_the_call(folder, tmp_path, monkeypatch):
    grouped_model(tmp_path)
    model = from_pretrained(tmp_path)
    monkeypatch.setattr(toolchain, "dsl_version", lambda: None)
    layer = model.model.layers[0].mlp.up_proj
    with simulate("sm_86") as simulation:
        simulation.sm_count = 97
        warm_up.warm_up(model, model.dtype)
        with pytest.warns(RuntimeWarning, match="cute-lowbit build"):
            layer(torch.zeros(1, layer.in_features, dtype=model.dtype))
