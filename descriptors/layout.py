"""CuTe layouts without CuTe, and the two strides that a descriptor keeps of one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from .arguments import as_int, store
from .errors import DescriptorError
from .swizzle import BASE32B, UNIT, Mode

Nested = int | tuple["Nested", ...]


@dataclass(frozen=True)
class Layout:
    """A shape and its strides, nested alike, as in CuTe: `Layout((128, 2), (8, 1))`."""

    shape: Nested
    stride: Nested

    def __post_init__(self) -> None:
        store(self, shape=_as_nested("shape", self.shape), stride=_as_nested("stride", self.stride))
        if any(leaf.extent < 1 for leaf in leaves(self.shape, self.stride)):
            raise ValueError(f"shape is {self.shape}, but every extent must be positive")

    def __str__(self) -> str:
        return f"{self.shape}:{self.stride}".replace(" ", "")


class Run(NamedTuple):
    extent: int
    stride: int


def _as_nested(name: str, value: Any) -> Nested:
    if isinstance(value, tuple | list):
        return tuple(_as_nested(name, part) for part in value)
    return as_int(name, value)


def leaves(shape: Nested, stride: Nested) -> list[Run]:
    if isinstance(shape, int) and isinstance(stride, int):
        return [Run(shape, stride)]
    if isinstance(shape, int) or isinstance(stride, int) or len(shape) != len(stride):
        raise ValueError(f"shape {shape} and stride {stride} must be nested alike")
    return [leaf for part in zip(shape, stride, strict=True) for leaf in leaves(*part)]


def coalesce(shape: Nested, stride: Nested) -> list[Run]:
    """The fewest runs that give the same offsets."""
    runs: list[Run] = []
    for leaf in leaves(shape, stride):
        if leaf.extent == 1:
            continue
        if runs and runs[-1].extent * runs[-1].stride == leaf.stride:
            runs[-1] = Run(runs[-1].extent * leaf.extent, runs[-1].stride)
        else:
            runs.append(leaf)
    return runs


def size(runs: list[Run]) -> int:
    return math.prod(run.extent for run in runs)


def operand_modes(layout: Any) -> tuple[list[Run], list[Run]]:
    """The coalesced (rows, K) modes of our `Layout` or the DSL's."""
    if not (hasattr(layout, "shape") and hasattr(layout, "stride")):
        raise TypeError(f"layout must be a descriptors.Layout or a plain DSL layout, got {layout!r}")
    plain = Layout(layout.shape, layout.stride)
    if isinstance(plain.shape, int) or isinstance(plain.stride, int) or len(plain.shape) != 2:
        raise DescriptorError("layout", f"layout is {plain}, but must have two modes, (rows, K)")
    return coalesce(plain.shape[0], plain.stride[0]), coalesce(plain.shape[1], plain.stride[1])


def _stride_between_groups(name: str, runs: list[Run], group: int, inner: int | None) -> int:
    """Read a mode as evenly spaced groups of `group` items that lie `inner` apart (None: any distance)."""
    spelled = ", ".join(f"{extent}:{stride}" for extent, stride in runs) or "1:0"
    if group == 1 and len(runs) < 2:
        return runs[0].stride if runs else 0
    if size(runs) % group or len(runs) > 2 or (len(runs) == 2 and runs[0].extent != group):
        problem = f"the {name} mode coalesces to {spelled}, which is not evenly spaced groups of {group}"
        raise DescriptorError("layout", problem)
    if inner not in (None, runs[0].stride):
        problem = f"the {name} mode ({spelled}) has stride {runs[0].stride} inside an atom, in 16-byte units"
        raise DescriptorError("layout", problem, [inner])
    if len(runs) == 2:
        return runs[1].stride
    return 0 if runs[0].extent == group else runs[0].stride * group


def leading_and_stride(layout: Any, mode: Mode, major: str) -> tuple[int, int]:
    """(LBO, SBO) in units, for the layout of one instruction's operand. Raises unless it is canonical."""
    rows, k = operand_modes(layout)
    width, swizzled = mode.width // UNIT, mode.name != "none"
    if major == "MN":
        along_rows = _stride_between_groups("rows", rows, width, 1)
        along_k = _stride_between_groups("K", k, mode.lines, width)
        return (along_rows, along_k) if swizzled else (along_k, along_rows)
    if mode.name == BASE32B:
        raise DescriptorError("swizzle", f"swizzle {BASE32B} has no K-major atom", ["128B"])
    along_rows = _stride_between_groups("rows", rows, 8, width)
    _stride_between_groups("K", k, 2, 1 if swizzled else None)
    return k[0].stride, along_rows
