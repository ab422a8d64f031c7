"""What linear layers and experts share as modules: private buffers that move, copy and pickle unchanged."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from cute_lowbit.layers.format import Tensors
from cute_lowbit.runtime import checks


class PackedModule(torch.nn.Module):
    """Its buffers are in no `state_dict` and no pickle, so that those outlive any change of layout."""

    _DERIVED: ClassVar[tuple[str, ...]]
    """The attributes that `_restore` works out."""
    _buffer_names: tuple[str, ...] = ()

    def _arguments(self) -> Any:
        """The constructor's tensors and settings, for a pickle."""
        raise NotImplementedError

    def _restore(self, arguments: Any) -> None:
        raise NotImplementedError

    @property
    def _tensors(self) -> list[Any]:
        buffers = self._buffers
        return [buffers[name] for name in self._buffer_names]

    def _keep(self, tensors: Tensors) -> None:
        """As `_name`. Old buffers are reused where they fit, so that captured graphs stay valid."""
        before = {name: self._buffers.pop(name) for name in self._buffer_names}
        self._buffer_names = tuple(f"_{name}" for name in tensors)
        with torch.inference_mode(False), torch.no_grad():  # Inference tensors don't count their writes.
            for name, new in zip(self._buffer_names, tensors.values(), strict=True):
                self.register_buffer(name, _held(before.get(name), new), persistent=False)
        self._settle()

    def _settle(self) -> None:
        settle(self._tensors[0])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Follow moves between devices, but no cast: it would change the numbers that we were given."""
        own = {id(buffer) for buffer in self.buffers(recurse=False)}

        def move(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if id(tensor) in own and result.dtype != tensor.dtype else result

        with torch.inference_mode(False):
            super()._apply(move, recurse)
        self._settle()
        return self

    def __getstate__(self) -> dict[str, Any]:
        derived = (*self._DERIVED, "_buffer_names")
        state = {name: value for name, value in super().__getstate__().items() if name not in derived}
        others = {name: held for name, held in self._buffers.items() if name not in self._buffer_names}
        return {**state, "_buffers": others, "arguments": self._arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._restore(vars(self).pop("arguments"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Without the repacking that a pickle takes."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        with torch.inference_mode(False):
            vars(twin).update(copy.deepcopy(super().__getstate__(), memo))
        twin._settle()
        return twin


def _held(old: torch.Tensor | None, new: torch.Tensor | None) -> torch.Tensor | None:
    if new is None:
        return None
    if old is None or old.is_inference() or _form(old) != _form(new):
        return new.clone() if new.is_inference() else new.detach()
    return old.copy_(new)


def _form(tensor: torch.Tensor) -> tuple:
    return tensor.shape, tensor.dtype, tensor.device


def settle(written: torch.Tensor) -> None:
    """Wait for that tensor's device. Kernels fetch weights early, and may be on any stream."""
    if written.is_cuda:
        torch.cuda.current_stream(written.device).synchronize()


def autocast(x: Any) -> Any:
    """As `torch.nn.Linear` casts its input."""
    is_float = isinstance(x, torch.Tensor) and x.dtype in checks.FLOATS and not x.is_meta
    is_on = is_float and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_on else x
