"""Finding every kernel that a checkpoint needs, for `cute-lowbit build --model`, a layer at a time."""

import os
from collections.abc import Iterator
from typing import Any

import torch

from cute_lowbit.checkpoints.checkpoint import Checkpoint
from cute_lowbit.generation import steps
from cute_lowbit.generation.runners import SHARED_INPUTS, can_fuse
from cute_lowbit.layers.base import PackedLinear
from cute_lowbit.layers.parts import join

_MANY_SEQUENCES = 1024


def rehearse(source: str | os.PathLike[str], backend: str = "auto", dtype: Any = None) -> None:
    """Make the calls of `from_pretrained`'s model and of the decode loop, on CPU tensors."""
    checkpoint = Checkpoint(source, dtype)
    config = checkpoint.config
    with torch.no_grad():
        for layer in distinct_layers(checkpoint, backend):
            layer(torch.zeros(1, layer.in_features, dtype=config.dtype))
    if can_fuse(config, capacity=1):
        rehearse_steps(config, config.dtype, backend)


def distinct_layers(checkpoint: Checkpoint, backend: str = "auto") -> Iterator[PackedLinear]:
    """One of each kind, fused projections included. All are read, since a layout depends on the values."""
    seen = set()
    for layer in _plain_and_fused(checkpoint, backend):
        buffers = tuple((name, held.shape, held.dtype) for name, held in layer.named_buffers())
        choices = tuple(getattr(layer, name, None) for name in ("_layout", "rcp", "tp_rank"))
        kind = (type(layer), layer.in_features, layer.out_features, buffers, choices)
        if kind not in seen:
            seen.add(kind)
            yield layer


def _plain_and_fused(checkpoint: Checkpoint, backend: str) -> Iterator[PackedLinear]:
    siblings: dict[str, PackedLinear] = {}
    parent = None
    for name, layer in checkpoint.packed_layers(torch.device("cpu"), backend):
        yield layer
        owner, _, leaf = name.rpartition(".")
        siblings, parent = {**(siblings if owner == parent else {}), leaf: layer}, owner
        for names in SHARED_INPUTS:
            if (
                leaf in names
                and siblings.keys() >= set(names)
                and (fused := join([siblings[n] for n in names]))
            ):
                yield fused


def rehearse_steps(config: Any, dtype: torch.dtype, backend: str = "auto") -> None:
    """The work between the projections, for one sequence and for many."""

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype)

    hidden, inner = config.hidden_size, config.intermediate_size
    norm, inner_norm = (steps.Norm(zeros(width), 1.0) for width in (hidden, inner))
    steps.normalise(zeros(1, hidden), norm, backend)
    steps.add_and_normalise(zeros(1, hidden), zeros(1, hidden), norm, backend)
    steps.gate(
        zeros(1, 2 * inner), config.hidden_act, inner_norm if config.model_type == "bitnet" else None, backend
    )
    width = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    rotation, position = steps.Rotation(zeros(1, width), zeros(1, width)), torch.zeros(1, dtype=torch.int64)
    for batch in (1, _MANY_SEQUENCES):
        steps.attend(zeros(batch, 1, 3, width), zeros(batch, 2, 1, width), rotation, 1.0, position, backend)
