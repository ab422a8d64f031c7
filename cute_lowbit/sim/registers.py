"""Gives every register, constant, special register and variable address of a kernel a numbered slot."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from . import poison
from .errors import unsupported
from .lanes import FULL, LANE, Array, broadcast
from .machine import Warp
from .memory import RANK_SHIFT
from .ptx import Kernel, Scope, integer

_Special = Callable[[Warp], Any]
_FLOAT_BITS = re.compile(r"0f[\da-f]{8}|0d[\da-f]{16}", re.I)
_DECIMAL = re.compile(r"-?\d+\.\d*(e[-+]?\d+)?", re.I)


@functools.cache
def size_of(kind: str) -> int:
    """The bytes in a PTX type, such as `s32`, `bf16x2` or `pred`."""
    return 1 if kind == "pred" else math.prod(map(int, re.findall(r"\d+", kind))) // 8


@functools.cache
def storage(kind: str) -> np.dtype[Any]:
    return np.dtype(bool if kind == "pred" else f"u{size_of(kind)}")


def _thread_index(warp: Warp) -> tuple[Array, Array, Array]:
    x, y, _ = warp.device.launch.block
    thread = 32 * warp.index + LANE
    return thread % x, thread // x % y, thread // (x * y)


def _cluster_counts(warp: Warp) -> list[int]:
    launch = warp.device.launch
    return [blocks // size for blocks, size in zip(launch.grid, launch.cluster, strict=True)]


def _axis(vector: _Special, axis: int) -> _Special:
    return lambda warp: vector(warp)[axis]


_VECTORS: dict[str, _Special] = {
    "%tid": _thread_index,
    "%ntid": lambda warp: warp.device.launch.block,
    "%ctaid": lambda warp: warp.block.index,
    "%nctaid": lambda warp: warp.device.launch.grid,
    "%clusterid": lambda warp: warp.cluster.index,
    "%nclusterid": _cluster_counts,
    "%cluster_ctaid": lambda warp: warp.block.place,
    "%cluster_nctaid": lambda warp: warp.device.launch.cluster,
}
_SPECIALS: dict[str, _Special] = {
    "%laneid": lambda warp: LANE,
    "%warpid": lambda warp: warp.index,
    "%cluster_ctarank": lambda warp: warp.block.rank,
    "%cluster_nctarank": lambda warp: len(warp.cluster.blocks),
    "%dynamic_smem_size": lambda warp: warp.device.launch.shared_bytes,
    "%lanemask_eq": lambda warp: 1 << LANE,
    "%lanemask_lt": lambda warp: (1 << LANE) - 1,
    "%lanemask_le": lambda warp: (2 << LANE) - 1,
    "%lanemask_gt": lambda warp: -(2 << LANE),
    "%lanemask_ge": lambda warp: -(1 << LANE),
    "WARP_SZ": lambda warp: 32,
    **{f"{name}.{c}": _axis(vector, i) for name, vector in _VECTORS.items() for i, c in enumerate("xyz")},
}


def _variable_address(name: str) -> _Special:
    def address(warp: Warp) -> int:
        space, offset = warp.device.symbols[name]
        return offset | warp.block.rank << RANK_SHIFT if space == "shared" else offset

    return address


@functools.lru_cache(maxsize=4096)
def literal(text: str, kind: str) -> int | None:
    """The bits of a number, or None if `text` is not one."""
    if not text.startswith(tuple("-0123456789")):
        return None
    if _FLOAT_BITS.fullmatch(text):
        bits = int(text[2:], 16)
        if 2 * size_of(kind) == len(text) - 2:
            return bits
        value = float(np.array(bits, f"u{len(text) // 2 - 1}").view(f"f{len(text) // 2 - 1}"))
    elif _DECIMAL.fullmatch(text):
        value = float(text)
    else:
        return integer(text) % 256 ** size_of(kind)
    return int(np.array(value, f"f{size_of(kind)}").view(storage(kind)))


class RegisterFile:
    def __init__(self, kernel: Kernel) -> None:
        self._variables = {variable.name for variable in kernel.parameters + kernel.variables}
        self._slots: dict[Hashable, int] = {}
        self._values: list[Array] = []
        self._poison: list[int] = []
        self._specials: dict[int, _Special] = {}

    def dtype(self, slot: int) -> np.dtype[Any]:
        return self._values[slot].dtype

    def slot(self, name: str, scope: Scope, kind: str) -> int:
        """`kind` gives a type to whatever has no declared one."""
        declared = scope.find_register(name)
        key = (name, declared) if declared else (name, storage(kind), literal(name, kind))
        if (slot := self._slots.get(key)) is None:
            slot = self._slots[key] = len(self._values)
            self._add(name, declared[1] if declared else kind, is_register=bool(declared) or name == "_")
        return slot

    def _add(self, name: str, kind: str, is_register: bool) -> None:
        bits = 0xCDCDCDCDCDCDCDCD if is_register else literal(name, kind)
        if name in self._variables:
            self._specials[len(self._values)] = _variable_address(name)
        elif name in _SPECIALS:
            self._specials[len(self._values)] = _SPECIALS[name]
        elif bits is None:
            raise unsupported(f"the operand {name}")
        self._values.append(broadcast(bits or 0, storage(kind)))
        self._poison.append(poison.whole(FULL, size_of(kind)) if is_register else 0)

    def install(self, warp: Warp) -> None:
        warp.values, warp.poison = self._values.copy(), self._poison.copy()
        for slot, special in self._specials.items():
            value, dtype = special(warp), self.dtype(slot)
            warp.values[slot] = broadcast(value, dtype) if isinstance(value, int) else value.astype(dtype)
