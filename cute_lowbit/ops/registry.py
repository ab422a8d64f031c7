"""Registering functions as operators, without paying for the dispatcher in plain eager calls."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_dispatch_modes = torch._C._len_torch_dispatch_stack
_tracing, _transforming = torch._C._is_tracing, torch._C._are_functorch_transforms_active
_PLAIN_VALUES = frozenset({int, bool, str, list, type(None), torch.dtype})


@torch.library.custom_op("cute_lowbit::no_gradient", mutates_args=())
def _no_gradient(upstream: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """An operator rather than a `raise`, so that `torch.compile` can trace a backward that never runs."""
    raise RuntimeError("cute_lowbit's operations are for inference and have no backward pass")


@_no_gradient.register_fake
def _(upstream: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return upstream.new_empty(shape, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.inputs = [(value.shape, value.dtype) if isinstance(value, torch.Tensor) else None for value in inputs]


def _refuse_backward(ctx: Any, *upstream: torch.Tensor) -> tuple:
    wanted = zip(ctx.inputs, ctx.needs_input_grad, strict=False)
    return tuple(_no_gradient(upstream[-1], *kind) if needed is True else None for kind, needed in wanted)


def needs_dispatcher(arguments: tuple) -> bool:
    first = arguments[0]
    if torch.compiler.is_compiling() or type(first) is not torch.Tensor or _dispatch_modes() or first.is_meta:
        return True
    # A trace would miss the launch, and the tensors of `torch.func` have no memory to give a kernel.
    if _tracing() or _transforming():
        return True
    if torch.is_grad_enabled():
        for argument in arguments:
            if type(argument) not in _PLAIN_VALUES and getattr(argument, "requires_grad", False):
                return True
    return False


def operator(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Register a function as `torch.ops.cute_lowbit.<its name>`.

    It takes positional arguments, a tensor first, and returns new contiguous tensors or fills those
    named in `mutates`. `fake` gives the outputs' shapes. The kernel is chosen inside, where tracing
    can't freeze the choice.
    """

    def register(function: Function) -> Function:
        op = torch.library.custom_op(f"cute_lowbit::{function.__name__}", function, mutates_args=mutates)
        op.register_fake(fake)
        if not mutates:
            op.register_autograd(_refuse_backward, setup_context=_remember_inputs)
        dispatched = getattr(torch.ops.cute_lowbit, function.__name__).default

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return dispatched(*arguments) if needs_dispatcher(arguments) else function(*arguments)

        return cast(Function, call)

    return register
