"""The methods of a transformers model that differ once it holds packed layers.

A model keeps its own class, which programs test for, and a method set on the model would make a cycle that
delays freeing its memory. So the base class asks, and any other model gets what it always got.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

from cute_lowbit.checkpoints import expansion, saving
from cute_lowbit.generation import engine

_HUB_OPTIONS = ("token", "commit_message", "create_pr", "private")


def save_pretrained(
    model: Any,
    original: Callable[..., None],
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Any = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    **options: Any,
) -> None:
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers then saves the adapter alone.
        given = {"push_to_hub": push_to_hub, "max_shard_size": max_shard_size, "variant": variant}
        return original(model, save_directory, is_main_process, state_dict, **given, **options)
    if state_dict is not None or variant is not None:
        raise TypeError("a model with packed layers is saved whole, with no state_dict and no variant")
    tensors = model.hf_quantizer.job.stored_tensors(model)
    if not is_main_process or (dist.is_available() and dist.is_initialized() and dist.get_rank()):
        return
    folder = Path(save_directory).expanduser()
    saving.save(model, tensors, folder, max_shard_size)
    if push_to_hub:
        hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
        model.push_to_hub(options.get("repo_id", folder.name), max_shard_size=max_shard_size, **hub_options)


def num_parameters(
    model: Any, original: Callable[..., int], only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    packed = 0 if only_trainable else sum(map(expansion.packed_parameters, model.modules()))
    return original(model, only_trainable, exclude_embeddings) + packed


def _moving(model: Any, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The old weights are freed at once, with the caches and graphs that read them."""
    try:
        return original(model, *arguments, **options)
    finally:
        engine.forget_if_changed(model)


def install(quantizer: type) -> None:
    base = transformers.PreTrainedModel
    for owner, name, ours in (
        (base, "save_pretrained", save_pretrained),
        (base, "num_parameters", num_parameters),
        (base, "_apply", _moving),
        (base, "dequantize", _moving),
        # `generate` comes here for greedy and sampled decoding, with its processors and criteria prepared.
        (transformers.GenerationMixin, "_sample", engine.sample),
    ):
        _override(owner, name, ours, quantizer)


def _override(owner: type, name: str, ours: Callable[..., Any], quantizer: type) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(model: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(getattr(model, "hf_quantizer", None), quantizer):
            return ours(model, original, *arguments, **options)
        return original(model, *arguments, **options)

    setattr(owner, name, method)
