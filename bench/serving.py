"""`python -m bench.serving`: one vLLM engine on a random 4-bit GPTQ model, with our kernels or its own.

Run it once for each choice of `--kernels`, and compare. With `--folder` the engines hold the same weights, so
their `likeliest` tokens should agree.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.models import MODELS

BATCHES = (1, 16, 64)
PROMPT, FEW_STEPS, STEPS, PREFILL = 128, 16, 112, 2048
KERNELS = {
    "cute_lowbit": {"quantization": "cute_lowbit"},
    "marlin": {"linear_backend": "marlin"},
    "default": {},
}
CONFIGS = {
    "llama": MODELS["Llama-3-8B, act-order GPTQ"].config | {"architectures": ["LlamaForCausalLM"]},
    "qwen": MODELS["Qwen3-30B-A3B, GPTQ"].config | {"architectures": ["Qwen3MoeForCausalLM"]},
}
_SHARED = {"head_dim": 128, "max_position_embeddings": 8192, "dtype": "float16"}


class Worker:
    """vLLM mixes this into its own."""

    def draw_weights(self: Any) -> None:
        """Its dummy weights are tiny or unset, so every token would go to the same experts."""
        for name, held in self.get_model().named_parameters():
            if not held.is_floating_point():
                if "qweight" in name:
                    held.data.random_(-(2**31), 2**31)
            elif "norm" in name:
                held.data.fill_(1)
            elif "scales" in name and held.dim() > 1:  # vLLM's own, drawn as our plug-in draws them.
                held.data.normal_(std=(128 * held.shape[-2]) ** -0.5 / 8)
            else:
                held.data.normal_(std=1.0 if "embed" in name else 0.02)


def start(name: str, kernels: str, folder: Path | None, **changes: Any) -> Any:
    from vllm import LLM

    if is_dummy := folder is None:
        folder = Path(tempfile.mkdtemp())
        settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
        # Without files, vLLM packs only the layers that are named.
        settings["modules_in_block_to_quantize"] = [f"{x}_proj" for x in (*"qkvo", "gate", "up", "down")]
        config = _SHARED | CONFIGS[name] | changes | {"quantization_config": settings}
        (folder / "config.json").write_text(json.dumps(config))
    llm = LLM(
        str(folder),
        load_format="dummy" if is_dummy else "auto",
        worker_extension_cls="bench.serving.Worker",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=PREFILL + PROMPT,
        max_num_batched_tokens=PREFILL + PROMPT,
        max_num_seqs=max(BATCHES),
        # Just enough, so that several engines can share a GPU.
        kv_cache_memory_bytes=9 * 2**28,
        gpu_memory_utilization=0.03,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        **KERNELS[kernels],
    )
    if is_dummy:
        llm.collective_rpc("draw_weights")
    return llm


def _generate(llm: Any, draws: random.Random, batch: int, prompt: int, new: int, **options: Any) -> list:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": draws.sample(range(32000), prompt)} for _ in range(batch)]
    sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **options)
    return [each.outputs[0] for each in llm.generate(prompts, sampling, use_tqdm=False)]


def likeliest(llm: Any) -> list[list[tuple[int, float]]]:
    """Greedy tokens with their log-probabilities, after fixed prompts, through every captured graph."""
    outputs = (
        each for batch in BATCHES for each in _generate(llm, random.Random(0), batch, 24, 4, logprobs=0)
    )
    return [[(t, step[t].logprob) for t, step in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs]


def measure(llm: Any) -> dict[str, float]:
    """A step is the difference between a long and a short request, which takes the prompts out."""
    draws = random.Random(1)

    def seconds(repeats: int, *request: int) -> float:
        times = []
        for _ in range(repeats):
            began = time.perf_counter()
            _generate(llm, draws, *request)
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    row = {}
    for batch in BATCHES:
        short, long = (seconds(3, batch, PROMPT, new) for new in (FEW_STEPS, FEW_STEPS + STEPS))
        row[f"tokens_per_s_{batch}"] = batch * STEPS / (long - short)
    return row | {"prefill_ms": 1000 * seconds(7, 1, PREFILL, 1)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("model", choices=CONFIGS, help="Llama-3-8B or Qwen3-30B-A3B")
    parser.add_argument("--kernels", choices=KERNELS, default="cute_lowbit")
    parser.add_argument("--folder", type=Path, help="a checkpoint, in place of the model's dummy weights")
    args = parser.parse_args(argv)
    llm = start(args.model, args.kernels, args.folder)
    print(json.dumps({"likeliest": likeliest(llm), **measure(llm)}))


if __name__ == "__main__":
    main()
