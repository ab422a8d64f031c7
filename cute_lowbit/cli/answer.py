"""The body of `cute-lowbit generate`: prompts in, `model.generate`, and the text out as it comes."""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers

from cute_lowbit.checkpoints import expansion, from_pretrained
from cute_lowbit.checkpoints.tokenizer import load_tokenizer
from cute_lowbit.generation import positions
from cute_lowbit.generation.loop import refuse_nan

Messages = list[dict[str, str]]

_WARM_UP = 3
"""The first tokens take longer, since they load kernels and capture graphs."""
_USUAL_NEW_TOKENS = 128
_MOST_EXPANDED_BYTES = 2**31


def print_answers(args: argparse.Namespace, when_loaded: Callable[[], None]) -> None:
    """`args` are those of `cute-lowbit generate`."""
    tokenizer = load_tokenizer(args.tokenizer or args.model)
    counts: tuple[int, ...] = ()
    if args.prompt is not None:  # A bad one should not cost a load, and a good one needs few kernels.
        counts = (1, len(_encode(tokenizer, [_said("user", args.prompt)], args.raw)))
    elif args.raw or not tokenizer.chat_template:
        reason = "--raw leaves out the chat template" if args.raw else "the tokenizer has no chat template"
        raise ValueError(f"{reason}, so there is no chat to hold; give --prompt")
    was_distributed = _process_count() > 0
    try:
        options = {name: getattr(args, name) for name in ("backend", "dtype", "quantize", "activations")}
        model = from_pretrained(
            args.model, device_map=args.device, _only_generates=True, _token_counts=counts, **options
        )
        when_loaded()
        may_expand = model.device.type == "cpu" and args.backend == "auto" and _process_count() < 2
        if may_expand and expansion.expand_if_small(model, _MOST_EXPANDED_BYTES):
            print(
                "expanded the weights for speed on a CPU; --backend torch keeps them packed", file=sys.stderr
            )
        _Answer(model, tokenizer, args).give()
    finally:
        if not was_distributed and _process_count():
            dist.destroy_process_group()


def _process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def _said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _encode(tokenizer: Any, messages: Messages, raw: bool) -> list[int]:
    chat, prompt = tokenizer.chat_template and not raw, messages[-1]["content"]
    if chat:
        try:
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the chat template fails: {error}; --raw goes without it") from error
    try:
        ids = tokenizer.encode(prompt, add_special_tokens=not chat)
    except Exception as error:  # The tokenizers library raises the base class.
        raise ValueError(f"the tokenizer can't encode the prompt: {error}") from error
    if not ids:
        raise ValueError("--prompt is empty; wanted at least one token")
    return ids


