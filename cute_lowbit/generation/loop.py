"""The decode loop. The host deals with each token while the GPU is at the step that follows from it.

    GPU    choose n | step on token n ........................ | choose n + 1 | step on token n + 1 ...
    host             read n, stream it, ask the criteria, launch the next two

Only that step is ever wasted. Processors, criteria, the streamer and the random generator are used exactly as
often as transformers would use them.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from cute_lowbit.generation import choosing, graphs
from cute_lowbit.generation.request import Request
from cute_lowbit.generation.runners import Runner

# They are as happy with the host's copy of the text.
_ANYWHERE = (
    transformers.MaxLengthCriteria,
    transformers.MaxTimeCriteria,
    transformers.EosTokenCriteria,
    transformers.StopStringCriteria,
)

_NOT_A_NUMBER = (
    "the logits are NaN, or leave no token to sample. If the model is in float16 it may have overflowed: "
    "load it with dtype=torch.bfloat16. Or else a weight is not finite"
)

Runners = Callable[[Tensor, Runner | None], Runner]
"""Gives a runner that has taken in that text, from one that has taken in all but its last token, if any."""


def refuse_nan(input_ids: Tensor, scores: Tensor) -> Tensor:
    """A processor, which makes transformers' loop as strict as this one."""
    if scores.isnan().any():
        raise FloatingPointError(_NOT_A_NUMBER)
    return scores


class _Text:
    """The tokens so far, and which rows have ended."""

    def __init__(self, request: Request, eager: choosing.Eager | None) -> None:
        self._request, self._kept = request, eager.kept if eager else {}
        self._asks_host = all(type(each) in _ANYWHERE for each in request.criteria)
        self.on_host = request.ids.cpu()
        self._on_device = request.ids if eager or not self._asks_host else None
        self._ended = torch.zeros(len(request.ids), dtype=torch.bool)
        self.ended_rows = 0
        pads = any(hasattr(each, "eos_token_id") for each in request.criteria)
        self._pad = int(request.config._pad_token_tensor) if pads else None
        self._padded: Tensor | None = None
        self._padded_rows = 0

    @property
    def ids(self) -> Tensor:
        return self.on_host if self._on_device is None else self._on_device

    def launch(self, token: Tensor) -> None:
        """The part of taking a token that waits for nothing."""
        if self._pad is not None and self.ended_rows:
            if self._padded is None or self._padded_rows != self.ended_rows:
                self._padded = self._ended[:, None].to(token.device, non_blocking=True)
                self._padded_rows = self.ended_rows
            token.masked_fill_(self._padded, self._pad)
        if self._on_device is not None:
            self._on_device = torch.cat([self._on_device, token.to(self._on_device.device)], dim=1)

    def read(self, token: Tensor) -> None:
        token = token.to("cpu", copy=True)
        if [-1] in token.tolist():
            raise FloatingPointError(_NOT_A_NUMBER)
        self.on_host = torch.cat([self.on_host, token], dim=1)
        ends = self._request.criteria(self.on_host if self._asks_host else self.ids, self._kept.get("scores"))
        self._ended = self._ended | ends.cpu().bool()
        self.ended_rows = sum(self._ended.tolist())
        if self._request.streamer is not None:
            self._request.streamer.put(token[:, 0])


def decode(request: Request, runners: Runners) -> tuple[Any, Runner]:
    """What `generate` returns, and the runner that it ended on."""
    described = choosing.capturable(request)
    eager = None if described else choosing.Eager(request)
    text, runner = _Text(request, eager), None
    while runner is None or text.ended_rows < len(request.ids):
        runner = runners(text.ids if runner else request.ids, runner)
        _fill(runner, request, text, eager or _captured(runner, request, described, text))
    if request.streamer is not None:
        request.streamer.end()
    sequences = text.ids.to(request.ids.device)
    if not request.config.return_dict_in_generate:
        return sequences, runner
    for cache in request.caches.values():
        runner.export(cache, sequences.shape[1] - 1)
    kept: dict[str, Any] = eager.kept if eager else {}
    return GenerateDecoderOnlyOutput(sequences=sequences, **kept, **request.caches), runner


def _captured(runner: Runner, request: Request, described: Any, text: _Text) -> choosing.Captured:
    if runner.chooser is None or runner.chooser.described != described:
        with graphs.ordinary():
            runner.chooser = choosing.Captured(request, runner.logits, runner.capacity, runner.lane)
    runner.chooser.start(request, text.ids)
    return runner.chooser


def _fill(runner: Runner, request: Request, text: _Text, choose: choosing.Eager | choosing.Captured) -> None:
    """Until all rows have ended, or the runner has no room for the last token."""
    token, rows, last = runner.token, len(request.ids), request.max_length
    while True:
        length = text.on_host.shape[1]
        if isinstance(choose, choosing.Eager):
            choose(text.ids, runner.logits, token)
        else:
            choose(length, runner.logits, runner.best, token)
        text.launch(token)
        has_room = length < runner.room
        if runner.lane and has_room and length + 1 < last:
            with runner.lane.beside(runner.advance):
                text.read(token)
        else:
            text.read(token)
            if has_room and text.ended_rows < rows:
                runner.advance()
        if text.ended_rows == rows or not has_room:
            return
