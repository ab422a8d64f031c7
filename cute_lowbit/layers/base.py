"""What the layers share: private buffers behind a `state_dict` of the constructor's tensors."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from cute_lowbit.layers.dense_view import DenseView
from cute_lowbit.layers.replay import Replays
from cute_lowbit.ops import checks
from cute_lowbit.runtime.devices import check_backend


class PackedLinear(torch.nn.Module, ABC):
    """A linear layer over packed weights, for inference."""

    _weights: torch.Tensor
    _bias: torch.Tensor | None

    def __init__(self, in_features: int, out_features: int, backend: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.backend = check_backend(backend)
        self._dense_dtype = dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """[..., K] -> [..., N] of the same dtype, or of autocast's as with `torch.nn.Linear`."""
        if torch._C._is_any_autocast_enabled():
            x = _autocast(x)
        return self._forward(x)

    @abstractmethod
    def _forward(self, x: torch.Tensor) -> torch.Tensor: ...

    @property
    def weight(self) -> torch.Tensor:
        """`dequantize()` in the dtype of the last cast. It is read-only, and expanded on each use."""
        return self._dense_view((self.out_features, self.in_features), self.dequantize)

    @property
    def bias(self) -> torch.Tensor | None:
        held, n = self._bias, self.out_features
        return None if held is None else self._dense_view((n,), lambda: held[:n].clone())

    def _dense_view(self, shape: tuple[int, ...], values: Callable[[], torch.Tensor]) -> torch.Tensor:
        dtype = self._dense_dtype
        if torch.compiler.is_compiling():
            return values().to(dtype)
        like = torch.empty(shape, dtype=dtype, device="meta")
        return DenseView(like, self._weights.device, lambda: values().to(dtype).contiguous())

    @abstractmethod
    def dequantize(self) -> torch.Tensor:
        """The dense [N, K] weights that this layer stands for."""

    @abstractmethod
    def _export(self) -> dict[str, torch.Tensor]:
        """The constructor's tensors, rebuilt from the buffers."""

    @abstractmethod
    def _repack(self, **tensors: Any) -> dict[str, torch.Tensor | None]:
        """The buffers, from what `_export` returns. They must not share memory with it."""

    def shard(self, kind: str, rank: int, world_size: int, *, group: Any = None) -> Any:
        """That rank's equal share of the outputs ("column") or of the inputs ("row"), as a new layer.

        Given a process group, a row shard returns the sum over it, which is the whole layer's output.
        """
        from cute_lowbit.layers.sharding import shard  # It imports the subclasses.

        with torch.autocast("cpu", enabled=False):  # Its `cat` refuses the other 16-bit float.
            return shard(self, kind, rank, world_size, group)

    def _hold(self, **tensors: torch.Tensor | None) -> None:
        """Repack and keep. Old buffers are reused where they fit, so that captured graphs stay valid."""
        with torch.inference_mode(False), torch.no_grad():  # Inference tensors don't count their writes.
            for name, new in self._repack(**tensors).items():
                old = self._buffers.get(name)
                if old is not None and new is not None and _alike(old, new) and not old.is_inference():
                    old.copy_(new)
                else:
                    self.register_buffer(name, new, persistent=False)
        self._settle()

    def _settle(self) -> None:
        """The buffers are ready for any stream."""
        self._replays = Replays()
        for device in {buffer.device for buffer in self.buffers(recurse=False) if buffer.is_cuda}:
            torch.cuda.current_stream(device).synchronize()

    def _check_input(self, x: torch.Tensor, dtypes: tuple[torch.dtype, ...], weights: torch.Tensor) -> None:
        checks.tensor("x", x, dtypes)
        checks.width("x", x, self.in_features)
        checks.same_device("the layer", weights, x=x)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Follow moves between devices, but no cast: it would change the numbers that we were given."""
        own = {id(buffer) for buffer in self.buffers(recurse=False)}

        def move(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if id(tensor) in own and result.dtype != tensor.dtype else result

        self._dense_dtype = fn(self._weights.new_empty(0, dtype=self._dense_dtype)).dtype
        with torch.inference_mode(False):
            super()._apply(move, recurse)
        self._settle()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settle()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._export().items()})

    def _export_shapes(self) -> dict[str, torch.Tensor]:
        """`_export` on the meta device. It reads no buffer, and so works after `to_empty`."""
        shell = copy.copy(self)
        shell._buffers = {name: None if b is None else b.to("meta") for name, b in self._buffers.items()}
        return shell._export()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        tensors = self._export_shapes()
        if not given.keys() >= tensors.keys():
            tensors = self._export()
        missing_keys += [prefix + name for name in tensors if name not in given]
        unexpected_keys += [
            prefix + n for n in given if n not in tensors and n.partition(".")[0] not in self._modules
        ]
        assign = local_metadata.get("assign_to_params_buffers", False)
        for name in tensors.keys() & given.keys():
            old, new = tensors[name], given[name]
            if name == "bias" and new.shape == (self.out_features,):  # Without the padding.
                new = kernel_vector(new, len(old))
            if new.shape != old.shape or not (
                new.dtype == old.dtype or (new.is_floating_point() and old.is_floating_point())
            ):
                error_msgs.append(
                    f"{prefix}{name} is {new.dtype} {list(new.shape)}; wanted {old.dtype} {list(old.shape)}"
                )
                return
            tensors[name] = new if assign else new.to(self._weights.device)
        if tensors.keys() & given.keys():
            self._hold(**tensors)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, backend={self.backend!r}"


def _autocast(x: Any) -> Any:
    is_float = isinstance(x, torch.Tensor) and x.dtype in checks.FLOATS and not x.is_meta
    is_on = is_float and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_on else x


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def kernel_vector(values: torch.Tensor | None, length: int) -> torch.Tensor | None:
    """A private copy of per-feature floats, padded with zeros, in a dtype that kernels read."""
    if values is None:
        return None
    dtype = values.dtype if values.dtype in checks.FLOATS else torch.float32
    return torch.nn.functional.pad(values.detach().to(dtype), (0, length - len(values)))
