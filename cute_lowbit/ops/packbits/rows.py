"""`packbits` and `unpackbits`, as NumPy has them."""

from numbers import Integral
from typing import Any

import torch

from cute_lowbit.ops.packbits import plans, reference
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.devices import check_backend
from cute_lowbit.runtime.operators import nothing, operator

_BYTES = (torch.uint8,)
_WHOLE_NUMBERS = (
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
)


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
    shape = _resized(x, axis, reference.packed_size(x.shape[axis]))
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


def apart_from(out: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """A copy of the source, if a kernel would overwrite it while it fills `out`."""
    start, source_start = out.data_ptr(), source.data_ptr()
    return (
        source
        if start + out.nbytes <= source_start or source_start + source.nbytes <= start
        else source.clone()
    )


def _axis_last(value: torch.Tensor, axis: int) -> torch.Tensor:
    return value if axis == value.dim() - 1 else value.movedim(axis, -1)


@operator(nothing, mutates=("y",))
def pack_bits(x: torch.Tensor, y: torch.Tensor, axis: int, big: bool, backend: str) -> None:
    if y.numel():
        plans.pack_rows(backend, apart_from(y, _axis_last(x, axis)), big, _axis_last(y, axis))


@operator(nothing, mutates=("x",))
def unpack_bits(y: torch.Tensor, x: torch.Tensor, axis: int, big: bool, backend: str) -> None:
    if x.numel() and y.numel():
        plans.unpack_rows(backend, _axis_last(y, axis), big, _axis_last(x, axis))
    else:
        x.zero_()
