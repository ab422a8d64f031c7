"""The tiles that `cute-lowbit tune` found faster than the cost model's, kept with the compiled kernels.

Each product on each kind of GPU has a file, so runs add to each other and need no lock. A process reads it
once, so that a server doesn't come to a new kernel in mid-service.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

import cute_lowbit
from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.runtime import cache as disk
from cute_lowbit.runtime import settings, trust
from cute_lowbit.runtime.devices import SIMULATED, Device

Winners = tuple[tuple[range, str], ...]
"""Token counts, and the `repr` of the tile for them. One counts only if it is among today's candidates."""

_FOLDER = "tuning"
_SOURCES = ("gemm/**/*.py", "device/*.py", "formats/*/decoder.py")

_tables: dict[tuple[Device, GemmSpec], dict[Path, Winners]] = {}
_is_ignored = False


def folder() -> Path:
    return settings.cache_dir().resolve() / _FOLDER


def winners(device: Device, spec: GemmSpec) -> Winners:
    """For a GPU that is absent, as in a build, those of every GPU with its target and SM count."""
    if _is_ignored:
        return ()
    if (device, spec) not in _tables:
        pattern = _name(device, spec, "*" if device.ordinal == SIMULATED else _gpu(device))
        _tables[device, spec] = {
            path: read for path in sorted(folder().glob(pattern)) if (read := _read(path))
        }
    return sum(_tables[device, spec].values(), ())


def store(device: Device, spec: GemmSpec, found: Iterable[tuple[range, str]]) -> None:
    """In place of those that this product had on this GPU."""
    path = folder() / _name(device, spec, _gpu(device))
    table = {"name": path.name, "winners": [[ms[0], ms[-1], tile] for ms, tile in found]}
    disk.write(path, json.dumps(table).encode())
    _tables.clear()


def export(out: Path) -> None:
    """Copy the tables that this process has planned with into a folder of built kernels."""
    for path in {path for tables in _tables.values() for path in tables}:
        trust.make_folder(out / _FOLDER, 0o755)
        disk.write(out / _FOLDER / path.name, disk.read(path))


@contextmanager
def ignored() -> Iterator[None]:
    """For a while, the selector has only its cost model."""
    global _is_ignored
    before, _is_ignored = _is_ignored, True
    try:
        yield
    finally:
        _is_ignored = before


def _read(path: Path) -> Winners:
    """Nothing from a file that is damaged, was renamed, or is open to other users."""
    if trust.exposure(path) or not disk.is_sound(path):
        return ()
    table = json.loads(disk.read(path))
    rows = table["winners"] if table["name"] == path.name else []
    return tuple((range(first, last + 1), tile) for first, last, tile in rows)


def _name(device: Device, spec: GemmSpec, gpu: str) -> str:
    """It covers all that a measurement depends on, bar the DSL's version, which the file's seal holds."""
    digest = _digest(repr((spec, cute_lowbit.__version__, _source_digest())).encode())
    return f"{spec.n}x{spec.k}_{device.target}_{device.sm_count}_{digest}_{gpu}.table"


def _gpu(device: Device) -> str:
    """An H100 and an H200 differ in nothing else that a `Device` holds."""
    name = "simulated" if device.ordinal == SIMULATED else torch.cuda.get_device_name(device.ordinal)
    return "".join(filter(str.isalnum, name))


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[1]
    return _digest(b"".join(path.read_bytes() for each in _SOURCES for path in sorted(package.glob(each))))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
