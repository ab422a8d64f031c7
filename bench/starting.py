"""`python -m bench.starting`: seconds from `cute-lowbit generate` to its first word, for Llama-3-8B.

The folder holds random 4-bit GPTQ weights, and `bench.serving --folder` takes it too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from bench.models import GROUP, MODELS, random_int4

_PROMPT = " ".join(f"w{index}" for index in range(24))


def write_folder(folder: Path, device: str, act_order: bool = True, **overrides: Any) -> None:
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": act_order}
    config = transformers.AutoConfig.for_model(**MODELS["Llama-3-8B, act-order GPTQ"].config | overrides)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tensors: dict[str, torch.Tensor] = {}
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            parts = random_int4(len(weight), weight.shape[1], device, act_order)
            tensors |= {name.removesuffix("weight") + part: each.cpu() for part, each in parts.items()}
        else:
            drawn = 0.02 * torch.randn(weight.shape, device=device) + name.endswith("norm.weight")
            tensors[name] = drawn.half().cpu()
    config.update({"architectures": [type(model).__name__], "dtype": "float16", "eos_token_id": None})
    config.update({"quantization_config": settings, "max_position_embeddings": 8192})
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, "w0")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def seconds_to_first_word(folder: Path, cache: Path) -> float:
    command = [sys.executable, "-m", "cute_lowbit.cli", "generate", str(folder), "--prompt", _PROMPT]
    environment, began = os.environ | {"CUTE_LOWBIT_CACHE": str(cache)}, time.perf_counter()
    with subprocess.Popen(
        [*command, "--max-new-tokens", "8"], stdout=subprocess.PIPE, env=environment
    ) as run:
        assert run.stdout is not None
        first, seconds = run.stdout.read(1), time.perf_counter() - began
        run.stdout.read()
    if run.returncode or not first:
        raise RuntimeError(f"the command gave no answer, and ended with status {run.returncode}")
    return seconds


def measure(folder: Path) -> dict[str, float]:
    """With an empty kernel cache, and then with what that left in it."""
    with tempfile.TemporaryDirectory() as cache:
        return {name: round(seconds_to_first_word(folder, Path(cache)), 1) for name in ("cold_s", "warm_s")}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.starting", description=__doc__)
    parser.add_argument("folder", type=Path, help="a checkpoint; where there is none, 5.3 GiB are written")
    folder = parser.parse_args(argv).folder
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and PyTorch finds none")
    if not folder.exists():
        write_folder(folder, "cuda")
    print(json.dumps(measure(folder)))


if __name__ == "__main__":
    main()
