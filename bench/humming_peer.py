"""humming-kernels, with its own choice of kernel for each M, with and without dependent launch (PDL)."""

import contextlib
import importlib.util
import itertools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import torch

from bench.torch_peers import BF16_TOLERANCE, REQUANTISED_TOLERANCE
from cute_lowbit.measure import bitnet, catalogue, fp4, gptq
from cute_lowbit.measure.cases import Cell, Contender
from cute_lowbit.measure.timing import Call
from cute_lowbit.runtime.devices import Unavailable
from cute_lowbit.runtime.workshop import usable_cores

USES_PDL = {"humming": False, "humming_pdl": True}
# It has no act-order.
PROBLEMS: dict[Any, float] = {
    bitnet.Ternary: BF16_TOLERANCE,
    bitnet.Forward: REQUANTISED_TOLERANCE,
    gptq.Int4: 2e-3,
    gptq.ZeroPoints: 2e-3,
    **dict.fromkeys((fp4.Nvfp4, fp4.Mxfp4, fp4.Fp8, fp4.BlockFp8), BF16_TOLERANCE),
}


def contender(problem: Any, pdl: bool) -> Contender:
    if not installed():
        raise Unavailable("absent: pip install humming-kernels")
    from humming.forward import humming_forward

    layer = _layer(problem)
    copies = problem.cold_copies(tensors_of(layer))

    def calls(inputs: Any) -> list[Call]:
        if type(problem) is bitnet.Ternary:
            x, options = inputs.a, {"input_scale": 1 / inputs.s.float()}
        else:
            x, options = inputs.x if type(problem) is bitnet.Forward else inputs, {}
        # This is all that its layer's forward does. Calls on one stream may share their locks.
        forward = partial(humming_forward, layer.humming_config, x, locks=layer.locks, use_pdl=pdl, **options)
        entry = tuning(layer.humming_config, len(x), pdl)
        return [partial(forward, tuning_config=entry, **weights) for weights in copies]

    return Contender(calls, PROBLEMS[type(problem)])


def precompile(cells: list[Cell], device: str) -> None:
    """Compile its kernels for these cells on every core, into its own cache ($HUMMING_CACHE_DIR)."""
    cells = [cell for cell in cells if catalogue.OPS[cell.op].problem in PROBLEMS]
    if not cells or not installed():
        return
    started = time.monotonic()
    # What fails here fails again in its own cell, where it is reported.
    with contextlib.suppress(Exception), ThreadPoolExecutor(usable_cores()) as pool:
        from humming.forward import may_process_input
        from humming.kernel.humming import HummingKernel

        def config_of(op: str, n: int, k: int) -> Any:
            return _layer(catalogue.OPS[op].problem(n, k, device)).humming_config

        def compile_quantiser(config: Any, k: int, pdl: bool) -> None:
            may_process_input(config, torch.ones(1, k, dtype=torch.bfloat16, device=device), use_pdl=pdl)

        # The layers are made here, one at a time, while the pool compiles for those before them.
        started_jobs: set[tuple] = set()
        for shape, same_shape in itertools.groupby(cells, key=lambda cell: cell[:3]):
            with contextlib.suppress(Exception):
                config = config_of(*shape)
                for cell, pdl in itertools.product(same_shape, USES_PDL.values()):
                    texts = (config.to_str(), None, tuning(config, cell.m, pdl))
                    jobs: dict[tuple, Call] = {texts: partial(HummingKernel.prepare_kernels, *texts)}
                    if catalogue.OPS[cell.op].problem is bitnet.Forward:
                        jobs[cell.k, pdl] = partial(compile_quantiser, config, cell.k, pdl)
                    for key in jobs.keys() - started_jobs:
                        started_jobs.add(key)
                        pool.submit(jobs[key])
    print(f"Preparing humming's kernels took {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)


def installed() -> bool:
    return importlib.util.find_spec("humming") is not None


def tensors_of(layer: Any) -> dict[str, torch.Tensor]:
    names = ("weight", "weight_scale", "weight_scale_2", "zero_point", "bias")
    return {name: getattr(layer, name).data for name in names if hasattr(layer, name)}


def _layer(problem: Any) -> Any:
    from humming.layer import HummingLayer

    options: dict[str, Any]
    if isinstance(problem, bitnet.Ternary):
        options = {"weight_config": {"dtype": "int2"}, "input_config": {"dtype": "int8"}}
        codes = (problem.w + 2).view(torch.uint8)
        tensors = {"weight": _pack_fields(codes, 2), "weight_scale": problem.ws.expand(problem.n, 1)}
    elif isinstance(problem, fp4.SmallFloats):
        weight_config, tensors = _small_floats(problem)
        options = {"weight_config": weight_config}
    else:
        weight_config = {
            "dtype": "uint4",
            "group_size": gptq.GROUP_SIZE,
            "has_zero_point": problem.zero_points,
        }
        options = {"weight_config": weight_config}
        tensors = {"weight": _pack_fields(problem.codes, 4), "weight_scale": problem.scales}
        if problem.zero_points:
            tensors["zero_point"] = _pack_fields(problem.zeros.T, 4).T
    dtype = torch.float16 if isinstance(problem, gptq.Int4) else torch.bfloat16
    with torch.device(problem.device):
        layer = HummingLayer(shape_n=problem.n, shape_k=problem.k, torch_dtype=dtype, **options)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def _pack_fields(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 codes of 2 or 4 bits -> int32 words along the last axis, lowest bits first."""
    per_byte = 8 // bits
    fields = (codes[..., i::per_byte] << bits * i for i in range(per_byte))
    return reduce(torch.bitwise_or, fields).contiguous().view(torch.int32)


def _small_floats(problem: Any) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The schemas that its own readers give to such checkpoints, and their tensors."""
    config: dict[str, Any]
    if isinstance(problem, fp4.BlockFp8):
        config = {"quant_method": "fp8", "weight_block_size": [fp4.FP8_BLOCK] * 2}
        return config, {"weight": problem.weight, "weight_scale_inv": problem.scales}
    if isinstance(problem, fp4.Fp8):
        return {"dtype": "float8e4m3"}, {
            "weight": problem.weight.view(torch.int32),
            "weight_scale": problem.scales,
        }
    config = {"dtype": "float4e2m1", "group_size": problem.block, "scale_dtype": "float8e8m0"}
    tensors = {
        "weight": problem.codes.view(torch.int32),
        "weight_scale": problem.scales.view(problem.scale_dtype),
    }
    if isinstance(problem, fp4.Nvfp4):
        config |= {"scale_dtype": "float8e4m3", "weight_scale_2_type": "tensor"}
        tensors["weight_scale_2"] = problem.global_scale
    return config, tensors


def tuning(config: Any, m: int, pdl: bool, gemm_type: str = "dense") -> str:
    """The entry of its default table that serves `m`. Given the whole table, it would compile every entry."""
    from humming.tune import get_heuristics_config

    table = get_heuristics_config(config, gemm_type=gemm_type)
    entry = next(entry for low, high, entry in table if low < m <= high)
    return json.dumps({**entry, "use_pdl": pdl})
