"""The only place that runs the DSL. It needs no GPU, no tensors and no C compiler."""

import inspect
import os
import pkgutil
import platform
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream

from cute_lowbit.runtime import arguments
from cute_lowbit.runtime.recipe import Recipe

_tracing = threading.Lock()


class Compiled(NamedTuple):
    host_object: bytes
    """The launch code, with the machine code inside."""
    ptx: str


def compile_kernel(recipe: Recipe, target: str, entry: str) -> Compiled:
    kernel = pkgutil.resolve_name(recipe.kernel)(*recipe.arguments)
    layout = getattr(kernel, "layout", None) or arguments.dsl_types(
        get_type_hints(kernel.__call__)["arguments"]
    )
    types = [getattr(cutlass, name) for name in arguments.flatten(layout)]

    def launch(*flat: Any) -> None:
        """Plain numbers cross the FFI much faster than a tuple would."""
        kernel(arguments.unflatten(layout, iter(flat)), flat[-1])

    parameters = [
        inspect.Parameter(f"argument_{index}", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
        for index, kind in enumerate([*types, CUstream])
    ]
    launch.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    placeholders = [*(kind(0) for kind in types), cute.runtime.make_fake_stream()]
    with _tracing, _plainly_named_folder() as scratch:
        options = f"--enable-tvm-ffi --gpu-arch {target} --keep-ptx --dump-dir {scratch}"
        # With an engine, the DSL would compile the launch code a second time, to call it in this process.
        traced = cute.jit(launch, preprocess=False)
        function = cute.compile(traced, *placeholders, options=options, no_jit_engine=True)
        exported = Path(scratch, "kernel.o")
        function.export_to_c(str(exported), function_name=entry, **_for_any_cpu(function.export_to_c))
        return Compiled(exported.read_bytes(), function.__ptx__)


def _for_any_cpu(export: Callable[..., None]) -> dict[str, str]:
    """Or the launch code takes this CPU's vector instructions to other machines. DSL 4.8 has no say."""
    can_choose = "host_cpu" in inspect.signature(export).parameters
    return {"host_cpu": "x86-64"} if can_choose and platform.machine() == "x86_64" else {}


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
