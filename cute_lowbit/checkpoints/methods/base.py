"""What the loader needs to know of a quantisation method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch

from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.checkpoints.tensors import Tensors
from cute_lowbit.runtime import checks

FLOATS = (*checks.FLOATS, torch.float64)
INDICES = (torch.int32, torch.int64)
SHARED_INPUTS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

Parts = dict[str, torch.Tensor]
"""A layer's tensors as the checkpoint held them. All but single numbers are on the meta device."""

Builder = partial[Any]
"""A packed layer's constructor, with all its arguments but the backend."""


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
    """ "linear", "head", "embedding", "router", or "expert" for one of an expert's matrices."""
    tensors: Tensors
    dtype: torch.dtype
    """Of the model's activations."""
    is_transposed: bool
    """Whether the dense module holds [K, N]."""
    activations: str | None
    """The caller's choice, for an FP4 layer."""
    device: torch.device | None = None
    stored_parts: list[str] = field(default_factory=list)
    """All that the checkpoint has of it."""
    parts: Parts = field(default_factory=dict)
    """Those read so far, so that they can be saved as they came."""
    kept: dict[str, torch.Tensor] = field(default_factory=dict)

    def __contains__(self, part: str) -> bool:
        return f"{self.stored_name}.{part}" in self.tensors

    def error(self, part: str, problem: str) -> ValueError:
        return self.tensors.error(f"{self.stored_name}.{part}", problem)

    def shape(self, part: str) -> list[int]:
        return self.tensors.shape(f"{self.stored_name}.{part}")

    def has(self, part: str, *shapes: Sequence[int]) -> bool:
        return part in self and self.shape(part) in map(list, shapes)

    def read(self, part: str, *shapes: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS) -> torch.Tensor:
        tensor = self.tensors.read(f"{self.stored_name}.{part}", shapes, dtypes)
        self.parts[part] = tensor.clone() if tensor.numel() == 1 else tensor.to("meta")
        return tensor.to(self.device)

    def check_all_read(self) -> None:
        for part in self.stored_parts:
            if part not in self.parts:
                raise self.error(part, "is no part of such a layer, and ignoring it could change the numbers")

    def keep(self, part: str) -> None:
        """Only other programs use it, and saving has to give it back."""
        self.kept[f"{self.stored_name}.{part}"] = self.read(part).cpu()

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
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)
    """Of the activations that its kernels take, the usual one first."""
    embedding_axis: str | None = None
    """Which of "n" and "k" is the vocabulary in a quantised embedding, if it has those."""
    rotates = False
    """Whether the input of each MLP's down projection takes a Hadamard transform."""
    unfuses = False
    """Whether its quantiser splits the layers that join q, k and v, or gate and up."""
    stacked_parts: ClassVar[dict[str, str]] = {}
    """Where one tensor holds a part of all experts: that part, by the suffix of the tensor's name."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def select(self, skeleton: Any) -> None:  # noqa: B027
        """A look at the empty model, for a method that chooses the layers itself."""

    def is_quantised(self, slot: Slot) -> bool:
        return any(mark in slot for mark in self.marks)

    def is_unused(self, stored: str) -> bool:
        """Whether that tensor only tells other programs how to round what we keep exact."""
        return False

    def scaled_activations(self, tensors: Tensors) -> list[str]:
        """The stored names of the activation functions whose outputs are divided by their `scales`."""
        return []

    def quantization_config(self, packed: Sequence[Slot], dense: Sequence[Slot]) -> dict[str, Any] | None:
        """For config.json, once every layer has been read. It describes what `write` gives."""
        return dict(self.settings)

    def side_files(self) -> dict[str, Any]:
        """The JSON files that its maker's tools want beside config.json, by name."""
        return {}

    def read_dense(self, tensors: Tensors, stored: str, shape: Sequence[int]) -> torch.Tensor:
        return tensors.read(stored, [shape], FLOATS)

    @abstractmethod
    def read(self, slot: Slot) -> Builder:
        """The layer's tensors, with every shape checked against the architecture's."""

    def write(self, name: str, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        """The layer's tensors as a checkpoint holds them."""
        return dict(layer.state_dict())

    def stack(self, stored: dict[str, torch.Tensor]) -> None:  # noqa: B027
        """Join what was written for each expert, in place, if a checkpoint holds them so."""
