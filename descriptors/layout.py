"""CuTe layouts without CuTe, and the two strides that a descriptor keeps of one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from .arguments import as_int, store
from .errors import DescriptorError, check_multiple, raise_first
from .swizzle import ADDRESS_LIMIT, BASE32B, UNIT, Mode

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

    def __str__(self) -> str:
        return f"{self.extent}:{self.stride}"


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


def recast(layout: Any, old_bits: int, new_bits: int) -> Layout:
    """Recount a (rows, K) layout in wider items, refusing one that would split such an item."""

    def recount(run: Run) -> Run:
        count = run.extent if run.stride == 1 else run.stride
        units, split = divmod(count * old_bits, new_bits)
        if split:
            raise DescriptorError(
                "layout", f"run {run} of {old_bits}-bit elements splits a {new_bits}-bit unit"
            )
        return Run(units, 1) if run.stride == 1 else Run(run.extent, units)

    modes = [[recount(run) for run in runs] for runs in operand_modes(layout)]
    shape = tuple(tuple(run.extent for run in runs) for runs in modes)
    return Layout(shape, tuple(tuple(run.stride for run in runs) for runs in modes))


def _stride_between_groups(name: str, runs: list[Run], group: int, inner: int | None) -> int:
    """Read a mode as evenly spaced groups of `group` items that lie `inner` apart (None: any distance)."""
    if not runs:
        return 0
    if group == 1 and len(runs) == 1:
        return runs[0].stride
    context = f"the {name} mode coalesces to {', '.join(map(str, runs))}"
    if len(runs) > 2 or (len(runs) == 2 and runs[0].extent != group):
        raise DescriptorError("layout", f"{context}, which is not evenly spaced groups of {group}")
    if inner not in (None, runs[0].stride):
        problem = f"{context}, but this swizzle fixes its first stride (in 16-byte units)"
        raise DescriptorError("layout", problem, [inner])
    if len(runs) == 2:
        return runs[1].stride
    return 0 if runs[0].extent <= group else runs[0].stride * group


def _require_whole(name: str, extent: int, step: int, why: str) -> None:
    raise_first(check_multiple(name, f"the {name} extent", extent, step, step, ADDRESS_LIMIT // UNIT, why))


def leading_and_stride(layout: Any, mode: Mode, major: str) -> tuple[int, int]:
    """(LBO, SBO) in bytes, for an operand's layout in units. Raises unless the layout is canonical."""
    rows, k = operand_modes(layout)
    width, swizzled = mode.width // UNIT, mode.name != "none"
    if major == "MN":
        _require_whole("K", size(k), mode.lines, f"an MN-major atom has {mode.lines} lines")
        along_rows = UNIT * _stride_between_groups("rows", rows, width, 1)
        along_k = UNIT * _stride_between_groups("K", k, mode.lines, width)
        return (along_rows, along_k) if swizzled else (along_k, along_rows)
    if mode.name == BASE32B:
        raise DescriptorError("swizzle", f"swizzle {BASE32B} has no K-major atom", ["128B"])
    _require_whole("rows", size(rows), 8, "a K-major atom has 8 rows")
    if size(k) < 2:
        raise DescriptorError("K", "the K extent is 1 unit, but an instruction reads 32 bytes of a row", [2])
    along_rows = UNIT * _stride_between_groups("rows", rows, 8, width)
    _stride_between_groups("K", k, 2, 1 if swizzled else None)
    if swizzled and size(k) > width:
        problem = f"the K extent is {size(k)} units, but a descriptor cannot leave a {mode.name} atom along K"
        raise DescriptorError("K", problem, [width])
    return UNIT * k[0].stride, along_rows
