"""Naming a kernel without importing it."""

import hashlib
import platform
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cute_lowbit.formats.encoding import Encoding

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^\s*from (cute_lowbit[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class Recipe(NamedTuple):
    """A class under `kernels`, as "module.Class", and the arguments of its constructor."""

    kernel: str
    arguments: tuple[Any, ...] = ()

    @property
    def module(self) -> str:
        return f"cute_lowbit.kernels.{self.kernel.partition('.')[0]}"

    def key(self, target: str) -> str:
        """A file name and C symbol that covers all that a build depends on, bar the DSL's version."""
        decoders = [a.decoder.partition(".")[0] for a in self.arguments if isinstance(a, Encoding)]
        sources = _source_hash((self.module, *(f"cute_lowbit.kernels.decoders.{name}" for name in decoders)))
        digest = hashlib.sha256(repr((self, target, sources, platform.machine(), cuda_major())).encode())
        return f"{self.kernel.partition('.')[2]}_{target}_{digest.hexdigest()[:20]}"


def cuda_major() -> int:
    """A CPU build of PyTorch compiles for the CUDA that this package's DSL dependency brings."""
    return int((torch.version.cuda or "13").partition(".")[0])


@cache
def _source_hash(modules: tuple[str, ...]) -> str:
    """Covers the modules and all of ours that they import, found by reading since the DSL may be absent."""
    texts: dict[str, str] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        stem = _ROOT.joinpath(*module.split("."))
        path = next((p for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.is_file()), None)
        if path is None or module in texts:
            continue
        texts[module] = path.read_text(encoding="utf-8")
        for parent, names in _IMPORT.findall(texts[module]):
            pending += [parent, *(f"{parent}.{name}" for name in re.findall(r"\b[a-z_]\w*", names))]
    if any("from descriptors import" in text for text in texts.values()):
        texts |= {path.name: path.read_text(encoding="utf-8") for path in _ROOT.glob("descriptors/*.py")}
    return hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()
