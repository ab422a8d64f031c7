"""The `wmma` backend: compiles wmma.cu with NVRTC and launches it through the driver."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from cute_lowbit.formats.bitnet import bitgemm, layout
from cute_lowbit.layers.format import feature_scales
from cute_lowbit.runtime.devices import SIMULATED, Unavailable
from cute_lowbit.runtime.plan import Choice

SOURCE = Path(__file__).with_suffix(".cu")

# These mirror wmma.cu.
_KERNEL = b"cute_lowbit_wmma"
_THREADS = 128
_TILE = 64
_FLOAT_TYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_PARAMETER_TYPES = (*[ctypes.c_void_p] * 6, ctypes.c_longlong, *[ctypes.c_int] * 6)


def is_chosen(choice: Choice) -> bool:
    """By name, or by `auto` where the DSL's kernels can't be had."""
    device = choice.device
    if device is None or not (choice.backend == "wmma" or choice.without_dsl):
        return False
    runs = (
        device.ordinal != SIMULATED
        and not torch.version.hip
        and torch.cuda.get_device_capability(device.ordinal) >= (8, 0)
    )
    if not runs and choice.backend == "wmma":
        raise Unavailable("backend 'wmma' is CUDA C++, which runs only on a real GPU of sm_80 or newer")
    return runs


def product(
    a: torch.Tensor,
    packed: torch.Tensor,
    fragment_layout: bool,
    s: torch.Tensor,
    ws: torch.Tensor,
    width: int,
    edges: Sequence[int],
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    may_run_original: bool,
) -> torch.Tensor:
    n = len(packed)
    result = a.new_empty((*a.shape[:-1], n), dtype=dtype)
    a, out, s = a.view(-1, a.shape[-1]), result.view(-1, n), s.view(-1)
    if fragment_layout:
        packed = layout.pack(layout.unpack(packed, fragment_layout=True))
    if may_run_original and bitgemm.source() is not None:
        if bias is not None:
            raise ValueError(f"bias was given, but bitgemm.cu ({bitgemm.SETTING}) takes none")
        widths = [end - start for start, end in pairwise([0, *(edges or range(width, n, width)), n])]
        bitgemm.gemm(a, packed, s, bitgemm.scales(ws.view(-1)[: len(widths)], widths, n), out)
    else:
        ws, width = (feature_scales(ws, n, width, edges), 1) if edges else (ws, width)
        gemm(a, packed, s, ws, None if bias is None else bias.float(), out, width)
    return result


def gemm(
    a: torch.Tensor,
    packed: torch.Tensor,
    s: torch.Tensor,
    ws: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    scale_width: int = 1,
) -> None:
    """Write `(a @ w.T) / s * ws + bias` to `out`, each step one fp32 operation.

    The caller has checked the tensors: contiguous and on one GPU; `a` int8 [M, K], `packed` int8 [N, K/4] and
    `out` [M, N], all 16-byte aligned; `bias` fp32 [N]. `s` [M], `ws` and `out` may each be bf16, fp16 or
    fp32. Column n takes `ws[n // scale_width]`.
    """
    from cuda.bindings import driver

    (m, k), n = a.shape, packed.shape[0]
    tiles = -(-m // _TILE) * -(-n // _TILE)
    if tiles == 0:
        return
    pointers = [0 if tensor is None else tensor.data_ptr() for tensor in (a, packed, s, ws, bias, out)]
    types = [_FLOAT_TYPES[tensor.dtype] for tensor in (s, ws, out)]
    parameters = ((*pointers, m, n, k, scale_width, *types), _PARAMETER_TYPES)
    context, kernel = _kernel(a.device.index)
    stream = driver.CUstream(torch.cuda.current_stream(a.device).cuda_stream)
    with _inside(context):
        _checked(driver.cuLaunchKernel(kernel, tiles, 1, 1, _THREADS, 1, 1, 0, stream, parameters, 0))


@functools.cache
def compile_cubin(arch: str) -> bytes:
    """Machine code for a target such as "sm_80". Needs neither a GPU nor a CUDA toolkit."""
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), SOURCE.name.encode(), 0, [], []))
    try:
        options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            reason = log.rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC could not compile {SOURCE.name} for {arch}: {reason}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _kernel(device_index: int) -> tuple[Any, Any]:
    """The context that PyTorch uses for a device, and the kernel in it."""
    from cuda.bindings import driver

    cubin = compile_cubin("sm_{}{}".format(*torch.cuda.get_device_capability(device_index)))
    _checked(driver.cuInit(0))
    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device_index))))
    with _inside(context):
        module = _checked(driver.cuModuleLoadData(cubin))
        return context, _checked(driver.cuModuleGetFunction(module, _KERNEL))


@contextmanager
def _inside(context: Any) -> Iterator[None]:
    """A new thread has no context, and another may be current."""
    from cuda.bindings import driver

    _checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _checked(reply: tuple[Any, ...]) -> Any:
    """The value from a driver or NVRTC call, which returns its status first."""
    status, *values = reply
    if int(status) != 0:
        raise RuntimeError(f"the wmma backend failed with {status.name}")
    return values[0] if values else None
