"""`python -m bench.models`: whole models of the real sizes, low-bit against dense, in one decode loop.

The weights are random, and made on the device. `--table` rewrites the table in docs/models.md.
"""

import argparse
import gc
import json
import re
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from cute_lowbit import BitLinear, GPTQLinear
from cute_lowbit.formats.bitnet.format import BitNet
from cute_lowbit.generation.loop import WARM_UP, decode
from cute_lowbit.generation.runners import FusedRunner
from cute_lowbit.measure.records import Record
from cute_lowbit.measure.timing import time_calls

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench" / "results" / "models"
BEGIN, END = "<!-- models:begin -->", "<!-- models:end -->"
BATCHES = (1, 16)
TOY_VOCABULARY = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
_GROUP = 128


class Sizes(NamedTuple):
    prompt: int = 128
    new_tokens: int = 128
    prefill: int = 2048


class Model(NamedTuple):
    config: dict[str, Any]
    dtype: torch.dtype
    packed: Callable[[int, int, str], torch.nn.Module]
    """Makes an N x K layer on a device."""


def _ternary(n: int, k: int, device: str) -> torch.nn.Module:
    w = torch.randint(-1, 2, (n, k), dtype=torch.int8, device=device)
    return BitLinear._holding(
        BitNet.from_ternary(w, torch.tensor([k**-0.5], device=device), quantises_in_fp32=True)
    )