class _Printer(transformers.TextStreamer):
    """Leaves out the tokens that end an answer, and notes when each token came."""

    def __init__(self, tokenizer: Any, stops: list[int]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self.stops, self.speaks = stops, _process_count() < 2 or dist.get_rank() == 0
        self.times, self.tokens = [time.perf_counter()], list[int]()

    def put(self, value: torch.Tensor) -> None:
        if value.dim() == 1:  # The prompt has two.
            self.times.append(time.perf_counter())
            if int(value) not in self.stops:
                self.tokens.append(int(value))
                super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self.speaks:
            super().on_finalized_text(text, stream_end)


class _Answer:
    def __init__(self, model: Any, tokenizer: Any, args: argparse.Namespace) -> None:
        self.model, self.tokenizer, self.args = model, tokenizer, args
        config = model.generation_config
        configured = config.eos_token_id
        stops = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
        self.stops = [token for token in stops if token is not None]
        self.wanted = args.max_new_tokens or config.max_new_tokens or _USUAL_NEW_TOKENS
        self.limit = positions.limit(model.config) or sys.maxsize
        if args.temperature is not None:
            if args.temperature and not config.do_sample:
                config.top_k = config.top_k or 0  # transformers would keep the likeliest 50.
            config.do_sample, config.temperature = args.temperature > 0, args.temperature or None
        config.top_p = config.top_p if args.top_p is None else args.top_p
        config.max_length, config.eos_token_id = None, self.stops or None
        config.pad_token_id = next(iter(self.stops), None)
        config.num_return_sequences, config.return_dict_in_generate = 1, False

    def give(self) -> None:
        torch.manual_seed(self.args.seed)  # Every process has to choose the same tokens.
        if self.args.prompt is not None:
            self._reply(_encode(self.tokenizer, [_said("user", self.args.prompt)], self.args.raw))
        elif _process_count() > 1:
            raise ValueError("several processes can't share a chat's input; give --prompt")
        else:
            self._chat()

    def _chat(self) -> None:
        messages: Messages = []
        while True:
            if sys.stdin.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):
                return
            if not (line := line.removeprefix("\ufeff").strip()):
                continue
            kept = [*messages, _said("user", line)]
            # An answer needs room too, but not at the price of the whole conversation.
            most = self.limit - min(self.wanted, self.limit // 4)
            while len(prompt := _encode(self.tokenizer, kept, raw=False)) > most and len(kept) > 1:
                del kept[:2]
            if len(prompt) >= self.limit:
                print(f"that has {len(prompt)} tokens, and the model {self.limit} positions", file=sys.stderr)
                continue
            if len(kept) <= len(messages):
                print(f"forgot the oldest turns, to fit the model's {self.limit} positions", file=sys.stderr)
            messages = [*kept, _said("assistant", self._reply(prompt))]

    def _reply(self, prompt: list[int]) -> str:
        self._check(prompt)
        printer = _Printer(self.tokenizer, self.stops)
        try:
            self._generate(prompt, printer)
        except FloatingPointError:
            advice = "fp16 overflowed: try --dtype bfloat16. Or else " * (self.model.dtype == torch.float16)
            raise RuntimeError(f"the logits are NaN or infinite. {advice}a weight is not finite") from None
        except (torch.OutOfMemoryError, OSError):
            raise
        except Exception as error:  # Model code and processors fail in any way on values they don't expect.
            raise RuntimeError(
                f"generating failed; see config.json and generation_config.json: "
                f"{type(error).__name__}: {error}"
            ) from error
        if printer.speaks:
            print(_report(len(prompt), printer.times, self.model), file=sys.stderr)
        return self.tokenizer.decode(printer.tokens, skip_special_tokens=True)

    def _check(self, prompt: list[int]) -> None:
        vocabulary = self.model.config.get_text_config().vocab_size
        if max(prompt) >= vocabulary:
            raise ValueError(
                f"the tokenizer gives token {max(prompt)}, and the model has {vocabulary}; "
                "name the model's own with --tokenizer"
            )
        if len(prompt) >= self.limit:
            raise ValueError(
                f"--prompt has {len(prompt)} tokens; wanted fewer than the model's {self.limit} positions"
            )

    def _generate(self, prompt: list[int], printer: _Printer) -> None:
        model, config = self.model, self.model.generation_config
        ids = torch.tensor([prompt], device=model.device)
        config.max_new_tokens = min(self.wanted, self.limit - len(prompt))
        config.use_cache = not positions.goes_stale(
            model.config, len(prompt), len(prompt) + config.max_new_tokens
        )
        options = {"attention_mask": torch.ones_like(ids), "tokenizer": self.tokenizer}
        if (config.num_beams or 1) == 1:
            model.generate(ids, streamer=printer, **options)
            return
        for token in model.generate(ids, logits_processor=[refuse_nan], **options)[0, len(prompt) :]:
            printer.put(token.view(1).cpu())
        printer.end()


def _report(prompt: int, times: list[float], model: Any) -> str:
    steady, device = times[_WARM_UP:] if len(times) > _WARM_UP + 1 else times, model.device
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    memory = f"weights {weight_bytes / 2**20:.0f} MiB"
    if device.type == "cuda":
        memory += f", peak {torch.cuda.max_memory_allocated(device) / 2**20:.0f} MiB"
    else:
        unit = 2**20 if sys.platform == "darwin" else 2**10
        memory += f", process peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit:.0f} MiB"
    return (
        f"{prompt} prompt tokens in {times[1] - times[0]:.2f} s; {len(times) - 1} new tokens at "
        f"{(len(steady) - 1) / (steady[-1] - steady[0]):.1f} tokens/s on {device}; memory: {memory}"
    )
