"""Checks that name the argument, what came and what was wanted."""

from collections.abc import Sequence
from operator import index
from typing import Any

import torch

from cute_lowbit.runtime.devices import Unavailable

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def _names(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def tensor(
    name: str, value: object, dtypes: Sequence[torch.dtype] | None = None, dims: int | None = None
) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; wanted a torch.Tensor")
    if dtypes is not None and value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {_names([value.dtype])}; wanted {_names(dtypes)}")
    if dims is not None and value.dim() != dims:
        raise ValueError(f"{name} has shape {list(value.shape)}; wanted {dims} dimension{'s' * (dims != 1)}")


def exactly(name: str, value: torch.Tensor | None, dtypes: Sequence[torch.dtype], *shape: int) -> None:
    if value is not None:
        tensor(name, value, dtypes)
        if value.shape != shape:
            raise ValueError(f"{name} has shape {list(value.shape)}; wanted {list(shape)}")


def float_vector(name: str, value: torch.Tensor, length: int) -> None:
    """One value per feature, in any float dtype."""
    tensor(name, value, (*FLOATS, torch.float64))
    if value.shape != (length,):
        raise ValueError(f"{name} has shape {list(value.shape)}; wanted [{length}]")


def finite(name: str, value: torch.Tensor | None) -> None:
    """Waits for the device, so it is for load time."""
    if value is not None and not value.is_meta and not (good := value.isfinite()).all():
        place = (~good).nonzero()[0].tolist()
        raise ValueError(f"{name} holds {value[tuple(place)].item()} at {place}; wanted finite numbers")


def width(name: str, value: torch.Tensor, k: int) -> None:
    if value.dim() == 0 or value.shape[-1] != k:
        raise ValueError(f"{name} has shape {list(value.shape)}; wanted [..., {k}]")


def same_device(reference_name: str, reference: torch.Tensor, **others: torch.Tensor | None) -> None:
    device = reference.device
    for name, other in others.items():
        if other is not None and other.device != device:
            raise ValueError(f"{name} is on {other.device}; wanted {device}, like {reference_name}")


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Checkpoints keep some of their integers in tensors."""
    try:
        number = index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} is {value!r}; wanted an integer") from None
    if number < least or (most is not None and number > most):
        wanted = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
        raise ValueError(f"{name} is {number}; wanted {wanted}")
    return number


def half_operand(x: torch.Tensor) -> None:
    if x.dtype == torch.float32:
        raise Unavailable("the kernels take float16 or bfloat16 activations, and x is float32")
