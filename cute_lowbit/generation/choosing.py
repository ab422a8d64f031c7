"""From logits to the next token, by transformers' own processors.

Those that only compute on tensors are captured, with the sampling. Any other is called at each step, with
the arguments that transformers would give it. A row whose scores hold a NaN gets the token -1.
"""

import copy
import math
from typing import Any

import torch
import transformers
from torch import Tensor

from cute_lowbit.generation import graphs
from cute_lowbit.generation.request import Request
from cute_lowbit.ops.head import likeliest

_BY_VALUE = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.LogitNormalization,
)
"""They mind neither the text, nor which token has which score, nor the tokens that are out."""
_BANS: dict[type, Any] = {
    transformers.MinLengthLogitsProcessor: lambda ban: [ban.min_length],
    transformers.MinNewTokensLengthLogitsProcessor: lambda ban: [
        ban.prompt_length_to_skip + ban.min_new_tokens
    ],
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda ban: [ban.begin_index, ban.begin_index + 1],
    transformers.SuppressTokensLogitsProcessor: lambda ban: [],
}
"""They rule out tokens by the text's length alone. Each gives the lengths at which that changes."""
_TIES = 64
"""Top-k keeps all that tie with the last, and 16-bit logits often do. Narrowing leaves room for so many."""


def _race(scores: Tensor, noise: Tensor) -> Tensor:
    """Its argmax is `torch.multinomial`'s sample from the same seed, without the checks that wait."""
    return scores.softmax(dim=1).div_(noise)


class Eager:
    """Takes any processors. They work on the text's device."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.kept: dict[str, tuple] = {name: () for name in ("scores", "logits") if request.keeps(name)}

    def __call__(self, text: Tensor, logits: Tensor, token: Tensor) -> None:
        logits = logits.to(text.device, torch.float32, copy=True)
        scores = self._request.processors(text, logits)
        for name in self.kept:
            self.kept[name] += (scores if name == "scores" else logits,)
        if self._request.config.do_sample:
            scores = _race(scores, graphs.draw_exponential(scores.new_empty(scores.shape)))
        token.copy_(likeliest(self._request.backend, scores, True))


def capturable(request: Request) -> list | None:
    """All that a graph of its choice would depend on, or None if no graph can make that choice."""
    described: list[Any] = [bool(request.config.do_sample)]
    for processor in request.processors:
        kind = type(processor)
        settings = {name: v.tolist() if isinstance(v, Tensor) else v for name, v in _settings(processor)}
        if kind is transformers.RepetitionPenaltyLogitsProcessor:
            if torch.tensor(settings["prompt_ignore_length"] or 0).max() >= request.ids.shape[1]:
                return None  # It would penalise the filler of `Captured._text`.
        elif kind not in (*_BY_VALUE, *_BANS) or settings.get("filter_value", -math.inf) != -math.inf:
            return None
        described.append((kind, settings))
    return None if request.keeps("scores") or request.keeps("logits") else described


def _settings(processor: Any) -> Any:
    return () if type(processor) in _BANS else getattr(processor, "__dict__", {}).items()


class Captured:
    """Makes one `capturable` choice, in any number of calls, from the same tensors of one runner."""

    def __init__(self, request: Request, logits: Tensor, capacity: int, lane: graphs.Lane | None) -> None:
        self.described, self._replay = capturable(request), graphs.Replay(lane)
        self._backend = request.backend
        self._processors = [copy.copy(each) for each in request.processors]
        kinds = [type(each) for each in self._processors]
        self._banned = {
            index: torch.zeros_like(logits[:1], dtype=torch.bool)
            for index, kind in enumerate(kinds)
            if kind in _BANS
        }
        self._noise = torch.empty_like(logits, dtype=torch.float32) if request.config.do_sample else None
        has_penalty = transformers.RepetitionPenaltyLogitsProcessor in kinds
        self._text = logits.new_empty((len(logits), capacity + 1), dtype=torch.int64) if has_penalty else None
        """Past its end it repeats one of its tokens, which changes no penalty."""
        self._length = logits.new_empty(1, dtype=torch.int64)
        self._narrowing = next(
            (
                index
                for index, kind in enumerate(kinds)
                if kind is transformers.TopKLogitsWarper and set(kinds[index:]) <= set(_BY_VALUE)
            ),
            None,
        )
        """From this processor on, only the top few scores matter, which spares a sort of them all."""

    def start(self, request: Request, text: Tensor) -> None:
        self._bans = {index: request.processors[index] for index in self._banned}
        self._changes = {text.shape[1], *(at for ban in self._bans.values() for at in _BANS[type(ban)](ban))}
        self._bans_device = request.ids.device
        if self._text is not None:
            self._text[:, : text.shape[1]] = text
            self._text[:, text.shape[1] :] = text[:, -1:].to(self._text.device)
            self._length.fill_(text.shape[1])

    def __call__(self, length: int, logits: Tensor, best: Tensor | None, token: Tensor) -> None:
        if length in self._changes:
            for index, ban in self._bans.items():
                zeros = torch.zeros(self._banned[index].shape, device=self._bans_device)
                self._banned[index].copy_(ban(zeros.new_zeros((1, length), dtype=torch.int64), zeros) < 0)
        if self._noise is not None:
            graphs.draw_exponential(self._noise)
        elif not self._processors and best is not None:
            token.copy_(best)
            return
        self._replay(lambda: self._choose(logits, token))

    def _choose(self, logits: Tensor, token: Tensor) -> None:
        scores, noise, candidates = logits.float(), self._noise, None
        for index, processor in enumerate(self._processors):
            if index == self._narrowing and processor.top_k + _TIES < scores.shape[1]:
                # In the tokens' order, which is what breaks ties.
                candidates = scores.topk(processor.top_k + _TIES, sorted=False).indices.sort().values
                scores = scores.gather(1, candidates)
                noise = None if noise is None else noise.gather(1, candidates)
            if index in self._banned:
                scores = scores.masked_fill(self._banned[index], -math.inf)
            else:
                scores = processor(self._text, scores)
        chosen = likeliest(self._backend, scores if noise is None else _race(scores, noise), True)
        valid = chosen.clamp(min=0)
        if candidates is not None:
            valid = candidates.gather(1, valid)
            chosen = torch.where(chosen < 0, chosen, valid)
        token.copy_(chosen)
        if self._text is not None:
            self._text.index_copy_(1, self._length, valid)
            self._length.add_(1)
