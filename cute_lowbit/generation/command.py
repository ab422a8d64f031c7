"""`cute-lowbit generate`."""

import argparse
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from cute_lowbit.checkpoints import from_pretrained, require_extra
from cute_lowbit.runtime.devices import BACKENDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint's folder or hub id")
    parser.add_argument("--prompt", required=True, help="the text to answer or to continue")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    parser.add_argument("--max-new-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest token")
    parser.add_argument("--top-p", type=float, default=1.0, help="sample within this much probability")
    parser.add_argument("--seed", type=int, default=0, help="for sampling; default: %(default)s")
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N; default: a GPU if there is one"
    )
    parser.add_argument("--dtype", choices=("float16", "bfloat16", "float32"), help="of the activations")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--tokenizer", help="a folder or hub id, for a checkpoint that has none")


def run(args: argparse.Namespace) -> int:
    if args.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens is {args.max_new_tokens}; wanted at least 1")
    if not 0 <= args.temperature < float("inf"):
        raise ValueError(f"--temperature is {args.temperature}; wanted 0 or more")
    if not 0 < args.top_p <= 1:
        raise ValueError(f"--top-p is {args.top_p}; wanted more than 0 and at most 1")
    require_extra()
    from cute_lowbit.checkpoints.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(args.tokenizer or args.model)
    ids = _encode(tokenizer, args.prompt, args.raw)
    was_distributed = dist.is_available() and dist.is_initialized()
    try:
        model = from_pretrained(args.model, backend=args.backend, device_map=args.device, dtype=args.dtype)
        _generate(model, tokenizer, ids, args)
    finally:
        if not was_distributed and dist.is_available() and dist.is_initialized():
            dist.destroy_process_group()
    return 0


def _encode(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    chat = tokenizer.chat_template and not raw
    if chat:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if not (ids := tokenizer.encode(prompt, add_special_tokens=not chat)):
        raise ValueError("--prompt is empty; wanted at least one token")
    return ids


def _generate(model: Any, tokenizer: Any, prompt: list[int], args: argparse.Namespace) -> None:
    import transformers

    from cute_lowbit.generation.loop import WARM_UP, Sampling, decode
    from cute_lowbit.generation.runners import runner_for

    count, device = _room(model.config, prompt, args.max_new_tokens), model.device
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    configured = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    shared = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    speaks = not shared or dist.get_rank() == 0
    runner = runner_for(model, len(prompt) + count, args.backend)
    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)

    torch.manual_seed(args.seed)  # Every process has to choose the same tokens.
    sampling, times = Sampling(args.temperature, args.top_p), [time.perf_counter()]
    for chosen in decode(runner, torch.tensor([prompt], device=device), count, sampling, graph=not shared):
        token = chosen[0].cpu()
        times.append(time.perf_counter())
        if int(token) in stops:
            break
        if speaks:
            streamer.put(token)
    if speaks:
        streamer.end()
        print(_report(len(prompt), times, WARM_UP, weight_bytes, device), file=sys.stderr)


def _room(config: Any, prompt: list[int], wanted: int) -> int:
    """How many tokens to make, so that none lies beyond the positions that the model has."""
    config = config.get_text_config()
    if max(prompt) >= config.vocab_size:
        raise ValueError(
            f"the tokenizer gives token {max(prompt)}, and the model has {config.vocab_size}; "
            "name the model's own with --tokenizer"
        )
    limit = getattr(config, "max_position_embeddings", None) or len(prompt) + wanted
    if len(prompt) >= limit:
        raise ValueError(
            f"--prompt has {len(prompt)} tokens; wanted fewer than the model's {limit} positions"
        )
    return min(wanted, limit - len(prompt))


def _report(prompt: int, times: list[float], warm_up: int, weight_bytes: int, device: torch.device) -> str:
    """`times` are the start, and then the arrival of each token."""
    steady = times[warm_up:] if len(times) > warm_up + 1 else times
    memory = f"weights {weight_bytes / 2**20:.0f} MiB"
    if device.type == "cuda":
        memory += f", peak {torch.cuda.max_memory_allocated(device) / 2**20:.0f} MiB"
    elif os.name == "posix":
        import resource

        unit = 2**20 if sys.platform == "darwin" else 2**10
        memory += f", process peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit:.0f} MiB"
    return (
        f"{prompt} prompt tokens in {times[1] - times[0]:.2f} s; {len(times) - 1} new tokens at "
        f"{(len(steady) - 1) / (steady[-1] - steady[0]):.1f} tokens/s on {device}; memory: {memory}"
    )
