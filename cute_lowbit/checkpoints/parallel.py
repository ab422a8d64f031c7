"""Tensor parallelism: which part of a model each process holds.

Attention is split by key/value heads, the MLP by its hidden features, and the embedding and output head
by vocabulary. Shares may be uneven, so five heads go over two processes. Packed experts are dealt out
whole, and in their models what has another shape than Llama's is held by every process.
"""

import math
from typing import Any

import torch
import torch.distributed as dist

from cute_lowbit.checkpoints.checkpoint import Checkpoint
from cute_lowbit.checkpoints.methods.qtip import Qtip
from cute_lowbit.gemm.spec import UNIT_K
from cute_lowbit.layers import sharding
from cute_lowbit.layers.sharding import share

_PROJECTIONS = {
    *(f"self_attn.{letter}_proj" for letter in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
}
# BitNet's norms over the features that are split.
_INNER_NORMS = {"self_attn.attn_sub_norm": "self_attn.o_proj", "mlp.ffn_sub_norm": "mlp.down_proj"}
_PER_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


class Partition:
    """One process's share of a model of Llama's shape, or of one with packed experts."""

    def __init__(self, checkpoint: Checkpoint, group: Any) -> None:
        skeleton = checkpoint.skeleton
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.features: dict[str, range] = {}
        self.norms: dict[str, range] = {}
        self.queries_per_key: dict[str, int] = {}
        self.packed = {slot.name for slot in checkpoint.slots}
        self.first_experts: dict[str, int] = {}
        blocks = {name: block for name, block in skeleton.named_modules() if hasattr(block, "self_attn")}
        shaped = [(_has_llamas_attention(block), _is_like_llamas(block, "mlp")) for block in blocks.values()]
        if not checkpoint.mixtures and not (blocks and all(map(all, shaped))):
            raise ValueError(
                f"{type(skeleton).__name__} does not have Llama's blocks, so it can't be split over "
                f"{self.size} processes; pass tensor_parallel=False"
            )
        for (name, block), (splits_attention, splits_mlp) in zip(blocks.items(), shaped, strict=True):
            if splits_attention:
                self._plan_attention(name, block.self_attn)
            if splits_mlp:
                self._plan_mlp(name, block.mlp.down_proj.in_features, isinstance(checkpoint.method, Qtip))
            for norm in _INNER_NORMS.keys() & dict(block.named_modules()).keys():
                self.norms[f"{name}.{norm}"] = self.features[f"{name}.{_INNER_NORMS[norm]}"]
        for mixture in checkpoint.mixtures:  # The other processes' experts are never read.
            if (count := len(mixture.experts)) < self.size:
                raise ValueError(f"{count} experts can't be split over {self.size} processes")
            mine = share(count, self.rank, self.size)
            self.first_experts[mixture.name] = mine.start
            mixture.experts = mixture.experts[mine.start : mine.stop]

    def _plan_attention(self, block: str, attention: Any) -> None:
        width, per_key = attention.head_dim, attention.num_key_value_groups
        key_heads = attention.k_proj.out_features // width
        if key_heads >= self.size:
            keys = share(key_heads, self.rank, self.size)
            queries = range(keys.start * per_key, keys.stop * per_key)
        elif key_heads * per_key >= self.size:
            # Several ranks hold the same key head, and divide its queries.
            key = next(key for key in range(key_heads) if self.rank in share(self.size, key, key_heads))
            ranks = share(self.size, key, key_heads)
            mine = share(per_key, self.rank - ranks.start, len(ranks))
            keys, queries = range(key, key + 1), range(key * per_key + mine.start, key * per_key + mine.stop)
        else:
            raise ValueError(
                f"{key_heads * per_key} attention heads can't be split over {self.size} processes"
            )
        self.queries_per_key[f"{block}.self_attn"] = len(queries) // len(keys)
        for letter, heads in {"q": queries, "k": keys, "v": keys, "o": queries}.items():
            self.features[f"{block}.self_attn.{letter}_proj"] = range(heads.start * width, heads.stop * width)

    def _plan_mlp(self, block: str, hidden: int, evenly: bool) -> None:
        """Cuts fall between the kernels' units where they can; QTIP's must fall between its own blocks."""
        granule = 1 if evenly else math.gcd(hidden, UNIT_K)
        while hidden // granule < self.size and granule > 1:
            granule //= 2
        for name in ("gate", "up", "down"):
            self.features[f"{block}.mlp.{name}_proj"] = share(hidden, self.rank, self.size, granule)

    def split(self, name: str, layer: torch.nn.Module) -> torch.nn.Module:
        if name in self.first_experts:
            return sharding.ExpertsShard(layer, self.first_experts[name], self.group)
        if name not in self.features:
            return layer
        try:
            if name.endswith(("o_proj", "down_proj")):
                return sharding.row_shard(layer, self.features[name], self.group)
            return sharding.columns(layer, [self.features[name]])
        except ValueError as error:
            raise ValueError(f"{name} can't be split over {self.size} processes: {error}") from error

    def spanning(self, name: str, module: torch.nn.Module, width: int) -> torch.nn.Module:
        """A module that acts on all the inputs of that layer, for this process's share of them."""
        return sharding.SpanningNorm(module, self.features[name], width, self.group)

    def split_dense_parts(self, model: Any) -> None:
        for name in self.features.keys() - self.packed:
            model.set_submodule(name, self.split(name, model.get_submodule(name)))
        for name, features in self.norms.items():
            norm = model.get_submodule(name)
            model.set_submodule(name, sharding.SpanningNorm(norm, features, len(norm.weight), self.group))
        for name, count in self.queries_per_key.items():
            model.get_submodule(name).num_key_value_groups = count
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        # A subclass may scale what it looks up.
        if type(embedding) is torch.nn.Embedding and type(head) is torch.nn.Linear:
            tokens = share(embedding.num_embeddings, self.rank, self.size)
            new_embedding = sharding.EmbeddingShard(embedding, tokens, self.group)
            new_head = sharding.HeadShard(head, tokens, self.group)
            if head.weight is embedding.weight:
                new_head.part.weight = new_embedding.weight
            model.set_input_embeddings(new_embedding)
            model.set_output_embeddings(new_head)


def _is_like_llamas(block: Any, part: str) -> bool:
    """Nothing in its "self_attn" or "mlp" may span the features that are split, bar the known norms."""
    for name, parameter in block.named_parameters():
        owner = name.rpartition(".")[0]
        if not name.startswith(f"{part}.") or owner in _PROJECTIONS or owner in _INNER_NORMS:
            continue
        if owner not in _PER_HEAD_NORMS or parameter.shape != (block.self_attn.head_dim,):
            return False
    return dict(block.named_modules()).keys() >= {name for name in _PROJECTIONS if name.startswith(part)}


def _has_llamas_attention(block: Any) -> bool:
    sized_by_heads = hasattr(block.self_attn, "num_heads")
    has_groups = hasattr(block.self_attn, "num_key_value_groups")
    return has_groups and not sized_by_heads and _is_like_llamas(block, "self_attn")
