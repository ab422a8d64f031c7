"""Which stored layers each of vLLM's is made of, and which of vLLM's settings we can honour."""

from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from cute_lowbit.checkpoints import files
from cute_lowbit.checkpoints.methods.mxfp4 import Mxfp4
from cute_lowbit.checkpoints.mixtures import PROJECTIONS
from cute_lowbit.integrations.vllm.experts import Mixture, ServedExperts, ServedStacks
from cute_lowbit.integrations.vllm.fold import ARCHITECTURES, Fold
from cute_lowbit.integrations.vllm.linear import ServedLinear
from cute_lowbit.integrations.vllm.methods import ExpertsMethod, PackedMethod, UnnamedMethod, unnamed
from cute_lowbit.integrations.vllm.served import Roster
from cute_lowbit.integrations.vllm.source import RandomSource, open_source
from cute_lowbit.ops.steps import Gate

_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_tanh", "relu2": "relu2"}
_OF_GPT_OSS = {"swigluoai": "swiglu_oai"}
_GATES = {(SiluAndMul, None): Gate("silu"), (GeluAndMul, "tanh"): Gate("gelu_tanh")}


class Chooser:
    """One model's checkpoint, and the method for each of its layers. None leaves a layer to vLLM."""

    def __init__(self, config: Any) -> None:
        engine = get_current_vllm_config()
        _check_settings(engine)
        load, dtype = engine.load_config, engine.model_config.dtype
        self.config, self.lora, self.is_dummy = config, engine.lora_config, load.load_format == "dummy"
        self.device = torch.empty(0, device=load.device or engine.device_config.device).device
        options = {"revision": config.revision, "cache_dir": load.download_dir}
        folder = files.locate(config.model, weights=not self.is_dummy, **options)
        self.source = open_source(folder, config.hf_config, dtype, self.is_dummy)
        self.roster = Roster(dtype, self.is_dummy)
        # An adapter's matrices, like vLLM's biases, are in the checkpoint's order.
        self._may_fold = self.lora is None and set(config.hf_config.architectures or [""]) <= ARCHITECTURES
        self._folds: dict[str, Fold] = {}

    def method_for(self, layer: Any, prefix: str) -> Any:
        while self.config.mappers:  # A model's parts add theirs as they are built.
            self.source.rename(self.config.mappers.pop(0).apply_list)
        if isinstance(layer, LinearBase):
            return self._linear(layer, prefix)
        if isinstance(layer, RoutedExperts):
            served = self._experts(layer, prefix)
            return served and ExpertsMethod(self.roster, layer.moe_config, served)
        if isinstance(layer, VocabParallelEmbedding):
            return self._vocabulary(layer, prefix)
        if isinstance(layer, Attention | MLAAttention) and self.source.has_cache_scales:
            return BaseKVCacheMethod(self.config)
        return None

    def _linear(self, layer: Any, prefix: str) -> Any:
        source, (parent, dot, leaf) = self.source, prefix.rpartition(".")
        leaves = self.config.packed_modules_mapping.get(leaf, [leaf])
        apart = [source.find(parent + dot + each) for each in leaves]
        names: list[Any] = apart if all(apart) else [source.find(prefix)]
        if isinstance(source, RandomSource) and isinstance(layer, ReplicatedLinear):
            return UnquantizedLinearMethod()  # Such as a router.
        if not all(names):
            if source.is_packed(prefix):  # BitNet's weights may be stored as floats.
                raise unnamed(prefix)
            return UnnamedMethod(self.is_dummy)
        if not any(map(source.is_packed, names)):
            return UnquantizedLinearMethod()
        for name in names:
            source.check_bias(name, layer.has_bias)
        fold = self._folds.pop(parent, None) if leaf == "down_proj" else None
        if leaf == "gate_up_proj" and self._may_fold and not layer.has_bias:
            fold = self._folds[parent] = Fold()
        serve = partial(ServedLinear, source, names, self.device, "linear", fold=fold)
        return PackedMethod(self.roster, serve)

    def _vocabulary(self, layer: Any, prefix: str) -> Any:
        source, role = self.source, "head" if isinstance(layer, ParallelLMHead) else "embedding"
        name, may_be_packed = source.find(prefix), role == "head" or source.method.embedding_axis
        if not (name and may_be_packed and source.is_packed(name, role)):
            return None
        _refuse({f"{name}, a quantised embedding": role == "embedding"})
        source.check_bias(name, getattr(layer, "has_bias", True))  # Older heads don't say.
        return PackedMethod(self.roster, partial(ServedLinear, source, [name], self.device, role))

    def _experts(self, layer: Any, prefix: str) -> ServedExperts | None:
        """If they are packed under other names, vLLM stops at the first tensor that it has no place for."""
        source, everyone = self.source, range(layer.moe_config.num_logical_experts)
        if isinstance(source.method, Mxfp4):
            return ServedStacks(source, prefix, self._mixture(layer, _OF_GPT_OSS), self.device)
        usual = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
        for naming in (usual, PROJECTIONS):  # Some quantisers give Mixtral's the names of other models'.
            names: list[Any] = [
                source.find(f"{prefix}.{e}.{leaf}") for e in everyone for leaf in naming if leaf
            ]
            dense = [name for name in names if not (name and source.is_packed(name, "expert"))]
            if len(dense) < len(names):
                _refuse({f"{prefix}, only some of whose experts are packed": dense})
                layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name = naming
                mixture = self._mixture(layer, _ACTIVATIONS)
                mine = names[3 * mixture.experts.start : 3 * mixture.experts.stop]
                return ServedExperts(source, mine, mixture, self.device)
        return None

    def _mixture(self, layer: Any, activations: dict[str, str]) -> Mixture:
        moe, activation, lora = layer.moe_config, layer.activation.value, self.lora
        mine = [e for e in range(moe.num_experts) if layer.expert_map_manager.map_global_to_local(e) >= 0]
        changes = [getattr(layer, f"swiglu_{name}") for name in ("limit", "alpha", "beta")]
        is_adapted = lora is not None and (lora.target_modules is None or "experts" in lora.target_modules)
        _refuse(
            {
                f"experts whose activation is {activation}": activation not in activations,
                "experts whose activation is clamped or scaled": changes != [None] * 3,
                "experts that weigh their input": layer.apply_router_weight_on_input,
                "experts under GPTQModel's rotation": self.source.method.rotates,
                "experts with --enable-eplb": moe.moe_parallel_config.enable_eplb,
                "experts unless each rank holds one run of them": not mine or mine[-1] - mine[0] >= len(mine),
                "LoRA on experts; name the dense layers in --lora-target-modules": is_adapted,
            }
        )
        whole = (moe.hidden_dim, moe.intermediate_size, activations[activation], layer.top_k)
        return Mixture(*whole, range(mine[0], mine[-1] + 1), moe.tp_rank, moe.tp_size)


