"""Tiny checkpoints that vLLM can open, each with a dense model that holds the same weights."""

import itertools

import torch

from tests.checkpoints import made
from tests.support import gptq


def llama(folder, model_type="llama", config=None, **options):
    """With zero points, and an order of its own for each projection."""
    model = made.dense_model(model_type, **config or {})
    model.config.architectures = [type(model).__name__]
    return made.grouped_model(folder, model=model, **{"act_order": True, "share_order": False} | options)


def mixture(folder, share_order=False, model_type="qwen3_moe", config=None, act_order=True):
    """Four experts, with zero points."""
    config = config or {"num_experts": 4, "head_dim": 32}
    config |= {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model, tensors = llama(folder, model_type, config, share_order=share_order, act_order=act_order), {}
    for (index, block), expert in itertools.product(enumerate(model.model.layers), range(4)):
        experts, name = block.mlp.experts, f"model.layers.{index}.mlp.experts"
        weights, orders = (*experts.gate_up_proj[expert].chunk(2), experts.down_proj[expert]), {}
        tensors |= {f"{name}.gate_up_proj": None, f"{name}.down_proj": None}
        for role, weight in zip(("gate", "up", "down"), weights, strict=True):
            layer = gptq.checkpoint(*weight.shape, 32, act_order=act_order)
            if share_order:
                layer = layer._replace(g_idx=orders.setdefault(weight.shape, layer.g_idx))
            weight.copy_(layer.weights(torch.float16).T)
            tensors |= made.named(f"{name}.{expert}.{role}_proj", made.gptq_tensors(layer))
    buffers = {name: each for name, each in model.state_dict().items() if name.endswith("correction_bias")}
    made.edit_tensors(folder, tensors | buffers)
    return model
