"""Naming a kernel without importing it."""

import ast
import hashlib
import importlib.util
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cute_lowbit.runtime import toolchain

_ROOT = Path(__file__).parents[2]
_OUR_PACKAGES = ("cute_lowbit", "descriptors")
_LEFT_OUT = ("cute_lowbit", "cute_lowbit.sim")
# They hold the options of every build.
_BUILDERS = ("compiler.py", "linker.py")


class Recipe(NamedTuple):
    """A kernel's class by its dotted name, and the arguments of its constructor.

    The constructor fixes the configuration, `__call__(arguments, stream)` is host code that launches, and
    `kernel` runs on the device. The annotation of `arguments` is all that the compiler needs to build it,
    unless they depend on the configuration and the kernel has their `layout`.
    """

    kernel: str
    arguments: tuple[Any, ...] = ()

    def key(self, target: str, toolkit: int) -> str:
        """A file name and C symbol that covers all that a build depends on, bar the DSL's version."""
        named = (getattr(each, part, None) for each in self.arguments for part in ("decoder", "scheduler"))
        classes = (self.kernel, *filter(None, named))
        sources = _source_hash(tuple(name.rpartition(".")[0] for name in classes))
        host = (platform.machine(), toolchain.runtime_major(), toolchain.dsl_options())
        digest = hashlib.sha256(repr((self, sources, host)).encode()).hexdigest()
        return f"{self.kernel.rpartition('.')[2]}_{target}_cu{toolkit}_{digest[:20]}"


@cache
def _source_hash(modules: tuple[str, ...]) -> str:
    """Covers the modules and all of ours that they import, found by reading since the DSL may be absent."""
    texts = {name: Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _BUILDERS}
    pending = list(modules)
    while pending:
        module = pending.pop()
        if module not in texts and (path := _source_of(module)):
            texts[module] = path.read_text(encoding="utf-8")
            package = module if path.stem == "__init__" else module.rpartition(".")[0]
            pending += imports_of(texts[module], package)
    return hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()


def _source_of(module: str) -> Path | None:
    """The top of the package only lists the public names, and the simulator has no part in a kernel."""
    stem = _ROOT.joinpath(*module.split("."))
    is_ours = module.partition(".")[0] in _OUR_PACKAGES and module not in _LEFT_OUT
    return next((p for p in (stem.with_suffix(".py"), stem / "__init__.py") if is_ours and p.is_file()), None)


@cache
def imports_of(text: str, package: str) -> tuple[str, ...]:
    """Every dotted name that a module in that package imports. Some name no module."""

    def names(node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))
        elif not isinstance(node, ast.expr):  # Those are most of the tree, and hold no statement.
            for child in ast.iter_child_nodes(node):
                yield from names(child)

    return tuple(names(ast.parse(text)))
