"""Regenerates the tables and plots in the docs from the records."""

import re
from collections import Counter
from pathlib import Path

from cute_lowbit.measure import tables
from cute_lowbit.measure.catalogue import OPS
from cute_lowbit.measure.records import SWEEPS, Record

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench" / "results"

BEGIN, END = "<!-- bench:begin -->", "<!-- bench:end -->"
_HEADLINE_OPS = (
    *("w2a8_forward", "w4a16", "w4a16_actorder", "nvfp4"),
    *("exl3_4", "qtip2_layer", "moe_int4_layer"),
)
_PLOTTED_OPS = ("w2a8", "w4a16")
_TABULATED_OPS = (
    *("w2a8", "w2a8_chain", "w2a8_host", "w4a16", "reconstruct", "decode2"),
    *("packbits", "segment_packbits", "unpackbits"),
)
_SPEEDUPS = (
    "The best peer's time over ours in the same run: the geometric mean over shapes (and the worst shape)."
)
_MODELS = "The same on the layers of Qwen2.5-7B and Llama-2-13B."
_SWEEP = (
    "The best peer's time over ours on real layers at any M (`--suite sweep --seed {seed}`): "
    "the geometric mean over a band's cells (and the worst cell)."
)
_OVERHEADS = "What each variant costs: its time over that of our plain product (and the worst shape)."


def ratios(record: Record) -> str:
    """Every summary that the record has the cells for."""
    if record.seed is not None:
        return "\n\n".join([_SWEEP.format(seed=record.seed), tables.bands(record), *_missing_peers(record)])
    sections = {
        _SPEEDUPS: tables.speedups(record, {op.title: op.cells() for op in OPS.values()}),
        _MODELS: tables.speedups(record, {op.title: op.model_cells() for op in OPS.values()}),
        _OVERHEADS: tables.overheads(record, OPS.values()),
    }
    parts = [f"{caption}\n\n{table}" for caption, table in sections.items() if table]
    return "\n\n".join([*parts, *_missing_peers(record)])


def _missing_peers(record: Record) -> list[str]:
    """A ratio flatters us where a peer gave no time, so say which did not."""
    missing = Counter(
        impl
        for results in record.cells.values()
        for impl, result in results.items()
        if result.us is None and tables.is_peer(impl)
    )
    counts = ", ".join(f"`{impl}` in {count} cells" for impl, count in missing.items())
    return [f"The ratios leave out a peer where it gave no time: {counts}."] if missing else []


def update_docs(results: Path, root: Path = ROOT) -> list[Path]:
    """Rewrite what lies between the markers in the README and two pages of docs, and their plots."""
    paths = [results] if results.suffix == ".json" else sorted(results.glob("*.json"))
    paths += sorted(results.glob(f"{SWEEPS}/*.json"))
    if not paths:
        raise ValueError(f"{results} holds no record; run `python -m bench` on a GPU first")
    records = sorted(map(Record.load, paths), key=lambda record: (record.device, record.seed is None))
    pages = [root / "README.md", root / "docs" / "benchmarks.md", root / "docs" / "times.md"]
    _replace_between_markers(pages[0], [part for record in records for part in _headline(record, root)])
    _replace_between_markers(pages[1], [part for record in records for part in _summary(record)])
    standard = (record for record in records if record.seed is None)
    _replace_between_markers(pages[2], [part for record in standard for part in _times(record, root)])
    return pages


def _plot_name(record: Record, subject: str) -> str:
    return f"plots/{Path(record.file_name()).stem}-{subject}.svg"


def _headline(record: Record, root: Path) -> list[str]:
    from cute_lowbit.measure import plots

    if record.seed is None:
        return [_SPEEDUPS, tables.speedups(record, {OPS[op].title: OPS[op].cells() for op in _HEADLINE_OPS})]
    name = _plot_name(record, "sweep")
    plots.sweep(record, root / "docs" / name)
    return [f"![The best peer's time over ours on {record.device}](docs/{name})", ratios(record)]


def _summary(record: Record) -> list[str]:
    versions = ", ".join(f"{package} {version}" for package, version in record.versions.items())
    title = record.device if record.seed is None else f"{record.device}, at any M"
    return [f"## {title}", f"Measured with {versions}.", ratios(record)]


def _times(record: Record, root: Path) -> list[str]:
    from cute_lowbit.measure import plots

    parts = [f"## {record.device}"]
    for op in (OPS[name] for name in _TABULATED_OPS):
        if record.cells.keys() & op.cells():
            parts.append(f"### {op.title}")
            name = _plot_name(record, op.name)
            if op.name in _PLOTTED_OPS and plots.times(record, op, root / "docs" / name):
                parts.append(f"![{op.title}: time against tokens]({name})")
            parts.append(tables.times(record, op.cells()))
    return parts


def _replace_between_markers(page: Path, parts: list[str]) -> None:
    text = page.read_text(encoding="utf-8")
    block = "\n\n".join([BEGIN, *filter(None, parts), END])
    text, count = re.subn(f"{BEGIN}.*?{END}", lambda _: block, text, flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"{page} has {count} blocks from {BEGIN} to {END}; wanted one")
    page.write_text(text, encoding="utf-8")
