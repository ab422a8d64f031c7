"""The `CUTE_LOWBIT_*` environment settings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ON = {"1", "true", "on", "yes"}
_OFF = {"0", "false", "off", "no"}


def _switch(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower() or "1"
    if value not in _ON | _OFF:
        raise ValueError(f"{name} is {os.environ[name]!r}; wanted 0 or 1")
    return value in _ON


# Read once: looking at the environment would cost a tenth of a launch.
dependent_launch = _switch("CUTE_LOWBIT_DEPENDENT_LAUNCH")
tcgen05 = _switch("CUTE_LOWBIT_TCGEN05")


@contextmanager
def override(**switches: bool) -> Iterator[None]:
    """Change switches for a while, to compare both ways in one process."""
    before = {name: globals()[name] for name in switches}
    globals().update(switches)
    try:
        yield
    finally:
        globals().update(before)


def cache_dir() -> Path:
    """Where compiled kernels are kept."""
    if chosen := os.environ.get("CUTE_LOWBIT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "cute_lowbit"
