"""Running products on a tile of the test's choice."""

from contextlib import contextmanager
from unittest import mock

from cute_lowbit.runtime import gemm, tiles


@contextmanager
def forcing(choose):
    """Every product takes the tile that `choose(device, encoding)` gives."""
    gemm._plan.cache_clear()
    try:
        with mock.patch.object(tiles, "choose", lambda device, _, encoding, *shape: choose(device, encoding)):
            yield
    finally:
        gemm._plan.cache_clear()
