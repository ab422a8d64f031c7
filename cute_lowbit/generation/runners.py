"""Two ways to take a batch one token further over a static cache."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import torch
import transformers
from torch import Tensor

from cute_lowbit.generation import graphs, positions
from cute_lowbit.generation.choosing import Captured
from cute_lowbit.generation.decoder import Decoder
from cute_lowbit.generation.request import CACHE_NAMES


class Runner(ABC):
    """Its tensors stay where they are, so that a step can be a graph."""

    logits: Tensor
    """Of the next token, as [batch, vocabulary]."""
    best: Tensor | None = None
    """Their argmax, where it comes for free."""

    def __init__(self, batch: int, capacity: int, device: torch.device, replay: graphs.Replay) -> None:
        self.capacity = self.room = capacity
        """`room` is the longest text that it can take without a new `prefill`."""
        self.lane, self._replay = graphs.lane_for(device), replay
        self.token = torch.zeros((batch, 1), dtype=torch.int64, device=device)
        """What `advance` appends."""
        self.chooser: Captured | None = None

    @abstractmethod
    def prefill(self, ids: Tensor, starts: Tensor | None) -> None:
        """Start afresh from [batch, tokens], of which each row's first `starts` are padding."""

    @abstractmethod
    def _step(self, token: Tensor) -> None: ...

    def advance(self) -> None:
        # The host has not yet seen the token, which is -1 after a NaN.
        self._replay(lambda: self._step(self.token.clamp(min=0)))

    def export(self, cache: Any, length: int) -> None:
        """Fill an empty cache of transformers' with the first so many tokens."""
        raise NotImplementedError


class FusedRunner(Runner):
    """The library's own step. It serves one call after another, and keeps its graph."""

    def __init__(self, decoder: Decoder, batch: int, capacity: int) -> None:
        device = decoder.device
        replay = graphs.Replay(None if decoder.is_split else graphs.lane_for(device))
        super().__init__(batch, capacity, device, replay)
        self.decoder, self.caches = decoder, list[Tensor]()
        self._tables: dict[Any, tuple[Tensor, Tensor]] = {}
        self._position = torch.zeros(1, dtype=torch.int64, device=device)
        self._starts = torch.zeros(batch, dtype=torch.int32, device=device)

    def prefill(self, ids: Tensor, starts: Tensor | None) -> None:
        self.caches = self.caches or [self._new_cache(block) for block in self.decoder.blocks]
        self._start_at(ids.shape[1], starts)
        padding = None if starts is None else self._starts
        self._keep(*self.decoder(ids.to(self.token.device), self.caches, self._tables, None, padding))

    def take_over(self, full: "FusedRunner", token: Tensor) -> None:
        """Go on where that one ran out of capacity. Its cache is freed a layer at a time."""
        for block in self.decoder.blocks:
            self.caches.append(self._new_cache(block))
            self.caches[-1][:, :, : full.capacity] = full.caches.pop(0)
        self._start_at(full.capacity, full._starts)
        self.logits, self.best = full.logits, full.best
        self.token.copy_(token)
        self.advance()

    def _new_cache(self, block: Any) -> Tensor:
        shape = block.attention.cache_shape(len(self.token), self.capacity)
        return self.token.new_empty(shape, dtype=self.decoder.dtype)

    def _start_at(self, length: int, starts: Tensor | None) -> None:
        self.room = int(min(self.capacity, positions.horizon(self.decoder.config, length)))
        for kind, fresh in self.decoder.tables(self.capacity, self.room).items():
            for kept, new in zip(self._tables.setdefault(kind, fresh), fresh, strict=True):
                kept.copy_(new)
        self._position.fill_(length)
        self._starts[:] = 0 if starts is None else starts

    def _step(self, token: Tensor) -> None:
        self._keep(*self.decoder(token, self.caches, self._tables, self._position, self._starts))
        self._position.add_(1)

    def _keep(self, logits: Tensor, best: Tensor | None) -> None:
        if not hasattr(self, "logits"):
            self.logits, self.best = logits, best
            return
        self.logits.copy_(logits)
        if self.best is not None and best is not None:
            self.best.copy_(best)

    def export(self, cache: Any, length: int) -> None:
        for index, held in enumerate(self.caches):
            cache.update(*held[:, :, :length].chunk(2, dim=1), index)


class PlainRunner(Runner):
    """The model's own `forward`, for one call: the graph holds whatever its Python decided."""

    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        replay = graphs.Replay(graphs.lane_for(model.device), may_wait=True)
        super().__init__(batch, capacity, model.device, replay)
        arguments = inspect.signature(model.forward).parameters
        name = next(name for name in CACHE_NAMES if name in arguments)
        self._model, self._inputs = model, {name: transformers.StaticCache(model.config, capacity)}
        self._inputs |= {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in arguments else {})

    @staticmethod
    def suits(model: Any) -> bool:
        """Whether a step is its `forward` alone, and all that changes between steps is kept in tensors."""
        arguments, usual = inspect.signature(model.forward).parameters.keys(), transformers.GenerationMixin
        steps = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
        return (
            model._can_compile_fullgraph
            and not model.config.is_encoder_decoder
            and model.config._attn_implementation in ("sdpa", "eager")
            and positions.kinds(model.config) <= positions.FIXED
            and bool(arguments & {*CACHE_NAMES})
            and arguments >= {"attention_mask", "position_ids"}
            and all(getattr(type(model), name) is getattr(usual, name) for name in steps)
            # A sliding window counts its tokens in Python.
            and {*map(type, transformers.StaticCache(model.config, 1).layers)} == {transformers.StaticLayer}
        )

    def prefill(self, ids: Tensor, starts: Tensor | None) -> None:
        ids = ids.to(self.token.device)
        places = torch.arange(self.capacity, device=ids.device)[None]
        if starts is not None:
            places = places - starts.to(ids.device)[:, None]
            self._inputs["attention_mask"] = places >= 0
        places = places[:, : ids.shape[1]].clamp(min=0)
        self.logits, self._places = self._forward(ids, places).clone(), places[:, -1:] + 1

    def _step(self, token: Tensor) -> None:
        self.logits.copy_(self._forward(token, self._places))
        self._places.add_(1)

    def _forward(self, ids: Tensor, places: Tensor) -> Tensor:
        return self._model(ids, position_ids=places, return_dict=True, **self._inputs).logits[:, -1]
