"""Every kind of kernel is tried before `auto` launches it, and `cute-lowbit check` outlives a bad one."""

import os
import re
import time
from dataclasses import dataclass, replace

import pytest
import torch

from cute_lowbit import cli, simulate
from cute_lowbit.formats import registry
from cute_lowbit.gemm import first_use, select
from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.measure import kinds
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice
from cute_lowbit.sim.instructions import tcgen05_mma
from cute_lowbit.sim.simulation import Simulation
from tests.gemm.tcgen05.cases import BITNET, WIDE_BITNET

KINDS = {
    "cluster split",
    *(f"{each}{cut}" for each in ("persistent", "pair", "two pairs") for cut in ("", ", K cut")),
}


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(first_use, "verdicts", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def check_of(name, n, k, target="sm_100a"):
    """Planned for one token, which uses none of these kernels."""
    weights = registry.random_layer(name, n, k)._packed
    return weights.plan(Choice(Device(target, 148)), 1, weights.format.ACTIVATIONS[0]).proviso.holds


def test_a_layer_tries_every_kind_that_it_can_come_to():
    for n, k in [(96, 384), (1024, 4096), (14336, 512)]:
        check, spec = check_of("bitnet", n, k), GemmSpec(BITNET.encoding, n, k)
        chosen = {select.choose(check.device, "auto", spec, m) for m in range(17, 20000, 61)}
        tried = {
            (trial.tile.split_k > 1, trial.tile.abreast, trial.cut.parts > 1) for trial in check.trials()
        }
        assert tried >= {(tile.split_k > 1, tile.abreast, False) for tile in chosen}
        assert tried >= {(False, tile.abreast, True) for tile in chosen if tile.split_k == 1}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, "sm_100a") for name in registry.samples() if ":" not in name), ("bitnet", "sm_103a")],
)
def test_each_trial_takes_the_path_that_it_names(name, target, monkeypatch):
    launches, execute = [], Simulation.execute
    monkeypatch.setattr(
        Simulation, "execute", lambda run, launch: (launches.append(run), execute(run, launch))
    )
    jobs = [job for job in kinds.jobs({name: name}, Device(target, 148)) if job.backend == "tcgen05"]
    assert len(jobs) >= 5
    for job in jobs:
        assert job.check.fault(job.trial) == "", job.trial
        run, kind, tile = launches[-1], job.trial.kind, job.trial.tile
        opcodes, blocks = " ".join(run.instructions), run.launches[-1].grid[0]
        assert ("atom.acq_rel" in opcodes) == kind.endswith("K cut")
        assert ("cta_group::2" in opcodes) == ("pair" in kind)
        assert blocks == tile.split_k * tile.abreast * (3 if kind.endswith("K cut") else 1)


@pytest.mark.exhaustive
def test_a_long_k_in_fp16_has_a_trial_of_its_laps():
    check = check_of("bitnet", 16, 2**15 + 128, WIDE_BITNET.target)
    [trial] = [trial for trial in check.trials() if trial.kind == "persistent, K in laps"]
    assert trial.shape[2] > 2**15 and check.fault(trial) == ""


def test_a_gpu_whose_pairs_differ_from_the_simulator_is_found_out(monkeypatch):
    """Here, one in which the odd block has the first half of the tokens."""
    stack, check = tcgen05_mma._stack, check_of("bitnet", 96, 384)
    monkeypatch.setattr(tcgen05_mma, "_stack", lambda parts: stack(parts[::-1]))
    with simulate("sm_100a"), pytest.warns(RuntimeWarning, match=r"\(pair\) failed .* outputs differ"):
        assert replace(check, tiles=[BITNET.tile(192, abreast=2)])() is False
    assert check() is False, "no other layer of that format is trusted either"


@dataclass(frozen=True)
class Troubled(first_use.Check):
    """Stands for kernels, of which some kinds have a trouble."""

    troubles: dict

    def product(self, trial, choice):
        trouble = self.troubles.get(trial.kind) if choice.tile == trial.tile else None
        if trouble == "hangs":
            time.sleep(600)
        elif trouble == "dies":
            os._exit(7)
        return torch.full(trial.shape[:2], 2.0 if trouble == "errs" else 1.0)


def test_check_names_the_kinds_that_hang_die_or_err_and_goes_on(monkeypatch, capsys):
    tiles = [BITNET.tile(32), BITNET.tile(32, 2)]
    layer = (BITNET.device(), GemmSpec(BITNET.encoding, 128, 512), tiles, None)
    checks = {
        "first": Troubled(*layer, {"persistent, K cut": "hangs", "cluster split": "dies"}),
        "second": Troubled(*layer, {"persistent": "errs"}),
    }
    jobs = [kinds.Job(op, check, trial) for op, check in checks.items() for trial in check.trials()]
    monkeypatch.setattr(kinds, "jobs", lambda samples, device: jobs)
    assert cli.main(["check", "--ops", "packbits", "--timeout", "3"]) == 1
    report = capsys.readouterr().out
    assert re.findall(r"(first|second) .* tcgen05 +(.*)", report) == [
        ("first", "persistent: right"),
        ("first", "persistent, K cut: FAILED: no answer in 3 s"),
        ("first", "cluster split: FAILED: the process ended with status 7"),
        ("second", "persistent: FAILED: 7056 of 7056 outputs differ"),
        ("second", "persistent, K cut: right"),
        ("second", "cluster split: right"),
    ]
    assert "3 of 6 checks FAILED" in report and report.endswith("CUTE_LOWBIT_TCGEN05=0.\n")


@pytest.mark.exhaustive
def test_check_runs_every_kind(capsys):
    assert cli.main(["check", "--ops", "w2a8"]) == 0
    assert set(re.findall(r"tcgen05 +(.*): right", capsys.readouterr().out)) == KINDS
