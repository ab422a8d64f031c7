"""`model.dequantize()`: the architecture's own dense layers in place of the packed ones."""

from collections.abc import Collection
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from cute_lowbit.checkpoints import mixtures, unfused
from cute_lowbit.checkpoints.wrappers import Rotated, ScaledActivation, scaled_layer
from cute_lowbit.formats.registry import BitLinear, FP4Linear
from cute_lowbit.layers import cpu
from cute_lowbit.layers.experts import Experts
from cute_lowbit.layers.linear import PackedLinear


@torch.no_grad()
def expand(model: Any, transposed: Collection[str], dtype: torch.dtype) -> None:
    """In place, a layer at a time. Rotations and AWQ's scales go into the weights, and adapters stay."""
    has_adapters = hasattr(model, "peft_config")
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear) and any(module.children()):
            raise ValueError(f"{name} has its own norm (use_rms_norm), which no dense layer can hold")
        if isinstance(module, Rotated | ScaledActivation | unfused.SideBySide) and has_adapters:
            raise ValueError(
                f"{name} goes into the weights of a layer, so unload the adapters before dequantize"
            )
    if dtype != model.dtype:
        model.to(dtype)
    for name in _names_of(model, PackedLinear):
        owner = name.removesuffix(".base_layer")  # PEFT's name for the layer under an adapter.
        if owner != name and owner in transposed:
            model.get_submodule(owner).fan_in_fan_out = True
        dense = _dense(model.get_submodule(name), owner in transposed, dtype)
        model.set_submodule(name, dense.requires_grad_(not has_adapters))
    for name in _names_of(model, Experts):
        model.set_submodule(name, _dense_experts(model, name, dtype).requires_grad_(not has_adapters))
    for name in _names_of(model, unfused.SideBySide):
        unfused.join(model, name)
    for name in _names_of(model, Rotated):
        rotation, layer = model.get_submodule(name).children()
        rotation.backend = "torch"  # It takes fp32.
        matrix = rotation(torch.eye(layer.in_features, device=layer.weight.device))
        layer.weight.copy_(layer.weight.float() @ matrix.T)
        model.set_submodule(name, layer)
    for name in _names_of(model, ScaledActivation):
        scaled = model.get_submodule(name)
        scaled_layer(model, name).weight.div_(scaled.scales)
        model.set_submodule(name, scaled.act)


@torch.no_grad()
def expand_if_small(model: Any, most_bytes: int) -> bool:
    """Expand the layers that are slow on this CPU, if that takes at most so many bytes. Says if it did."""
    slow = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, PackedLinear | Experts) and _gains_by_expanding(layer)
    }
    if not 0 < sum(map(packed_parameters, slow.values())) * model.dtype.itemsize <= most_bytes:
        return False
    for name, layer in slow.items():
        if isinstance(layer, Experts):
            model.set_submodule(name, _dense_experts(model, name, model.dtype))
        else:
            model.set_submodule(name, _dense(layer, False, model.dtype))
    return True


def packed_parameters(module: Any) -> int:
    """The weights and biases that it stands for, if it is packed."""
    if isinstance(module, Experts):
        return module.num_experts * sum(map(packed_parameters, module._expert(0)))
    is_packed = isinstance(module, PackedLinear)
    return module.out_features * (module.in_features + (module.bias is not None)) if is_packed else 0


def _gains_by_expanding(layer: Any) -> bool:
    """A dense layer could not round its input as these do."""
    layer = layer._expert(0)[0] if isinstance(layer, Experts) else layer
    rounds_input = isinstance(layer, BitLinear) or (
        isinstance(layer, FP4Linear) and layer._format.activations == "fp4"
    )
    return not rounds_input and not (layer._FORMAT.HAS_C_DECODER and cpu.is_available())


def _dense_experts(model: Any, name: str, dtype: torch.dtype) -> torch.nn.Module:
    empty = model.hf_quantizer.job.empty_experts[name]
    return mixtures.dense_module(model.get_submodule(name), empty, dtype)


def _names_of(model: Any, kind: type) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, kind)]


def _dense(layer: PackedLinear, is_transposed: bool, dtype: torch.dtype) -> torch.nn.Module:
    n, k, weight, bias = layer.out_features, layer.in_features, layer.dequantize().to(dtype), layer.bias
    with torch.device("meta"):
        dense = Conv1D(n, k) if is_transposed else torch.nn.Linear(k, n, bias is not None)
    dense.weight = torch.nn.Parameter((weight.T if is_transposed else weight).contiguous())
    if bias is not None:
        dense.bias = torch.nn.Parameter(bias.clone())
    dense._is_hf_initialized = True
    return dense.train(layer.training)
