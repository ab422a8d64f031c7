"""The only place that runs the DSL. It needs no GPU, no tensors and no C compiler."""

import importlib
import inspect
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cutlass.cute as cute

from cute_lowbit.runtime.recipe import Recipe

_tracing = threading.Lock()


class Compiled(NamedTuple):
    host_object: bytes
    """The launch code, with the machine code inside."""
    ptx: str
    cubin: bytes


def compile_kernel(recipe: Recipe, target: str, entry: str) -> Compiled:
    kernel = getattr(importlib.import_module(recipe.module), recipe.kernel.partition(".")[2])(
        *recipe.arguments
    )
    *scalars, _stream = inspect.signature(kernel.__call__).parameters.values()
    placeholders = [scalar.annotation(0) for scalar in scalars]
    with _tracing, _plainly_named_folder() as scratch:
        options = f"--enable-tvm-ffi --gpu-arch {target} --keep-ptx --keep-cubin --dump-dir {scratch}"
        function = cute.compile(kernel, *placeholders, cute.runtime.make_fake_stream(), options=options)
        exported = Path(scratch, "kernel.o")
        function.export_to_c(str(exported), function_name=entry)
        return Compiled(exported.read_bytes(), function.__ptx__, function.__cubin__)


@contextmanager
def _plainly_named_folder() -> Iterator[str]:
    """The DSL parses a path twice over, and no quoting gets every name through both."""
    with tempfile.TemporaryDirectory() as scratch:
        descriptor = os.open(scratch, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{descriptor}"
        finally:
            os.close(descriptor)


def load_object(path: Path, entry: str) -> Callable[..., None]:
    """Link an exported object in memory, against the DSL's own runtime."""
    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[entry]
