"""Projections that an architecture joins, as Phi-3 and GLM-4 do, and that a checkpoint holds apart."""

from collections.abc import Mapping
from typing import Any

import torch

from cute_lowbit.checkpoints.tensors import Tensors
from cute_lowbit.layers import sharding

Widths = dict[str, int]
"""The outputs of each part, by its name."""


class SideBySide(torch.nn.Module):
    """Stands for the joined layer. The parts are its siblings, and so have their stored names."""

    def __init__(self, parent: torch.nn.Module, leaves: tuple[str, ...]) -> None:
        super().__init__()
        self.leaves = leaves
        vars(self)["parent"] = parent  # As a submodule, it would contain itself.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([getattr(self.parent, leaf)(x) for leaf in self.leaves], dim=-1)


def find(skeleton: Any, tensors: Tensors) -> dict[str, Widths]:
    """By the joined layers' names."""
    stored = {leaf for name in tensors.names() for leaf in name.split(".")[-2:-1]}
    config, found = skeleton.config.get_text_config(), {}
    for name, module in skeleton.named_modules():
        leaf = name.rpartition(".")[2]
        if not isinstance(module, torch.nn.Linear) or leaf in stored:
            continue
        if leaf == "gate_up_proj" and "gate_proj" in stored:
            found[name] = dict.fromkeys(("gate_proj", "up_proj"), module.out_features // 2)
        elif leaf == "qkv_proj" and "q_proj" in stored:
            queries = config.num_attention_heads
            keys = getattr(config, "num_key_value_heads", queries)
            head = module.out_features // (queries + 2 * keys)
            found[name] = {"q_proj": queries * head, "k_proj": keys * head, "v_proj": keys * head}
    return found


def split(model: Any, layers: Mapping[str, Widths]) -> None:
    """In a model that has yet to be loaded."""
    for name, widths in layers.items():
        joined, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
        like = {"device": "meta", "dtype": joined.weight.dtype}
        for leaf, width in widths.items():
            parent.add_module(
                leaf, torch.nn.Linear(joined.in_features, width, joined.bias is not None, **like)
            )
        model.set_submodule(name, SideBySide(parent, tuple(widths)))


def join(model: Any, name: str) -> None:
    """Once the parts are dense, the architecture gets its own layer back."""
    apart = model.get_submodule(name)
    joined = sharding.join([apart.parent._modules.pop(leaf) for leaf in apart.leaves])
    joined._is_hf_initialized = True
    model.set_submodule(name, joined)