def _act_order(n: int, k: int, device: str) -> torch.nn.Module:
    """Layers of one K have the same order, as those that share an input do."""
    order = torch.randperm(k, generator=torch.Generator().manual_seed(k))
    qweight = torch.randint(-(2**31), 2**31, (k // 8, n), dtype=torch.int32, device=device)
    qzeros = torch.full((k // _GROUP, n // 8), 0x77777777, dtype=torch.int32, device=device)
    scales = ((torch.rand(k // _GROUP, n, device=device) + 0.5) / (16 * k**0.5)).half()
    config = {"bits": 4, "group_size": _GROUP, "sym": True, "desc_act": True}
    return GPTQLinear(qweight, qzeros, scales, (order // _GROUP).to(device), config=config)


def _dense(dtype: torch.dtype, n: int, k: int, device: str) -> torch.nn.Module:
    return torch.nn.Linear(k, n, bias=False, dtype=dtype, device=device)


def _config(
    model_type: str, layers: int, hidden: int, inner: int, heads: int, key_heads: int
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": 128256,
        "tie_word_embeddings": model_type == "bitnet",
    }


MODELS = {
    "BitNet-2B4T": Model(_config("bitnet", 30, 2560, 6912, 20, 5), torch.bfloat16, _ternary),
    "Llama-3-8B, act-order GPTQ": Model(_config("llama", 32, 4096, 14336, 32, 8), torch.float16, _act_order),
}


def build(model: Model, low_bit: bool, device: str, **overrides: Any) -> FusedRunner:
    config = transformers.AutoConfig.for_model(**{**model.config, **overrides})
    with torch.device("meta"):
        made = transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype)
    make = model.packed if low_bit else partial(_dense, model.dtype)
    projections = {n: m.weight.shape for n, m in made.named_modules() if n.endswith("_proj")}
    for name in projections:
        made.set_submodule(name, torch.nn.Identity())
    made.to_empty(device=device).requires_grad_(False).tie_weights()
    for parameter in made.parameters():
        parameter.normal_(std=0.02).add_(parameter.dim() == 1)
    made.model.rotary_emb = type(made.model.rotary_emb)(config).to(device)
    for name, (n, k) in projections.items():
        made.set_submodule(name, make(n, k, device))
    return FusedRunner(made)


def _now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _step_seconds(runner: FusedRunner, ids: torch.Tensor, sizes: Sizes) -> float:
    tokens = decode(runner, ids, WARM_UP + sizes.new_tokens)
    list(islice(tokens, WARM_UP))
    start = _now(ids.device.type)
    *_, last = islice(tokens, sizes.new_tokens)
    seconds = _now(ids.device.type) - start
    if not runner.step(last).isfinite().all():
        raise RuntimeError("the logits are not finite")
    return seconds / sizes.new_tokens


def _prefill_seconds(runner: FusedRunner, ids: torch.Tensor) -> float:
    times = []
    for _ in range(4):
        start = _now(ids.device.type)
        runner.prefill(ids, ids.shape[1])
        times.append(_now(ids.device.type) - start)
    return statistics.median(times[1:])


def _projection_seconds(runner: FusedRunner, dtype: torch.dtype) -> float:
    """A graph of one step's projections alone, with their quantisers and gathers."""
    layers = list(runner.projections())
    inputs = {
        k: torch.randn(1, k, dtype=dtype, device="cuda") for k in {layer.in_features for layer in layers}
    }
    return time_calls([lambda: [layer(inputs[layer.in_features]) for layer in layers][-1]]) / 1e6


@torch.inference_mode()
def measure(model: Model, low_bit: bool, device: str, sizes: Sizes, **overrides: Any) -> dict[str, float]:
    runner = build(model, low_bit, device, **overrides)

    def prompt(batch: int, tokens: int) -> torch.Tensor:
        return torch.randint(runner.head.out_features, (batch, tokens), device=device)

    row = {}
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    row["prefill_ms"] = 1000 * _prefill_seconds(runner, prompt(1, sizes.prefill))
    if device == "cuda":
        row["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    for batch in BATCHES:
        row[f"tokens_per_s_{batch}"] = batch / _step_seconds(runner, prompt(batch, sizes.prompt), sizes)
    row["tokens_per_s_long"] = 1 / _step_seconds(runner, prompt(1, sizes.prefill), sizes)
    if device == "cuda":
        row["outside_projections"] = 1 - _projection_seconds(runner, model.dtype) * row["tokens_per_s_1"]
    return row


def record_of(device: str, sizes: Sizes, **overrides: Any) -> dict[str, Any]:
    rows = []
    for name, model in MODELS.items():
        for impl in ("cute_lowbit", "dense"):
            torch.manual_seed(0)
            measured = measure(model, impl != "dense", device, sizes, **overrides)
            rows.append({"model": name, "impl": impl, **{k: round(v, 3) for k, v in measured.items()}})
            print(rows[-1], flush=True)
            gc.collect()
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "versions": {"torch": str(torch.__version__), "transformers": transformers.__version__},
        "sizes": sizes._asdict(),
        "rows": rows,
    }


def table(record: dict[str, Any]) -> str:
    sizes = Sizes(**record["sizes"])
    columns = {
        **{f"tokens_per_s_{batch}": (f"Tokens/s, batch {batch}", "{:.0f}") for batch in BATCHES},
        "tokens_per_s_long": (f"Tokens/s, batch 1, after {sizes.prefill}", "{:.0f}"),
        "prefill_ms": (f"Prefill of {sizes.prefill}, ms", "{:.1f}"),
        "peak_gib": ("Peak GiB", "{:.2f}"),
        "outside_projections": ("Step outside the projections", "{:.0%}"),
    }
    dense = {row["model"]: row for row in record["rows"] if row["impl"] == "dense"}
    lines = [["Model", *(title for title, _ in columns.values())], ["---"] + ["---:"] * len(columns)]
    for row in record["rows"]:
        rival = dense[row["model"]]
        dtype = str(MODELS[row["model"]].dtype).removeprefix("torch.")
        lines.append([f"the same shape, dense {dtype}" if row is rival else row["model"]])
        for key, (_, form) in columns.items():
            ratio = (
                f" ({row[key] / rival[key]:.2f}x)" if key.startswith("tokens") and row is not rival else ""
            )
            lines[-1].append(form.format(row[key]) + ratio if key in row else "")
    versions = ", ".join(f"{package} {version}" for package, version in record["versions"].items())
    caption = (
        f"{record['device']}, {versions}. {sizes.new_tokens} new tokens are timed, "
        f"after a prompt of {sizes.prompt} unless the column says otherwise."
    )
    return "\n".join([caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


def update_docs(results: Path, page: Path = ROOT / "docs" / "models.md") -> None:
    tables = [table(json.loads(path.read_bytes())) for path in sorted(results.glob("*.json"))]
    if not tables:
        raise ValueError(f"{results} holds no record; run `python -m bench.models` on a GPU first")
    block = "\n\n".join([BEGIN, *tables, END])
    text = re.sub(f"{BEGIN}.*?{END}", lambda _: block, page.read_text(encoding="utf-8"), flags=re.DOTALL)
    page.write_text(text, encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder of records")
    parser.add_argument("--table", action="store_true", help="measure nothing; put the records in the docs")
    args = parser.parse_args(argv)
    if args.table:
        return update_docs(args.out)
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and PyTorch finds none")
    record = record_of("cuda", Sizes())
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / Record(record["device"]).file_name()).write_text(json.dumps(record, indent=1) + "\n")
    print(table(record))


if __name__ == "__main__":
    main()
