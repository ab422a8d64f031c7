"""From config.json to an empty model. The file chooses no code, and can't ask for more than the limits."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from cute_lowbit.checkpoints.files import read_json
from cute_lowbit.checkpoints.methods import CONFIG_KEYS
from cute_lowbit.checkpoints.tensors import Tensors

# The first pattern that matches a key gives its limit.
_LIMITS = (
    (re.compile(r"(^|_)(num|n)_(\w+_)?(layers?|blocks)$|^(depth|\w+coder_layers|attention_types)$"), 4096),
    (re.compile(r"(^|_)(num|n)_(\w+_)?experts$"), 2**16),
    (re.compile(r"^num_labels$"), 2**20),
    (re.compile(r"^(\w*(hidden|intermediate|vocab)_size|\w*_dim|\w*_heads?|n_embd|d_model)$"), 2**24),
)
_MOST_COMPUTED_BYTES = 2**31
"""Of the buffers that a model fills by itself, such as masks and tables of positions. No file bounds them."""

_CHOOSES_CODE = re.compile(r"(attn|experts)_implementation|^_")
_BUILT_IN_ATTENTION = ("eager", "sdpa")
# These name code, or would let one key stand for another.
_NEVER_READ = (
    *("auto_map", "custom_pipelines", "fusion_config", "kernel_config", "distributed_config"),
    *("attribute_map", "sub_configs", "transformers_weights", *CONFIG_KEYS),
)


def configure(
    path: Path, settings: dict[str, Any], options: dict[str, Any], given: Any = None
) -> tuple[Any, dict[str, Any]]:
    """The transformers config with the caller's overrides, and the options that were not overrides.

    A `given` config already has its overrides.
    """
    if given is not None:
        _check_values(path, given.to_dict())
        config = copy.deepcopy(given)
        for each in (config, config.get_text_config()):
            for key in CONFIG_KEYS:
                vars(each).pop(key, None)
        return config, options
    model_type = settings.get("model_type")
    known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    if not known or not _classes(transformers.CONFIG_MAPPING[model_type]):
        raise ValueError(
            f"{path}: model_type is {model_type!r}; wanted a causal language model "
            f"that transformers {transformers.__version__} implements"
        )
    _check_values(path, [settings, options])
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(
            _without_code(settings), return_unused_kwargs=True, **options
        )
    except Exception as error:  # Its validators raise classes of their own.
        raise _bad_config(path, error) from error


def _check_values(path: Path, value: Any, key: str = "") -> None:
    if key == "model_type" and not isinstance(value, str | None):
        raise ValueError(f"{path}: model_type is {value!r}; wanted a name")
    if isinstance(value, dict):
        for name, inner in value.items():
            if name not in CONFIG_KEYS:
                _check_values(path, inner, str(name))
    elif isinstance(value, list):
        for inner in value:
            _check_values(path, inner, key)
    elif isinstance(value, int | float):
        limit = next((limit for pattern, limit in _LIMITS if pattern.search(key)), value)
        if value > limit:
            raise ValueError(f"{path}: {key} is {value}; wanted at most {limit}")


def _without_code(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_code(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_code(inner)
        for key, inner in value.items()
        if key not in _NEVER_READ
        and (not _CHOOSES_CODE.search(key) or (key == "attn_implementation" and inner in _BUILT_IN_ATTENTION))
    }


def _classes(config_class: type) -> list[Any]:
    """With a vision tower first, where the config has one, so that saving loses nothing."""
    tables = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    return [table[config_class] for table in tables if config_class in table]


def skeleton(path: Path, config: Any, tensors: Tensors, model_class: Any = None) -> Any:
    """The dense model, on the meta device."""
    layers = getattr(config.get_text_config(), "num_hidden_layers", None)
    if isinstance(layers, int) and layers > len(tensors):
        raise ValueError(f"{path} has {layers} layers, and {tensors.path.name} only {len(tensors)} tensors")
    if model_class is None:
        classes, named = _classes(type(config)), config.architectures or []
        if not isinstance(named, list | tuple | str):
            raise ValueError(f"{path}: architectures is {named!r}; wanted a list of names")
        model_class = next((c for c in classes if c.__name__ in named), classes[0])
    try:
        if model_class.config_class is type(config.get_text_config()):
            config = config.get_text_config()
        with torch.device("meta"):
            model = model_class(copy.deepcopy(config))
    except Exception as error:  # Model code fails in any way at all on values that it does not expect.
        settings = config.get_text_config().to_dict() if isinstance(error, KeyError) else {}
        for key in (key for key, value in settings.items() if (value,) == error.args):
            raise ValueError(f"{path}: {key} is {error}; wanted one that transformers implements") from error
        raise _bad_config(path, error) from error
    stored = model.state_dict().keys()
    computed = {name: buffer.nbytes for name, buffer in model.named_buffers() if name not in stored}
    if sum(computed.values()) > _MOST_COMPUTED_BYTES:
        raise ValueError(
            f"{path} asks for {sum(computed.values())} bytes of buffers such as "
            f"{max(computed, key=computed.__getitem__)}; wanted at most {_MOST_COMPUTED_BYTES}"
        )
    return model


def generation_config(folder: Path, settings: dict[str, Any], config: Any) -> Any:
    """`settings` are config.json's. Those that contradict each other are left for `generate` to refuse."""
    path, generation = folder / "generation_config.json", transformers.GenerationConfig()
    if path.exists():
        given = read_json(path)
    else:  # Old checkpoints keep them in config.json.
        derived = transformers.GenerationConfig.from_model_config(config).to_diff_dict()
        given = {key: settings[key] for key in generation.to_dict().keys() & settings.keys()} | derived
    try:
        return generation.from_dict(given)
    except (ValueError, TypeError):
        vars(generation).update(given)
        return generation


def _bad_config(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} describes no model that can be built: {type(error).__name__}: {error}")