@register_module_module_registration_hook  # type: ignore[arg-type]  # Its docs allow a result.
def _take_gate(mlp: Any, name: str, activation: Any) -> torch.nn.Module | None:
    """An MLP that may be folded loses its activation to gate and up's kernel, which then adjoins down's.

    vLLM shows a method no layer's parent, so we learn of it from PyTorch, as the activation is assigned.
    """
    if name != "act_fn":
        return None
    method = getattr(getattr(mlp, "gate_up_proj", None), "quant_method", None)
    gate = _GATES.get((type(activation), getattr(activation, "approximate", None)))
    if not (gate and isinstance(method, PackedMethod) and method.served.fold):
        return None
    method.take_gate(gate)
    return torch.nn.Identity()


def _check_settings(engine: Any) -> None:
    offload, overrides = engine.offload_config, engine.model_config.hf_overrides
    is_overridden = isinstance(overrides, dict) and "quantization_config" in overrides
    _refuse(
        {
            "with VLLM_BATCH_INVARIANT: the order of its sums depends on M": envs.VLLM_BATCH_INVARIANT,
            "with --cpu-offload-gb": offload.uva.cpu_offload_gb,
            "with --offload-group-size": offload.prefetch.offload_group_size,
            "with a quantization_config in --hf-overrides; edit config.json": is_overridden,
        }
    )


def _refuse(conditions: dict[str, Any]) -> None:
    for what, holds in conditions.items():
        if holds:
            raise ValueError(f"cute_lowbit can't serve {what}")
