"""From a checkpoint to a transformers model."""

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers

from cute_lowbit.checkpoints import adapters, parallel, placement, plans
from cute_lowbit.checkpoints.checkpoint import Checkpoint
from cute_lowbit.checkpoints.job import Job
from cute_lowbit.checkpoints.methods import rounding
from cute_lowbit.checkpoints.quantizer import NAME, StoredConfig
from cute_lowbit.formats.fp4.format import MODES
from cute_lowbit.formats.registry import FP4Linear
from cute_lowbit.runtime.devices import check_backend

_REFUSED = {
    **dict.fromkeys(
        ("config", "quantization_config", "state_dict", "ignore_mismatched_sizes", "variant", "gguf_file"),
        "the checkpoint's files decide that",
    ),
    **dict.fromkeys(
        ("tp_plan", "tp_size", "distributed_config", "device_mesh"),
        "under torchrun the model is split without it; see tensor_parallel",
    ),
}


def load(source: str | os.PathLike[str], **options: Any) -> Any:
    # Kernels can't tell that an inference tensor is unchanged, and so would never fetch one ahead.
    with torch.inference_mode(False), _bars_on_a_terminal_only(), ExitStack() as compiling:
        return _load(source, compiling, **options)


@contextmanager
def _bars_on_a_terminal_only() -> Iterator[None]:
    def hook(factory: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        options = {"disable": None} | options
        return theirs(factory, arguments, options) if theirs else factory(*arguments, **options)

    theirs = transformers.logging.set_tqdm_hook(hook)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(theirs)


def _load(
    source: str | os.PathLike[str],
    compiling: ExitStack,
    /,
    *,
    backend: str,
    quantize: str | None = None,
    activations: str | None = None,
    device_map: Any = None,
    tensor_parallel: Any = None,
    output_loading_info: bool = False,
    generation_config: Any = None,
    adapter_name: str = "default",
    given_config: Any = None,
    _only_generates: bool = False,
    _token_counts: tuple[int, ...] = (),
    **options: Any,
) -> Any:
    check_backend(backend)
    _check_choice("quantize", quantize, rounding.CHOICES)
    _check_choice("activations", activations, MODES)
    _vet(options)
    device, group = placement.place(device_map, tensor_parallel)
    checkpoint = Checkpoint(
        source,
        quantize=quantize,
        activations=activations,
        takes_fp32=device.type == "cpu" or backend == "torch",
        maps=device.type == "cuda",
        config=given_config,
        **options,
    )
    adapter_config: Any = adapters.read_config(checkpoint.adapter) if checkpoint.adapter else None
    if checkpoint.adapter and group is not None:
        raise ValueError(
            f"{checkpoint.adapter} holds an adapter, which can't be split; pass tensor_parallel=False"
        )
    partition = None if group is None else parallel.Partition(checkpoint, group)

    # These come first, so that the scratch of repacking is gone before the dense tensors need their room.
    layers, has_fp4 = {}, False
    choice = plans.choice_for(device, backend)
    choice = choice and choice._replace(token_counts=_token_counts)
    digest = plans.Digest(checkpoint) if choice and not partition else None
    for name, layer in checkpoint.packed_layers(device, backend):
        layers[name] = partition.split(name, layer) if partition else layer
        has_fp4 |= getattr(layer, "_kind", type(layer)) is FP4Linear  # Experts have a kind of layer.
        if digest and choice:
            digest.add(name, layer)
            if digest.blocks:  # The others are nearly always like the first.
                compiling.enter_context(plans.compiling(digest, choice, _only_generates))
                digest = None
    if activations == "fp4" and not has_fp4:
        raise ValueError(f"activations is 'fp4', and {source} has no FP4 layer; leave it out")
    dense, config = checkpoint.dense_tensors(), checkpoint.config
    job = Job(checkpoint, layers, device, backend, partition)
    config.quantization_config = StoredConfig({"quant_method": NAME}, job)
    model, report = type(checkpoint.skeleton).from_pretrained(
        None,
        config=config,
        state_dict=dense,
        dtype=config.dtype,
        generation_config=transformers.GenerationConfig(),
        output_loading_info=True,
        **{"use_kernels": False} | checkpoint.options,  # Its own default fetches kernels from the hub.
    )
    for name in sorted(report["missing_keys"]):
        raise checkpoint.tensors.error(name, "is missing")
    model.generation_config = copy.deepcopy(generation_config) or checkpoint.generation_config()
    is_only_adapter = checkpoint.adapter not in (None, checkpoint.folder)
    name = adapter_config.base_model_name_or_path if is_only_adapter else os.fspath(source)
    model.name_or_path = model.config.name_or_path = name
    if checkpoint.adapter:
        adapters.apply(model, checkpoint.adapter, adapter_config, adapter_name)
    compiling.close()
    if choice:
        plans.warm_up_model(model, choice, _only_generates)
    return (model, report) if output_loading_info else model


def _vet(options: dict[str, Any]) -> None:
    """Refuse or take out those of transformers' keywords that must not reach it."""
    for name, reason in _REFUSED.items():
        if (value := options.pop(name, None)) is not None and value is not False:
            raise TypeError(f"from_pretrained takes no {name}: {reason}")
    if not options.pop("weights_only", True):
        raise ValueError("weights_only is False; pickles are read only with weights_only=True")
    options.pop("trust_remote_code", None)  # No code in a repository is ever run.
    old_name = options.pop("torch_dtype", None)
    options["dtype"] = options.get("dtype") or old_name


def _check_choice(name: str, value: Any, allowed: tuple[str, ...]) -> None:
    if value is not None and value not in allowed:
        raise ValueError(f"{name} is {value!r}; wanted {', '.join(map(repr, allowed))} or None")
