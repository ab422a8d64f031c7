"""The first-use check of every kind of unproven kernel, in a process that may hang or die."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cute_lowbit.formats import registry
from cute_lowbit.formats.fp4.format import Fp4
from cute_lowbit.formats.fp4.numbers import NVFP4_BLOCK
from cute_lowbit.gemm import select
from cute_lowbit.gemm.first_use import Check, Trial
from cute_lowbit.layers.format import PackedWeights
from cute_lowbit.measure import supervisor, worker
from cute_lowbit.runtime import workshop
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice
from cute_lowbit.runtime.recipe import Recipe

# Between them, these layers come to every kind: the first splits K, and the second has tiles for all SMs.
_SHAPES = ((1024, 4096), (14336, 512))
_TOKENS = (1, 4096)


class Job(NamedTuple):
    op: str
    check: Check
    trial: Trial

    @property
    def backend(self) -> str:
        return select.mainloop_of(self.trial.tile).name


def jobs(samples: dict[str, str], device: Device) -> list[Job]:
    """For the operations that name these samples. Their kernels are compiled now, outside any limit."""
    found: dict[tuple, Job] = {}
    recipes: list[Recipe] = []
    for op, weights in ((op, each) for op, name in samples.items() for each in _layers(name)):
        dtype = weights.format.ACTIVATIONS[0]
        plans = [weights.plan(Choice(device), m, dtype) for m in _TOKENS]
        for check in (plan.proviso.holds for plan in plans if plan.proviso):
            assert isinstance(check, Check)
            for job in (Job(op, check, trial) for trial in check.trials()):
                if found.setdefault((op, job.backend, job.trial.kind), job) is job:
                    choice = Choice(device, tile=job.trial.tile)
                    recipes += weights.plan(choice, job.trial.shape[0], dtype).recipes
    workshop.compile_all(recipes, device)
    return list(found.values())


def _layers(name: str) -> Iterator[PackedWeights]:
    """FP4 weights have other kernels where the activations are FP4 too."""
    for shape in _SHAPES:
        yield (weights := registry.random_layer(name, *shape)._packed)
        if isinstance(weights.format, Fp4):
            input_scale = torch.ones(1) if weights.format.layout.block == NVFP4_BLOCK else None
            yield Fp4.pack(
                **weights.format.export(weights.tensors), input_scale=input_scale, activations="fp4"
            )


def faults(pending: Sequence[Job], limit_s: float) -> Iterator[tuple[Job, str]]:
    """Each job with its fault, which is empty if it passed. A fault may spoil a process, so it ends one."""
    pending = list(pending)
    while pending:
        with supervisor.spawned(_work, pending) as receive:
            if failure := receive(supervisor.START_LIMIT_S):
                raise RuntimeError(f"the process that tries the kernels did not start: {failure}")
            fault = ""
            while pending and not fault:
                fault = receive(limit_s)
                yield pending.pop(0), fault


def _work(pending: list[Job], send: Callable[[Any], None]) -> None:
    send("")
    for job in pending:
        try:
            send(job.check.fault(job.trial).partition("\n")[0])
        except Exception as error:
            send(worker.summarise(error))
