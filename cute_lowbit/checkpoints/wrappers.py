"""The work that some quantisers add around a model's layers."""

from pathlib import Path
from typing import Any

import torch

from cute_lowbit.checkpoints.tensors import Tensors
from cute_lowbit.ops import hadamard_matrices
from cute_lowbit.ops.hadamard import scaled_hadamard
from cute_lowbit.runtime.plan import Choice, Plan, buffer, every_plan

# GPTQModel takes the first of these that leaves a power of two, so 40 comes before 20.
_ROTATION_ORDERS = (172, 156, 140, 108, 60, 52, 36, 28, 40, 20, 12)


class ScaledActivation(torch.nn.Module):
    """AWQ divides an activation's output by the scales that it multiplied the next layer's inputs by."""

    def __init__(self, act: torch.nn.Module, width: int) -> None:
        super().__init__()
        self.act, self.scales = act, torch.nn.Parameter(torch.empty(width, device="meta"))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.act(x) / self.scales


def scaled_layer(model: Any, activation: str) -> Any:
    """The layer that takes that activation's output, which is the last of its MLP."""
    siblings = model.get_submodule(activation.rpartition(".")[0]).children()
    return next((layer for layer in reversed([*siblings]) if isinstance(layer, torch.nn.Linear)), None)


def scale_activation(skeleton: Any, stored: str, tensors: Tensors) -> tuple[str, int]:
    """Wrap the activation of that stored name. Gives its name in the model, and its width."""
    for name in (stored, f"{skeleton.base_model_prefix}.{stored}"):
        try:
            act, layer = skeleton.get_submodule(name), scaled_layer(skeleton, name)
        except AttributeError:
            continue
        if layer is not None:
            skeleton.set_submodule(name, ScaledActivation(act, layer.in_features))
            return name, layer.in_features
    raise tensors.error(f"{stored}.scales", f"belongs to no activation of {type(skeleton).__name__}")


class Rotation(torch.nn.Module):
    """GPTQModel's orthonormal Hadamard transform of a whole token."""

    def __init__(self, width: int, backend: str) -> None:
        super().__init__()
        self.width, self.backend = width, backend
        self.register_buffer(
            "signs", hadamard_matrices.packed_signs(_rotation_order(width), False), persistent=False
        )
        self.register_buffer("ones", torch.ones(width), persistent=False)
        self.register_buffer("gain", torch.ones(1), persistent=False)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """It follows moves, but no cast."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return scaled_hadamard(self.backend, x, self.signs, self.ones, None, self.gain, self.width, True)

    def plans(self, choice: Choice, dtype: torch.dtype) -> list[Plan]:
        static = (self.signs, self.ones, None, self.gain, self.width, True)
        return every_plan(
            lambda c, m: scaled_hadamard.plan(c, buffer(m, self.width, dtype=dtype), *static), choice
        )


class Rotated(torch.nn.Module):
    """A layer whose weights were quantised in a rotated basis."""

    def __init__(self, rotation: torch.nn.Module, layer: Any) -> None:
        super().__init__()
        self.rotation, self.layer = rotation, layer
        self.in_features, self.out_features = layer.in_features, layer.out_features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(self.rotation(x))


def _rotation_order(width: int) -> int:
    fitting = (
        order for order in _ROTATION_ORDERS if width % order == 0 and (width // order).bit_count() == 1
    )
    return hadamard_matrices.dense_order(width) if width.bit_count() == 1 else next(fitting, 0)


def down_projections(skeleton: Any, path: Path) -> list[tuple[str, int]]:
    """The names and widths of the layers whose inputs are rotated."""
    found = [(name, m.in_features) for name, m in skeleton.named_modules() if name.endswith("mlp.down_proj")]
    if not found:
        raise ValueError(
            f"{path} sets rotation, and {type(skeleton).__name__} has no mlp.down_proj to rotate"
        )
    for name, width in found:
        if not _rotation_order(width):
            raise ValueError(f"{path} sets rotation, and no Hadamard matrix has the width {width} of {name}")
    return found
