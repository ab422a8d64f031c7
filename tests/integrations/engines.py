"""Real vLLM engines, each in a process of its own. What a scenario returns comes back to the test."""

import importlib.util
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import entry_points

import pytest
import torch

ENVIRONMENT = {
    # Nothing leaves the machine.
    **{"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"},
    **{"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    **{"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
}
OPTIONS = {"dtype": "float16", "max_model_len": 64, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**26}
NEW_TOKENS, CANDIDATES = 8, 10
PROMPTS = torch.tensor([[3, 14, 15, 92, 65, 35, 89, 79], [2, 71, 82, 81, 82, 84, 59, 4]])
_PRELOADED = ["vllm.entrypoints.llm", "vllm.model_executor.models.llama", __name__]


def _why_not():
    if importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed"
    if not entry_points(group="vllm.general_plugins", name="cute_lowbit"):
        return "vLLM finds plug-ins by their entry points, so cute_lowbit has to be installed"
    return None


needs_vllm = pytest.mark.skipif(_why_not() is not None, reason=str(_why_not()))


def run(scenario, *arguments, **options):
    """Forking after vLLM's import saves most of a start."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(scenario, *arguments, **options).result()


def start(folder, **options):
    from vllm import LLM

    if options.setdefault("enforce_eager", True):
        torch.compiler.set_stance("force_eager")  # vLLM compiles its log-probabilities even so.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # The same, for workers.
    return LLM(str(folder), skip_tokenizer_init=True, enable_prefix_caching=False, **OPTIONS | options)


def generate(llm, **request):
    """For each prompt: its new tokens, and the log-probabilities of the likeliest at each step."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, logprobs=CANDIDATES, ignore_eos=True, detokenize=False
    )
    prompts = [{"prompt_token_ids": row} for row in PROMPTS.tolist()]
    outputs = [each.outputs[0] for each in llm.generate(prompts, sampling, use_tqdm=False, **request)]
    return [(list(each.token_ids), list(map(_plain, each.logprobs))) for each in outputs]


def _plain(step):
    return {token: each.logprob for token, each in step.items()}


def worst_error(steps, logits):
    wanted = logits.double().log_softmax(-1)
    assert len(steps) == len(wanted)
    errors = [
        got - row[token] for step, row in zip(steps, wanted, strict=True) for token, got in step.items()
    ]
    return torch.stack(errors).abs().max().item()


def assert_like(answers, dense, tolerance=0.03):
    """Each token is the dense model's, or ties with it, and so are the log-probabilities."""
    for prompt, (tokens, steps) in zip(PROMPTS.tolist(), answers, strict=True):
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            logits = dense(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:]
        assert worst_error(steps, logits) < tolerance
        assert (logits.amax(-1) - logits[range(NEW_TOKENS), tokens]).max() < tolerance


def answering(folder, **options):
    llm = start(folder, **options)
    return llm.llm_engine.model_config.quantization, generate(llm)


def configuring(folder):
    """The method that vLLM chooses, and which of our modules that imported."""
    from vllm import EngineArgs

    method = EngineArgs(str(folder), skip_tokenizer_init=True).create_model_config().quantization
    assert "cutlass" not in sys.modules
    return method, {name.partition(".")[2] for name in sys.modules if name.startswith("cute_lowbit.")}


def compiling(folder, cache, **options):
    os.environ["VLLM_CACHE_ROOT"] = str(cache)
    return generate(start(folder, enforce_eager=False, **options))


def scoring(folder, ids, **options):
    """The log-probabilities after each token of the prompts but the last."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=1, prompt_logprobs=CANDIDATES, detokenize=False)
    prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
    outputs = start(folder, **options).generate(prompts, sampling, use_tqdm=False)
    return [list(map(_plain, each.prompt_logprobs[1:])) for each in outputs]


def _served(model):
    held = (getattr(getattr(each, "quant_method", None), "served", None) for each in model.modules())
    return list(filter(None, held))


def reloading(folder, other, **options):
    """Also whether every packed tensor kept its address."""
    llm = start(folder, **options)

    def addresses(model):
        return [t.data_ptr() for each in _served(model) for t in (each.handle, *each.module.buffers())]

    before, first = llm.apply_model(addresses)[0], generate(llm)
    llm.llm_engine.vllm_config.load_config.load_format = "auto"
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    return first, generate(llm), len(before) > 8 and llm.apply_model(addresses)[0] == before


def adapting(folder, adapter, **options):
    from vllm.lora.request import LoRARequest

    llm = start(folder, enable_lora=True, **options)
    return generate(llm), generate(llm, lora_request=LoRARequest("adapter", 1, str(adapter)))


def simulating(folder, **options):
    """With our kernels, which may neither be compiled nor loaded once the engine is up."""
    import cute_lowbit
    from cute_lowbit.runtime import launch

    with cute_lowbit.simulate("sm_90a") as simulation:
        llm = start(folder, max_num_batched_tokens=64, **options)
        loaded = launch.entry_point.cache_info().currsize
        answers = generate(llm)
        return answers, len(simulation.launches), launch.entry_point.cache_info().currsize - loaded


def benchmarking():
    from bench import serving

    torch.compiler.set_stance("force_eager")
    serving.KERNELS["cute_lowbit"]["enforce_eager"] = True
    serving.BATCHES, serving.FEW_STEPS, serving.STEPS, serving.PREFILL = (1, 3), 1, 24, 256
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "moe_intermediate_size": 128, "vocab_size": 32000}
    llm = serving.start("qwen", "cute_lowbit", None, num_hidden_layers=1, num_experts=8, **sizes)
    return serving.likeliest(llm), serving.measure(llm)


def folding(folder, **options):
    """How many layers run without their gather, and how many hold a gate; then the answers."""
    layers = (llm := start(folder, **options)).apply_model(_served)[0]
    counts = sum(each.running is not each.module for each in layers), sum(bool(each.gate) for each in layers)
    return counts, generate(llm)
