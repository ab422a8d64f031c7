"""`python -m bench.models`: whole models of the real sizes, low-bit against dense, through `model.generate`.

The weights are random, and made on the device. `--table` rewrites the tables in docs/generation-speed.md.
"""

import argparse
import copy
import gc
import json
import re
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from cute_lowbit import BitLinear, Experts, FP4Linear, GPTQLinear
from cute_lowbit.checkpoints.plans import choice_for, warm_up_model
from cute_lowbit.checkpoints.quantizer import Quantizer, StoredConfig
from cute_lowbit.formats.bitnet.format import BitNet
from cute_lowbit.generation.blocks import Mlp
from cute_lowbit.generation.engine import engine_of
from cute_lowbit.measure.records import Record
from cute_lowbit.measure.timing import time_calls

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench" / "results" / "models"
BEGIN, END = "<!-- models:begin -->", "<!-- models:end -->"
BATCHES = (1, 16, 64)
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
"""transformers adds its default, a top-k of 50."""
FLOOR_BYTES_PER_S = 3e12
GROUP = 128


class Sizes(NamedTuple):
    prompt: int = 128
    new_tokens: int = 128
    prefill: int = 2048
    longest: int = 32768


Maker = Callable[[int, int, str], Any]
"""Makes an N x K layer on a device."""


class Model(NamedTuple):
    config: dict[str, Any]
    dtype: torch.dtype
    packed: Maker | None
    """None leaves the projections dense."""
    expert: Maker | None = None


def _ternary(n: int, k: int, device: str) -> torch.nn.Module:
    w = torch.randint(-1, 2, (n, k), dtype=torch.int8, device=device)
    return BitLinear._holding(
        BitNet.from_ternary(w, torch.tensor([k**-0.5], device=device), quantises_in_fp32=True)
    )


