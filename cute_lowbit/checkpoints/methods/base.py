"""What the loader needs to know of a quantisation method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from cute_lowbit.checkpoints.files import Tensors
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.runtime import checks

FLOATS = (*checks.FLOATS, torch.float64)
INDICES = (torch.int32, torch.int64)


@dataclass
class Slot:
    """A linear layer or an embedding of the architecture, and its tensors in the checkpoint."""

    name: str
    stored_name: str
    """transformers renames some modules while it loads them."""
    n: int
    k: int
    has_bias: bool
    role: str
    """ "linear", "head" or "embedding"."""
    tensors: Tensors
    dtype: torch.dtype
    """Of the model's activations."""
    device: torch.device | None = None
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """Of the tensors read so far, so that they can be saved as they came."""

    def __contains__(self, part: str) -> bool:
        return f"{self.stored_name}.{part}" in self.tensors

    def error(self, part: str, problem: str) -> ValueError:
        return self.tensors.error(f"{self.stored_name}.{part}", problem)

    def shape(self, part: str) -> list[int]:
        return self.tensors.shape(f"{self.stored_name}.{part}")

    def read(self, part: str, *shapes: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS) -> torch.Tensor:
        tensor = self.tensors.read(f"{self.stored_name}.{part}", shapes, dtypes)
        self.dtypes[part] = tensor.dtype
        return tensor.to(self.device)

    def bias(self) -> torch.Tensor | None:
        """Old quantisers store zeros for layers that have none."""
        if not self.has_bias and "bias" not in self:
            return None
        bias = self.read("bias", [self.n])
        return bias if self.has_bias or bias.any() else None


class Method(ABC):
    """Making one checks the settings. A tensor of a layer that `read` leaves unread is an error."""

    marks: tuple[str, ...]
    """The tensors that only a quantised layer has."""
    activations: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)
    """The dtypes that its layers are built for, the usual one first."""
    embedding_axis: str | None = None
    """Which of "n" and "k" is the vocabulary in a quantised embedding, if it has those."""
    rotates = False
    """Whether the input of each MLP's down projection takes a Hadamard transform."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def is_quantised(self, slot: Slot) -> bool:
        return any(mark in slot for mark in self.marks)

    def scaled_activations(self, tensors: Tensors) -> list[str]:
        """The stored names of the activation functions whose outputs are divided by their `scales`."""
        return []

    def quantization_config(self, packed: Sequence[Slot], dense: Sequence[Slot]) -> dict[str, Any] | None:
        """For config.json, once every layer has been read. It describes what `write` gives."""
        return dict(self.settings)

    @abstractmethod
    def read(self, slot: Slot) -> dict[str, Any]:
        """The layer's constructor arguments, with every shape checked against the architecture's."""

    @abstractmethod
    def build(self, backend: str, **arguments: Any) -> PackedLinear:
        """The layer, from what `read` gave."""

    def write(self, layer: Any, dtypes: dict[str, torch.dtype]) -> dict[str, torch.Tensor]:
        """The layer's tensors as a checkpoint holds them."""
        return dict(layer.state_dict())
