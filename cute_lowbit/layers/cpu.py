"""Products on a CPU, by `cpu.c` around a format's decoder in C.

PyTorch's operations take several passes to decode a weight, which for a few tokens is nearly all the work.
"""

import ctypes
import hashlib
import shutil
import subprocess
import tempfile
import warnings
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import torch

from cute_lowbit.gemm.spec import UNIT_ROWS
from cute_lowbit.runtime import cache as disk
from cute_lowbit.runtime import trust

_STEP_K = 16
# Beyond it, PyTorch's matrix product repays writing the weights out, a band at a time.
_FEW_TOKENS = 16
_BAND = 2**20
_DROPPED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}
_OPTIONS = ("-O2", "-fopenmp", "-shared", "-fPIC")
# By what PyTorch finds, and not `-march=native`, since machines may share a cache.
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512vl", "-mavx512dq", "-mavx512bw")}


class Decoder(NamedTuple):
    package: str
    """It holds the `decoder.c`."""
    unit_bytes: int
    constants: tuple[tuple[str, int], ...]


def product(decoder: Decoder, backend: str, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor | None:
    """fp32 [tokens, 16 * tiles] from [..., K] and [tiles, bytes], or None where the reference has to do."""
    is_wanted = backend == "auto" and x.is_cpu
    library = _library(decoder, _DROPPED_BITS.get(x.dtype, 0)) if is_wanted else None
    if library is None:
        return None
    wide, weights = x.reshape(-1, x.shape[-1]).float().contiguous(), weights.contiguous()
    if shortfall := -x.shape[-1] % _STEP_K:
        wide = torch.nn.functional.pad(wide, (0, shortfall))
    (m, k), (tiles, pitch), threads = wide.shape, weights.shape, torch.get_num_threads()
    sums = wide.new_empty((m, tiles * UNIT_ROWS))
    if m <= _FEW_TOKENS:
        library.multiply(weights.data_ptr(), tiles, pitch, k, threads, sums.data_ptr(), wide.data_ptr(), m)
        return sums
    step = min(tiles, max(_BAND // (UNIT_ROWS * k), 4 * threads))
    dense = wide.new_empty((step * UNIT_ROWS, k))
    for band, columns in zip(weights.split(step), sums.split(len(dense), 1), strict=True):
        library.expand(band.data_ptr(), len(band), pitch, k, threads, dense.data_ptr())
        torch.mm(wide, dense[: columns.shape[1]].T, out=columns)
    return sums


def is_available() -> bool:
    return torch.backends.cpu.get_cpu_capability() in _INSTRUCTIONS and _compiler() is not None


def _compiler() -> str | None:
    return shutil.which("cc") or shutil.which("gcc")


@cache
def _library(decoder: Decoder, dropped_bits: int) -> ctypes.CDLL | None:
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())
    if instructions is None:
        return None
    parts = (files(__package__) / "cpu.c", files(decoder.package) / "decoder.c")
    source = "\n".join(part.read_text(encoding="utf-8") for part in parts)
    constants = (*decoder.constants, ("UNIT_BYTES", decoder.unit_bytes), ("DROPPED_BITS", dropped_bits))
    options = [*_OPTIONS, *instructions, *(f"-D{name}={int(value)}" for name, value in constants)]
    digest = hashlib.sha256(repr((source, options)).encode()).hexdigest()
    path = disk.folder() / f"cpu_{digest[:20]}.so"
    try:
        if trust.exposure(path) or not disk.is_sound(path):
            path = disk.keep(path.name, _compiled(source, options))
        library = ctypes.CDLL(str(path))
    except OSError as reason:
        warnings.warn(f"cute_lowbit is using its slower 'torch' backend: {reason}", RuntimeWarning, 2)
        return None
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    library.expand.argtypes = (pointer, size, size, size, size, pointer)
    library.multiply.argtypes = (*library.expand.argtypes, pointer, size)
    return library


def _compiled(source: str, options: list[str]) -> bytes:
    if (compiler := _compiler()) is None:
        raise OSError("its products for a CPU need a C compiler, and neither cc nor gcc is on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "product.so")
        command = [compiler, *options, "-o", str(library), "-x", "c", "-"]
        result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if result.returncode:
            raise OSError(f"{compiler} could not build its product for a CPU:\n{result.stderr}")
        return library.read_bytes()
