"""`register()`: transformers' own loaders hand the checkpoints that we read to ours.

Its table of quantisers is not enough. It looks only at `quantization_config`, and would fill the layers of
QTIP's checkpoints, and of those with their settings in a side file, with random numbers.
"""

import functools
import os
from typing import Any

import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from cute_lowbit.checkpoints import adapters, files, methods
from cute_lowbit.checkpoints.loading import load
from cute_lowbit.checkpoints.quantizer import StoredConfig

_SETTINGS_FILES = ("config.json", *files.SIDE_FILES, files.MODELOPT_FILE, files.ADAPTER_FILE)
_BOOKKEEPING = ("_from_auto", "_from_pipeline", "_commit_hash", "name_or_path")


@functools.cache
def register() -> None:
    # Programs such as lm-eval parse the settings first, and transformers' classes want the makers' packages.
    AUTO_QUANTIZATION_CONFIG_MAPPING.update(dict.fromkeys(methods.NAMES, StoredConfig))
    original = transformers.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(
        cls: type, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any
    ) -> Any:
        source = pretrained_model_name_or_path
        if not _is_ours(source, options):
            return original(cls, source, *arguments, **options)
        if arguments:
            raise TypeError(f"{source} is a low-bit checkpoint, whose model takes no positional arguments")
        return _load(cls, source, **options)

    transformers.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _is_ours(source: Any, options: dict[str, Any]) -> bool:
    if not isinstance(source, str | os.PathLike) or options.get("gguf_file"):
        return False
    if options.get("quantize"):
        return True
    hub_options = {key: options[key] for key in files.HUB_OPTIONS if options.get(key) is not None}
    try:
        folder = files.locate(source, weights=False, small=_SETTINGS_FILES, **hub_options)
        folder = files.whole_model(adapters.resolve(folder, weights=False, **hub_options)[0])
        config = files.read_json(folder / "config.json")
    except (OSError, ValueError):  # transformers has its own words for that.
        return False
    return methods.describe(folder, config)[0] in methods.NAMES


def _load(
    cls: type,
    source: Any,
    config: Any = None,
    quantization_config: Any = None,
    adapter_kwargs: dict[str, Any] | None = None,
    backend: str = "auto",
    tensor_parallel: Any = False,  # Under torchrun, transformers' users expect a whole model in each process.
    **options: Any,
) -> Any:
    if not isinstance(quantization_config, StoredConfig):  # That one only repeats the checkpoint's.
        options["quantization_config"] = quantization_config
    if config is not None and not isinstance(config, transformers.PreTrainedConfig):
        raise TypeError(f"config is a {type(config).__name__}; wanted a transformers config, or none")
    # The auto classes have already gone from an adapter to its base model. We go that way again.
    if (adapter := (adapter_kwargs or {}).get("_adapter_model_path") or source) != source:
        source, options["revision"] = adapter, (adapter_kwargs or {}).get("revision")
    for name in _BOOKKEEPING:
        options.pop(name, None)
    return load(
        source,
        backend=backend,
        tensor_parallel=tensor_parallel,
        model_class=cls,
        given_config=config,
        **options,
    )
