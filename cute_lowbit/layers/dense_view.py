"""A layer's `weight` and `bias`, for model code that reads them instead of calling the layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate

_READ_ONLY = (
    "a packed layer's weight and bias are read-only; use load_state_dict, "
    "or call the model's dequantize() first, as to merge an adapter"
)


class DenseView(torch.Tensor):
    """A read-only tensor whose values are worked out on each use. Its shape, dtype and device are free."""

    compute: Callable[[], torch.Tensor]

    def __new__(cls, like: torch.Tensor, device: torch.device, compute: Callable[[], torch.Tensor]) -> Any:
        """`like` is on the meta device."""
        view = cls._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        view.compute = compute
        return view

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # It would change this view, and not the layer.
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.compute())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for index, parameter in enumerate(function._schema.arguments):
            given = args[index] if index < len(args) else kwargs.get(parameter.name)
            if isinstance(given, cls) and parameter.alias_info and parameter.alias_info.is_write:
                raise RuntimeError(_READ_ONLY)
        if function.is_view and isinstance(base := args[0], cls):
            like = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
            # A view stays one of ours, so that a write to it is refused and not lost.
            if isinstance(viewed := function(like, *args[1:], **kwargs), torch.Tensor):
                return cls(viewed, base.device, lambda: function(base.compute(), *args[1:], **kwargs))
        args, kwargs = map_aggregate((args, kwargs), lambda a: a.compute() if isinstance(a, cls) else a)
        return function(*args, **kwargs)
