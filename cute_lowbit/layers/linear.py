"""The linear layer of every format, whose `state_dict` holds the constructor's tensors."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from cute_lowbit.layers import sharding
from cute_lowbit.layers.dense_view import DenseView
from cute_lowbit.layers.format import Format, PackedWeights, kernel_vector, linear
from cute_lowbit.layers.gradient import EagerProduct, Product
from cute_lowbit.layers.module import PackedModule, autocast
from cute_lowbit.runtime.devices import check_backend
from cute_lowbit.runtime.operators import is_traced


class PackedLinear(PackedModule, torch.nn.Linear):
    """A linear layer over frozen, packed weights. A subclass adds a format and a constructor.

    It is a `torch.nn.Linear` without parameters, since that class is how PEFT and others find linear layers.
    """

    _DERIVED = ("_format", "_key", "_names", "_operands")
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
        return PackedWeights(self._format, dict(zip(self._names, self._tensors, strict=True)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """[..., K] -> [..., N] of the same dtype, or of autocast's as with `torch.nn.Linear`."""
        if torch._C._is_any_autocast_enabled():
            x = autocast(x)
        return self._multiply(x)

    def _multiply(self, x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """`dtype` is the output's, if it is not that of x."""
        if getattr(x, "requires_grad", False) and torch.is_grad_enabled():
            names, tensors = " ".join(self._names), self._tensors
            product = Product if is_traced(x) else EagerProduct
            return product.apply(x, self.backend, self._key, dtype, names, len(self._operands), *tensors)
        buffers = self._buffers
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
        operands = weights.operands
        tensors = {**operands, **weights.tensors}  # The operands come first.
        self._format, self._key, self._names = weights.format, weights.key(), tuple(tensors)
        self.in_features, self.out_features = weights.format.k, weights.format.n
        self._keep(tensors)
        self._operands = self._buffer_names[: len(operands)]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self._dense_dtype = fn(self._weights.new_empty(0, dtype=self._dense_dtype)).dtype
        return super()._apply(fn, recurse)

    def _arguments(self) -> dict[str, Any]:
        return self._format.export(self._packed.tensors) | self._format.keywords()

    def _restore(self, arguments: dict[str, Any]) -> None:
        self._hold(self._FORMAT.pack(**arguments))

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
            self._restore(tensors | self._format.keywords())

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, backend={self.backend!r}"
