"""`python -m bench.cpu MODEL`: `generate` on one core, with packed layers and with the dense model's."""

import argparse
import copy
import time
from typing import Any

import torch
import transformers

from cute_lowbit import BitLinear, FP4Linear, GPTQLinear

LAYERS: dict[str, Any] = {"int4": GPTQLinear, "nvfp4": FP4Linear, "bitnet": BitLinear}
PROMPT, NEW_TOKENS, ROUNDS = 32, 16, 3


def packed(dense: Any, layer: Any, backend: str) -> Any:
    model = copy.deepcopy(dense)
    for name, module in dense.get_decoder().named_modules():
        if isinstance(module, torch.nn.Linear):
            made = layer.from_float(module.weight, module.bias, backend=backend)
            model.get_decoder().set_submodule(name, made)
    return model


def _seconds(model: Any, tokens: int) -> float:
    """Of this process, which others on the machine disturb less than they do the clock."""
    start = time.process_time()
    model.generate(torch.arange(PROMPT)[None], max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a dense checkpoint's folder or hub id")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--backend", choices=("auto", "torch"), default="auto")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dense = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    models = {"dense": dense} | {name: packed(dense, layer, args.backend) for name, layer in LAYERS.items()}
    rounds = [[[_seconds(m, n) for n in (1, 1 + NEW_TOKENS)] for m in models.values()] for _ in range(ROUNDS)]
    prompts, wholes = 1000 * torch.tensor(rounds).amin(0).T
    tokens = (wholes - prompts) / NEW_TOKENS
    print(f"| Weights | Prompt of {PROMPT}, ms | Each later token, ms |\n|---|---:|---:|")
    for name, prompt, token in zip(models, prompts, tokens, strict=True):
        print(
            f"| {name} | {prompt:.0f} ({prompt / prompts[0]:.1f}x) | {token:.0f} ({token / tokens[0]:.2f}x) |"
        )


if __name__ == "__main__":
    main()
