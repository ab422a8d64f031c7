"""Every operation that the benchmark times, and the choice of cells for a run."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from cute_lowbit.formats import registry
from cute_lowbit.measure import bitnet, bits, exl3, experts, fp4, gptq, layers, qtip
from cute_lowbit.measure.cases import Cell, Op


def every_op() -> dict[str, Op]:
    written = [op for family in (bitnet, gptq, qtip, bits, fp4, exl3, experts) for op in family.OPS]
    others = [
        name for name in registry.samples() if ":" not in name and all(op.sample != name for op in written)
    ]
    return {op.name: op for op in (*written, *map(layers.op, others))}


OPS = every_op()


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
