"""Runs the worker in its own process, so that a crash or a hang costs one contender and not the run."""

import dataclasses
import multiprocessing
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

import torch
from tqdm import tqdm

from cute_lowbit.measure import worker
from cute_lowbit.measure.cases import OURS
from cute_lowbit.measure.records import Record, Result
from cute_lowbit.measure.worker import Plan, Step

STEP_LIMIT_S = 60.0
START_LIMIT_S = 900.0  # Peers compile their kernels at the start.


def measure(plan: Plan, step_limit_s: float = STEP_LIMIT_S) -> Iterator[Record]:
    """Yield a record of each cell in turn."""
    plan = dataclasses.replace(plan, cells=list(plan.cells), crashes={})
    while plan.cells:
        yield from _one_life(plan, step_limit_s)
        plan.prepared = True


def _one_life(plan: Plan, step_limit_s: float) -> Iterator[Record]:
    """Follow one worker until it ends, taking finished cells off the plan and noting what ended it."""
    machine, step = Record(""), Step(None)
    messages = _messages(plan, step_limit_s)
    try:
        for message in messages:
            if isinstance(message, Record):
                machine = message
            elif isinstance(message, Step):
                step = message
            elif isinstance(message, dict):
                yield dataclasses.replace(machine, cells={plan.cells.pop(0): message})
            elif not machine.device or (step.cell is None and plan.prepared):
                raise RuntimeError(message)
            elif step.cell is None or step.cell not in plan.cells:  # While preparing, or between cells.
                return
            elif step.impl is None:
                yield dataclasses.replace(
                    machine, cells={plan.cells.pop(0): {OURS: Result(None, message, True)}}
                )
            else:
                plan.crashes[step.cell.op, step.cell.m, step.impl] = (
                    f"at {step.cell.n}x{step.cell.k}, {message}"
                )
    finally:
        messages.close()


def _messages(plan: Plan, step_limit_s: float) -> Generator[Any, None, None]:
    """What a new worker sends. If it ends early, the last message is a string that says why."""
    limit_s, message = START_LIMIT_S, None
    with spawned(worker.work, plan) as receive:
        while plan.cells and not isinstance(message, str):
            message = receive(limit_s)
            if isinstance(message, Step) and message.cell is not None:
                limit_s = step_limit_s
            yield message


@contextmanager
def spawned(work: Callable[..., None], argument: Any) -> Iterator[Callable[[float], Any]]:
    """Run `work(argument, send)` in a new process.

    Yields a function that waits so many seconds for the next message, or else gives the reason as a string.
    """
    context = _context()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(work, argument, sender), daemon=True)
    # Children inherit the mask, so the fork server prints no traceback if Ctrl-C comes while it imports.
    resource_tracker.ensure_running()  # Starting it would undo the mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    sender.close()

    def receive(limit_s: float) -> Any:
        try:
            return receiver.recv() if receiver.poll(limit_s) else f"no answer in {limit_s:g} s"
        except EOFError:
            process.join(STEP_LIMIT_S)
            return f"the process ended with status {process.exitcode}"

    try:
        yield receive
    finally:
        process.kill()
        process.join(STEP_LIMIT_S)
        receiver.close()


def _context() -> Any:
    # A fork server has imported PyTorch and never touched CUDA, so a new worker starts quickly.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return context


def _serve(work: Callable[..., None], argument: Any, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor hears Ctrl-C too, and ends this process.
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process leaks with a warning.
    try:
        with torch.no_grad():
            work(argument, sender.send)
    except (Exception, SystemExit) as error:
        sender.send(str(error) or type(error).__name__)