def random_int4(n: int, k: int, device: str, act_order: bool) -> dict[str, torch.Tensor]:
    """Layers of one K have the same order, as those that share an input do."""
    order = torch.randperm(k, generator=torch.Generator().manual_seed(k)) if act_order else torch.arange(k)
    qweight = torch.randint(-(2**31), 2**31, (k // 8, n), dtype=torch.int32, device=device)
    qzeros = torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32, device=device)
    # With one sign, the codes' mean would build up until all tokens went to the same experts.
    scales = (torch.randn(k // GROUP, n, device=device) / (16 * k**0.5)).half()
    return {
        "qweight": qweight,
        "qzeros": qzeros,
        "scales": scales,
        "g_idx": (order // GROUP).int().to(device),
    }


def _int4(n: int, k: int, device: str, act_order: bool = False) -> torch.nn.Module:
    config = {"bits": 4, "group_size": GROUP, "sym": True, "desc_act": act_order}
    tensors: dict[str, Any] = random_int4(n, k, device, act_order)
    return GPTQLinear(**tensors, config=config)


def _mxfp4(n: int, k: int, device: str) -> torch.nn.Module:
    weight, bias = (torch.randn(shape, device=device).bfloat16() / k**0.5 for shape in ((n, k), (n,)))
    return FP4Linear.from_float(weight, bias, format="mxfp4")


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


_QWEN3_MOE = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_GPT_OSS = {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
MODELS = {
    "BitNet-2B4T": Model(_config("bitnet", 30, 2560, 6912, 20, 5), torch.bfloat16, _ternary),
    "Llama-3-8B, act-order GPTQ": Model(
        _config("llama", 32, 4096, 14336, 32, 8), torch.float16, partial(_int4, act_order=True)
    ),
    "Qwen3-30B-A3B, GPTQ": Model(
        _config("qwen3_moe", 48, 2048, 6144, 32, 4) | _QWEN3_MOE | {"head_dim": 128, "vocab_size": 151936},
        torch.float16,
        _int4,
        _int4,
    ),
    "gpt-oss-20b, MXFP4": Model(
        _config("gpt_oss", 24, 2880, 2880, 64, 8) | _GPT_OSS | {"head_dim": 64, "vocab_size": 201088},
        torch.bfloat16,
        None,
        _mxfp4,
    ),
}


def _experts(model: Any, config: Any, device: str) -> Experts:
    hidden, width = config.hidden_size, getattr(config, "moe_intermediate_size", config.intermediate_size)
    shapes = ((width, hidden), (width, hidden), (hidden, width))
    layers = ([model.expert(*shape, device) for _ in range(config.num_local_experts)] for shape in shapes)
    experts = Experts(*layers, activation="swiglu_oai" if config.model_type == "gpt_oss" else "silu")
    experts._slots = config.num_experts_per_tok
    return experts


def build(model: Model, low_bit: bool, device: str, **overrides: Any) -> Any:
    """As `from_pretrained` would give it. The dense one gets the same loop and the same fused step."""
    config = transformers.AutoConfig.for_model(**{**model.config, **overrides})
    with torch.device("meta"):
        made = transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype)
    makers: dict[str, Callable[[], Any]] = {}
    experts = model.expert and _experts(model, config, device)
    for name, module in [*made.named_modules()]:
        if name.endswith("_proj") and low_bit and model.packed:
            makers[name] = partial(model.packed, module.out_features, module.in_features, device)
        elif name.endswith(".experts"):
            makers[name] = partial(copy.deepcopy, experts)
    for name in makers:
        made.set_submodule(name, torch.nn.Identity())
    made.to_empty(device=device).requires_grad_(False).tie_weights()
    for name, parameter in made.named_parameters():
        stays_apart = model.expert and "embed" in name  # So that tokens differ in their routes.
        parameter.normal_(std=1.0 if stays_apart else 0.02).add_(name.endswith("norm.weight"))
    made.model.rotary_emb = type(made.model.rotary_emb)(config).to(device)
    for name, make in makers.items():
        made.set_submodule(name, make())
    made.hf_quantizer, made.generation_config = Quantizer(StoredConfig({})), transformers.GenerationConfig()
    if engine_of(made.eval()).decoder is None:
        raise RuntimeError(f"{config.model_type} does not take the fused step")
    return made


def step_bytes(model: Any, batch: int, length: int) -> float:
    """What a step has to read on average: the blocks with their chosen experts, the head and the cache."""

    def held(module: Any) -> int:
        return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))

    config, total = model.config, float(held(model.model.layers) + held(model.lm_head))
    for block in model.model.layers:
        attention = block.self_attn
        seen = min(length, getattr(attention, "sliding_window", None) or length)
        total += batch * seen * 2 * config.num_key_value_heads * attention.head_dim * model.dtype.itemsize
        if hasattr(block.mlp, "experts"):
            unchosen = (1 - config.num_experts_per_tok / config.num_local_experts) ** batch
            total -= unchosen * held(block.mlp.experts)
    return total


class _Clock:
    """A streamer, which notes when the prompt and each token reach the caller."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _seconds(model: Any, batch: int, prompt: int, steps: int, **options: Any) -> tuple[float, float]:
    """From the call to the first token, and from there to the last: medians, after a call that warms up."""
    ids, timed = torch.randint(model.config.vocab_size, (batch, prompt), device=model.device), []
    for _ in range(4 if ids.is_cuda else 2):
        clock, start = _Clock(), time.perf_counter()
        model.generate(ids, max_new_tokens=1 + steps, streamer=clock, **options)
        assert len(clock.times) == 2 + steps, "no token ends the text"
        timed.append((clock.times[1] - start, clock.times[-1] - clock.times[1]))
    first, rest = map(statistics.median, zip(*timed[1:], strict=True))
    return first, rest


@torch.no_grad()
def _projection_seconds(model: Any) -> float:
    """A graph of one step's projections alone, with all that is fused into them."""
    calls = []
    for block in engine_of(model).decoder.blocks:  # type: ignore[union-attr]
        assert isinstance(block.mlp, Mlp)
        attention, mlp = block.attention, block.mlp
        for each in (attention.qkv, attention.output.projection, mlp.gate_and_up, mlp.down.projection):
            calls.append(
                partial(each, torch.randn(1, each.layers[0].in_features, device="cuda").to(model.dtype))
            )
    return time_calls([lambda: [call() for call in calls][-1]]) / 1e6


def measure(model: Model, low_bit: bool, device: str, sizes: Sizes, **overrides: Any) -> dict[str, float]:
    made, row = build(model, low_bit, device, **overrides), {}
    if choice := choice_for(made.device, "auto"):
        warm_up_model(made, choice, only_generates=True)
        torch.cuda.reset_peak_memory_stats()
    row["prefill_ms"] = 1000 * _seconds(made, 1, sizes.prefill, 0)[0]
    if device == "cuda":
        row["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    cases: dict[str, tuple[int, int, dict[str, Any]]] = {
        **{str(batch): (batch, sizes.prompt, {}) for batch in BATCHES},
        "long": (1, sizes.prefill, {}),
        "longest": (1, sizes.longest, {}),
        "sampled": (1, sizes.prompt, SAMPLING),
        "sampled_no_top_k": (1, sizes.prompt, SAMPLING | {"top_k": 0}),
    }
    for name, (batch, prompt, options) in cases.items():
        step = _seconds(made, batch, prompt, sizes.new_tokens, **options)[1] / sizes.new_tokens
        row[f"tokens_per_s_{name}"] = batch / step
        row[f"of_floor_{name}"] = (
            step_bytes(made, batch, prompt + sizes.new_tokens // 2) / FLOOR_BYTES_PER_S / step
        )
    if device == "cuda" and not model.expert:
        row["outside_projections"] = 1 - _projection_seconds(made) * row["tokens_per_s_1"]
    return row


def record_of(
    device: str, sizes: Sizes, names: Sequence[str] = (*MODELS,), **overrides: Any
) -> dict[str, Any]:
    rows = []
    for name in names:
        # Dense experts have no fused step to compare with.
        for impl in ("cute_lowbit",) if MODELS[name].expert else ("cute_lowbit", "dense"):
            torch.manual_seed(0)
            measured = measure(MODELS[name], impl != "dense", device, sizes, **overrides)
            rows.append({"model": name, "impl": impl, **{k: round(v, 3) for k, v in measured.items()}})
            print(rows[-1], flush=True)
            gc.collect()
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "versions": {"torch": str(torch.__version__), "transformers": transformers.__version__},
        "through": "model.generate",
        "sizes": sizes._asdict(),
        "rows": rows,
    }


def table(record: dict[str, Any]) -> str:
    """A line for each figure that the record has, and a column for each model."""
    sizes, rows = Sizes(**record["sizes"]), record["rows"]
    figures = {
        **{f"tokens_per_s_{batch}": (f"Tokens/s, batch {batch}", "{:.0f}") for batch in BATCHES},
        "tokens_per_s_long": (f"Tokens/s, batch 1, after {sizes.prefill}", "{:.0f}"),
        "tokens_per_s_longest": (f"Tokens/s, batch 1, after {sizes.longest}", "{:.0f}"),
        "tokens_per_s_sampled": ("Tokens/s, batch 1, top-k, top-p and a penalty", "{:.0f}"),
        "tokens_per_s_sampled_no_top_k": ("The same without top-k", "{:.0f}"),
        "prefill_ms": (f"Prefill of {sizes.prefill}, ms", "{:.1f}"),
        "peak_gib": ("Peak GiB", "{:.2f}"),
        "outside_projections": ("Step outside the projections", "{:.0%}"),
    }
    dense = {row["model"]: row for row in rows if row["impl"] == "dense"}

    def title(row: dict[str, Any]) -> str:
        dtype = str(MODELS[row["model"]].dtype).removeprefix("torch.")
        return f"The same, dense {dtype}" if row["impl"] == "dense" else row["model"]

    def cell(row: dict[str, Any], key: str, form: str) -> str:
        rival, share = dense.get(row["model"], row), row.get(key.replace("tokens_per_s", "of_floor"))
        notes = [f"{row[key] / rival[key]:.2f}x"] * (rival is not row) + ([f"{share:.0%}"] if share else [])
        return form.format(row[key]) + (
            f" ({', '.join(notes)})" if notes and key.startswith("tokens") else ""
        )

    lines = [["", *map(title, rows)], ["---"] + ["---:"] * len(rows)]
    for key, (name, form) in figures.items():
        if any(key in row for row in rows):
            lines.append([name, *(cell(row, key, form) if key in row else "" for row in rows)])
    versions = ", ".join(f"{package} {version}" for package, version in record["versions"].items())
    through = f"`{record['through']}`" if "through" in record else "an earlier, less fused loop"
    caption = (
        f"{record['device']}, {versions}, through {through}. {sizes.new_tokens} new tokens are timed, "
        f"after a prompt of {sizes.prompt} unless the line says otherwise."
    )
    return "\n".join([caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


def update_docs(results: Path, page: Path = ROOT / "docs" / "generation-speed.md") -> None:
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
    parser.add_argument(
        "--only", default="", help="print the models that have this in their names; keep no record"
    )
    args = parser.parse_args(argv)
    if args.table:
        return update_docs(args.out)
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and PyTorch finds none")
    if not (names := [name for name in MODELS if args.only.lower() in name.lower()]):
        parser.error(f"--only is {args.only!r}; wanted a part of one of {'; '.join(MODELS)}")
    record = record_of("cuda", Sizes(), names)
    if not args.only:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / Record(record["device"]).file_name()).write_text(json.dumps(record, indent=1) + "\n")
    print(table(record))


if __name__ == "__main__":
    main()
