"""Markdown tables of a record, which also read well in a terminal."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from cute_lowbit.measure.cases import FLOOR, OURS, PLAIN, Cell, Op
from cute_lowbit.measure.records import Record, Result, Results
from cute_lowbit.measure.sweep import BANDS


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table whose first column is aligned left, and the others right."""
    lines = [header, *rows]
    first, *widths = (max(3, *map(len, column)) for column in zip(*lines, strict=True))
    padded = [[line[0].ljust(first), *map(str.rjust, line[1:], widths)] for line in lines]
    padded.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def shape_name(cell: Cell) -> str:
    return f"{cell.n}x{cell.k}" if cell.k else f"{cell.n:,}"


def implementations(record: Record, cells: Sequence[Cell]) -> list[str]:
    return list(dict.fromkeys(impl for cell in cells for impl in record.cells.get(cell, {})))


def time_of(record: Record, cell: Cell, impl: str = OURS) -> float | None:
    return record.cells.get(cell, {}).get(impl, Result()).us


def times(record: Record, cells: Sequence[Cell]) -> str:
    """Microseconds for every implementation, followed by the reasons for any gaps."""
    cells = [cell for cell in cells if cell in record.cells]
    # A column of nothing says no more than its reason below.
    held = [record.cells[cell].items() for cell in cells]
    timed = {impl for results in held for impl, result in results if result.us is not None or result.failed}
    impls = [impl for impl in implementations(record, cells) if impl in timed]
    rows = [
        [shape_name(cell), str(cell.m or "-"), *(entry(record.cells[cell].get(impl)) for impl in impls)]
        for cell in cells
    ]
    table = markdown(["N x K" if cells[0].k else "Elements", "M", *impls], rows)
    reasons = {
        (impl, result.failed): f"- `{impl}` {entry(result)}: {result.reason}"
        for cell in reversed(cells)
        for impl, result in record.cells[cell].items()
        if result.us is None
    }
    return "\n\n".join(filter(None, [table, "\n".join(reasons.values())]))


def entry(result: Result | None) -> str:
    if result is None:
        return "-"
    if result.us is None:
        return "failed" if result.failed else "not measured"
    return f"{result.us:.{2 if result.us < 10 else 1 if result.us < 100 else 0}f}"


def is_peer(impl: str) -> bool:
    return impl != FLOOR and not impl.startswith(OURS)


def speedup(results: Results) -> float | None:
    """The best peer's time over ours."""
    peers = [each.us for impl, each in results.items() if each.us and is_peer(impl)]
    ours = results.get(OURS, Result()).us
    return min(peers) / ours if peers and ours else None


def by_m(cells: Sequence[Cell], ratio: Callable[[Cell], float | None]) -> dict[int, list[float]]:
    """A ratio for every shape, at each M where no shape lacks it: a mean over fewer could flatter."""
    ratios = {m: [ratio(cell) for cell in cells if cell.m == m] for m in sorted({cell.m for cell in cells})}
    return {m: [each for each in values if each] for m, values in ratios.items() if all(values)}


def speedups_by_m(record: Record, cells: Sequence[Cell]) -> dict[int, list[float]]:
    return by_m(cells, lambda cell: speedup(record.cells.get(cell, {})))


def speedups(record: Record, cells_by_title: dict[str, list[Cell]]) -> str:
    """The best peer's time over ours: the geometric mean over shapes, and the worst shape in brackets."""
    return _ratio_table({title: speedups_by_m(record, cells) for title, cells in cells_by_title.items()}, min)


def bands(record: Record) -> str:
    """A sweep's speedups. A band where a cell has none is left blank: a mean over the rest could flatter."""
    rows = []
    for op in dict.fromkeys(cell.op for cell in record.cells):
        ratios = {cell: speedup(results) or 0.0 for cell, results in record.cells.items() if cell.op == op}
        in_bands = [[ratio for cell, ratio in ratios.items() if cell.m in band] for band in BANDS]
        worst = min(ratios, key=ratios.__getitem__)
        ratio = f"{ratios[worst]:.2f}x" if ratios[worst] else "no ratio"
        means = (_mean_and_worst(values if all(values) else None, min) for values in in_bands)
        rows.append([op, *means, f"{ratio} at {shape_name(worst)}, M={worst.m}", str(len(ratios))])
    return markdown(
        ["Operation", *(f"M={band[0]}-{band[-1]}" for band in BANDS), "Worst cell", "Cells"], rows
    )


def overheads(record: Record, ops: Iterable[Op]) -> str:
    """Our time for each variant over our time for the operation it varies, with the worst in brackets."""

    def ratios(op: Op, base: str) -> dict[int, list[float]]:
        def ratio(cell: Cell) -> float | None:
            variant = time_of(record, cell)
            plain = time_of(record, cell, PLAIN) or time_of(record, cell._replace(op=base))
            return variant / plain if variant and plain else None

        return by_m(op.cells(), ratio)

    return _ratio_table({op.title: ratios(op, op.variant_of) for op in ops if op.variant_of}, max)


def _mean_and_worst(values: list[float] | None, worst: Callable[[list[float]], float]) -> str:
    return f"{statistics.geometric_mean(values):.2f}x ({worst(values):.2f})" if values else "-"


def _ratio_table(ratios: dict[str, dict[int, list[float]]], worst: Callable[[list[float]], float]) -> str:
    ms = sorted({m for row in ratios.values() for m in row})
    rows = [
        [title, *(_mean_and_worst(row.get(m), worst) for m in ms)] for title, row in ratios.items() if row
    ]
    return markdown(["Operation", *(f"M={m}" for m in ms)], rows) if rows else ""
