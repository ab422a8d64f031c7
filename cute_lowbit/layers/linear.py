"""What the layers share: private buffers behind a `state_dict` of the constructor's tensors."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from cute_lowbit.layers import sharding
from cute_lowbit.layers.dense_view import DenseView
from cute_lowbit.layers.format import Format, PackedWeights, kernel_vector, linear
from cute_lowbit.layers.gradient import EagerProduct, Product
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.devices import check_backend
from cute_lowbit.runtime.operators import is_traced

_DERIVED = ("_format", "_key", "_names", "_operands")


class PackedLinear(torch.nn.Linear):
    """A linear layer over frozen, packed weights. A subclass adds a format and a constructor.

    It is a `torch.nn.Linear` without parameters, since that class is how PEFT and others find linear layers.
    """

    _FORMAT: ClassVar[type[Format]]
    _weights: torch.Tensor
    _bias: torch.Tensor | None

    def __init__(self, weights: PackedWeights, backend: str, dtype: torch.dtype = torch.float32) -> None:
        torch.nn.Module.__init__(self)
        self.backend, self._dense_dtype = check_backend(backend), dtype
        self._hold(weights)

    @classmethod
    def _holding(cls, weights: PackedWeights, backend: str = "auto") -> Any:
        layer = cls.__new__(cls)
        PackedLinear.__init__(layer, weights, backend)
        return layer

    @property
    def _packed(self) -> PackedWeights:
        return PackedWeights(self._format, {name: self._buffers[f"_{name}"] for name in self._names})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """[..., K] -> [..., N] of the same dtype, or of autocast's as with `torch.nn.Linear`."""
        if torch._C._is_any_autocast_enabled():
            x = autocast(x)
        return self._multiply(x)

    def _multiply(self, x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """`dtype` is the output's, if it is not that of x."""
        buffers = self._buffers
        if getattr(x, "requires_grad", False) and torch.is_grad_enabled():
            names, tensors = " ".join(self._names), [buffers[f"_{name}"] for name in self._names]
            product = Product if is_traced(x) else EagerProduct
            return product.apply(x, self.backend, self._key, dtype, names, len(self._operands), *tensors)
        return linear(self.backend, x, self._key, dtype, *[buffers[name] for name in self._operands])

    def dequantize(self) -> torch.Tensor:
        """The dense [N, K] weights that this layer stands for."""
        return self._format.dequantize(self._packed.tensors)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """`dequantize()` in the dtype of the last cast. It is read-only, and expanded on each use."""
        return self._dense_view((self.out_features, self.in_features), self.dequantize)

    @property
    def bias(self) -> torch.Tensor | None:  # type: ignore[override]
        held, n = self._bias, self.out_features
        return None if held is None else self._dense_view((n,), lambda: held[:n].clone())

    def _dense_view(self, shape: tuple[int, ...], values: Callable[[], torch.Tensor]) -> torch.Tensor:
        dtype = self._dense_dtype
        if torch.compiler.is_compiling():
            return values().to(dtype)
        like = torch.empty(shape, dtype=dtype, device="meta")
        return DenseView(like, self._weights.device, lambda: values().to(dtype).contiguous())

    def shard(self, kind: str, rank: int, world_size: int, *, group: Any = None) -> Any:
        """That rank's equal share of the outputs ("column") or of the inputs ("row"), as a new layer.

        Given a process group, a row shard returns the sum over it, which is the whole layer's output.
        """
        widths = self._format.output_runs() if kind == "column" else [self.in_features]
        runs = sharding.equal_share(kind, widths, rank, world_size, group)
        with torch.autocast("cpu", enabled=False):  # Its `cat` refuses the other 16-bit float.
            return self._columns(runs) if kind == "column" else self._row_shard(runs[0], group)

    def _like(self, weights: PackedWeights) -> Any:
        return self._holding(weights, self.backend).to(self._dense_dtype)

    def _columns(self, runs: Sequence[range]) -> Any:
        return self._like(self._format.columns(self._packed.tensors, runs))

    def _row_shard(self, inputs: range, group: Any) -> Any:
        """Without a group the caller adds up the outputs. Either way the bias counts once."""
        part = self._like(self._format.rows(self._packed.tensors, inputs, inputs.start == 0))
        return part if group is None else sharding.RowShard(part, group)

    def _joined(self, layers: Sequence[Any]) -> Any:
        weights = self._format.join([layer._packed for layer in layers])
        return weights and self._like(weights)

    def _hold(self, weights: PackedWeights) -> None:
        """Old buffers are reused where they fit, so that captured graphs stay valid."""
        self._format, self._key = weights.format, weights.key()
        self._names = tuple({**weights.operands, **weights.tensors})  # The operands come first.
        self._operands = tuple(f"_{name}" for name in weights.operands)
        self.in_features, self.out_features = weights.format.k, weights.format.n
        with torch.inference_mode(False), torch.no_grad():  # Inference tensors don't count their writes.
            for name, new in weights.tensors.items():
                old = self._buffers.get(f"_{name}")
                if old is not None and new is not None and alike(old, new) and not old.is_inference():
                    old.copy_(new)
                else:
                    held = None if new is None else new.clone() if new.is_inference() else new.detach()
                    self.register_buffer(f"_{name}", held, persistent=False)
        self._settle()

    def _settle(self) -> None:
        """The buffers are ready for any stream."""
        if self._weights.is_cuda:
            torch.cuda.current_stream(self._weights.device).synchronize()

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

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the constructor's tensors, so it outlives any change of layout."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}
        others = {name: held for name, held in self._buffers.items() if name[1:] not in self._names}
        arguments = self._format.export(self._packed.tensors) | self._format.keywords()
        return {**state, "_buffers": others, "arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._FORMAT.pack(**vars(self).pop("arguments")))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = type(self).__new__(type(self))
        with torch.inference_mode(False):
            vars(twin).update(copy.deepcopy(super().__getstate__(), memo))
        twin._settle()
        return twin

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(
            {prefix + name: t for name, t in self._format.export(self._packed.tensors).items()}
        )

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
        held = self._packed.tensors
        # The buffers are read only for what is missing, so that loading works after `to_empty`.
        tensors = self._format.export({name: None if t is None else t.to("meta") for name, t in held.items()})
        if not given.keys() >= tensors.keys():
            tensors = self._format.export(held)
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
            self._hold(self._FORMAT.pack(**tensors, **self._format.keywords()))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, backend={self.backend!r}"


def autocast(x: Any) -> Any:
    is_float = isinstance(x, torch.Tensor) and x.dtype in checks.FLOATS and not x.is_meta
    is_on = is_float and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_on else x


def alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
