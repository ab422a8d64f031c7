"""Linking a compiled kernel into a library that loads without the DSL."""

import importlib.metadata
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from cute_lowbit.runtime import toolchain

_RUNTIME_ARCHIVE = "libcuda_dialect_runtime_static.a"


class LinkError(RuntimeError):
    pass


def link(host_object: Path) -> bytes:
    """The DSL's small static runtime goes in. CUDA's own is left to the loading process."""
    if (linker := toolchain.c_compiler()) is None:
        raise LinkError("kernels are linked with a C compiler; put cc, gcc or clang on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "kernel.so")
        inputs = [str(host_object), _runtime_archive()]
        command = [linker, "-shared", "-Wl,-Bsymbolic", "-o", str(library), *inputs]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise LinkError(f"linking {host_object.name} failed:\n{result.stderr}")
        return library.read_bytes()


@cache
def _runtime_archive() -> str:
    package = f"nvidia-cutlass-dsl-libs-cu{toolchain.runtime_major()}"
    try:
        files = importlib.metadata.files(package) or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name == _RUNTIME_ARCHIVE:
            return str(file.locate())
    raise LinkError(f"linking kernels needs {_RUNTIME_ARCHIVE}; run `pip install {package}`")
