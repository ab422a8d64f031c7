"""vLLM's interfaces for quantised layers."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers import linear as layers
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from cute_lowbit.integrations.vllm.experts import ServedExperts
from cute_lowbit.integrations.vllm.linear import ServedLinear, Share, Split
from cute_lowbit.integrations.vllm.served import Roster, served_experts, served_linear
from cute_lowbit.ops.steps import Gate

_KNOWN_SPLITS = (
    *(layers.ReplicatedLinear, layers.RowParallelLinear),
    *(layers.ColumnParallelLinear, layers.MergedColumnParallelLinear, layers.QKVParallelLinear),
)


class PackedMethod(layers.LinearMethodBase):
    """For a linear layer or an output head. Its sizes are known only when vLLM asks for its weights."""

    def __init__(self, roster: Roster, serve: Callable[[Split], ServedLinear]) -> None:
        self.roster, self._serve = roster, serve

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **__: Any
    ) -> None:
        self.served = self._serve(_split_of(layer, input_size_per_partition, output_partition_sizes))
        self.handle, self.width = self.served.handle, self.served.width
        self.roster.enrol(self.served, layer)

    def take_gate(self, gate: Gate) -> None:
        self.served.gate = gate
        self.width = self.served.width

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A head that is stored packed is no longer the embedding."""
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        self.roster.finish(self.served)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out = served_linear(x, self.handle, self.width)
        return out if bias is None else out + bias


def _split_of(layer: Any, k: int, widths: list[int]) -> Split:
    if isinstance(layer, ParallelLMHead):
        tokens = range(layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index)
        return Split(Share(k, range(k)), [Share(layer.org_vocab_size, tokens)], sum(widths))
    rank, ranks = layer.tp_rank, layer.tp_size
    if ranks > 1 and not any(type(layer).weight_loader is known.weight_loader for known in _KNOWN_SPLITS):
        raise ValueError(f"{layer.prefix} is a {type(layer).__name__}, which cute_lowbit can't split")
    wholes = getattr(layer, "output_sizes", [layer.output_size])
    if isinstance(layer, layers.QKVParallelLinear):  # It counts a key head once for each rank that has it.
        wholes = [wholes[0], *(whole // layer.num_kv_head_replicas for whole in wholes[1:])]
    outputs = [Share.of(whole, width, rank, ranks) for whole, width in zip(wholes, widths, strict=True)]
    return Split(Share.of(layer.input_size, k, rank, ranks), outputs, sum(widths), _gather)


def _gather(x: torch.Tensor) -> torch.Tensor:
    return tensor_model_parallel_all_gather(x.contiguous())


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, roster: Roster, moe: Any, served: ServedExperts) -> None:
        super().__init__(moe)
        self.roster, self.served, self.handle = roster, served, served.handle

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *_: Any) -> tuple:
        return hidden_size, intermediate_size_per_partition

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        self.roster.enrol(self.served, layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self.roster.finish(self.served)

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        return served_experts(x, self.handle, topk_ids, topk_weights)


@layers.register_weight_loader_v2_supported_method
class UnnamedMethod(layers.UnquantizedLinearMethod):
    """For a layer that the model renames in its own code. That is fine if it turns out to be dense."""

    def __init__(self, is_dummy: bool) -> None:
        super().__init__()
        self.is_loaded = is_dummy

    def create_weights(self, layer: Any, *sizes: Any, weight_loader: Any, **others: Any) -> None:
        def load(param: Any, loaded_weight: torch.Tensor, *shard: Any, **named: Any) -> None:
            if loaded_weight.itemsize == 1:
                raise unnamed(layer.prefix)
            self.is_loaded = True
            weight_loader(param, loaded_weight, *shard, **named)

        super().create_weights(layer, *sizes, weight_loader=load, **others)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.is_loaded:
            raise unnamed(layer.prefix)
        super().process_weights_after_loading(layer)


def unnamed(prefix: str) -> ValueError:
    return ValueError(
        f"the checkpoint holds no dense weight for vLLM's {prefix}, and no packed layer of that name; "
        "try --model-impl transformers"
    )
