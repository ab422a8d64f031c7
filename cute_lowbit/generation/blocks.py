"""Llama's block and its relatives, as five parts: qkv, attention, output, gate and up, and down.

Each part is made from transformers' modules, and reads their weights in place. It raises `Unfusable` if they
are not exactly those whose arithmetic it repeats.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import activations

from cute_lowbit.generation.watch import is_ours
from cute_lowbit.layers.fused import Projection
from cute_lowbit.layers.sharding import SpanningNorm
from cute_lowbit.ops.attention import Traits, attend
from cute_lowbit.ops.attention_prompt import attend_to_prompt
from cute_lowbit.ops.gather import gather
from cute_lowbit.ops.rotary import rotate
from cute_lowbit.ops.router import route
from cute_lowbit.ops.rowwise import rowwise
from cute_lowbit.ops.steps import Gate, Norm
from cute_lowbit.runtime.plan import Choice, Plan, buffer, every_plan

_GATES = {
    activations.SiLUActivation: "silu",
    torch.nn.SiLU: "silu",
    activations.ReLUSquaredActivation: "relu2",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def gate_of(mlp: Any) -> Gate | None:
    activation = _GATES.get(type(getattr(mlp, "act_fn", None) or getattr(mlp, "activation_fn", None)))
    return Gate(activation) if activation else None


class Unfusable(Exception):
    pass


class Family(NamedTuple):
    """What the parts of one model share."""

    source: str
    """The module of transformers that defines its classes."""
    config: Any
    backend: str
    """Of the operations that are no products."""

    @property
    def is_gemma(self) -> bool:
        return self.config.model_type == "gemma3_text"

    def own(self, module: Any, *kinds: str) -> Any:
        if type(module).__module__ != self.source or not type(module).__name__.endswith(kinds):
            raise Unfusable
        return module

    def linear(self, module: Any) -> Any:
        """Dense, or ours with whatever our loader wraps round it. An adapter is neither."""
        for each in module.modules():
            if type(each) is torch.nn.Linear:
                if type(each.weight) is not torch.nn.Parameter:
                    raise Unfusable
            elif not is_ours(each) and (each is module or not type(each).__name__.endswith("RMSNorm")):
                raise Unfusable
        return module

    def linears(self, owner: Any, whole: str, *parts: str) -> list[Any]:
        """Phi-3 has one layer for what the others keep apart, unless its checkpoint came in `leaves`."""
        names = (
            getattr(self.linear(getattr(owner, whole)), "leaves", [whole]) if hasattr(owner, whole) else parts
        )
        layers = [self.linear(getattr(owner, name)) for name in names]
        is_dense = all(type(layer) is torch.nn.Linear for layer in layers)
        has_like_biases = len({layer.bias is None for layer in layers}) == 1 if is_dense else False
        return [_joined_dense(layers)] if len(layers) > 1 and has_like_biases else layers

    def norm(self, module: Any) -> Norm:
        weight = self.own(module, "RMSNorm").weight.detach()
        return Norm(weight, module.eps, 1.0) if self.is_gemma else Norm(weight, module.variance_epsilon)


def _joined_dense(layers: list[Any]) -> Any:
    """Their parameters are views of its own, so that nothing is held twice and no write is missed."""
    width = sum(layer.out_features for layer in layers)
    joined = torch.nn.Linear(layers[0].in_features, width, bias=False, device="meta")
    for name, _ in layers[0].named_parameters():
        setattr(joined, name, torch.nn.Parameter(_adjoin([getattr(each, name) for each in layers]), False))
    return joined


def _adjoin(parts: list[Tensor]) -> Tensor:
    """They move only once, so that a program's own graph of the model stays valid."""
    first, rows = parts[0].detach(), [len(part) for part in parts]
    is_adjoining = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts))
    if is_adjoining and first.untyped_storage().nbytes() == sum(part.nbytes for part in parts):
        return first.as_strided((sum(rows), *first.shape[1:]), first.stride())
    whole = torch.cat(parts)
    for part, view in zip(parts, whole.split(rows), strict=True):
        part.data = view
    return whole


