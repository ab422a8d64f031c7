"""A whole model's fused step: from tokens to the logits of the next."""

import copy
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_lowbit.generation import positions, watch
from cute_lowbit.generation.blocks import Block, Family, Unfusable, gains, on_meta
from cute_lowbit.layers.fused import Projection
from cute_lowbit.layers.warm_up import kinds_in
from cute_lowbit.ops.head import head, likeliest
from cute_lowbit.runtime.plan import Choice, Plan, buffer, every_plan

_FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "bitnet", "gemma3_text", "phi3"),
    *("qwen3_moe", "mixtral", "gpt_oss"),
)
_WITH_TOWERS = ("gemma3", "mistral3")
"""Without an image they are their language models."""
_PLAIN_ATTENTION = ("eager", "sdpa", "flash_attention_", "flex_attention", "kernels-community/")

Tables = dict[str | None, tuple[Tensor, Tensor]]
"""The cosines and sines of each position, for each kind of layer."""

_rotating = threading.Lock()  # A rotary module may rewrite itself for the length that it is asked for.


def decoder_of(model: Any, blocks: Any = None) -> "Decoder | None":
    """None if the model does anything that the fused step would not. `blocks` stand in for its own."""
    try:
        return Decoder(model, blocks)
    except Unfusable:
        return None


def _family_of(model: Any, body: Any) -> Family:
    config = model.config.get_text_config()
    if not (
        config.model_type in _FAMILIES
        and model.config.model_type in (config.model_type, *_WITH_TOWERS)
        and type(model).__name__.endswith(("ForCausalLM", "ForConditionalGeneration"))
        and all(type(each).__module__.startswith("transformers.models.") for each in (model, body))
        and watch.is_known(model)
        and positions.kinds(config) <= {*positions.FIXED, "longrope"}
        and (config._attn_implementation or "eager").startswith(_PLAIN_ATTENTION)
        and getattr(config, "is_causal", True)
        and not getattr(config, "final_logit_softcapping", None)
    ):
        raise Unfusable
    return Family(type(body).__module__, config, watch.backend_of(model))


class Decoder:
    """It holds the model's layers but not the model, and changes in no call."""

    def __init__(self, model: Any, blocks: Any = None) -> None:
        body = model.get_decoder()
        family = _family_of(model, body)
        self.config, self.backend = family.config, family.backend
        self._embed, self._rotary = body.embed_tokens, family.own(body.rotary_emb, "RotaryEmbedding")
        self.dtype, self.device = self._embed.weight.dtype, self._embed.weight.device
        self.is_split = any(map(watch.is_split, model.modules()))
        norm, last = family.norm(body.norm), family.linear(model.lm_head)
        is_dense = type(last) is torch.nn.Linear and last.bias is None
        self._dense_head = (last.weight.detach(), gains(norm), norm.eps, True) if is_dense else ()
        self._other_head = None if is_dense else Projection([last], norm)
        self._modules = [*(blocks or body.layers[: self.config.num_hidden_layers])]
        self.blocks = [Block(family, module) for module in self._modules]

    def tables(self, capacity: int, length: int) -> Tables:
        """With the frequencies of a text of that length."""
        places = torch.arange(capacity, device=self.device).clamp(max=length - 1)
        with _rotating:
            return self._tables(self._rotary, places)

    def _tables(self, rotary: Any, places: Tensor) -> Tables:
        like, tables = places.new_empty(0, dtype=self.dtype), {}
        for kind in {block.attention.rotation for block in self.blocks}:
            cos, sin = (table[0] for table in rotary(like, places[None], *filter(None, [kind])))
            if self.config.model_type != "gpt_oss":  # The others repeat each angle for a head's second half.
                cos, sin = (table[:, : table.shape[1] // 2] for table in (cos, sin))
            tables[kind] = (torch.cat([cos, cos], dim=1), torch.cat([-sin, sin], dim=1))
        return tables

    def __call__(
        self,
        ids: Tensor,
        caches: list[Tensor],
        tables: Tables,
        position: Tensor | None,
        starts: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The last token's logits, and their argmax if the head gives it. No `position` means a prompt."""
        # From 2 to 16 tokens PyTorch's embedding takes them one after another, which indexing doesn't.
        is_plain = position is not None and len(ids) > 1 and type(self._embed) is torch.nn.Embedding
        x = self._embed.weight[ids] if is_plain else self._embed(ids)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block.mlp(block.attention(x, cache, tables[block.attention.rotation], position, starts))
        if self._other_head:
            return self._other_head(x[:, -1]), None
        return head(self.backend, x[:, -1], *self._dense_head)

    def plans(self, choice: Choice) -> Iterator[Plan]:
        """Those beyond the layers' own, for any batch. The dense tensors may be on the meta device."""
        dtype, others = (
            self.dtype,
            Choice(choice.device if self.backend == "auto" else None, token_counts=choice.token_counts),
        )
        rotary = type(self._rotary)(copy.deepcopy(self.config))
        tables = self._tables(rotary, torch.zeros(1, dtype=torch.int64))
        distinct = {
            (block.attention.kind, *kinds_in(module)): block
            for block, module in zip(self.blocks, self._modules, strict=True)
        }
        for block in distinct.values():
            yield from block.attention.plans(choice, dtype)
            yield from block.mlp.plans(choice, dtype)
            rotated = tables[block.attention.rotation][0].shape[1]
            yield from every_plan(partial(block.attention.own_plan, dtype=dtype, rotated=rotated), others)
        yield likeliest.plan(others, buffer(1, 1, dtype=torch.float32), True)
        if self._other_head:
            yield from self._other_head.plans(choice, dtype)
        else:
            held = on_meta(*self._dense_head)
            width = held[0].shape[1]
            yield from every_plan(lambda c, m: head.plan(c, buffer(m, width, dtype=dtype), *held), others)
