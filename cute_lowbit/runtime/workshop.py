"""Compiling many kernels at once, on every core.

The caller may hold a CUDA context and threads, so it can't fork, and may be a script with no main guard, so
`multiprocessing` can't spawn. It starts one fresh interpreter, which imports PyTorch and the DSL, and forks.
"""

import gc
import importlib
import multiprocessing
import os
import pkgutil
import random
import signal
import subprocess
import sys
import traceback
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from cute_lowbit.runtime import cache, linker, toolchain
from cute_lowbit.runtime.devices import SIMULATED, Device
from cute_lowbit.runtime.recipe import Recipe

_MOST_PROCESSES = 32
_FEWEST_KERNELS = 3  # Fewer are done before another interpreter has started.
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
# Compiling needs no GPU, and a fork is safe only where neither CUDA nor a pool of threads has started.
_QUIET = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# Or PyTorch and the DSL start the driver to look for one. Each build names its own target.
_QUIET |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "CUTE_DSL_ARCH": "sm_100a"}


class CompileError(RuntimeError):
    pass


def compile_all(recipes: Iterable[Recipe], device: Device) -> None:
    """Compile and link those that the cache lacks. If any fail, the rest are done before that is raised.

    Without the DSL it does nothing, and loading a kernel says what is missing.
    """
    with compiling(recipes, device):
        pass


@contextmanager
def compiling(recipes: Iterable[Recipe], device: Device) -> Iterator[None]:
    """`compile_all` after the body, but begun before it if other processes do the work. An error ends it."""
    can_compile = _can_compile()
    lacking = [recipe for recipe in dict.fromkeys(recipes) if can_compile and not _is_cached(recipe, device)]
    if not lacking:
        yield
        return
    from tqdm import tqdm

    processes = min(usable_cores(), len(lacking), _MOST_PROCESSES)
    if _waiting or (processes > 1 and len(lacking) >= _FEWEST_KERNELS):
        next(outcomes := _elsewhere(lacking, device, processes))
    else:
        outcomes = (_compile(recipe, device) for recipe in lacking)
    with closing(outcomes):
        yield
        with tqdm(outcomes, "Compiling kernels", len(lacking), unit="kernel", disable=None) as bar:
            failures = list(filter(None, bar))
    if failures:
        raise CompileError(f"{len(failures)} of {len(lacking)} kernels did not compile. {failures[0]}")


def usable_cores() -> int:
    """Within a container's quota, and shared among the processes that torchrun started here."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # No such file, or no limit.
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, quota // period)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def _can_compile() -> bool:
    return toolchain.dsl_version() is not None and bool(toolchain.toolkits())


def _is_cached(recipe: Recipe, device: Device) -> bool:
    """A folder that was built ahead of time has only libraries, which are of no use to the simulator."""
    suffixes = (".o",) if device.ordinal == SIMULATED else (".so", ".o")
    return any(cache.find(recipe, device.target, suffix) for suffix in suffixes)


def _compile(recipe: Recipe, device: Device) -> str | None:
    """What went wrong, as text: the DSL's exceptions don't survive pickling."""
    try:
        with suppress(linker.LinkError):  # Then the DSL links it in memory, when it is loaded.
            cache.library(recipe, device.target, device.sm_count)
    except Exception:
        return f"For {device.target}, {recipe} gave:\n{traceback.format_exc(limit=-3)}"
    return None


class _Server:
    """It imports the DSL, and then waits for one job."""

    def __init__(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(os.fspath, sys.path)]
        # In a session of its own, Ctrl-C doesn't reach it, and one signal ends it with all that it forked.
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            env=os.environ | _QUIET,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.pipe.close()


_waiting: list[_Server] = []


@contextmanager
def standing_by() -> Iterator[None]:
    """For a program that may soon want kernels: a spare core gets the slow imports out of the way."""
    if _can_compile() and usable_cores() > 2:
        _waiting.append(_Server())
    try:
        yield
    finally:
        while _waiting:
            _waiting.pop().close()


def _elsewhere(recipes: list[Recipe], device: Device, processes: int) -> Generator[str | None, None, None]:
    # Processes that share a cache and want the same kernels then do different ones.
    job = (random.Random().sample(recipes, len(recipes)), device, processes, cache.writable_folder())
    with closing(_waiting.pop() if _waiting else _Server()) as server:
        try:
            server.pipe.send(job)
            yield None  # They have begun.
            for _ in recipes:
                yield server.pipe.recv()
        except (EOFError, ConnectionError):
            raise CompileError(
                f"the compiling processes ended early, with status {server.process.wait()}; if memory ran "
                "out, allow fewer cores, as with taskset"
            ) from None


def serve(descriptor: int) -> None:
    caller = Connection(descriptor)
    sys.modules["jax"] = None  # type: ignore[assignment]  # The DSL would import it, which takes seconds.
    with suppress(Exception):  # It fails again in the forks, which report it.
        importlib.import_module("cute_lowbit.runtime.compiler")
    try:
        recipes, device, processes, folder = caller.recv()
    except EOFError:  # The caller was killed.
        return
    os.environ["CUTE_LOWBIT_CACHE"] = str(folder)
    for recipe in recipes:
        with suppress(Exception):
            _import_sources(recipe, device)
    gc.freeze()  # Or each fork's first collection would copy every page of objects.
    # The forks let go of the pipe, so that the caller notices if this process dies.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), caller.close) as pool:
        for done in as_completed([pool.submit(_compile, recipe, device) for recipe in recipes]):
            outcome = done.result()
            try:
                caller.send(outcome)
            except ConnectionError:  # The caller was killed.
                os.killpg(0, signal.SIGKILL)


def _import_sources(recipe: Recipe, device: Device) -> None:
    """What every fork would otherwise do for itself."""
    pkgutil.resolve_name(recipe.kernel)
    recipe.key(device.target, toolchain.toolkits()[0])