def gains(norm: Norm) -> Tensor:
    return norm.weight.float() + norm.offset if norm.offset else norm.weight


def on_meta(*given: Any) -> list[Any]:
    return [each.to("meta") if isinstance(each, Tensor) else each for each in given]


def _normed(backend: str, norm: Norm, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return rowwise(backend, x, None, residual, *norm)


class _Return:
    """The projection that adds to the residual stream. BitNet has a norm before it, and Gemma one after."""

    def __init__(self, family: Family, layer: Any, before: Any, after: Any) -> None:
        self._backend, self._after = family.backend, after and family.norm(after)
        self._spanning: Any = None
        if isinstance(before, SpanningNorm):  # It has to round as the whole model's does.
            whole: Any = partial(_normed, family.backend, family.norm(before.whole))
            self._spanning, before = SpanningNorm(whole, before.features, before.width, before.group), None
        norm = before and family.norm(before)
        self.projection = Projection([family.linear(layer)], norm)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        x = self._spanning(x) if self._spanning else x
        if self._after is None:
            return self.projection(x, residual)
        return _normed(self._backend, self._after, self.projection(x), residual)

    def plans(self, choice: Choice, dtype: torch.dtype) -> Iterator[Plan]:
        yield from self.projection.plans(choice, dtype, adds=self._after is None)
        if self._after:
            x, norm = buffer(1, len(self._after.weight), dtype=dtype), on_meta(*self._after)
            yield rowwise.plan(choice, x, None, torch.empty_like(x), *norm)


class Attention:
    def __init__(self, family: Family, module: Any, norm: Norm, after: Any) -> None:
        config, self._backend = family.config, family.backend
        if not family.own(module, "Attention").is_causal:
            raise Unfusable
        self._width, self._scale, self._group = module.head_dim, module.scaling, module.num_key_value_groups
        layers = family.linears(module, "qkv_proj", "q_proj", "k_proj", "v_proj")
        self._key_heads = sum(layer.out_features for layer in layers) // self._width // (self._group + 2)
        self.qkv = Projection(layers, norm)
        self.output = _Return(family, module.o_proj, getattr(module, "attn_sub_norm", None), after)
        norms = [family.norm(getattr(module, name)) for name in ("q_norm", "k_norm") if hasattr(module, name)]
        if len({each.eps for each in norms}) > 1:
            raise Unfusable
        has_one_window = config.model_type in ("mistral", "mixtral", "phi3")
        self._order = order = self.output.projection.take_order()
        q_gain, k_gain = map(gains, norms) if norms else (None, None)
        self._traits = Traits(
            config.sliding_window if has_one_window else getattr(module, "sliding_window", None),
            module.sinks.detach() if hasattr(module, "sinks") else None,
            q_gain,
            k_gain,
            norms[0].eps if norms else 0.0,
            order.places if order else None,
        )
        self.rotation: str | None = module.layer_type if family.is_gemma else None
        """Which of the model's rotary tables it takes."""
        self.kind = (self.rotation, *(trait is None for trait in self._traits))

    def cache_shape(self, batch: int, capacity: int) -> tuple[int, ...]:
        return (batch, 2 * self._key_heads, capacity, self._width)

    def __call__(
        self, x: Tensor, cache: Tensor, table: tuple[Tensor, Tensor], position: Tensor | None, starts: Any
    ) -> Tensor:
        """Without a `position` it takes a prompt."""
        qkv, backend, traits = self.qkv(x).unflatten(-1, (-1, self._width)), self._backend, self._traits
        if position is not None:
            # The cache is settled, since a step starts with PyTorch's look-up of the embedding.
            return self.output(
                attend(backend, qkv, cache, *table, self._scale, position, starts, *traits, True), x
            )
        q = rotate(backend, qkv, cache, *table, starts, traits.q_gain, traits.k_gain, traits.eps)
        out = attend_to_prompt(q, cache, self._scale, starts, traits.window, traits.sinks)
        return self.output(gather(backend, out, self._order.x_map) if self._order else out, x)

    def plans(self, choice: Choice, dtype: torch.dtype) -> Iterator[Plan]:
        yield from self.qkv.plans(choice, dtype)
        yield from self.output.plans(choice, dtype)

    def own_plan(self, choice: Choice, batch: int, dtype: torch.dtype, rotated: int) -> Plan:
        """Of the kernels between its projections, for a step and for a prompt."""
        capacity, traits = 256, Traits(*on_meta(*self._traits))  # No kernel depends on the first.
        qkv = buffer(batch, 1, self._key_heads * (self._group + 2), self._width, dtype=dtype)
        cache = buffer(*self.cache_shape(batch, capacity), dtype=dtype)
        table = [buffer(capacity, rotated, dtype=dtype) for _ in range(2)]
        position, starts = buffer(1, dtype=torch.int64), buffer(batch, dtype=torch.int32)
        plan = rotate.plan(choice, qkv, cache, *table, starts, traits.q_gain, traits.k_gain, traits.eps)
        plan += attend.plan(choice, qkv, cache, *table, self._scale, position, starts, *traits, True)
        return plan + gather.plan(choice, plan.result, *on_meta(self._order.x_map)) if self._order else plan


class Mlp:
    def __init__(self, family: Family, module: Any, norm: Norm, after: Any) -> None:
        layers = family.linears(family.own(module, "MLP"), "gate_up_proj", "gate_proj", "up_proj")
        if not (gate := gate_of(module)):
            raise Unfusable
        self.gate_and_up = Projection(layers, norm, gate)
        self.down = _Return(family, module.down_proj, getattr(module, "ffn_sub_norm", None), after)
        self.gate_and_up.feed(self.down.projection)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gate_and_up(x), x)

    def plans(self, choice: Choice, dtype: torch.dtype) -> Iterator[Plan]:
        yield from self.gate_and_up.plans(choice, dtype)
        yield from self.down.plans(choice, dtype)


