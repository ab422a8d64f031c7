"""Generating with our loop and with transformers', on one model or on its dense twin."""

import inspect
from contextlib import contextmanager
from unittest import mock

import torch
import transformers

from cute_lowbit.checkpoints.quantizer import Quantizer, StoredConfig
from cute_lowbit.generation import engine
from tests.checkpoints.made import IDS

PADDED = {"input_ids": IDS, "attention_mask": torch.tensor([[1] * 8, [0] * 3 + [1] * 5])}


def adopted(model):
    """A dense model that takes our loop. In fp32 its tokens are transformers' exactly."""
    model.hf_quantizer = Quantizer(StoredConfig({}))
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model


@contextmanager
def loops():
    """Gives the list of the runners that our loop ended on, by the names of their classes."""
    names, decode = [], engine.decode

    def spy(*arguments):
        result, runner = decode(*arguments)
        names.append(type(runner).__name__)
        return result, runner

    with mock.patch.object(engine, "decode", spy):
        yield names


def ours(model, *arguments, runner="FusedRunner", **options):
    """`runner` is None for a call that has to go to transformers' loop."""
    with loops() as names:
        result = model.generate(*arguments, **options)
    assert names == [runner] * bool(runner)
    return result


def theirs(model, *arguments, **options):
    original = inspect.unwrap(transformers.GenerationMixin._sample)
    with mock.patch.object(type(model), "_sample", original), torch.compiler.set_stance("force_eager"):
        return model.generate(*arguments, **options)


class Forced:
    """A processor that makes the text go on as `ids` does, and keeps the logits that it was given."""

    def __init__(self, ids):
        self.ids, self.seen = ids, []

    def __call__(self, input_ids, scores):
        self.seen.append(scores.cpu())
        following = self.ids.to(scores.device)[:, input_ids.shape[1] % self.ids.shape[1], None]
        return torch.zeros_like(scores).scatter_(1, following, 1)


def stepwise(model, ids=IDS, prompt=3, runner="FusedRunner"):
    """The logits that `generate` comes to, from the prompt's last token to the last of `ids`."""
    forced, start = Forced(ids), ids[:, :prompt].to(model.device)
    options = {"attention_mask": torch.ones_like(start), "eos_token_id": None, "do_sample": False}
    ours(model, start, max_length=ids.shape[1] + 1, logits_processor=[forced], runner=runner, **options)
    return torch.stack(forced.seen, 1)
