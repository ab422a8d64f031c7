"""Plots of a record. Importing this needs matplotlib."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from cute_lowbit.measure import tables
from cute_lowbit.measure.cases import FLOOR, OURS, Cell, Op
from cute_lowbit.measure.catalogue import OPS
from cute_lowbit.measure.records import Record
from cute_lowbit.measure.sweep import BANDS

_MARKERS = "osD^v"


def times(record: Record, op: Op, path: Path) -> bool:
    """Time against M, with a panel per shape and a line per implementation. Says whether there was any."""
    cells = op.cells()
    impls = tables.implementations(record, cells)
    impls = [impl for impl in impls if any(tables.time_of(record, cell, impl) for cell in cells)]
    shapes = [shape for shape in op.shapes if any(cell[1:3] == shape for cell in record.cells.keys() & cells)]
    if not impls or len(op.ms) < 3:
        return False
    figure = Figure(figsize=(max(8, 3.2 * len(shapes)), 4.6), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    for panel, (n, k) in zip(panels, shapes, strict=True):
        for index, impl in enumerate(impls):
            us = [tables.time_of(record, Cell(op.name, n, k, m), impl) or float("nan") for m in op.ms]
            panel.plot(op.ms, us, label=impl, **_style(impl, index))
        panel.set(title=f"{n} x {k}", yscale="log")
        _token_axis(panel, op.ms)
    panels[0].set_ylabel("microseconds per call")
    figure.suptitle(f"{op.title}: {record.device}")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize="small"
    )
    _save(figure, path)
    return True


def sweep(record: Record, path: Path) -> None:
    """The best peer's time over ours against M, with a point for every cell."""
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    panel = figure.subplots()
    for op, marker in zip(dict.fromkeys(cell.op for cell in record.cells), cycle(_MARKERS)):
        ratios = {cell: tables.speedup(results) for cell, results in record.cells.items() if cell.op == op}
        points = [(cell.m, ratio) for cell, ratio in ratios.items() if ratio]
        panel.scatter(
            [m for m, _ in points], [r for _, r in points], s=16, marker=marker, label=OPS[op].title
        )
    panel.axhline(1, color="gray", linestyle=":", label="best peer")
    panel.set(
        title=f"Real models' layers on {record.device}", ylabel="best peer's time over ours", ylim=(0, None)
    )
    _token_axis(panel, [1, *(band[-1] for band in BANDS)])
    panel.legend()
    _save(figure, path)


def _style(impl: str, index: int) -> dict[str, Any]:
    if impl == FLOOR:
        return {"color": "gray", "linestyle": ":"}
    marker = {"marker": _MARKERS[index % len(_MARKERS)], "markersize": 3.5}
    if impl == OURS:
        return {"color": "black", "linewidth": 2.2, "zorder": 3, **marker}
    return {"linestyle": "-" if impl.startswith(OURS) else "--", "linewidth": 1.1, **marker}


def _token_axis(panel: Any, ms: Sequence[int]) -> None:
    panel.set(xscale="log", xlabel="tokens (M)")
    panel.set_xticks(ms, [str(m) for m in ms], fontsize="small")
    panel.minorticks_off()
    panel.grid(alpha=0.25)


def _save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # With no date and fixed ids, the same record gives the same file.
    with matplotlib.rc_context({"svg.hashsalt": OURS, "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
