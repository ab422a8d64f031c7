"""The entry point. Every vLLM process imports it, so the rest of the package waits for a model of ours."""

from functools import cached_property
from typing import Any

import torch
from vllm import __version_tuple__
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from cute_lowbit.integrations.vllm import RENAMED_PARTS, claims

NAME = "cute_lowbit"


def register() -> None:
    if NAME not in QUANTIZATION_METHODS:
        register_quantization_config(NAME)(LowBitConfig)


class LowBitConfig(QuantizationConfig):
    """It reaches the workers as a pickle, so it opens the checkpoint only when they ask for layers."""

    def __init__(self) -> None:
        super().__init__()
        self.model: str = ""
        self.hf_config: Any = None
        self.revision: str | None = None
        self.mappers: list[Any] = []

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LowBitConfig":
        """Our readers take the settings from the files, since vLLM edits its copy and skips side files."""
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant is None and claims.is_beyond_vllm(
            hf_quant_cfg, __version_tuple__, QUANTIZATION_METHODS
        ):
            return NAME
        return NAME if user_quant == NAME else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.model, self.hf_config, self.revision = model_name, hf_config, revision

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.mappers.append(hf_to_vllm_mapper)

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """The inherited one drops `g_idx`."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper(
            orig_to_new_suffix={f"_proj.{a}": f"_proj.{b}" for a, b in RENAMED_PARTS.items()}
        )

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return self._chooser.method_for(layer, prefix)

    @cached_property
    def _chooser(self) -> Any:
        from cute_lowbit.integrations.vllm.chooser import Chooser

        return Chooser(self)

    def __getstate__(self) -> dict[str, Any]:
        """Open files and packed layers stay in their process."""
        return {name: value for name, value in vars(self).items() if name != "_chooser"}
