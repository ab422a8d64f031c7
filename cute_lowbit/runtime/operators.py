"""Registering functions as operators, without paying for the dispatcher in plain eager calls."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from cute_lowbit.runtime.plan import Choice

Function = TypeVar("Function", bound=Callable[..., Any])


@torch.library.custom_op("cute_lowbit::no_gradient", mutates_args=())
def _no_gradient(upstream: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """An operator rather than a `raise`, so that `torch.compile` can trace a backward that never runs."""
    raise RuntimeError(
        "cute_lowbit's functions have no backward pass; its layers give their input's gradient"
    )


@_no_gradient.register_fake
def _(upstream: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return upstream.new_empty(shape, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.inputs = [(value.shape, value.dtype) if isinstance(value, torch.Tensor) else None for value in inputs]


def _refuse_backward(ctx: Any, *upstream: torch.Tensor) -> tuple:
    def gradient(kind: Any, needed: Any) -> Any:
        nothing = [None] * len(needed) if isinstance(needed, list) else None
        return _no_gradient(upstream[-1], *kind) if needed is True else nothing

    return tuple(map(gradient, ctx.inputs, ctx.needs_input_grad))


def is_observed() -> bool:
    """A trace would miss a launch, and the tensors of `torch.func` have no memory to give a kernel."""
    state = torch._C
    return (
        state._len_torch_dispatch_stack() > 0
        or state._is_tracing()
        or state._are_functorch_transforms_active()
    )


def is_traced(tensor: Any) -> bool:
    return is_compiling() or type(tensor) is not torch.Tensor or tensor.is_meta or is_observed()


def needs_dispatcher(first: Any, *others: Any) -> bool:
    """Whether someone has to see the operator, or it has to refuse a gradient."""
    if is_traced(first):
        return True
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (first, *others))


def register(
    name: str, function: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str] = ()
) -> Any:
    """As `torch.ops.cute_lowbit.<name>`. The kernel is chosen inside, where tracing can't freeze the choice.

    The function returns new contiguous tensors, or fills those that it `mutates`. `fake` gives their shapes.
    """
    op = torch.library.custom_op(f"cute_lowbit::{name}", function, mutates_args=mutates)
    op.register_fake(fake)
    if not mutates:
        op.register_autograd(_refuse_backward, setup_context=_remember_inputs)
    return getattr(torch.ops.cute_lowbit, name).default


def operator(fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Registers a function of positional arguments, with a tensor first."""

    def decorate(function: Function) -> Function:
        dispatched = register(function.__name__, function, fake, mutates)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return dispatched(*arguments) if needs_dispatcher(*arguments) else function(*arguments)

        return cast(Function, call)

    return decorate


def register_planner(
    planner: Callable[..., Any], run: Callable[..., Any], returns: int, writes: Sequence[str]
) -> Any:
    """An operator with the arguments of a planner, and the backend in place of its `Choice`.

    The planner's `*arguments` become a list. The shapes of its results are those of its reference plan.
    """
    first, *others = inspect.signature(planner).parameters.values()
    has_list = others[-1].kind is inspect.Parameter.VAR_POSITIONAL

    def spread(given: tuple) -> list[Any]:
        flat = (*given[:-1], *given[-1]) if has_list else given
        return [tuple(each) if isinstance(each, list) else each for each in flat]

    def function(backend: str, *given: Any) -> Any:
        return run(backend, *spread(given))

    def fake(backend: str, *given: Any) -> Any:
        results = planner(Choice(None, "torch"), *spread(given)).results if returns else (None,)
        return results if returns > 1 else results[0]

    def batched(info: Any, dims: tuple, backend: str, x: torch.Tensor, *given: Any) -> tuple:
        """PyTorch's own loop takes no lists."""
        tokens = [
            each.movedim(d, 0) if isinstance(d, int) else each
            for each, d in zip((x, *given), dims[1:], strict=True)
        ]
        if dims[1] is None or any(dim is not None for dim in dims[-1]):
            raise RuntimeError("vmap can batch the input of a packed layer, but not its weights")
        return dispatched(backend, *tokens), 0

    if has_list:
        others[-1] = others[-1].replace(kind=first.kind, annotation=list[torch.Tensor])
    result = (None, torch.Tensor, tuple[torch.Tensor, torch.Tensor])[returns]
    parameters = [first.replace(name="backend", annotation=str), *others]
    function.__signature__ = inspect.Signature(parameters, return_annotation=result)  # type: ignore[attr-defined]
    dispatched = register(planner.__name__, function, fake, writes)
    if has_list:
        torch.library.register_vmap(dispatched, batched)
    return dispatched


def nothing(*arguments: Any) -> None:
    """The fake of an operator that only fills a tensor."""
