"""What the loader needs to know of a quantisation method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from cute_lowbit.checkpoints.files import Tensors
from cute_lowbit.layers.base import PackedLinear
from cute_lowbit.ops import checks

FLOATS = (*checks.FLOATS, torch.float64)


@dataclass
class Slot:
    """A linear layer of the architecture, and its tensors in the checkpoint."""

    name: str
    n: int
    k: int
    has_bias: bool
    is_head: bool
    tensors: Tensors
    dtype: torch.dtype
    """Of the model's activations."""
    device: torch.device | None = None
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """Of the tensors read so far, so that they can be saved as they came."""

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def error(self, part: str, problem: str) -> ValueError:
        return self.tensors.error(f"{self.name}.{part}", problem)

    def read(self, part: str, *shapes: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS) -> torch.Tensor:
        tensor = self.tensors.read(f"{self.name}.{part}", shapes, dtypes)
        self.dtypes[part] = tensor.dtype
        return tensor.to(self.device)

    def bias(self) -> torch.Tensor | None:
        """Old quantisers store zeros for layers that have none."""
        if not self.has_bias and "bias" not in self:
            return None
        bias = self.read("bias", [self.n])
        return bias if self.has_bias or bias.any() else None


class Method(ABC):
    marks: tuple[str, ...]
    """The tensors that only a quantised layer has."""
    activations: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)
    """The dtypes that its layers are built for, the usual one first."""

    def __init__(self, settings: dict[str, Any], path: Path) -> None:
        self.settings, self.path = settings, path

    def setting(self, key: str, allowed: Sequence[Any], default: Any = None) -> Any:
        value = self.settings.get(key)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.refusal(key, value, " or ".join(map(repr, allowed)))
        return value

    def refusal(self, key: str, value: Any, wanted: str) -> ValueError:
        return ValueError(
            f"{self.path}: {key} is {'missing' if value is None else repr(value)}; wanted {wanted}"
        )

    def is_quantised(self, slot: Slot) -> bool:
        return any(mark in slot for mark in self.marks)

    def quantization_config(self) -> dict[str, Any] | None:
        """For config.json, describing what `write` gives."""
        return self.settings

    @abstractmethod
    def read(self, slot: Slot) -> dict[str, Any]:
        """The layer's constructor arguments, with every shape checked against the architecture's."""

    @abstractmethod
    def build(self, backend: str, **arguments: Any) -> PackedLinear:
        """The layer, from what `read` gave."""

    def write(self, layer: Any, dtypes: dict[str, torch.dtype]) -> dict[str, torch.Tensor]:
        """The layer's tensors as a checkpoint holds them."""
        return dict(layer.state_dict())
