"""Runs a kernel's real host code, to learn the grid, parameters and tensor maps that it launches with."""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import SimulationError
from ..launch import Launch
from ..ptx import parse
from ..targets import Target

_HERE = Path(__file__).parent
_ARGUMENT_ERRORS = {"ValueError": ValueError, "TypeError": TypeError}


def _link(source: Path, library: Path) -> None:
    compiler = next(filter(None, map(shutil.which, ("gcc", "cc", "clang"))), None)
    if compiler is None:
        raise SimulationError(
            "toolchain", "the simulator needs a C compiler to link host code; put gcc, cc or clang on PATH"
        )
    # The worker has loaded the C library already, and reading it is most of the linker's work.
    command = [compiler, "-shared", "-fPIC", "-nostdlib", "-o", str(library), str(source), "-lgcc"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SimulationError("toolchain", f"{compiler} could not link {source}:\n{done.stderr}")


class _Worker:
    """The process that host code runs in, and the libraries linked for it."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._folder = Path(tempfile.mkdtemp(prefix="cute_lowbit_sim_"))
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._close)
        standin = self._folder / "standin.so"
        _link(_HERE / "standin.c", standin)
        self._log = self._folder / "log"
        with self._log.open("a") as log:
            command = [sys.executable, "-I", "-S", str(_HERE / "worker.py"), str(standin)]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)

    def usable(self) -> bool:
        return self._owner == os.getpid() and self._process is not None and self._process.poll() is None

    def _close(self) -> None:
        if self._owner != os.getpid():
            return
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None
        shutil.rmtree(self._folder, ignore_errors=True)

    def call(self, object_file: Path, request: dict[str, Any]) -> dict[str, Any]:
        library = self._folder / f"{hashlib.sha256(object_file.read_bytes()).hexdigest()}.so"
        if not library.exists():
            _link(object_file.resolve(), library)
        self._log.write_text("")
        assert self._process and self._process.stdin and self._process.stdout
        try:
            print(json.dumps({**request, "library": str(library)}), file=self._process.stdin, flush=True)
            line = self._process.stdout.readline()
            printed = self._log.read_text(errors="replace").strip()
            if not line:
                raise SimulationError("host", f"the host code of {object_file} crashed. {printed}")
        except BaseException:
            self._close()  # An unread answer must not be taken for the next call's.
            raise
        return {**json.loads(line), "printed": printed}


_worker: _Worker | None = None
_lock = threading.Lock()


def _to_scalar(position: int, argument: object) -> int | float | None:
    if argument is None or isinstance(argument, int | float):
        return argument
    if not isinstance(argument, torch.Tensor):
        raise TypeError(
            f"argument {position} is a {type(argument).__name__}; wanted a tensor, number or None"
        )
    if argument.device.type != "cpu":
        raise ValueError(f"argument {position} is on {argument.device}; the simulator wants CPU tensors")
    return argument.data_ptr()


def capture(
    object_file: Path, entry: str, ptx: str, args: Sequence[object], target: Target, sm_count: int
) -> list[Launch]:
    """The launches that `entry(*args)` makes. A tensor is passed as its address, and None as null."""
    global _worker
    request = {
        "entry": entry,
        "arguments": [_to_scalar(position, argument) for position, argument in enumerate(args)],
        "device": {**target._asdict(), "sm_count": sm_count},
        "parameter_sizes": {name: [p.size for p in kernel.parameters] for name, kernel in parse(ptx).items()},
    }
    with _lock:
        if _worker is None or not _worker.usable():
            _worker = _Worker()
        reply = _worker.call(Path(object_file), request)
    if reply["status"]:
        text = f"{reply['text']} {reply['printed']}".strip()
        if reply["kind"] in _ARGUMENT_ERRORS:  # as a call on a GPU would raise
            raise _ARGUMENT_ERRORS[reply["kind"]](text)
        raise SimulationError("host", f"the host code of {entry} failed: {text}")
    tensors = tuple(argument for argument in args if isinstance(argument, torch.Tensor))
    return [_to_launch(record, ptx, tensors) for record in reply["launches"]]


def _to_launch(record: dict[str, Any], ptx: str, tensors: tuple[torch.Tensor, ...]) -> Launch:
    grid, block, cluster = (tuple(record[key]) for key in ("grid", "block", "cluster"))
    parameters = tuple(map(bytes.fromhex, record["parameters"]))
    return Launch(ptx, record["kernel"], grid, block, cluster, record["shared_bytes"], parameters, tensors)
