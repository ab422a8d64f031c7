"""Every operation that the benchmark times, and the choice of cells for a run."""

import contextlib
import itertools
from collections.abc import Sequence
from fnmatch import fnmatchcase

from cute_lowbit.measure import bits, qtip, w2a8, w4a16
from cute_lowbit.measure.cases import Cell
from cute_lowbit.runtime.devices import Unavailable

OPS = {op.name: op for family in (w2a8, w4a16, qtip, bits) for op in family.OPS}


def is_standard(cell: Cell) -> bool:
    return cell.op in OPS and cell in OPS[cell.op].cells()


def select(
    patterns: Sequence[str] = (),
    suite: str = "standard",
    shapes: Sequence[tuple[int, int]] = (),
    ms: Sequence[int] = (),
) -> list[Cell]:
    """The cells of a suite that pass every filter given. `patterns` are operations' names, or globs."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in OPS):
            raise ValueError(f"--ops has {pattern!r}; wanted some of {', '.join(OPS)}")
    cells = [
        cell
        for op in OPS.values()
        if any(fnmatchcase(op.name, pattern) for pattern in patterns or ["*"])
        for cell in op.cells() * (suite != "models") + op.model_cells() * (suite != "standard")
        if (not shapes or (cell.n, cell.k) in shapes) and (not ms or cell.m in ms)
    ]
    if not cells:
        raise ValueError(f"no cell of the {suite} suite matches --ops, --shapes and --ms together")
    return cells


def rehearse(cells: Sequence[Cell]) -> None:
    """Call each of our contenders once per cell, on CPU tensors.

    Inside `runtime.build.recipes_of`, that collects the kernels that timing these cells will need.
    """
    for (name, n, k), same_shape in itertools.groupby(cells, key=lambda cell: cell[:3]):
        problem = OPS[name].problem(n, k, "cpu")
        inputs = [problem.inputs(cell.m) for cell in same_shape]
        for build in problem.builders().values():
            with contextlib.suppress(Unavailable):
                for call in itertools.chain.from_iterable(map(build().calls, inputs)):
                    call()
