"""The places where a test can run an operation: the reference, the simulator and a real GPU."""

import itertools
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch

from cute_lowbit import simulate

GPU_DEVICE = "cuda"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class Machine(NamedTuple):
    target: str
    """ "cpu", "cuda", or an architecture to simulate."""
    backend: str

    @property
    def device(self):
        return GPU_DEVICE if self.target == "cuda" else "cpu"

    @contextmanager
    def running(self, schedule="random", sm_count=None):
        """Yields the simulation, if this machine is one. Few SMs give every block several tiles."""
        if self.target in ("cpu", "cuda"):
            yield None
            return
        with simulate(self.target, schedule=schedule) as simulation:
            simulation.sm_count = sm_count or simulation.sm_count
            yield simulation

    def put(self, *tensors):
        moved = [None if tensor is None else tensor.to(self.device) for tensor in tensors]
        return moved if len(moved) > 1 else moved[0]


def _gpu_backends():
    major = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else None
    return ["auto", "mma", *{9: ["wgmma"], 10: ["tcgen05"], 11: ["tcgen05"]}.get(major, [])]


def _cases(machines):
    return [
        pytest.param(
            m, id=f"{m.target}-{m.backend}", marks=[needs_gpu, pytest.mark.gpu] if m.target == "cuda" else []
        )
        for m in machines
    ]


REFERENCE = _cases([Machine("cpu", "torch")])
SIMULATED = _cases([Machine("sm_80", "mma"), Machine("sm_90a", "wgmma"), Machine("sm_100a", "tcgen05")])
GPU = _cases(Machine("cuda", backend) for backend in _gpu_backends())
GPU_WMMA = _cases([Machine("cuda", "wmma")])
WGMMA = [case for case in SIMULATED + GPU if case.values[0].backend == "wgmma"]
EVERYWHERE = REFERENCE + SIMULATED + GPU
"""Every mainloop."""
ONE_OF_EACH = _cases([Machine("cpu", "auto"), Machine("sm_90a", "auto"), Machine("cuda", "auto")])
"""For operations that have a single kernel."""


def on(machines):
    return pytest.mark.parametrize("machine", machines)


def gpu_only(test):
    return pytest.mark.gpu(needs_gpu(test))


def sampled(cases, keep):
    """All are for `-m exhaustive`, and those that `keep(*case)` are in the default run instead."""
    return [pytest.param(*case, marks=[] if keep(*case) else [pytest.mark.exhaustive]) for case in cases]


def crossed(machines, cases, keep):
    """Every case on every machine. Of simulated ones, a default run has the (target, *case) to `keep`."""
    crossing = []
    for each, case in itertools.product(machines, cases):
        machine = each.values[0]
        is_kept = machine.target in ("cpu", "cuda") or (machine.target, *case) in keep
        marks = [*each.marks, *[pytest.mark.exhaustive] * (not is_kept)]
        crossing.append(pytest.param(machine, *case, marks=marks, id="-".join([each.id, *map(str, case)])))
    return crossing


def in_turn(machines, names, cases):
    """Parametrises as `crossed` does, and a default run deals the cases out to the simulated machines."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    targets = [each.values[0].target for each in machines if each.values[0].target not in ("cpu", "cuda")]
    keep = [(target, *case) for target, case in zip(itertools.cycle(reversed(targets)), cases)]
    return pytest.mark.parametrize(f"machine, {names}", crossed(machines, cases, keep))
