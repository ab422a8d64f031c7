"""vLLM's Marlin and Machete, called as its layers call them."""

import importlib.util
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cute_lowbit.formats.gptq.fields import write_fields
from cute_lowbit.measure import gptq
from cute_lowbit.measure.cases import Builder, Contender, Problem
from cute_lowbit.runtime.devices import Unavailable

_PROBLEMS = (gptq.Int4, gptq.ZeroPoints, gptq.ActOrder)
_TOLERANCE = 2e-3


def builders(problem: Problem) -> dict[str, Builder]:
    if type(problem) not in _PROBLEMS or importlib.util.find_spec("vllm") is None:
        return {}
    return {"marlin": partial(marlin, problem), "machete": partial(machete, problem)}


def marlin(problem: Any) -> Contender:
    ops, code_type = _kernels(problem, "gptq_marlin_repack")
    from vllm.model_executor.layers.quantization.utils import marlin_utils as utils

    n, k, device = problem.n, problem.k, torch.device(problem.device)
    g_idx = order = zeros = torch.empty(0, dtype=torch.int32, device=device)
    if problem.act_order:
        _check_takes_order(ops)
        g_idx, order = (each.int() for each in problem.g_idx.sort(stable=True))
    if problem.zero_points:
        zeros = utils.marlin_zero_points(problem.zeros.T.int().contiguous(), len(problem.zeros.T), n, 4)
    qweight, _, scales = problem.checkpoint(0)
    tensors = {
        "weight": _given(ops.gptq_marlin_repack, perm=order)(qweight, size_k=k, size_n=n, num_bits=4),
        "weight_scale": utils.marlin_permute_scales(scales, k, n, gptq.GROUP_SIZE),
        "weight_zp": zeros,
    }
    product = partial(
        _given(utils.apply_gptq_marlin_linear, g_idx=g_idx, g_idx_sort_indices=order, is_k_full=True),
        workspace=utils.marlin_make_workspace_new(torch.empty(0, device=device).device),
        wtype=code_type,
        output_size_per_partition=n,
        input_size_per_partition=k,
    )
    copies = problem.cold_copies(tensors)
    return Contender(lambda x: [partial(product, x, **each) for each in copies], _TOLERANCE)


def machete(problem: Any) -> Contender:
    ops, code_type = _kernels(problem, "machete_prepack_B")
    if torch.cuda.get_device_capability(problem.device) != (9, 0):
        raise Unavailable("Machete runs only on Hopper")
    codes, order, scales = problem.codes.T, None, problem.scales.T.contiguous()
    if problem.act_order:
        _check_takes_order(ops)
        order = problem.g_idx.argsort(stable=True).int()
        codes = codes[order]
    by_column = write_fields(codes, 4).T.contiguous().T
    tensors = {
        "b_q": ops.machete_prepack_B(by_column, torch.half, code_type, torch.half),
        "b_group_scales": scales,
    }
    if problem.zero_points:
        tensors["b_group_zeros"] = (-scales * problem.zeros.T).contiguous()

    def product(x: torch.Tensor, **weights: torch.Tensor) -> torch.Tensor:
        x = x if order is None else ops.permute_cols(x, order)
        return ops.machete_mm(x, b_type=code_type, b_group_size=gptq.GROUP_SIZE, **weights)

    copies = problem.cold_copies(tensors)
    return Contender(lambda x: [partial(product, x, **each) for each in copies], _TOLERANCE)


def _kernels(problem: Any, needed: str) -> tuple[Any, Any]:
    """vLLM's operators, and its name for the problem's codes."""
    from vllm import _custom_ops
    from vllm.scalar_type import scalar_types

    if problem.device == "cpu" or not hasattr(torch.ops._C, needed):
        raise Unavailable(f"this vLLM has no {needed} for {problem.device}")
    return _custom_ops, scalar_types.uint4 if problem.zero_points else scalar_types.uint4b8


def _check_takes_order(ops: Any) -> None:
    if "perm" not in inspect.signature(ops.gptq_marlin_repack).parameters:
        raise Unavailable("vLLM has had no act-order since 0.30")


def _given(function: Callable[..., Any], **of_act_order: Any) -> Callable[..., Any]:
    """With those arguments, in the releases that still have them."""
    taken = inspect.signature(function).parameters
    return partial(function, **{name: value for name, value in of_act_order.items() if name in taken})
