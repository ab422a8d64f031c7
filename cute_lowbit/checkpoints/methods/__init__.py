"""One reader for each container of quantised weights, and the choice among them."""

from pathlib import Path
from typing import Any

from cute_lowbit.checkpoints.files import SIDE_FILES, read_json
from cute_lowbit.checkpoints.methods.auto_round import AutoRound
from cute_lowbit.checkpoints.methods.awq import Awq
from cute_lowbit.checkpoints.methods.base import Method
from cute_lowbit.checkpoints.methods.bitnet import BitNet
from cute_lowbit.checkpoints.methods.compressed_tensors import CompressedTensors
from cute_lowbit.checkpoints.methods.gptq import Gptq
from cute_lowbit.checkpoints.methods.qtip import Qtip
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.formats.gptq.config import canonical

_METHODS: dict[str, type[Method]] = {
    "bitnet": BitNet,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "compressed-tensors": CompressedTensors,
}
_OLD_NAMES = {"intel/auto-round": "auto-round", "auto_round": "auto-round", "sparseml": "compressed-tensors"}
_FLOAT_METHODS = {"fp8": "FP8", "fbgemm_fp8": "FP8", "mxfp4": "MXFP4", "modelopt": "NVFP4 and FP8"}
CONFIG_KEYS = ("quantization_config", "compression_config")


def method_of(folder: Path, config: dict[str, Any]) -> Method:
    """config.json has the last word, and side files fill in what it leaves out."""
    path = folder / "config.json"
    if config.get("quip_params"):
        return Qtip(Settings(config["quip_params"], path, "quip_params"))
    places = [config, config["text_config"]] if isinstance(config.get("text_config"), dict) else [config]
    inside = [Settings(place[key], path) for place in places for key in CONFIG_KEYS if place.get(key)]
    beside = [Settings(read_json(folder / n), folder / n) for n in SIDE_FILES if (folder / n).exists()]
    if not inside and (folder / "hf_quant_config.json").exists():
        inside = [Settings({"quant_method": "modelopt"}, folder / "hf_quant_config.json")]
    if not inside and not any(beside):
        raise ValueError(
            f"{path} has neither quantization_config nor quip_params, and there is no {SIDE_FILES[0]}; "
            "a model that is not quantised loads with transformers itself"
        )
    settings, *others = [*inside[:1], *filter(None, beside)]
    name = next(filter(None, map(_method_name, (settings, *others))), "gptq")
    if name in _FLOAT_METHODS:
        raise ValueError(
            f"{settings.path}: quant_method is {name!r}, and {_FLOAT_METHODS[name]} weights are not supported"
        )
    if name not in _METHODS:
        raise ValueError(
            f"{settings.path}: quant_method is {name!r}; wanted {', '.join(_METHODS)}, or QTIP's quip_params"
        )
    # A file of another method is left over from the model that this one was converted from.
    for other in (other for other in others if _method_name(other) in (None, name)):
        merged = canonical(other) | canonical(settings)
        if merged.get("dynamic") == other.get("dynamic", {}):
            merged["dynamic"] = other["dynamic"]  # transformers sorts the keys of config.json.
        settings = Settings(merged, settings.path)
    return _METHODS[name](settings)


def _method_name(settings: Settings) -> str | None:
    unnamed = "compressed-tensors" if "config_groups" in settings else "awq" * ("zero_point" in settings)
    name = str(settings.get("quant_method") or settings.get("method") or unnamed).lower()
    return _OLD_NAMES.get(name, name) or None
