"""`python -m bench.lora`: a LoRA step of a random Llama-3-8B in int4, against the dense bf16 model's.

PEFT adapts every projection. A step is the forward pass with its loss, the backward pass, and AdamW.
"""

import argparse
import gc
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.utils.benchmark import timer

from cute_lowbit import GPTQLinear

LLAMA_3_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_WARM_UP = 2


def build(is_packed: bool, device: str, rank: int, sizes: dict[str, int]) -> Any:
    """Both models hold the same rounded weights and the same adapters, so their losses should agree."""
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(**sizes, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name in [name for name, _ in model.named_modules() if name.endswith("_proj")]:
        dense = model.get_submodule(name)
        packed = GPTQLinear.from_float(dense.weight).bfloat16()
        if is_packed:
            model.set_submodule(name, packed)
        else:
            dense.weight.data.copy_(packed.dequantize())
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    # In fp32, which is PEFT's default, the adapters would take much of the time of both models.
    return peft.get_peft_model(model, lora, autocast_adapter_dtype=False).bfloat16().train()


def measure(model: Any, tokens: int, steps: int) -> dict[str, Any]:
    generator, on_gpu = torch.Generator().manual_seed(0), model.device.type == "cuda"
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=generator).to(model.device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3, fused=True)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds, losses = [], []
    for _ in range(_WARM_UP + steps):
        start = timer()  # It waits for the GPU.
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(timer() - start)
        losses.append(loss.item())
    if not losses[-1] < losses[0]:
        raise RuntimeError(f"the loss did not fall: {losses}")
    peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
    return {"step_ms": 1000 * statistics.median(seconds[_WARM_UP:]), "peak_gib": peak, "losses": losses}


def record_of(device: str, tokens: int, rank: int, steps: int, sizes: dict[str, int]) -> dict[str, Any]:
    rows = {}
    for impl in ("cute_lowbit", "dense"):
        rows[impl] = measure(build(impl != "dense", device, rank, sizes), tokens, steps)
        gc.collect()
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "versions": {package.__name__: str(package.__version__) for package in (torch, transformers, peft)},
        "sizes": {"tokens": tokens, "rank": rank, **sizes},
        "rows": rows,
    }


def table(record: dict[str, Any]) -> str:
    lines = ["| Weights | Step, ms | Peak GiB | First loss | Last loss |", "| --- |" + " ---: |" * 4]
    for impl, row in record["rows"].items():
        ratio = row["step_ms"] / record["rows"]["dense"]["step_ms"]
        peak = "" if row["peak_gib"] is None else f"{row['peak_gib']:.2f}"
        losses = f"{row['losses'][0]:.3f} | {row['losses'][-1]:.3f}"
        lines.append(f"| {impl} | {row['step_ms']:.1f} ({ratio:.2f}x) | {peak} | {losses} |")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.lora", description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10, help="that are timed")
    parser.add_argument("--out", type=Path, help="a JSON file for the record")
    args = parser.parse_args(argv)
    if args.tokens < 2 or min(args.rank, args.steps) < 1:
        parser.error("wanted at least 2 tokens, and a positive rank and count of steps")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and PyTorch finds none")
    record = record_of("cuda", args.tokens, args.rank, args.steps, LLAMA_3_8B)
    print(table(record))
    if args.out:
        args.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
