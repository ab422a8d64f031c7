"""Our entry in transformers' table of quantisers.

transformers loads the dense tensors around empty places, and the packed layers then fill those.
"""

from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from cute_lowbit.checkpoints import expansion, overrides, unfused
from cute_lowbit.checkpoints.job import Job
from cute_lowbit.checkpoints.wrappers import Rotated, Rotation, ScaledActivation

NAME = "cute_lowbit"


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
        self.job.check_whole("dequantize")
        transposed = {name for name, stored in self.job.stored_layers.items() if stored.is_transposed}
        expansion.expand(model, transposed, dtype)
        model.config.dtype = dtype
        for each in (module for module in model.modules() if hasattr(module, "config")):
            for key in ("quip_params", "_is_quantized"):
                vars(each.config).pop(key, None)
        return model


class _Vacancy(torch.nn.Module):
    """Stands where a packed layer belongs, while transformers deals with the dense tensors."""

    def __init__(self, dense: Any) -> None:
        super().__init__()
        # Some architectures initialise these by name. On the meta device, that costs nothing.
        for name, parameter in dense._parameters.items():
            setattr(self, name, None if parameter is None else parameter.detach())


overrides.install(Quantizer)
