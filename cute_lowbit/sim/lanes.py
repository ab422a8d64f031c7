"""Sets of lanes, kept as the bits of a Python integer because that is far quicker than an array."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FULL = 0xFFFFFFFF
LANE = np.arange(32)


@functools.lru_cache(maxsize=4096)
def flags(mask: int) -> Array:
    return (mask >> LANE) & 1 == 1


@functools.lru_cache(maxsize=4096)
def indices(mask: int) -> Array:
    return np.flatnonzero(flags(mask))


@functools.lru_cache(maxsize=4096)
def _pack(flag_bytes: bytes) -> int:
    return sum(1 << lane for lane, flag in enumerate(flag_bytes) if flag)


def mask_of(lane_flags: Array) -> int:
    return _pack(lane_flags.tobytes())


def any_of(booleans: Array) -> bool:
    """On a warp's worth, `any` and `count_nonzero` take several times as long."""
    return 1 in booleans.tobytes()


@functools.lru_cache(maxsize=4096)
def broadcast(value: int, dtype: np.dtype[Any]) -> Array:
    """The same in every lane. Registers can share it, since none is ever changed."""
    return np.full(32, value).astype(dtype)


def are_equal(column: Array) -> bool:
    """Whether all 32 lanes hold the same."""
    data = column.tobytes()
    return data == data[: column.itemsize] * 32


def first(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def active(values: Array, mask: int) -> Array:
    """The rows of `values` that belong to the lanes in `mask`."""
    return values if mask == FULL else values.take(indices(mask), axis=0)


def expand(values: Array, mask: int) -> Array:
    """The inverse of `active`; the other lanes get zeros."""
    if mask == FULL:
        return values
    result = np.zeros((32, *values.shape[1:]), values.dtype)
    result[indices(mask)] = values
    return result


def group(mask: int, *columns: Array) -> dict[tuple[int, ...], int]:
    """Splits `mask` into the lanes that agree on every column, keyed by the values that they agree on."""
    lane = first(mask)
    if (
        mask == 1 << lane
        or all(map(are_equal, columns))
        or all(not mask & mask_of(column != column[lane]) for column in columns)
    ):
        return {tuple([column.item(lane) for column in columns]): mask}
    groups: dict[tuple[int, ...], int] = {}
    for lane in indices(mask).tolist():
        key = tuple(column.item(lane) for column in columns)
        groups[key] = groups.get(key, 0) | 1 << lane
    return groups
