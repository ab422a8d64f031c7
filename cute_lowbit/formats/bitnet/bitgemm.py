"""Builds and calls a user's own copy of Microsoft's bitgemm.cu, named by CUTE_LOWBIT_BITGEMM."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from cute_lowbit.runtime import cache, trust

SETTING = "CUTE_LOWBIT_BITGEMM"
SHAPES = ((2560, 2560), (3840, 2560), (13824, 2560), (2560, 6912))

_SCALE_COUNTS = {3840: 6, 13824: 2}
_LARGEST_OFFSET = 2**31 - 1


def source() -> Path | None:
    """The file that the setting names, or None where it is unset."""
    value = os.environ.get(SETTING)
    if not value:
        return None
    path = Path(value).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{SETTING} is {value!r}, which is not a file; wanted the path of bitgemm.cu")
    return path


def scales(ws: torch.Tensor, segments: Sequence[int] | None, n: int) -> torch.Tensor:
    """`ws` as bitgemm.cu reads it: six scales of equal width at N=3840, two at N=13824, otherwise one."""
    if ws.dtype != torch.bfloat16:
        raise ValueError(f"ws is {ws.dtype}, but bitgemm.cu ({SETTING}) reads only torch.bfloat16 scales")
    ws = ws.reshape(-1)
    count = _SCALE_COUNTS.get(n, 1)
    if segments is None:
        if len(ws) == count or (len(ws) == 4 and n != 3840):  # Microsoft's converter pads its scales to four.
            return ws[:count].contiguous()
        segments = [n]
    width = n // count
    if len(segments) != len(ws) or sum(segments) != n or any(segment % width for segment in segments):
        raise ValueError(
            f"ws has {len(ws)} scales for segments {list(segments)}, but bitgemm.cu ({SETTING}) "
            f"takes one scale per {width} columns at N={n}"
        )
    return torch.cat([ws[i].expand(segment // width) for i, segment in enumerate(segments)])


def gemm(
    a: torch.Tensor,
    packed: torch.Tensor,
    s: torch.Tensor,
    ws: torch.Tensor,
    out: torch.Tensor,
    path: Path | None = None,
) -> None:
    """Run the file at `path`, or else the setting's, on contiguous GPU tensors, with `ws` from `scales`."""
    (m, k), n = a.shape, packed.shape[0]
    _check(n, k, s, ws, out)
    path = path or source()
    if path is None:
        raise RuntimeError(f"{SETTING} is not set; wanted the path of bitgemm.cu")
    entry = _entry_point(path, "sm_{}{}".format(*torch.cuda.get_device_capability(a.device)))
    # Its offsets are 32-bit, so it gets the rows in batches that they can address.
    batch = _LARGEST_OFFSET // max(n, k)
    with torch.cuda.device(a.device):
        stream = torch.cuda.current_stream().cuda_stream
        for row in range(0, m, batch):
            a_rows, out_rows, s_rows = (tensor[row:].data_ptr() for tensor in (a, out, s))
            entry(
                a_rows, packed.data_ptr(), out_rows, min(batch, m - row), n, k, s_rows, ws.data_ptr(), stream
            )


def build(path: Path, arch: str) -> Path:
    """The shared library of `path` for a target such as "sm_90", compiled unless the cache holds it."""
    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:24]
    library = cache.folder() / f"bitgemm-{digest}-{arch}.so"
    if library.is_file() and not trust.exposure(library):
        return library
    command = [_nvcc(), "-O3", "-std=c++17", f"-arch={arch}", "-shared", "-Xcompiler=-fPIC", "-x", "cu"]
    trust.make_folder(library.parent, 0o700)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft = Path(folder) / library.name
        result = subprocess.run([*command, path.resolve(), "-o", draft], capture_output=True, text=True)
        if result.returncode != 0:
            raise RuntimeError(f"nvcc could not build {path} ({SETTING}):\n{result.stdout}{result.stderr}")
        draft.chmod(0o755)
        draft.replace(library)
    return library


def _check(n: int, k: int, s: torch.Tensor, ws: torch.Tensor, out: torch.Tensor) -> None:
    """Refuse what the C entry point would misread, or answer with an exception that ends the process."""
    if (n, k) not in SHAPES:
        raise ValueError(f"packed has (N, K) = {(n, k)}, but bitgemm.cu ({SETTING}) takes only {SHAPES}")
    for name, tensor in (("s", s), ("ws", ws), ("out", out)):
        if tensor.dtype != torch.bfloat16:
            raise ValueError(
                f"{name} is {tensor.dtype}, but bitgemm.cu ({SETTING}) takes only torch.bfloat16"
            )
    count = _SCALE_COUNTS.get(n, 1)
    if ws.numel() < count:
        raise ValueError(f"ws has {ws.numel()} scales, but bitgemm.cu ({SETTING}) reads {count} at N={n}")


@functools.cache
def _entry_point(path: Path, arch: str) -> Callable[..., None]:
    try:
        library = ctypes.CDLL(str(build(path, arch)))
    except OSError:  # A damaged file in the cache.
        build(path, arch).unlink()
        library = ctypes.CDLL(str(build(path, arch)))
    if not hasattr(library, "bitlinear_fused_int8xint2"):
        raise RuntimeError(f"{path} ({SETTING}) has no C entry point named bitlinear_fused_int8xint2")
    entry = library.bitlinear_fused_int8xint2
    entry.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int] * 3, *[ctypes.c_void_p] * 3]
    entry.restype = None
    return entry


def _nvcc() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=toolkit / "bin")
    if nvcc is None:
        raise RuntimeError(
            f"building bitgemm.cu needs nvcc, which is neither on PATH nor in {toolkit / 'bin'}; "
            f"install the CUDA toolkit, or unset {SETTING}"
        )
    return nvcc
