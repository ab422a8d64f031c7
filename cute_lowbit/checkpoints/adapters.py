"""A PEFT adapter beside a checkpoint or in a folder of its own. transformers and PEFT apply it."""

import dataclasses
import importlib.util
import math
from pathlib import Path
from typing import Any

from cute_lowbit.checkpoints import files
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.checkpoints.tensors import Tensors

# The first would import a module that the file names. The others work only inside a `PeftModel`.
_REFUSED = ("megatron_config", "alora_invocation_tokens", "layer_replication", "num_virtual_tokens")
_NUMBERS: dict[str, Any] = {"r": int, "lora_alpha": int | float, "lora_dropout": int | float}


def resolve(folder: Path, weights: bool = True, **hub_options: Any) -> tuple[Path, Path | None]:
    """The folders of the model and of the adapter, if that one holds any."""
    path = folder / files.ADAPTER_FILE
    if not path.exists():
        return folder, None
    if (files.whole_model(folder) / "config.json").exists():
        return folder, folder
    settings = Settings(files.read_json(path), path)
    base = settings.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise settings.refusal("base_model_name_or_path", "the folder or hub id of the model that it adapts")
    hub_options |= {"revision": settings.get("revision"), "subfolder": ""}  # The caller's are the adapter's.
    try:
        return files.locate(base, weights=weights, **hub_options), folder
    except OSError as error:
        raise FileNotFoundError(f"{path} names a base model, but {error}") from error


def read_config(folder: Path) -> Any:
    path = folder / files.ADAPTER_FILE
    if importlib.util.find_spec("peft") is None:
        raise ImportError(f"{path} describes an adapter, which needs PEFT; run `pip install peft`")
    import peft

    settings = Settings(files.read_json(path), path)
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(str(settings.get("peft_type")).upper())
    if kind is None:
        raise settings.refusal("peft_type", f"one that PEFT {peft.__version__} has")
    fields = {field.name.lower(): field.name for field in dataclasses.fields(kind) if field.init}
    settings.allow_only(fields.keys() - _REFUSED)  # PEFT would drop an unknown one with a warning.
    for key, types in _NUMBERS.items():  # PEFT takes any value, and fails later or gives NaN.
        if key in settings and not (isinstance(settings[key], types) and math.isfinite(settings[key])):
            raise settings.refusal(key, "a whole number" if types is int else "a finite number")
    try:
        return kind(**{name: settings[key] for key, name in fields.items() if key in settings})
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} describes no adapter that can be built: {error}") from error


def apply(model: Any, folder: Path, config: Any, name: str) -> None:
    """Every tensor of the adapter has to be there, and to be used."""
    if not any(folder.glob(f"{files.ADAPTER_WEIGHTS}.*")):
        raise FileNotFoundError(
            f"{folder} holds {files.ADAPTER_FILE}, but no {files.ADAPTER_WEIGHTS}.safetensors"
        )
    tensors = Tensors(folder, files.ADAPTER_WEIGHTS)
    # PEFT saves DoRA's magnitudes without the suffix that transformers looks for.
    state = {s + ".weight" * s.endswith(".lora_magnitude_vector"): tensors.read(s) for s in tensors.names()}
    try:
        report = model.load_adapter(adapter_name=name, peft_config=config, adapter_state_dict=state)
    except Exception as error:  # PEFT fails in any way at all on values that it does not expect.
        raise ValueError(f"the adapter in {folder} does not fit: {type(error).__name__}: {error}") from error
    for missing in sorted(report.missing_keys):
        raise tensors.error(missing, f"is missing; {files.ADAPTER_FILE} describes such a tensor")
    for stray in sorted(report.unexpected_keys):
        raise tensors.error(stray, "is no tensor of the adapter, and ignoring it could change the numbers")
