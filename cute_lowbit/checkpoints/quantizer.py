"""Our entry in transformers' table of quantisers.

transformers loads the dense tensors around empty places, and the packed layers then fill those.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from cute_lowbit.checkpoints.method import Method
from cute_lowbit.checkpoints.parallel import Partition

NAME = "cute_lowbit"


@dataclass
class Job:
    """One load."""

    method: Method
    layers: dict[str, torch.nn.Module]
    """Those that are not yet in the model."""
    stored_dtypes: dict[str, dict[str, torch.dtype]]
    device: torch.device
    partition: Partition | None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Job":
        """transformers copies the config that carries this, which must not copy the layers."""
        return self


@register_quantization_config(NAME)
class JobConfig(QuantizationConfigMixin):
    def __init__(self, job: Job) -> None:
        self.quant_method, self.job = NAME, job

    def get(self, key: str, default: Any = None) -> Any:
        return self.to_dict().get(key, default)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME}


@register_quantizer(NAME)
class Quantizer(HfQuantizer):
    requires_calibration = True

    @property
    def is_trainable(self) -> bool:
        return False

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name in self.quantization_config.job.layers:
            model.set_submodule(name, _Vacancy())

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        job = self.quantization_config.job
        if job.partition:
            job.partition.split_dense_parts(model)
        model.to(job.device)
        while job.layers:
            model.set_submodule(*job.layers.popitem())
        del model.config.quantization_config
        if settings := job.method.quantization_config():
            model.config.quantization_config = settings
        return model.eval()

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        job = self.quantization_config.job
        if job.partition:
            raise ValueError(
                "this process holds a part of the model; save one loaded with tensor_parallel=False"
            )
        state, layers = {}, {name: model.get_submodule(name) for name in job.stored_dtypes}
        for name, layer in layers.items():
            for part, tensor in job.method.write(layer, job.stored_dtypes[name]).items():
                state[f"{name}.{part}"] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        try:
            for name in layers:
                model.set_submodule(name, _Vacancy())
            return {**model.state_dict(), **state}, {}
        finally:
            for name, layer in layers.items():
                model.set_submodule(name, layer)


class _Vacancy(torch.nn.Module):
    """Stands where a packed layer belongs, while transformers deals with the dense tensors."""

    # Some architectures initialise their projections' weights by name.
    weight = torch.empty(0, 0)
    bias = None
