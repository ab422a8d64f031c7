"""The record of one GPU's measurements, and its JSON file."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cute_lowbit.measure import catalogue
from cute_lowbit.measure.cases import Cell


class Result(NamedTuple):
    """A time in microseconds, or the reason that there is none."""

    us: float | None = None
    reason: str = ""
    failed: bool = False


Results = dict[str, Result]
SWEEPS = "sweep"
"""The folder of their records, within that of the others."""


@dataclass
class Record:
    """Results by cell and implementation. A cell is replaced whole, so its times always come from one run."""

    device: str
    versions: dict[str, str] = field(default_factory=dict)
    cells: dict[Cell, Results] = field(default_factory=dict)
    seed: int | None = None
    """Of a sweep."""

    def update(self, newer: "Record") -> None:
        if newer.device != self.device:
            raise ValueError(f"the record is of {self.device}, so it cannot take times from {newer.device}")
        self.versions |= newer.versions
        self.cells |= newer.cells

    def file_name(self) -> str:
        return re.sub("[^a-z0-9]+", "-", self.device.lower()).strip("-") + ".json"

    def save(self, path: Path) -> None:
        """Write one row to a line, atomically."""
        sections: dict[str, list[dict[str, Any]]] = {"rows": [], "model_rows": [], "not_measured": []}
        for cell, results in sorted(self.cells.items()):
            for impl, result in results.items():
                row = {**cell._asdict(), "impl": impl}
                if result.us is None:
                    sections["not_measured"].append({**row, "reason": result.reason, "failed": result.failed})
                else:
                    section = "rows" if self.seed is not None or catalogue.is_standard(cell) else "model_rows"
                    sections[section].append({**row, "us": round(result.us, 3)})
        parts = [f'"device": {json.dumps(self.device)}', f'"versions": {json.dumps(self.versions)}']
        parts += [f'"seed": {self.seed}'] * (self.seed is not None)
        for name, rows in sections.items():
            parts.append(f'"{name}": [' + ",".join(f"\n  {json.dumps(row)}" for row in rows) + "]")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(path.name + ".tmp")
        draft.write_text("{" + ",\n ".join(parts) + "}\n", encoding="utf-8")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Record":
        try:
            data = json.loads(path.read_bytes())
            record = cls(data["device"], data.get("versions", {}), seed=data.get("seed"))
            for row in data["rows"] + data.get("model_rows", []) + data.get("not_measured", []):
                cell = Cell(*(row[name] for name in Cell._fields))
                result = (
                    Result(None, row["reason"], row["failed"])
                    if "reason" in row
                    else Result(float(row["us"]))
                )
                record.cells.setdefault(cell, {})[row["impl"]] = result
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a benchmark record: {type(error).__name__}: {error}") from error
        return record

    def merge_into(self, out: Path) -> Path:
        """Replace these cells in the record at `out`: a .json file, or a folder with one for each GPU.

        A sweep replaces the whole of one with another seed.
        """
        is_sweep = self.seed is not None
        path = out if out.suffix == ".json" else out / (SWEEPS * is_sweep) / self.file_name()
        record = Record.load(path) if path.exists() else Record(self.device, seed=self.seed)
        if (record.seed is not None) != is_sweep:
            raise ValueError(
                f"{path} {'is not' if is_sweep else 'is'} the record of a sweep; give another --out"
            )
        if record.seed != self.seed:
            record = Record(record.device, seed=self.seed)
        record.update(self)
        record.save(path)
        return path


def side_by_side(records: list[Record]) -> Record:
    """One record whose implementations carry their GPU's name. A later record of the same GPU wins."""
    by_device: dict[str, Record] = {}
    for record in records:
        by_device.setdefault(record.device, Record(record.device)).update(record)
    merged = Record(" and ".join(by_device))
    for device, record in by_device.items():
        for cell, results in record.cells.items():
            merged.cells.setdefault(cell, {}).update(
                {f"{impl} on {device}": each for impl, each in results.items()}
            )
    return merged
