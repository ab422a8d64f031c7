"""The benchmark, with stand-ins for the GPU's graphs and clock."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import time
import types
import warnings

import numpy as np
import pytest
import torch

from bench import __main__ as bench_command
from bench import report
from bench.peers import Peers
from cute_lowbit import cli, simulate
from cute_lowbit.measure import bits, cases, catalogue, supervisor, sweep, tables, timing, worker
from cute_lowbit.measure.cases import OURS, Cell, Contender, Op
from cute_lowbit.measure.records import Record, Result
from cute_lowbit.runtime import launch, workshop
from cute_lowbit.runtime.devices import Unavailable
from tests.support.machines import gpu_only


class FakeDevice:
    """Graphs whose calls cost what they say, and events that read the resulting clock."""

    def __init__(self):
        self.now_us, self.captured, self.replayed = 0.0, [], []

    def call(self, us):
        return lambda: self.captured.append(us)

    def graph(self):
        costs = []

        def replay():
            self.now_us += sum(costs)
            self.replayed.append(costs)

        return types.SimpleNamespace(
            capture_begin=self.captured.clear, capture_end=lambda: costs.extend(self.captured), replay=replay
        )

    def event(self, enable_timing):
        event = types.SimpleNamespace(elapsed_time=lambda end: (end.us - event.us) / 1000)
        event.record = lambda: setattr(event, "us", self.now_us)
        return event


@pytest.fixture
def device(monkeypatch):
    device = FakeDevice()
    stand_ins = {"CUDAGraph": device.graph, "Event": device.event, "stream": contextlib.nullcontext}
    for name, value in {**stand_ins, "synchronize": int, "current_device": int}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(timing, "_capture_stream", int)
    return device


@pytest.mark.parametrize(("size", "copies"), [(1_638_400, 184), (100_000_000, 3), (470_000_000, 3)])
def test_copies_cover_300_megabytes_and_are_at_least_three(size, copies):
    assert timing.copies_needed(size) == copies


@pytest.mark.parametrize(("us", "calls_in_graph"), [(2.0, 500), (300.0, 10), (60_000.0, 3)])
def test_graphs_are_neither_too_short_to_time_nor_wastefully_long(device, us, calls_in_graph):
    assert timing.time_calls([device.call(us)] * 10) == pytest.approx(us)
    assert len(device.replayed[-1]) == calls_in_graph


def test_rivals_take_turns(device):
    graphs = [timing.Graph([device.call(us)] * 10) for us in (100.0, 900.0)]
    device.replayed.clear()
    assert timing.time_graphs(graphs) == pytest.approx([100.0, 900.0])
    slow_turns = [turn for turn, costs in enumerate(device.replayed) if costs[0] == 900.0]
    assert len(slow_turns) == 4
    assert min(np.diff(slow_turns)) > 4


@pytest.mark.parametrize("us", [100.0, 5000.0])
def test_what_a_copy_does_on_first_use_stays_out_of_the_graph(device, us):
    def copy():
        costs = itertools.chain([us + 2.0], itertools.repeat(us))
        return lambda: device.captured.append(next(costs))

    assert timing.time_calls([copy() for _ in range(10)]) == pytest.approx(us)


def test_an_output_that_no_replay_writes_is_poisoned(device):
    def writes_only_eagerly():
        device.captured.append(5.0)
        return torch.ones(2)

    assert timing.Graph([writes_only_eagerly]).result.isnan().all()


def test_a_worker_that_showed_progress_ends_in_silence(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import time, tqdm\n"
        "from cute_lowbit.measure.supervisor import spawned\n"
        "def work(count, send):\n"
        "    send(sum(tqdm.trange(count, disable=None))), time.sleep(60)\n"
        "if __name__ == '__main__':\n"
        "    with spawned(work, 4) as receive:\n"
        "        print(receive(60))\n"
    )
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (ended.stdout, ended.stderr) == ("6\n", "")


@gpu_only
def test_more_bytes_take_longer_on_a_gpu():
    small, large = (torch.ones(size, device="cuda") for size in (2**10, 2**26))
    assert 0.3 < timing.time_calls([small.neg]) < timing.time_calls([large.neg]) / 10


@pytest.fixture
def on_cpu(monkeypatch):
    """Calls run eagerly and take 5 us; workers are forked, so that they inherit the stand-ins."""
    monkeypatch.setattr(timing, "Graph", lambda calls: types.SimpleNamespace(result=calls[-1]()))
    monkeypatch.setattr(timing, "time_graphs", lambda graphs, _: [5.0] * len(graphs))
    monkeypatch.setattr(timing, "time_host", lambda _: 5.0)
    monkeypatch.setattr(worker, "describe", lambda _: Record("Test GPU", {"torch": "1"}))
    monkeypatch.setattr(supervisor, "_context", lambda: multiprocessing.get_context("fork"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A forked child has no thread pool.
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("op", catalogue.OPS.values(), ids=catalogue.OPS)
def test_every_case_and_torch_peer_agrees_with_its_reference(on_cpu, op):
    n, k = (128, 256) if op.steps == 1 else (128, 128)
    cell = Cell(op.name, n, k, op.ms[0]) if op.shapes[0][1] else Cell(op.name, 40_000, 0, 0)
    gpu_only = (
        *(f"{OURS}:{backend}" for backend in cases.BACKENDS),
        "int4pack",
        "humming*",
        "floor",
        "bitgemm.cu",
    )
    plan = worker.Plan([cell], Peers(), gpu_only, device="cpu")
    results = worker.Contest(plan, op, cell.n, cell.k, lambda _: None).measure(cell)
    assert {impl: each.reason for impl, each in results.items() if not each.us and not plan.skips(impl)} == {}
    assert results[OURS].us == 5.0 / op.steps


@pytest.mark.parametrize("name", [name for name, op in catalogue.OPS.items() if op.ms[0] and op.steps == 1])
def test_the_kernels_of_the_cells_are_known_beforehand(name, monkeypatch):
    compiled, loaded = set(), set()
    monkeypatch.setattr(workshop, "compile_all", lambda recipes, _: compiled.update(recipes))
    monkeypatch.setattr(launch, "entry_point", lambda recipe, _: loaded.add(recipe) or (lambda *_: 0, int))
    skip = (f"{OURS}:wmma", f"{OURS}:tcgen05")
    plan = worker.Plan([Cell(name, 256, 512, m) for m in (1, 40, 700)], skip=skip, device="cpu")
    problem = catalogue.OPS[name].problem(256, 512, "cpu")
    with simulate("sm_90a") as simulation:
        # No other test has this count, so these idle programs serve no other.
        simulation.sm_count = 200 + list(catalogue.OPS).index(name)
        worker.prepare(plan)
        for contender in (build() for impl, build in problem.builders().items() if impl not in skip):
            for call in (call for cell in plan.cells for call in contender.calls(problem.inputs(cell.m))):
                call()
    assert loaded
    assert loaded <= compiled
    assert len(compiled - loaded) <= 1  # The quantiser, which the bare product goes without.


def test_the_segment_reference_is_numpys():
    problem = bits.Segments(40_000, 0, "cpu")
    segments = np.split(problem.bits.numpy(), problem.indptr[1:-1].numpy())
    assert problem.reference(None).tolist() == np.concatenate([*map(np.packbits, segments)]).tolist()


def fail_with(error):
    raise error


class Troubled(cases.Problem):
    def inputs(self, m):
        return m

    def reference(self, m):
        return torch.ones(4) if m != 3 else os._exit(7)

    def builders(self):
        def contender(call, tolerance=0.0):
            return lambda: Contender(lambda m: [lambda: call(m)], tolerance)

        return {
            OURS: contender(lambda m: torch.ones(4)),
            f"{OURS}:tcgen05": lambda: fail_with(Unavailable("it needs sm_100")),
            "falls_back": contender(
                lambda m: (
                    warnings.warn(
                        "cute_lowbit is using its slower 'torch' backend", RuntimeWarning, stacklevel=1
                    )
                    or torch.ones(4)
                )
            ),
            "raises": lambda: fail_with(RuntimeError("no good")),
            "inexact": contender(lambda m: torch.ones(4) + 1e-6),
            "nan": contender(lambda m: torch.full((4,), torch.nan), 0.1),
            "broadcasts": contender(lambda m: torch.ones(1)),
            "crashes": contender(lambda m: os._exit(9) if m == 1 else torch.ones(4)),
            "hangs": contender(lambda m: time.sleep(60) if m == 2 else torch.ones(4)),
        }


def arguments(*words):
    parser = argparse.ArgumentParser()
    cli.bench.add_arguments(parser)
    return parser.parse_args([str(word) for word in words])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_no_failure_loses_another_result(on_cpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(catalogue.OPS, "trouble", Op("trouble", "Trouble", Troubled, ((8, 8),), (1, 2, 3, 4)))
    plan = cli.bench.plan
    monkeypatch.setattr(cli.bench, "plan", lambda *given: dataclasses.replace(plan(*given), device="cpu"))
    assert cli.bench.run(arguments("--ops", "trouble", "--out", tmp_path, "--timeout", 2)) == 1

    cells = Record.load(tmp_path / "test-gpu.json").cells
    timed = {
        cell.m: {impl for impl, result in results.items() if result.us} for cell, results in cells.items()
    }
    assert timed == {1: {OURS, "hangs"}, 2: {OURS, "crashes"}, 3: set(), 4: {OURS, "crashes", "hangs"}}
    first, second = (cells[Cell("trouble", 8, 8, m)] for m in (1, 2))
    assert {impl for impl in first if first[impl].failed} == {
        "falls_back",
        "raises",
        "inexact",
        "nan",
        "broadcasts",
        "crashes",
    }
    assert "status 9" in first["crashes"].reason
    assert "no answer" in second["hangs"].reason
    assert "`cute_lowbit:tcgen05` not measured: it needs sm_100" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ops", "w3a8"], "--ops has 'w3a8'"),
        (["--shapes", "12by4"], "--shapes has '12by4'"),
        (["--ms", "5"], "no cell"),
        (["--seed", "5"], "--seed is for --suite sweep"),
        (["--suite", "sweep", "--ops", "packbits"], "no cell"),
        (["--bitgemm", "nowhere.cu"], "not a file"),
        (["--compare", __file__], "not a benchmark record"),
    ],
)
def test_bad_arguments_are_explained(words, message, capsys):
    assert cli.main(["bench", *words]) == 2
    assert message in capsys.readouterr().err


def test_filters_pick_cells():
    plan = cli.bench.plan(
        arguments("--ops", "w2a8,qtip?", "--shapes", "2560x6912", "--ms", "1,16"), worker.Rivals()
    )
    assert plan.cells == [Cell("w2a8", 2560, 6912, 1), Cell("w2a8", 2560, 6912, 16)]
    assert not any(map(catalogue.is_standard, catalogue.select(suite="models")))


def record_of(device="Test GPU"):
    """The best peer is 1, 2, 4 and 8 times slower than we are on the four shapes."""
    op = catalogue.OPS["w2a8"]
    record = Record(device, {"torch": "1"})
    for cell in op.cells():
        times = {
            OURS: 2.0,
            f"{OURS}:mma": 1.0,
            "peer": 2.0 * 2 ** op.shapes.index(cell[1:3]),
            "slow": 99.0,
            "floor": 0.5,
        }
        record.cells[cell] = {impl: Result(us) for impl, us in times.items()} | {
            "gone": Result(reason="absent")
        }
    return record


def test_a_partial_run_replaces_only_its_cells(tmp_path):
    old = record_of()
    path = old.merge_into(tmp_path)
    rerun, model_cell = Cell("w2a8", 2560, 2560, 1), Cell("w2a8", 512, 3584, 3)
    new = Record("Test GPU", {}, {rerun: {OURS: Result(1.5)}, model_cell: {OURS: Result(3.0)}})
    new.merge_into(path)
    assert Record.load(path) == Record("Test GPU", {"torch": "1"}, old.cells | new.cells)
    data = json.loads(path.read_text())
    assert data["rows"][0] == {"op": "w2a8", "n": 2560, "k": 2560, "m": 1, "impl": OURS, "us": 1.5}
    assert [row["n"] for row in data["model_rows"]] == [512]
    with pytest.raises(ValueError, match="cannot take times from Other GPU"):
        record_of("Other GPU").merge_into(path)


def test_speedups_are_against_the_best_peer_over_every_shape():
    record, cells = record_of(), catalogue.OPS["w2a8"].cells()
    record.cells[Cell("w2a8", 2560, 2560, 16)][OURS] = Result(reason="wrong", failed=True)
    table = tables.speedups(record, {"W2A8": cells})
    assert table.count("2.83x (1.00)") == 5
    assert "M=16" not in table
    assert "`gone` in 24" in report.ratios(record)


def test_compare_shows_gpus_side_by_side(tmp_path, capsys):
    first, second = (record_of(device).merge_into(tmp_path) for device in ("A100", "B200"))
    first.write_text(first.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    assert cli.bench.run(arguments("--compare", first, second, "--out", tmp_path)) == 0
    header = capsys.readouterr().out.splitlines()[2]
    assert "cute_lowbit:mma on A100" in header
    assert "cute_lowbit:mma on B200" in header
    assert "peer on B200" in (tmp_path / "a100-and-b200-w2a8.svg").read_text()


def test_report_rewrites_only_what_lies_between_the_markers(tmp_path):
    record = record_of()
    record.cells |= {cell._replace(op="w2a8_forward"): results for cell, results in record.cells.items()}
    record.merge_into(tmp_path)
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/benchmarks.md", "docs/times.md"):
        (tmp_path / name).write_text(f"before\n{report.BEGIN}\nstale\n{report.END}\nafter\n")
    for page in report.update_docs(tmp_path, tmp_path):
        text = page.read_text()
        assert text.startswith(f"before\n{report.BEGIN}\n")
        assert text.endswith(f"{report.END}\nafter\n")
        assert "stale" not in text
        assert ("| N x K" if page.name == "times.md" else "2.83x") in text
    assert [plot.name for plot in (tmp_path / "docs/plots").iterdir()] == ["test-gpu-w2a8.svg"]


@pytest.mark.parametrize("seed", range(-2, 30))
def test_a_sweep_fills_every_band_from_twelve_models(seed):
    cells = sweep.select([], seed, [], [])
    assert cells == sweep.select([], seed, [], []) != sweep.select([], seed + 1, [], [])
    assert len(set(cells)) == 120
    for op, band in itertools.product(("w2a8", "w4a16"), sweep.BANDS):
        own = [cell for cell in cells if cell.op == op and cell.m in band]
        assert len({cell[1:3] for cell in own}) == 12
        assert 5 <= sum(cell.m**2 < band.start * band.stop for cell in own) <= 7
    assert [cell for cell in cells if cell.op == "w4a16"] == sweep.select(["w4a16"], seed, [], [])


def test_the_layers_and_shards_of_a_model():
    models = {model.name: model for pair in sweep.MODELS for model in pair}
    llama, qwen = models["Llama-3-8B"], models["Qwen2.5-7B"]
    assert llama.shapes("qkv") == [(6144, 4096), (3072, 4096), (1536, 4096), (768, 4096)]
    assert [llama.layer(kind, 2) for kind in ("o", "gate_up", "down")] == [
        (4096, 2048),
        (14336, 4096),
        (4096, 7168),
    ]
    assert qwen.shapes("down") == [(3584, 18944), (3584, 9472), (3584, 4736)]
    assert models["Qwen2.5-3B"].layer("qkv", 4) is None  # 2752 inner features are no whole groups.
    assert llama._replace(key_heads=2).layer("qkv", 8) == (6 * 128, 4096)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_sweep_has_a_record_of_its_own(on_cpu, monkeypatch, tmp_path, capsys):
    tiny = [(sweep.Model("tiny", 128 * size, 256, 1, 1, 128),) for size in (1, 2, 3, 4)]
    monkeypatch.setattr(sweep, "MODELS", tiny)
    plan = cli.bench.plan
    monkeypatch.setattr(cli.bench, "plan", lambda *given: dataclasses.replace(plan(*given), device="cpu"))
    standard, path = record_of().merge_into(tmp_path), tmp_path / "sweep" / "test-gpu.json"
    words = ["--suite", "sweep", "--skip", "int4pack", "humming*", "int_mm", "--out"]
    for seed, ops in ((1, ["--ops", "w2a8"]), (2, [])):
        assert bench_command.main([*words, str(tmp_path), "--seed", str(seed), *ops]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert {Cell(*(row[name] for name in Cell._fields)) for row in rows} == set(sweep.select([], 2, [], []))
    assert {row["impl"] for row in rows} == {OURS, "cublas"}
    assert capsys.readouterr().out.count("1.00x (1.00)") == 15
    assert bench_command.main([*words, str(standard)]) == 2
    assert Record.load(standard) == record_of()


def test_the_report_gives_a_sweep_by_band(tmp_path):
    peers = {1: 2.0, 16: 8.0, 17: 0.5, 300: 3.0, 1024: None}
    cells = {Cell("w2a8", 128, 256, m): {OURS: Result(1.0), "peer": Result(us)} for m, us in peers.items()}
    cells[Cell("w4a16", 384, 128, 8192)] = {OURS: Result(2.0), "peer": Result(1.9), "slow": Result(9.0)}
    Record("Test GPU", {}, cells, seed=7).merge_into(tmp_path)
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/benchmarks.md", "docs/times.md"):
        (tmp_path / name).write_text(f"{report.BEGIN}{report.END}")
    for page in report.update_docs(tmp_path, tmp_path)[:2]:
        text = " ".join(page.read_text().split())
        assert "--seed 7" in text
        assert "| w2a8 | 4.00x (2.00) | 0.50x (0.50) | - | - | - | no ratio at 128x256, M=1024 | 5 |" in text
        assert "| 0.95x (0.95) | 0.95x at 384x128, M=8192 | 1 |" in text
    assert "W4A16, symmetric" in (tmp_path / "docs/plots/test-gpu-sweep.svg").read_text()
