"""What stands in for transformers' sampling loop, and what a model keeps between calls of it."""

import math
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from cute_lowbit.generation import graphs, positions, watch
from cute_lowbit.generation.decoder import Decoder, decoder_of
from cute_lowbit.generation.loop import decode, refuse_nan
from cute_lowbit.generation.request import Request, request_of
from cute_lowbit.generation.runners import FusedRunner, PlainRunner, Runner

_GRAIN = 256
_HEADROOM = 1024
"""A cache has room for so many new tokens, or half as many again as the text has, before it must grow."""
_MOST_IDLE = 4
_IDLE_SHARE = 1 / 16
"""Of the GPU's memory, for the caches that wait with their graphs for another call."""

_lock = threading.RLock()
# Kept off the model, so that a copy or a pickle of it holds none of this.
_engines: "weakref.WeakKeyDictionary[Any, Engine]" = weakref.WeakKeyDictionary()


def sample(model: Any, original: Callable[..., Any], input_ids: Tensor, **options: Any) -> Any:
    """`original` is transformers' loop, which gets every call that ours would answer differently."""
    request = request_of(model, input_ids, **options)
    if request and not watch.is_intercepted(model):
        engine = engine_of(model)
        request = request._replace(backend=engine.backend)
        if engine.decoder:
            result, runner = decode(request, partial(engine.runner, request))
            engine.keep(runner)
            return result
        if _replays_forward(model, request):
            return decode(request, partial(_plain_runner, model, request))[0]
    options["logits_processor"] = transformers.LogitsProcessorList([*options["logits_processor"], refuse_nan])
    with graphs.no_captures() if options["generation_config"].do_sample else nullcontext():
        return original(model, input_ids, **options)


def engine_of(model: Any) -> "Engine":
    with _lock, graphs.ordinary():
        forget_if_changed(model)
        if model not in _engines:
            _engines[model] = Engine(model)
        return _engines[model]


def forget_if_changed(model: Any) -> None:
    """An engine holds on to the weights that it was made from."""
    with _lock:
        if model in _engines and _engines[model].snapshot != watch.Snapshot(model):
            del _engines[model]


def capacity_for(length: int, max_length: int) -> int:
    """Rounded up, so that later calls fit the same graph. No earlier call has a say."""
    need = max(length, min(max_length - 1, length + max(_HEADROOM, length // 2)))
    grain = max(_GRAIN, 2 ** need.bit_length() // 32)
    return math.ceil(need / grain) * grain


class Engine:
    """A model's fused step, if it has one, and the runners that no call is using."""

    def __init__(self, model: Any) -> None:
        self.decoder: Decoder | None = decoder_of(model)
        self.snapshot = watch.Snapshot(model)  # Fusing has moved some weights.
        self.backend = watch.backend_of(model)
        self.idle: list[FusedRunner] = []

    @graphs.ordinary()
    def runner(self, request: Request, text: Tensor, full: Any) -> Runner:
        assert self.decoder is not None
        batch, length = text.shape
        capacity = capacity_for(length, request.max_length)
        if (
            full
            and full.room == full.capacity
            and positions.horizon(self.decoder.config, full.room) >= length
        ):
            runner = FusedRunner(self.decoder, batch, capacity)
            runner.take_over(full, text[:, -1:])
            return runner
        if full:
            full.caches.clear()
        runner = self._idle_runner(batch, capacity) or FusedRunner(self.decoder, batch, capacity)
        runner.prefill(text, request.starts)
        return runner

    def _idle_runner(self, batch: int, capacity: int) -> FusedRunner | None:
        with _lock:
            for runner in self.idle:
                fits = (len(runner.token), runner.capacity) == (batch, capacity)
                if fits and runner.lane is graphs.lane_for(runner.token.device):
                    self.idle.remove(runner)
                    return runner
        return None

    def keep(self, runner: Any) -> None:
        """The newest are kept. Without a graph there is nothing to gain."""
        if runner.lane is None:
            return
        budget = _IDLE_SHARE * torch.cuda.get_device_properties(runner.token.device).total_memory
        with _lock:
            candidates, self.idle = [runner, *self.idle], []
            for each in candidates:
                size = sum(cache.nbytes for cache in each.caches)
                if size <= budget and len(self.idle) < _MOST_IDLE:
                    self.idle.append(each)
                    budget -= size


def _replays_forward(model: Any, request: Request) -> bool:
    """Without a graph, transformers' loop is as fast."""
    return (
        graphs.lane_for(model.device) is not None
        and not (request.caches or request.has_token_types)
        and watch.is_known(model)
        and not any(map(watch.is_split, model.modules()))
        and PlainRunner.suits(model)
    )


@graphs.ordinary()
def _plain_runner(model: Any, request: Request, text: Tensor, full: Runner | None) -> Runner:
    runner = PlainRunner(model, len(text), capacity_for(text.shape[1], request.max_length))
    runner.prefill(text, request.starts)
    return runner
