"""Two ways to take a transformers model one token further over a static cache."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
import transformers

from cute_lowbit.checkpoints.wrappers import ScaledActivation
from cute_lowbit.generation import positions
from cute_lowbit.layers.sharding import SpanningNorm, join
from cute_lowbit.ops.attention import attend, attend_to_prompt
from cute_lowbit.ops.norm_act import ACTIVATIONS, norm_act, rms_norm

SHARED_INPUTS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "bitnet")
# The other kinds change their frequencies as the text grows.
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")


class Runner(Protocol):
    """Both calls give the [batch, vocabulary] logits of the next token."""

    replayable: bool
    """Whether all that changes from step to step is kept in tensors."""

    def prefill(self, ids: torch.Tensor, capacity: int) -> torch.Tensor:
        """Start afresh from [batch, tokens], with room for `capacity` tokens in all."""

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        """Append [batch, 1]."""


def runner_for(model: Any, capacity: int, backend: str = "auto") -> Runner:
    """The fastest that suits. It takes the model over, and may leave it without some of its layers."""
    fuses = can_fuse(model.config, capacity) and not _is_altered(model) and not _has_hooks(model)
    return FusedRunner(model, backend) if fuses else PlainRunner(model)


def _is_altered(model: Any) -> bool:
    """Whether it holds a module that the fused step could skip, such as an adapter."""
    own = (
        f"transformers.models.{model.config.model_type}.",
        "transformers.activations",
        "torch.nn.",
        "cute_lowbit",
    )
    return any(
        isinstance(module, ScaledActivation | torch.nn.Sequential)
        or not type(module).__module__.startswith(own)
        for module in model.modules()
    )


def _has_hooks(model: Any) -> bool:
    """They have to run in every step, which neither the fused step nor a graph's replay would do."""
    everywhere = torch.nn.modules.module
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks) or any(
        module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        for module in model.modules()
    )


def can_fuse(config: Any, capacity: int) -> bool:
    return (
        config.model_type in _LLAMA_LIKE
        and config.hidden_act in ACTIVATIONS
        and config.rope_parameters.get("rope_type") in _FIXED_ROTATIONS
        and capacity <= (getattr(config, "sliding_window", None) or capacity)
    )


class PlainRunner:
    """Any architecture, through its own `forward`."""

    def __init__(self, model: Any) -> None:
        self.model, self.replayable = model, False
        arguments = inspect.signature(model.forward).parameters
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in arguments]
        if not names:
            raise ValueError(f"{type(model).__name__} takes no cache; use its own generate()")
        self.cache_name = names[0]
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}

    def prefill(self, ids: torch.Tensor, capacity: int) -> torch.Tensor:
        self.cache = None  # The model then makes a growing one of its own.
        if self.model._can_compile_fullgraph:
            self.cache = transformers.StaticCache(self.model.config, capacity)
            # A sliding window counts its tokens in Python.
            self.replayable = all(type(layer) is transformers.StaticLayer for layer in self.cache.layers)
        self.capacity, self.text = capacity, None if positions.is_fixed(self.model.config) else ids.clone()
        self.replayable &= self.text is None and not _has_hooks(self.model)
        return self._forward(ids)

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        if self.text is not None:
            self.text = torch.cat([self.text, ids], dim=1)
            if positions.goes_stale(self.model.config, self.text.shape[1]):
                return self.prefill(self.text, self.capacity)
        return self._forward(ids)

    def _forward(self, ids: torch.Tensor) -> torch.Tensor:
        output = self.model(ids, use_cache=True, **{self.cache_name: self.cache}, **self.options)
        self.cache = getattr(output, self.cache_name)
        return output.logits[:, -1]


