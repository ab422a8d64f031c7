"""Humming's two products of a layer of experts, in both of its modes, with and without dependent launch.

Its routing is worked out beforehand, and its rows are combined afterwards, since it has no kernels for those.
Its activation kernel is timed only against our whole layer.
"""

import contextlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch

from bench import humming_peer
from cute_lowbit.measure import catalogue, experts, fp4, gptq
from cute_lowbit.measure.cases import Cell, Contender
from cute_lowbit.measure.timing import Call
from cute_lowbit.runtime.devices import Unavailable
from cute_lowbit.runtime.workshop import usable_cores


class Mode(NamedTuple):
    gemm_type: str
    pdl: bool

    @property
    def compute_config(self) -> str:
        return json.dumps({"gemm_type": self.gemm_type})


MODES = {
    "humming": Mode("indexed", False),
    "humming_pdl": Mode("indexed", True),
    "humming_grouped": Mode("grouped_contiguous", False),
    "humming_grouped_pdl": Mode("grouped_contiguous", True),
}
# Its kernels on Hopper want whole tiles, so gpt-oss's 2880 becomes 2944.
_MULTIPLE = 128
_ACTIVATIONS = {
    "silu": "a * b / (1.0f + __expf(-a))",
    "swiglu_oai": "(fminf(fmaxf(b, -7.0f), 7.0f) + 1.0f) * fminf(a, 7.0f) "
    "/ (1.0f + __expf(-1.702f * fminf(a, 7.0f)))",
}


def contender(problem: experts.Mixture, mode: Mode) -> Contender:
    if not humming_peer.installed():
        raise Unavailable("absent: pip install humming-kernels")
    from humming.forward import may_process_input

    layers = first, second = _layers(problem)
    copies = problem.cold_copies([humming_peer.tensors_of(layer) for layer in layers], problem.all_bytes)
    is_indexed, formula = mode.gemm_type == "indexed", _ACTIVATIONS[problem.activation]

    def whole(gated: Any, down: Any) -> torch.Tensor:
        options = {"activation_type": "binary_split", "activation_impl": formula, "use_pdl": mode.pdl}
        return down(may_process_input(second.humming_config, gated(), **options)[0])

    def bare(gated: Any, down: Any, hidden: torch.Tensor) -> torch.Tensor:
        gated()
        return down(hidden)

    def calls(inputs: experts.Tokens) -> list[Call]:
        made: list[Call] = []
        for ids in inputs.routings:
            x = inputs.x if is_indexed else inputs.x[_by_expert(ids) // problem.slots]
            products = (
                _product(first, mode, ids, problem.slots if is_indexed else 1),
                _product(second, mode, ids, 1),
            )
            pairs = [(partial(products[0], x, **a), partial(products[1], **b)) for a, b in copies]
            if problem.whole_layer:
                made += [partial(whole, *pair) for pair in pairs]
            else:
                hidden = problem.gate(*pairs[0][0]().float().chunk(2, dim=1)).bfloat16()
                made += [partial(bare, *pair, hidden) for pair in pairs]
        return made

    def finish(rows: torch.Tensor, inputs: experts.Tokens) -> torch.Tensor:
        return inputs.combined(rows if is_indexed else rows[_by_expert(inputs.routings[-1]).argsort()])

    return Contender(calls, problem.tolerance, finish)


def precompile(cells: list[Cell], modes: list[Mode], device: str) -> None:
    """On every core. What fails here fails again in its own cell, where it is reported."""
    cells = [cell for cell in cells if catalogue.OPS[cell.op] in experts.OPS]
    if not cells or not modes or not humming_peer.installed():
        return
    with contextlib.suppress(Exception), ThreadPoolExecutor(usable_cores()) as pool:
        from humming.kernel.humming import HummingKernel

        started: set[tuple] = set()
        for (op, n, k), same_shape in itertools.groupby(cells, key=lambda cell: cell[:3]):
            problem: Any = catalogue.OPS[op].problem(n, k, device)
            configs = [layer.humming_config for layer in _layers(problem)]
            for cell, config, mode in itertools.product(same_shape, configs, modes):
                tuning = humming_peer.tuning(config, cell.m * problem.slots, mode.pdl, mode.gemm_type)
                if (texts := (config.to_str(), mode.compute_config, tuning)) not in started:
                    started.add(texts)
                    pool.submit(HummingKernel.prepare_kernels, *texts)


def _by_expert(ids: torch.Tensor) -> torch.Tensor:
    return ids.flatten().argsort(stable=True)


def _product(layer: Any, mode: Mode, ids: torch.Tensor, fan_out: int) -> Any:
    """It still takes the activations and the weights. Kernels are chosen by routes, not by tokens."""
    from humming.forward import humming_forward
    from humming.testing.data import generate_moe_tensors

    tuning = humming_peer.tuning(layer.humming_config, ids.numel(), mode.pdl, mode.gemm_type)
    _, *tables = generate_moe_tensors(
        ids, layer.num_experts, mode.gemm_type, json.loads(tuning)["block_shape"][0]
    )
    options = dict(
        zip(("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True)
    )
    options |= {"top_k": fan_out, "valid_shape_m": ids.numel(), "locks": layer.locks, "use_pdl": mode.pdl}
    return partial(
        humming_forward,
        layer.humming_config,
        compute_config=mode.compute_config,
        tuning_config=tuning,
        **options,
    )


def _layers(problem: experts.Mixture) -> list[Any]:
    from humming.layer import HummingLayer

    is_int4, layers = isinstance(problem, experts.Int4), []
    for codes, scales, bias in (problem.gated, problem.down):
        integers = {"dtype": "uint4", "group_size": gptq.GROUP_SIZE, "has_zero_point": False}
        floats = {"dtype": "float4e2m1", "group_size": fp4.Mxfp4.block, "scale_dtype": "float8e8m0"}
        with torch.device(problem.device):
            layer = HummingLayer(
                shape_n=codes.shape[1],
                shape_k=2 * codes.shape[2],
                weight_config=integers if is_int4 else floats,
                pad_n_to_multiple=_MULTIPLE,
                pad_k_to_multiple=_MULTIPLE,
                num_experts=problem.count,
                has_bias=bias is not None,
                torch_dtype=torch.bfloat16,
            )
        tensors = {
            "weight": codes.view(torch.int32),
            "weight_scale": scales if is_int4 else scales.view(fp4.Mxfp4.scale_dtype),
        }
        layer.load_from_tensors(tensors if bias is None else {**tensors, "bias": bias})
        layer.transform()
        layers.append(layer)
    return layers
