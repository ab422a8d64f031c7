"""From a checkpoint to a transformers model."""

import copy
import os
from typing import Any

import torch
import transformers

from cute_lowbit.checkpoints import parallel
from cute_lowbit.checkpoints.checkpoint import Checkpoint
from cute_lowbit.checkpoints.quantizer import Job, JobConfig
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


def load(
    source: str | os.PathLike[str],
    *,
    backend: str,
    device_map: Any = None,
    tensor_parallel: Any = None,
    output_loading_info: bool = False,
    generation_config: Any = None,
    **options: Any,
) -> Any:
    check_backend(backend)
    for name in options.keys() & _REFUSED.keys():
        raise TypeError(f"from_pretrained takes no {name}: {_REFUSED[name]}")
    if not options.pop("weights_only", True):
        raise ValueError("weights_only is False; pickles are read only with weights_only=True")
    options.pop("trust_remote_code", None)  # No code in a repository is ever run.
    options.setdefault("dtype", options.pop("torch_dtype", None))
    device, group = parallel.place(_device(device_map), tensor_parallel)
    checkpoint = Checkpoint(source, **options)
    partition = None if group is None else parallel.Partition(checkpoint, group)

    # These come first, so that the scratch of repacking is gone before the dense tensors need their room.
    layers = {
        name: partition.split(name, layer) if partition else layer
        for name, layer in checkpoint.packed_layers(device, backend)
    }
    dense, config, method = checkpoint.dense_tensors(), checkpoint.config, checkpoint.method
    job = Job(
        method,
        method.quantization_config(checkpoint.slots, checkpoint.dense_slots),
        layers,
        {slot.name: (slot.stored_name, slot.dtypes) for slot in checkpoint.slots},
        checkpoint.stored_names,
        checkpoint.unused_tensors(),
        checkpoint.scaled_activations,
        checkpoint.rotated,
        device,
        backend,
        partition,
    )
    config.quantization_config = JobConfig(job)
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
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    return (model, report) if output_loading_info else model


def _device(device_map: Any) -> torch.device | None:
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if places == {None}:
        return None
    if places == {"auto"}:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        (place,) = places
        device = torch.device("cuda", place) if isinstance(place, int) else torch.device(place)
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"device_map is {device_map!r}; wanted one device or 'auto' (use torchrun for several)"
        ) from error
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device_map is {device_map!r}, and PyTorch sees no GPU")
    return device
