"""The first-use check of every kind of unproven kernel, in a process that may hang or die."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cute_lowbit.formats import registry
from cute_lowbit.gemm import select
from cute_lowbit.gemm.first_use import Check, Trial
from cute_lowbit.measure import supervisor, worker
from cute_lowbit.runtime import workshop
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice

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
    recipes = []
    for op, name, shape in ((*each, shape) for each in samples.items() for shape in _SHAPES):
        weights = registry.random_layer(name, *shape)._packed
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
