"""`packbits` and `unpackbits`, as NumPy has them."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch

from cute_lowbit.formats import bits
from cute_lowbit.ops import checks
from cute_lowbit.ops.registry import operator
from cute_lowbit.runtime import bits as kernels
from cute_lowbit.runtime.devices import Device, Unavailable, check_backend, device_for, fall_back

_BYTES = (torch.uint8,)
_WHOLE_NUMBERS = (
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
)
# Rows that end inside a byte are packed as segments from this length on; shorter ones are padded.
_LONG_ROW = 512


def packbits(
    x: torch.Tensor,
    bitorder: str = "big",
    *,
    axis: int | None = None,
    out: torch.Tensor | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Pack eight elements into each uint8, counting whatever is not zero as 1. Unused bits are 0.

    `x` is flattened, or packed along `axis`. With `bitorder="big"` the first element takes the top bit.
    """
    big, backend = is_big(bitorder), check_backend(backend)
    x, axis = _along(elements(x), axis)
    shape = _resized(x, axis, bits.packed_size(x.shape[axis]))
    if out is None:
        out = x.new_empty(shape, dtype=torch.uint8)
    else:
        check_out(out, x)
        if list(out.shape) != shape:
            raise ValueError(f"out has shape {list(out.shape)}; wanted {shape}")
    pack_bits(x, out, axis, big, backend)
    return out


def unpackbits(
    y: torch.Tensor,
    bitorder: str = "big",
    *,
    axis: int | None = None,
    count: int | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Spread each uint8 into eight uint8 zeros and ones. `y` is flattened, or unpacked along `axis`.

    `count` keeps that many, padded with zeros if there are fewer. A negative one drops that many.
    """
    big, backend = is_big(bitorder), check_backend(backend)
    checks.tensor("y", y, _BYTES)
    y, axis = _along(y, axis)
    length = 8 * y.shape[axis]
    if count is not None:
        count = _integer("count", count)
        if count < -length:
            raise ValueError(f"count is {count}; wanted at least {-length}, as there are {length} bits")
        length = length + count if count < 0 else count
    x = y.new_empty(_resized(y, axis, length))
    unpack_bits(y, x, axis, big, backend)
    return x


def is_big(bitorder: object) -> bool:
    if not isinstance(bitorder, str) or bitorder not in ("big", "little"):
        raise ValueError(f"bitorder is {bitorder!r}; wanted 'big' or 'little'")
    return bitorder == "big"


def elements(x: torch.Tensor) -> torch.Tensor:
    """`x`, checked, in a dtype that the kernels read."""
    checks.tensor("x", x)
    if x.dtype in _WHOLE_NUMBERS:
        return x
    if not x.is_floating_point():
        raise TypeError(f"x has dtype {x.dtype}; wanted bool, an integer or a float")
    # The 8-bit floats disagree on which codes are zero, and bfloat16 holds them all.
    return x.detach().to(torch.bfloat16 if x.dtype.itemsize == 1 else x.dtype)


def check_out(out: torch.Tensor, x: torch.Tensor, dims: int | None = None) -> None:
    checks.tensor("out", out, _BYTES, dims)
    checks.same_device("x", x, out=out)
    if not out.is_contiguous() and any(out.stride(i) == 0 and out.shape[i] > 1 for i in range(out.dim())):
        raise ValueError(f"out has strides {list(out.stride())}; wanted each byte to have its own memory")


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; wanted an integer or None")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def _along(value: torch.Tensor, axis: int | None) -> tuple[torch.Tensor, int]:
    """The tensor to work on, and its axis counted from the front."""
    if axis is None:
        return value.flatten(), 0
    axis, value = _integer("axis", axis), value if value.dim() else value[None]
    if not -value.dim() <= axis < value.dim():
        raise ValueError(f"axis is {axis}; wanted {-value.dim()} to {value.dim() - 1}, or None")
    return value, axis % value.dim()


def _resized(value: torch.Tensor, axis: int, size: int) -> list[int]:
    return [*value.shape[:axis], size, *value.shape[axis + 1 :]]


def nothing(*arguments: Any) -> None:
    """What an operator that only fills a tensor returns."""


def ran(kernel: Callable[..., None], backend: str, source: torch.Tensor, *arguments: Any) -> bool:
    """Call `kernel(device, source, *arguments)`, unless the work falls to the reference."""
    device = device_for(source, backend)
    if device is not None:
        try:
            kernel(device, source, *arguments)
        except Unavailable as reason:
            # As for BitNet's quantiser: wmma is for machines that lack the DSL kernels.
            if backend != "wmma":
                fall_back(reason, backend)
        else:
            return True
    return False


def is_writable(out: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether a kernel can store vectors straight into `out` while it reads the contiguous `source`."""
    start, source_start = out.data_ptr(), source.data_ptr()
    apart = start + out.nbytes <= source_start or source_start + source.nbytes <= start
    return apart and start % 16 == 0 and out.is_contiguous()


def _axis_last(value: torch.Tensor, axis: int) -> torch.Tensor:
    return value if axis == value.dim() - 1 else value.movedim(axis, -1)


@operator(nothing, mutates=("y",))
def pack_bits(x: torch.Tensor, y: torch.Tensor, axis: int, big: bool, backend: str) -> None:
    x, y = _axis_last(x, axis), _axis_last(y, axis)
    if y.numel() and not ran(_pack_rows, backend, x, y, big):
        y.copy_(bits.pack(x, big))


def _pack_rows(device: Device, x: torch.Tensor, out: torch.Tensor, big: bool) -> None:
    length, size = x.shape[-1], out.shape[-1]
    rows = x.numel() // length
    is_ragged = rows > 1 and length % 8 != 0
    x = checks.dense(x, 8 * size) if is_ragged and length < _LONG_ROW else x.contiguous()
    y = out if is_writable(out, x) else out.new_empty(out.shape)
    if is_ragged and length >= _LONG_ROW:
        row = torch.arange(rows + 1, device=x.device)
        kernels.pack_segments(device, x, row * length, row * size, y, big)
    else:
        kernels.pack(device, x, y, big)
    if y is not out:
        out.copy_(y)


@operator(nothing, mutates=("x",))
def unpack_bits(y: torch.Tensor, x: torch.Tensor, axis: int, big: bool, backend: str) -> None:
    y, x = _axis_last(y, axis), _axis_last(x, axis)
    if not x.numel() or not y.numel():
        x.zero_()
    elif not ran(_unpack_rows, backend, y, x, big):
        x.copy_(bits.unpack(y, big, x.shape[-1]))


def _unpack_rows(device: Device, y: torch.Tensor, out: torch.Tensor, big: bool) -> None:
    length = out.shape[-1]
    if out.numel() == length:
        y, width = y.contiguous(), length
    else:
        # The kernel knows one run, so each of several rows is unpacked in whole bytes.
        size = bits.packed_size(length)
        y, width = checks.dense(y, size), 8 * size
    x = out if width == length and is_writable(out, y) else out.new_empty((*out.shape[:-1], width))
    kernels.unpack(device, y, x, big)
    if x is not out:
        out.copy_(x[..., :length])
