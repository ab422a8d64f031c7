"""What a model remembers of its checkpoint, and how it gives that checkpoint's tensors back."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import revert_weight_conversion

from cute_lowbit.checkpoints import mixtures
from cute_lowbit.checkpoints.checkpoint import Checkpoint
from cute_lowbit.checkpoints.methods.base import Parts
from cute_lowbit.checkpoints.parallel import Partition
from cute_lowbit.checkpoints.wrappers import Rotated
from cute_lowbit.layers.experts import Experts


class StoredLayer(NamedTuple):
    name: str
    """In the checkpoint."""
    parts: Parts
    is_transposed: bool


class Job:
    """One load, once all tensors have been read. It holds no file open."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: dict[str, Any],
        device: torch.device,
        backend: str,
        partition: Partition | None,
    ) -> None:
        self.layers = layers
        """Those that are not yet in the model."""
        self.device, self.backend, self.partition = device, backend, partition
        self.method, slots = checkpoint.method, checkpoint.slots
        self.settings = self.method.quantization_config(slots, checkpoint.dense_slots)
        self.stored_layers = {s.name: StoredLayer(s.stored_name, s.parts, s.is_transposed) for s in slots}
        self.stored_names, self.unused = checkpoint.stored_names, checkpoint.unused_tensors()
        self.scaled_activations, self.rotated = checkpoint.scaled_activations, checkpoint.rotated
        self.unfused = checkpoint.unfused
        self.empty_experts: dict[str, Any] = {}
        """transformers' own modules, on the meta device, for `dequantize` to fill."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Job":
        """transformers copies the config that carries this, which must not copy the layers."""
        return self

    def check_whole(self, verb: str) -> None:
        if self.partition:
            raise ValueError(
                f"this process holds a part of the model; {verb} one loaded with tensor_parallel=False"
            )

    def stored_tensors(self, model: Any) -> dict[str, torch.Tensor]:
        """Everything that a checkpoint of the model holds, under the names that it came with."""
        self.check_whole("save")
        if hasattr(model, "peft_config"):
            raise ValueError(
                "the model holds an adapter; save the PeftModel, or unload() it to save the base"
            )
        stored = dict(self.unused)
        dense: dict[str, torch.Tensor] = {}
        for name, module in _modules_to_save(model, "", self.stored_layers):
            if name in self.stored_layers:
                stored_name, parts, _ = self.stored_layers[name]
                for part, tensor in self.method.write(name, module, parts).items():
                    stored[f"{stored_name}.{part}"] = tensor.to("cpu", memory_format=torch.contiguous_format)
            else:
                module._save_to_state_dict(dense, f"{name}." if name else "", keep_vars=False)
        self.method.stack(stored)
        converted: dict[str, torch.Tensor] = {}
        for name, tensor in _untied(dense, self.stored_names):
            kept = stored if name in self.stored_names else converted
            kept[self.stored_names.get(name, name)] = tensor
        # Splitting gives views, as of dense experts, and a file can hold only whole tensors.
        reverted = revert_weight_conversion(model, converted)
        return stored | {name: tensor.to("cpu", copy=True) for name, tensor in reverted.items()}


def _untied(tensors: dict[str, torch.Tensor], favoured: Container[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor once, under a favoured name if it has one."""
    seen = set()
    for name, tensor in sorted(tensors.items(), key=lambda item: item[0] not in favoured):
        if (place := (tensor.data_ptr(), tensor.shape)) not in seen or not tensor.numel():
            seen.add(place)
            # The fused step makes some weights parts of one tensor, which would pass for tied.
            is_part = tensor.nbytes < tensor.untyped_storage().nbytes()
            yield name, tensor.to("cpu", copy=True) if is_part else tensor


def _modules_to_save(module: Any, name: str, packed: Container[str]) -> Iterator[tuple[str, Any]]:
    """As `named_modules`, but it sees through rotations and into experts, and stops at packed layers."""
    if isinstance(module, Experts):
        yield from mixtures.named_layers(name, module)
        return
    module = module.layer if isinstance(module, Rotated) else module
    yield name, module
    for leaf, child in module._modules.items() if name not in packed else ():
        if child is not None:
            yield from _modules_to_save(child, f"{name}.{leaf}".lstrip("."), packed)
