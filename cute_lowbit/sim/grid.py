"""Checks a launch, lays out its memory and runs its clusters one after another."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import closing

import numpy as np

from .errors import SimulationError
from .interpreter import Interpreter
from .launch import Launch, spans
from .machine import Cluster, Device
from .memory import SHARED_START, GlobalMemory, Memory
from .program import load
from .ptx import Kernel, Variable, parse
from .schedules import Schedule
from .targets import Target

_MAX_GRID = (2**31 - 1, 65535, 65535)


def _check_launch(launch: Launch, kernel: Kernel, target: Target, shared_bytes: int) -> None:
    threads, cluster_size = math.prod(launch.block), math.prod(launch.cluster)
    required = (*kernel.attributes.get("reqntid", launch.block), 1, 1)[:3]
    most_threads = math.prod(kernel.attributes.get("maxntid", (1024,)))
    largest_cluster = 16 if target.capability >= 90 else 1
    if not all(0 < extent <= limit for extent, limit in zip(launch.grid, _MAX_GRID, strict=True)):
        problem = f"a grid of {launch.grid}"
    elif not 0 < threads <= most_threads or launch.block != required:
        problem = f"a block of {launch.block}"
    elif not 0 < cluster_size <= largest_cluster or np.remainder(launch.grid, launch.cluster).any():
        problem = f"clusters of {launch.cluster} in a grid of {launch.grid}"
    elif shared_bytes > target.shared_bytes:
        problem = f"{shared_bytes} bytes of shared memory, where the limit is {target.shared_bytes}"
    elif [len(value) for value in launch.parameters] != [each.size for each in kernel.parameters]:
        problem = "parameters that differ in number or size from the kernel's"
    else:
        return
    raise SimulationError("launch", f"CUDA would refuse {problem}")


def _place(variables: Iterable[Variable], space: str, start: int, symbols: dict[str, tuple[str, int]]) -> int:
    """Gives addresses to the variables of one space, and returns where they end."""
    end = start
    # Dynamic shared memory, which has no size, follows the rest.
    for variable in sorted((each for each in variables if each.space == space), key=lambda v: not v.size):
        end += -end % variable.alignment
        symbols[variable.name] = (space, end)
        end += variable.size
    return end


def _parameter_memory(launch: Launch, kernel: Kernel, symbols: dict[str, tuple[str, int]]) -> Memory:
    memory = Memory("param", 0, _place(kernel.parameters, "param", 0, symbols))
    for parameter, value in zip(kernel.parameters, launch.parameters, strict=True):
        start = symbols[parameter.name][1]
        memory.bytes[start : start + len(value)] = np.frombuffer(value, np.uint8)
    memory.undefined[:] = False
    return memory


def _module_data(kernel: Kernel, symbols: dict[str, tuple[str, int]]) -> np.ndarray:
    """Memory for the module's own global and constant variables."""
    variables = [v._replace(space="global") for v in kernel.variables if v.space in ("global", "const")]
    data = np.zeros(sum(variable.size + variable.alignment for variable in variables), np.uint8)
    _place(variables, "global", data.ctypes.data, symbols)
    for variable in variables:
        start = symbols[variable.name][1] - data.ctypes.data
        data[start : start + len(variable.contents)] = np.frombuffer(variable.contents, np.uint8)
    return data


def run_grid(
    launch: Launch, target: Target, schedule: Schedule, waived: frozenset[str], counts: Counter[str]
) -> None:
    kernel = parse(launch.ptx).get(launch.kernel)
    if kernel is None:
        raise SimulationError("launch", f"the PTX has no kernel named {launch.kernel}")
    program = load(kernel)
    symbols: dict[str, tuple[str, int]] = {}
    shared_bytes = _place(kernel.variables, "shared", SHARED_START, symbols) - SHARED_START
    shared_bytes += launch.shared_bytes
    _check_launch(launch, kernel, target, shared_bytes)
    data = _module_data(kernel, symbols)
    legal = launch.spans() + ([(data.ctypes.data, data.ctypes.data + data.size)] if data.size else [])
    device = Device(
        launch=launch,
        target=target,
        waived=waived,
        eager=schedule.eager,
        memory=GlobalMemory(legal),
        early_memory=GlobalMemory(legal, spans(launch.unsettled)),
        parameters=_parameter_memory(launch, kernel, symbols),
        symbols=symbols,
        shared_bytes=shared_bytes,
        local_bytes=math.ceil(_place(kernel.variables, "local", 0, symbols) / 32) * 32,
        source=program.source,
        skipped=Counter(),
    )
    ranges = [range(blocks // size) for blocks, size in zip(launch.grid, launch.cluster, strict=True)]
    visits: Counter[int] = Counter()
    with np.errstate(all="ignore"):  # Wrapping, infinities and NaNs are all ordinary on a GPU.
        for z, y, x in schedule.order(list(itertools.product(*ranges[::-1]))):
            with closing(Cluster(device, (x, y, z))) as cluster:
                Interpreter(program, cluster, schedule, visits).run()
    executed: Counter[str] = Counter()
    for start, count in visits.items():
        for statement in program.blocks[start].statements:
            executed[statement.opcode] += count
    counts.update(executed - device.skipped)
