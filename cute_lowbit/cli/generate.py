"""Generate text with a low-bit checkpoint, or with a dense one that is quantised on loading."""

import argparse
import gc
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from cute_lowbit.cli import options

# transformers imports these wherever they are installed, for images and metrics, and that takes seconds.
_UNUSED = ("sklearn", "scipy", "torchvision", "torchaudio")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder or hub id")
    add("--prompt", help="the text to answer or to continue; without it, chat on standard input")
    add("--quantize", choices=("int4", "int8", "nvfp4", "mxfp4"), help="round a dense model while loading it")
    add("--activations", choices=("exact", "fp4", "auto"), help="of FP4 layers; default: the checkpoint's")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--max-new-tokens", type=int, metavar="N", help="default: the checkpoint's, or 128")
    add("--temperature", type=float, help="0 takes the likeliest token; default: the checkpoint's way")
    add("--top-p", type=float, help="sample within this much probability; default: the checkpoint's")
    add("--seed", type=int, default=0, help="for sampling; default: %(default)s")
    add("--device", default="auto", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    add("--dtype", choices=options.DTYPES, help="of the activations")
    add("--backend", default="auto", help="mma, wgmma, tcgen05, wmma or torch; default: auto")
    add("--tokenizer", help="a folder or hub id, for a checkpoint that has none")


def run(args: argparse.Namespace) -> int:
    if args.max_new_tokens is not None and args.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens is {args.max_new_tokens}; wanted at least 1")
    if args.temperature is not None and not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature is {args.temperature}; wanted 0 or more")
    if args.top_p is not None and not 0 < args.top_p <= 1:
        raise ValueError(f"--top-p is {args.top_p}; wanted more than 0 and at most 1")
    try:
        (args.prompt or "").encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"--prompt is not valid UTF-8, from character {error.start + 1} on") from error
    with ExitStack() as loading:
        with _quick_imports():
            import torch

            from cute_lowbit import checkpoints
            from cute_lowbit.runtime import workshop

            if args.device != "cpu" and torch.cuda.is_available():
                loading.enter_context(workshop.standing_by())
            checkpoints.require_extra()
            from cute_lowbit.cli import answer
        answer.print_answers(args, when_loaded=loading.close)
    return 0


@contextmanager
def _quick_imports() -> Iterator[None]:
    """A transformers that is first imported inside takes the unused packages for absent, from then on."""
    hidden = [name for name in _UNUSED if not {name, "transformers"} & sys.modules.keys()]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()  # Looking for garbage takes a tenth of the time.
    try:
        yield
    finally:
        gc.enable()
        for name in hidden:
            del sys.modules[name]
