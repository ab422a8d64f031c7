"""Every plan that a checkpoint can need, under `from_pretrained` or in the decode loop."""

from collections.abc import Iterator
from typing import Any

import torch

from cute_lowbit.checkpoints.checkpoint import Checkpoint
from cute_lowbit.checkpoints.wrappers import Rotation
from cute_lowbit.generation.runners import SHARED_INPUTS, FusedRunner, Runner, can_fuse
from cute_lowbit.layers.format import PackedWeights
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.layers.sharding import join
from cute_lowbit.layers.warm_up import kind_of, warm_up
from cute_lowbit.ops.attention import attend
from cute_lowbit.ops.norm_act import norm_act
from cute_lowbit.runtime.devices import device_for
from cute_lowbit.runtime.plan import Choice, Plan, buffer, every_plan
from cute_lowbit.runtime.targets import TARGETS


def model_plans(checkpoint: Checkpoint, choices: list[Choice]) -> Iterator[Plan]:
    config, layers = checkpoint.config, distinct_weights(checkpoint)
    for choice in choices:
        for weights in layers:
            yield from weights.plans(choice, config.dtype)
        for width in {width for _, width in checkpoint.rotated}:
            yield from Rotation(width, "auto").plans(choice, config.dtype)
        if can_fuse(config, capacity=1):
            yield from _loop_plans(choice, config)


def warm_up_runner(runner: Runner, config: Any) -> None:
    """What the decode loop needs beyond the kernels of the model that it took over."""
    if isinstance(runner, FusedRunner):
        device = device_for(runner.last_norm.weight, runner.backend)
        if device and device.target in TARGETS:
            between = [(device, plan) for plan in _loop_plans(Choice(device), config)]
            warm_up(torch.nn.ModuleList(runner.projections()), config.dtype, between)


def distinct_weights(checkpoint: Checkpoint, place: str = "cpu") -> list[PackedWeights]:
    """One of each kind, fused projections included. All are read, since a layout depends on the values."""
    kinds = {}
    for layer in _plain_and_fused(checkpoint, torch.device(place)):
        kinds[kind_of(layer._packed)] = layer._packed
    return list(kinds.values())


def _plain_and_fused(checkpoint: Checkpoint, place: torch.device) -> Iterator[PackedLinear]:
    siblings: dict[str, PackedLinear] = {}
    parent = None
    for name, layer in checkpoint.packed_layers(place, "auto"):
        if not isinstance(layer, PackedLinear):
            continue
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


def _loop_plans(choice: Choice, config: Any) -> list[Plan]:
    return every_plan(lambda choice, m: _between_projections(choice, config, m), choice)


def _between_projections(choice: Choice, config: Any, batch: int) -> Plan:
    def like(*shape: int) -> torch.Tensor:
        return buffer(*shape, dtype=config.dtype)

    hidden, inner = like(config.hidden_size), like(config.intermediate_size)
    inner_norm = inner if config.model_type == "bitnet" else None
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    group = config.num_attention_heads // config.num_key_value_heads
    qkv, cache, table = like(batch, 1, group + 2, width), like(batch, 2, 1, width), like(1, width)
    return (
        norm_act.plan(choice, "copy", hidden, None, hidden, 1.0)
        + norm_act.plan(choice, "add", hidden, hidden, hidden, 1.0)
        + norm_act.plan(choice, config.hidden_act, like(2 * len(inner)), None, inner_norm, 1.0)
        + attend.plan(choice, qkv, cache, table, table, 1.0, buffer(1, dtype=torch.int64))
    )
