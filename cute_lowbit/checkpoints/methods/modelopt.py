"""NVIDIA's ModelOpt. Its settings are in hf_quant_config.json, in config.json, or in both."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cute_lowbit.checkpoints.files import MODELOPT_FILE, read_json
from cute_lowbit.checkpoints.methods import floats
from cute_lowbit.checkpoints.methods.base import Slot
from cute_lowbit.checkpoints.methods.floats import Fp4, Fp8
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.formats.fp4.numbers import MXFP4_BLOCK, NVFP4_BLOCK
from cute_lowbit.formats.fp8.layout import BLOCK as FP8_BLOCK

_NAMES = floats.Fp4Names("weight", "weight_scale_2", "input_scale", divide=False)
_ALGORITHMS: dict[str, Fp4 | Fp8] = {
    "NVFP4": Fp4(_NAMES, NVFP4_BLOCK, True),
    "W4A16_NVFP4": Fp4(_NAMES, NVFP4_BLOCK, False),
    "MXFP4": Fp4(_NAMES, MXFP4_BLOCK, True),
    "W4A16_MXFP4": Fp4(_NAMES, MXFP4_BLOCK, False),
    "FP8": Fp8("tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8("channel"),
    "FP8_PB_WO": Fp8("block"),
}
_MIXED = "MIXED_PRECISION"
_OF_A_LAYER = ("quant_algo", "group_size")
_OF_THE_CACHE = ("kv_cache_quant_algo", "kv_cache_scheme")
_OF_THE_MODEL = ("quant_method", "quantized_layers", *_OF_THE_CACHE)
# The groups restate `quant_algo` in compressed-tensors' words, and the tensors show what was left out.
_HARMLESS = ("producer", "quant_library", "config_groups", "ignore", "exclude_modules")


def settings_of(folder: Path, inside: Settings | None) -> Settings:
    """Those of both files as one. `inside` are config.json's."""
    path = folder / MODELOPT_FILE
    sources = [Settings(read_json(path), path)] if path.exists() else []
    sources += [inside] if inside else []
    merged = Settings({}, sources[-1].path)
    for source in sources:
        flat = source | source.inner(source.pop("quantization", {}), "quantization")
        flat.pop("quantization", None)
        for key in merged.keys() & flat.keys() & {*_OF_A_LAYER, "quantized_layers"}:
            if str(merged[key]).lower() != str(flat[key]).lower() and merged[key] != flat[key]:
                raise merged.refusal(key, f"one value, and {MODELOPT_FILE} and config.json disagree")
        merged |= flat
    return merged


class ModelOpt(floats.Floats):
    marks = ("weight_scale", "weight_scale_2")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._by_layer: dict[str, Fp4 | Fp8] = {}
        if str(settings.get("quant_algo")).upper() == _MIXED:
            layers = settings.get("quantized_layers")
            if not layers or not isinstance(layers, dict):
                raise settings.refusal("quantized_layers", f"settings by layer, for {_MIXED}")
            for name, given in layers.items():
                self._by_layer[name] = _scheme(rule := settings.inner(given, f"quantized_layers[{name!r}]"))
                rule.allow_only(_OF_A_LAYER)
        self._all = list(dict.fromkeys(self._by_layer.values())) or [_scheme(settings)]
        self._has_cache = any([floats.check_cache(settings, key) for key in _OF_THE_CACHE])
        settings.allow_only((*_OF_A_LAYER, *_OF_THE_MODEL, *_HARMLESS))
        settings["quant_method"] = "modelopt"

    def schemes_for(self, slot: Slot) -> Sequence[Fp4 | Fp8]:
        """The list holds the names of the maker's transformers, which may be neither of ours."""
        named = self._by_layer.get(slot.stored_name) or self._by_layer.get(slot.name)
        return [named] if named else self._all

    def side_files(self) -> dict[str, Any]:
        settings = self.settings
        quantization = {key: settings[key] for key in (*_OF_A_LAYER, "quantized_layers") if key in settings}
        quantization["kv_cache_quant_algo"] = "FP8" if self._has_cache else None
        quantization["exclude_modules"] = settings.get("exclude_modules", settings.get("ignore", []))
        producer = settings.get("producer", {"name": "modelopt"})
        return {MODELOPT_FILE: {"producer": producer, "quantization": quantization}}


def _scheme(settings: Settings) -> Fp4 | Fp8:
    scheme = _ALGORITHMS.get(str(settings.get("quant_algo")).upper())
    if scheme is None:
        raise settings.refusal("quant_algo", f"{', '.join(_ALGORITHMS)}, or {_MIXED} of those")
    if isinstance(scheme, Fp4):
        settings.choice("group_size", (scheme.block,), scheme.block)
    elif scheme.strategy == "block":
        settings.choice("group_size", (FP8_BLOCK,), FP8_BLOCK)
    return scheme
