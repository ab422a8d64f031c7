"""Our entry in transformers' table of quantisers.

transformers loads the dense tensors around empty places, and the packed layers then fill those.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from cute_lowbit.checkpoints import expansion, mixtures, overrides, unfused
from cute_lowbit.checkpoints.methods.base import Method, Parts
from cute_lowbit.checkpoints.parallel import Partition
from cute_lowbit.checkpoints.wrappers import Rotated, Rotation, ScaledActivation
from cute_lowbit.layers.experts import Experts

NAME = "cute_lowbit"


class StoredLayer(NamedTuple):
    name: str
    """In the checkpoint."""
    parts: Parts
    is_transposed: bool


@dataclass
class Job:
    """One load, and all that saving needs to know of it."""

    method: Method
    settings: dict[str, Any] | None
    layers: dict[str, Any]
    """Those that are not yet in the model."""
    stored_layers: dict[str, StoredLayer]
    stored_names: dict[str, str]
    unused: dict[str, torch.Tensor]
    scaled_activations: list[tuple[str, int]]
    rotated: list[tuple[str, int]]
    device: torch.device
    backend: str
    partition: Partition | None
    unfused: dict[str, Any]
    empty_experts: dict[str, Any] = field(default_factory=dict)
    """transformers' own modules, on the meta device, for `dequantize` to fill."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Job":
        """transformers copies the config that carries this, which must not copy the layers."""
        return self


@register_quantization_config(NAME)
class StoredConfig(QuantizationConfigMixin):
    """A checkpoint's settings, unparsed. Under `register()` it serves every method that we read."""

    def __init__(self, settings: dict[str, Any], job: Job | None = None) -> None:
        self.quant_method, self.settings, self.job = NAME, settings, job

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "StoredConfig":
        return cls(settings)

    def get(self, key: str, default: Any = None) -> Any:
        return self.settings.get(key, default)

    def to_dict(self) -> dict[str, Any]:
        return dict(self.settings)


@register_quantizer(NAME)
class Quantizer(HfQuantizer):
    requires_calibration = True

    @property
    def job(self) -> Job:
        return self.quantization_config.job

    @property
    def is_trainable(self) -> bool:
        """With adapters."""
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if self.job is None:
            raise ValueError("cute_lowbit loads a low-bit model only from its folder or hub id")

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        job = self.job
        unfused.split(model, job.unfused)
        for name in job.layers:
            dense = model.get_submodule(name)
            if not hasattr(dense, "weight"):
                job.empty_experts[name] = dense
            model.set_submodule(name, _Vacancy(dense))
        for name, width in job.scaled_activations:
            model.set_submodule(name, ScaledActivation(model.get_submodule(name), width))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        job = self.job
        if job.partition:
            job.partition.split_dense_parts(model)
        model.to(job.device)
        while job.layers:
            name, layer = job.layers.popitem()
            layer._is_hf_initialized = True  # Or a model that takes this one in would try to fill it.
            model.set_submodule(name, layer)
        for name, width in job.rotated:
            rotation: torch.nn.Module = Rotation(width, job.backend).to(job.device)
            if job.partition:
                rotation = job.partition.spanning(name, rotation, width)
            model.set_submodule(name, Rotated(rotation, model.get_submodule(name)))
        del model.config.quantization_config
        if job.settings:
            model.config.quantization_config = job.settings
        return model.eval()

    def _dequantize(self, model: Any, dtype: torch.dtype) -> Any:
        self._check_whole("dequantize")
        transposed = {name for name, stored in self.job.stored_layers.items() if stored.is_transposed}
        expansion.expand(model, transposed, dtype)
        model.config.dtype = dtype
        for each in (module for module in model.modules() if hasattr(module, "config")):
            for key in ("quip_params", "_is_quantized"):
                vars(each.config).pop(key, None)
        return model

    def _check_whole(self, verb: str) -> None:
        if self.job.partition:
            raise ValueError(
                f"this process holds a part of the model; {verb} one loaded with tensor_parallel=False"
            )

    def stored_tensors(self, model: Any) -> dict[str, torch.Tensor]:
        """Everything that a checkpoint of the model holds, under the names that it came with."""
        job = self.job
        self._check_whole("save")
        if hasattr(model, "peft_config"):
            raise ValueError(
                "the model holds an adapter; save the PeftModel, or unload() it to save the base"
            )
        stored = dict(job.unused)
        dense: dict[str, torch.Tensor] = {}
        converted: dict[str, torch.Tensor] = {}
        for name, module in _modules_to_save(model, "", job.stored_layers):
            if name in job.stored_layers:
                stored_name, parts, _ = job.stored_layers[name]
                for part, tensor in job.method.write(name, module, parts).items():
                    stored[f"{stored_name}.{part}"] = tensor.to("cpu", memory_format=torch.contiguous_format)
            else:
                module._save_to_state_dict(dense, f"{name}." if name else "", keep_vars=False)
        job.method.stack(stored)
        seen = set()
        # Of tied tensors, the one that the checkpoint held is kept.
        for name in sorted(dense, key=lambda name: name not in job.stored_names):
            if (place := (dense[name].data_ptr(), dense[name].shape)) not in seen or not dense[name].numel():
                seen.add(place)
                kept = stored if name in job.stored_names else converted
                # The fused step makes some weights parts of one tensor, which would pass for tied.
                is_part = dense[name].nbytes < dense[name].untyped_storage().nbytes()
                kept[job.stored_names.get(name, name)] = (
                    dense[name].to("cpu", copy=True) if is_part else dense[name]
                )
        # Splitting gives views, as of dense experts, and a file can hold only whole tensors.
        reverted = revert_weight_conversion(model, converted)
        return stored | {name: tensor.to("cpu", copy=True) for name, tensor in reverted.items()}


def _modules_to_save(module: Any, name: str, packed: dict[str, Any]) -> Any:
    """As `named_modules`, but it sees through rotations and into experts, and stops at packed layers."""
    if isinstance(module, Experts):
        yield from mixtures.named_layers(name, module)
        return
    module = module.layer if isinstance(module, Rotated) else module
    yield name, module
    for leaf, child in module._modules.items() if name not in packed else ():
        if child is not None:
            yield from _modules_to_save(child, f"{name}.{leaf}".lstrip("."), packed)


class _Vacancy(torch.nn.Module):
    """Stands where a packed layer belongs, while transformers deals with the dense tensors."""

    def __init__(self, dense: Any) -> None:
        super().__init__()
        # Some architectures initialise these by name. On the meta device, that costs nothing.
        for name, parameter in dense._parameters.items():
            setattr(self, name, None if parameter is None else parameter.detach())


overrides.install(Quantizer)