class _SideBySide(torch.nn.ModuleList):
    """Layers that share an input, in a format that can't make them one."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([layer(x) for layer in self], dim=-1)


def _fuse(owner: Any, names: tuple[str, ...]) -> torch.nn.Module:
    """Takes the layers from their owner, so that their memory is freed."""
    layers = [getattr(owner, name) for name in names]
    for name in names:
        delattr(owner, name)
    return join(layers) or _SideBySide(layers)


class Norm(NamedTuple):
    weight: torch.Tensor
    eps: float


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), module.variance_epsilon)


class _Block:
    def __init__(self, block: Any, activation: str, backend: str) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.activation, self.backend = activation, backend
        self.width, self.scale = attention.head_dim, attention.scaling
        self.key_heads = attention.k_proj.out_features // self.width
        self.qkv, self.output = _fuse(attention, SHARED_INPUTS[0]), attention.o_proj
        self.gate_and_up, self.down = _fuse(mlp, SHARED_INPUTS[1]), mlp.down_proj
        self.first_norm, self.second_norm = (
            _norm(block.input_layernorm),
            _norm(block.post_attention_layernorm),
        )
        self.head_norms = [
            _norm(getattr(attention, n)) for n in ("q_norm", "k_norm") if hasattr(attention, n)
        ]
        self.attention_norm, self.output = _inner_norm(getattr(attention, "attn_sub_norm", None), self.output)
        self.mlp_norm, self.down = _inner_norm(getattr(mlp, "ffn_sub_norm", None), self.down)

    def attention(
        self, x: torch.Tensor, cache: torch.Tensor, rotation: tuple[Any, Any], position: torch.Tensor | None
    ) -> torch.Tensor:
        qkv = self.qkv(x).unflatten(-1, (-1, self.width))
        if self.head_norms:
            q, k, _ = qkv.tensor_split((-2 * self.key_heads, -self.key_heads), dim=2)
            for heads, norm in zip((q, k), self.head_norms, strict=True):
                heads.copy_(rms_norm(heads, *norm))
        if position is None:
            x = attend_to_prompt(qkv, cache, *rotation, self.scale)
        else:
            x = attend(self.backend, qkv, cache, *rotation, self.scale, position)
        return self.output(
            norm_act(self.backend, "copy", x, None, *self.attention_norm) if self.attention_norm else x
        )

    def mlp(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(
            norm_act(self.backend, self.activation, self.gate_and_up(x), None, *self.mlp_norm or (None, 0.0))
        )


def _inner_norm(module: Any, projection: Any) -> tuple[Norm | None, Any]:
    """BitNet's norm before a projection. One that spans several processes stays a module, as part of it."""
    if isinstance(module, SpanningNorm):
        return None, torch.nn.Sequential(module, projection)
    return None if module is None else _norm(module), projection


class FusedRunner:
    """Llama's block and its close relatives, in nine launches beside any that the projections add."""

    replayable = True

    def __init__(self, model: Any, backend: str = "auto") -> None:
        body = model.model
        backend = "torch" if backend in ("torch", "wmma") else "auto"  # The others name only the products.
        self.backend, self.embed, self.head = backend, body.embed_tokens, model.lm_head
        self.rotary, self.last_norm = body.rotary_emb, _norm(body.norm)
        with torch.no_grad():
            self.blocks = [_Block(block, model.config.hidden_act, backend) for block in body.layers]

    def projections(self) -> Iterator[Any]:
        for block in self.blocks:
            yield from (block.qkv, block.output, block.gate_and_up, block.down)

    def prefill(self, ids: torch.Tensor, capacity: int) -> torch.Tensor:
        x = self.embed(ids)
        cos, sin = (table[0] for table in self.rotary(x, torch.arange(capacity, device=x.device)[None]))
        sin[:, : sin.shape[1] // 2].neg_()
        self.rotation = (cos.contiguous(), sin.contiguous())
        self.position = ids.new_full((1,), ids.shape[1], dtype=torch.int64)
        self.caches: list[torch.Tensor] = []  # Frees the old ones first.
        self.caches += (x.new_zeros((len(x), 2 * b.key_heads, capacity, b.width)) for b in self.blocks)
        return self._logits(x, None)

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        logits = self._logits(self.embed(ids), self.position)
        self.position.add_(1)
        return logits

    def _logits(self, residual: torch.Tensor, position: torch.Tensor | None) -> torch.Tensor:
        norms = [*(block.first_norm for block in self.blocks), self.last_norm]
        x = norm_act(self.backend, "copy", residual, None, *norms[0])
        for block, cache, next_norm in zip(self.blocks, self.caches, norms[1:], strict=True):
            x = block.attention(x, cache, self.rotation, position)
            x = block.mlp(norm_act(self.backend, "add", residual, x, *block.second_norm))
            x = norm_act(self.backend, "add", residual, x, *next_norm)
        return self.head(x[:, -1])
