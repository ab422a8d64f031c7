"""The `CUTE_LOWBIT_*` environment settings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_ON = {"1", "true", "on", "yes"}
_OFF = {"0", "false", "off", "no"}


def _switch(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower() or "1"
    if value not in _ON | _OFF:
        raise ValueError(f"{name} is {os.environ[name]!r}; wanted 0 or 1")
    return value in _ON


class Switches(NamedTuple):
    pdl: bool
    tcgen05: bool


# Read once: looking at the environment would cost a tenth of a launch.
switches = Switches(_switch("CUTE_LOWBIT_DEPENDENT_LAUNCH"), _switch("CUTE_LOWBIT_TCGEN05"))


@contextmanager
def override(**changes: bool) -> Iterator[None]:
    """Change switches for a while, to compare both ways in one process."""
    global switches
    before, switches = switches, switches._replace(**changes)
    try:
        yield
    finally:
        switches = before


def cache_dir() -> Path:
    """Where compiled kernels are kept."""
    if chosen := os.environ.get("CUTE_LOWBIT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "cute_lowbit"
