"""One reader for each container of quantised weights, and the choice among them."""

from pathlib import Path
from typing import Any

from cute_lowbit.checkpoints.files import MODELOPT_FILE, SIDE_FILES, read_json
from cute_lowbit.checkpoints.methods import modelopt, rounding
from cute_lowbit.checkpoints.methods.auto_round import AutoRound
from cute_lowbit.checkpoints.methods.awq import Awq
from cute_lowbit.checkpoints.methods.base import Method
from cute_lowbit.checkpoints.methods.bitnet import BitNet
from cute_lowbit.checkpoints.methods.compressed_tensors import CompressedTensors
from cute_lowbit.checkpoints.methods.exl3 import Exl3
from cute_lowbit.checkpoints.methods.fp8 import Fp8
from cute_lowbit.checkpoints.methods.gptq import Gptq
from cute_lowbit.checkpoints.methods.mxfp4 import Mxfp4
from cute_lowbit.checkpoints.methods.qtip import Qtip
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.formats.gptq.config import canonical

_METHODS: dict[str, type[Method]] = {
    "bitnet": BitNet,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "compressed-tensors": CompressedTensors,
    "modelopt": modelopt.ModelOpt,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "qtip": Qtip,
    "exl3": Exl3,
}
_OLD_NAMES = {"intel/auto-round": "auto-round", "auto_round": "auto-round", "sparseml": "compressed-tensors"}
NAMES = (*_METHODS, *_OLD_NAMES)
"""Every `quant_method` that is read."""
_TELLING_KEYS = {
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "zero_point": "awq",
    **dict.fromkeys(("load_in_4bit", "load_in_8bit"), "bitsandbytes"),
}
_GPTQ_FAMILY = ("gptq", "awq", "auto-round")
CONFIG_KEYS = ("quantization_config", "compression_config")


def method_of(folder: Path, config: dict[str, Any], quantize: str | None = None) -> Method:
    path = folder / "config.json"
    name, settings = describe(folder, config)
    if quantize is not None:
        if name is not None:
            raise ValueError(
                f"quantize is {quantize!r}, and {settings.path} says that the model is already quantised "
                f"({name}); leave quantize out, or name the dense model"
            )
        return rounding.method_for(quantize, path)
    if name is None:
        raise ValueError(
            f"{path} has neither quantization_config nor quip_params, and there is no {SIDE_FILES[0]}; "
            f"to quantise a dense model, set quantize (--quantize) to one of {', '.join(rounding.CHOICES)}"
        )
    if name not in _METHODS:
        known = ", ".join(each for each in _METHODS if each != "qtip")
        raise ValueError(f"{settings.path}: quant_method is {name!r}; wanted {known}, or QTIP's quip_params")
    return _METHODS[name](settings)


def describe(folder: Path, config: dict[str, Any]) -> tuple[str | None, Settings]:
    """The name of the method, if the model is quantised, and its settings.

    config.json has the last word, and side files fill in what it leaves out.
    """
    path = folder / "config.json"
    if config.get("quip_params"):
        return "qtip", Settings(config["quip_params"], path, "quip_params")
    places = [config, config["text_config"]] if isinstance(config.get("text_config"), dict) else [config]
    inside = next((Settings(p[key], path) for p in places for key in CONFIG_KEYS if p.get(key)), None)
    if _method_name(inside) == "modelopt" if inside else (folder / MODELOPT_FILE).exists():
        return "modelopt", modelopt.settings_of(folder, inside)
    beside = [Settings(read_json(folder / n), folder / n) for n in SIDE_FILES if (folder / n).exists()]
    if not inside and not any(beside):
        return None, Settings({}, path)
    settings, *others = filter(None, (inside, *beside))
    name = next(filter(None, map(_method_name, (settings, *others))), "gptq")
    # A file of another method is left over from the model that this one was converted from.
    for other in (other for other in others if _method_name(other) in (None, name)):
        merged = canonical(other) | canonical(settings) if name in _GPTQ_FAMILY else other | settings
        if merged.get("dynamic") == other.get("dynamic", {}):
            merged["dynamic"] = other["dynamic"]  # transformers sorts the keys of config.json.
        settings = Settings(merged, settings.path)
    return name, settings


def _method_name(settings: Settings) -> str | None:
    unnamed = next((name for key, name in _TELLING_KEYS.items() if key in settings), "")
    name = str(settings.get("quant_method") or settings.get("method") or unnamed).lower()
    return _OLD_NAMES.get(name, name) or None
