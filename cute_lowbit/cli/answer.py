"""Answering one prompt as the checkpoint's generation config says, with transformers' own processors."""

import argparse
import resource
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers

from cute_lowbit.checkpoints import expansion, from_pretrained
from cute_lowbit.checkpoints.tokenizer import load_tokenizer
from cute_lowbit.generation import positions
from cute_lowbit.generation.loop import WARM_UP, decode
from cute_lowbit.generation.model_plans import warm_up_runner
from cute_lowbit.generation.runners import runner_for

_USUAL_NEW_TOKENS = 128
_MOST_EXPANDED_BYTES = 2**31


def print_answer(args: argparse.Namespace) -> None:
    """`args` are those of `cute-lowbit generate`."""
    tokenizer = load_tokenizer(args.tokenizer or args.model)
    prompt = _encode(tokenizer, args.prompt, args.raw)
    was_distributed = _process_count() > 0
    try:
        options = {name: getattr(args, name) for name in ("backend", "dtype", "quantize", "activations")}
        model = from_pretrained(args.model, device_map=args.device, **options)
        # A CPU has no kernels, and would expand every layer again for every token.
        may_expand = model.device.type == "cpu" and args.backend == "auto" and _process_count() < 2
        if may_expand and expansion.expand_if_small(model, _MOST_EXPANDED_BYTES):
            print(
                "expanded the weights for speed on a CPU; --backend torch keeps them packed", file=sys.stderr
            )
        _Answer(model, tokenizer, prompt, args).give()
    finally:
        if not was_distributed and _process_count():
            dist.destroy_process_group()


def _process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def _encode(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    chat = tokenizer.chat_template and not raw
    if chat:
        messages = [{"role": "user", "content": prompt}]
        try:
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the chat template fails: {error}; --raw goes without it") from error
    try:
        ids = tokenizer.encode(prompt, add_special_tokens=not chat)
    except Exception as error:  # The tokenizers library raises the base class.
        raise ValueError(f"the tokenizer can't encode --prompt: {error}") from error
    if not ids:
        raise ValueError("--prompt is empty; wanted at least one token")
    return ids


def _check_finite(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    if not logits.amax(dim=-1).isfinite().all():
        raise FloatingPointError
    return logits


class _Answer:
    def __init__(self, model: Any, tokenizer: Any, prompt: list[int], args: argparse.Namespace) -> None:
        self.model, self.tokenizer, self.prompt, self.args = model, tokenizer, prompt, args
        configured = model.generation_config.eos_token_id
        stops = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
        self.stops = [token for token in stops if token is not None]
        self.speaks = _process_count() < 2 or dist.get_rank() == 0
        self.streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
        self.times: list[float] = []
        """The start, and then the arrival of each token."""
        self.warm_up = 0

    def give(self) -> None:
        model, device, dtype = self.model, self.model.device, self.model.dtype
        weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        ids, count = torch.tensor([self.prompt], device=device), self._room()
        torch.manual_seed(self.args.seed)  # Every process has to choose the same tokens.
        try:
            self._generate(ids, count)
        except FloatingPointError:
            advice = "fp16 overflowed: try --dtype bfloat16. Or else " * (dtype == torch.float16)
            raise RuntimeError(f"the logits are NaN or infinite. {advice}a weight is not finite") from None
        except (torch.OutOfMemoryError, OSError):
            raise
        except Exception as error:  # Model code and processors fail in any way on values they don't expect.
            raise RuntimeError(
                f"generating failed; see config.json and generation_config.json: "
                f"{type(error).__name__}: {error}"
            ) from error
        finally:
            if self.speaks and len(self.times) > 1:
                self.streamer.end()
        if self.speaks:
            print(_report(len(self.prompt), self.times, self.warm_up, weight_bytes, device), file=sys.stderr)

    def _room(self) -> int:
        """How many tokens to make, so that none lies beyond the positions that the model has."""
        prompt, vocabulary = self.prompt, self.model.config.get_text_config().vocab_size
        if max(prompt) >= vocabulary:
            raise ValueError(
                f"the tokenizer gives token {max(prompt)}, and the model has {vocabulary}; "
                "name the model's own with --tokenizer"
            )
        wanted = self.args.max_new_tokens or self.model.generation_config.max_new_tokens or _USUAL_NEW_TOKENS
        limit = positions.limit(self.model.config) or len(prompt) + wanted
        if len(prompt) >= limit:
            raise ValueError(
                f"--prompt has {len(prompt)} tokens; wanted fewer than the model's {limit} positions"
            )
        return min(wanted, limit - len(prompt))

    def _generate(self, ids: torch.Tensor, count: int) -> None:
        config, args = self.model.generation_config, self.args
        if args.temperature is not None:
            if args.temperature and not config.do_sample:
                config.top_k = config.top_k or 0  # transformers would keep the likeliest 50.
            config.do_sample, config.temperature = args.temperature > 0, args.temperature or None
        config.top_p = config.top_p if args.top_p is None else args.top_p
        config.max_new_tokens, config.max_length, config.eos_token_id = count, None, self.stops or None
        config.pad_token_id = next(iter(self.stops), None)
        config.num_return_sequences, config.return_dict_in_generate = 1, False
        strings, config.stop_strings = config.stop_strings, None
        criteria = [transformers.StopStringCriteria(self.tokenizer, strings)] if strings else []
        options = {
            "attention_mask": torch.ones_like(ids),
            "logits_processor": transformers.LogitsProcessorList([_check_finite]),
            "stopping_criteria": transformers.StoppingCriteriaList(criteria),
        }
        if (config.num_beams or 1) == 1 and config.guidance_scale in (None, 1):
            config.use_cache, config.cache_implementation = False, None  # The runner has its own.
            self.model.generate(ids, custom_generate=self._loop, **options)
        else:
            config.use_cache = positions.is_fixed(self.model.config)
            self.times.append(time.perf_counter())
            for token in self.model.generate(ids, **options)[0, ids.shape[1] :]:
                self._say(token.view(1).cpu())

    def _loop(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> torch.Tensor:
        """Takes the place of transformers' sampling loop."""
        text, count = input_ids, generation_config.max_new_tokens

        def choose(logits: torch.Tensor) -> torch.Tensor:
            scores = logits_processor(text, logits.float())
            if generation_config.do_sample:
                return torch.multinomial(scores.softmax(dim=-1), 1)
            return scores.argmax(dim=-1, keepdim=True)

        runner = runner_for(model, text.shape[1] + count, self.args.backend)
        if input_ids.is_cuda:
            warm_up_runner(runner, model.config)
        self.times, self.warm_up = [time.perf_counter()], WARM_UP
        for token in decode(runner, input_ids, count, choose, graph=_process_count() < 2):
            text = torch.cat([text, token], dim=1)
            self._say(token[0].cpu())
            if stopping_criteria(text, None).all():
                break
        return text

    def _say(self, token: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.speaks and int(token) not in self.stops:
            self.streamer.put(token)


def _report(prompt: int, times: list[float], warm_up: int, weight_bytes: int, device: torch.device) -> str:
    steady = times[warm_up:] if len(times) > warm_up + 1 else times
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