class Mixture:
    def __init__(self, family: Family, module: Any, norm: Norm) -> None:
        family.own(module, "SparseMoeBlock", "MLP")
        router = family.own(module.gate if hasattr(module, "gate") else module.router, "TopKRouter")
        if not is_ours(module.experts):
            raise Unfusable
        self._backend, self._experts = family.backend, module.experts
        bias = router.bias.detach() if hasattr(router, "bias") else None
        renormalises = bool(getattr(router, "norm_topk_prob", True))
        self._routing = (router.weight.detach(), bias, gains(norm), norm.eps, router.top_k, renormalises)

    def __call__(self, x: Tensor) -> Tensor:
        routed = route(self._backend, x, *self._routing)
        if hasattr(self._experts, "_added_to"):
            return self._experts._added_to(x, *routed)
        return x + self._experts(*routed)

    def plans(self, choice: Choice, dtype: torch.dtype) -> list[Plan]:
        """The experts' own are the model's."""
        routing = on_meta(*self._routing)
        width = routing[0].shape[1]
        return every_plan(
            lambda choice, m: route.plan(choice, buffer(m, width, dtype=dtype), *routing), choice
        )


class Block:
    def __init__(self, family: Family, module: Any) -> None:
        first = family.norm(family.own(module, "DecoderLayer").input_layernorm)
        if family.is_gemma:
            second = family.norm(module.pre_feedforward_layernorm)
            afters = module.post_attention_layernorm, module.post_feedforward_layernorm
        else:
            second, afters = family.norm(module.post_attention_layernorm), (None, None)
        self.attention = Attention(family, module.self_attn, first, afters[0])
        has_experts = hasattr(module.mlp, "experts")
        self.mlp = (
            Mixture(family, module.mlp, second) if has_experts else Mlp(family, module.mlp, second, afters[1])
        )
