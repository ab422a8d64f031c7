"""`quant_method: fp8`: the releases of DeepSeek, Qwen and Mistral, transformers' own, and AutoFP8's."""

from collections.abc import Sequence
from typing import Any

from cute_lowbit.checkpoints.methods import floats
from cute_lowbit.checkpoints.methods.base import Slot
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.formats.fp8.layout import BLOCK as FP8_BLOCK

_SCALES = ("weight_scale_inv", "weight_scale")  # Both multiply, despite the name of the first.
_BY_TENSOR = floats.Fp8("tensor", _SCALES, ("activation_scale", "input_scale"))
_BY_BLOCK = _BY_TENSOR._replace(strategy="block")
_CHECKED = ("quant_method", "fmt", "activation_scheme", "weight_block_size", "scale_fmt", "kv_cache_scheme")
# The tensors show which layers are quantised. `dequantize` is a choice of whoever loaded the model last.
_HARMLESS = ("modules_to_not_convert", "modules_to_convert", "ignored_layers", "expert_dtype", "dequantize")


class Fp8(floats.Floats):
    marks = _SCALES

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.choice("fmt", ("e4m3",), "e4m3")
        settings.choice("activation_scheme", ("dynamic", "static"), "dynamic")
        settings.choice("scale_fmt", ("float", "ue8m0"), "float")
        if settings.get("kv_cache_scheme") != "static":  # That is AutoFP8's word for an FP8 cache.
            floats.check_cache(settings, "kv_cache_scheme")
        if "weight_block_size" in settings:
            floats.check_blocks(settings, "weight_block_size")
        settings.allow_only((*_CHECKED, *_HARMLESS))
        settings["quant_method"] = "fp8"

    def schemes_for(self, slot: Slot) -> Sequence[floats.Fp8]:
        """transformers takes a missing block size for 128, and AutoFP8 for none. The scales tell which."""
        return [_BY_BLOCK] if "weight_block_size" in self.settings else [_BY_TENSOR, _BY_BLOCK]

    def quantization_config(self, packed: Sequence[Slot], dense: Sequence[Slot]) -> dict[str, Any]:
        has_blocks = _BY_BLOCK in self._schemes.values()
        return {**self.settings, "weight_block_size": [FP8_BLOCK] * 2 if has_blocks else None}
