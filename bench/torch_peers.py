"""The peers that come with PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear, pad

from cute_lowbit.measure import bitnet, gptq
from cute_lowbit.measure.cases import Contender, HalfProduct, Problem
from cute_lowbit.measure.timing import Call

BF16_TOLERANCE = 1e-2
# For a peer that quantises its input in its own way, or not at all. Int8 activations alone err by 1e-2.
REQUANTISED_TOLERANCE = 3e-2


def fp16_matmul(problem: HalfProduct) -> Contender:
    return _cublas(problem, problem.dense.half(), lambda x: x, problem.tolerance)


def bf16_dense(problem: HalfProduct) -> Contender:
    return _cublas(problem, problem.dense.bfloat16(), lambda x: x, problem.tolerance)


def bf16_matmul(problem: bitnet.Ternary) -> Contender:
    return _cublas(problem, problem.w * problem.ws, lambda tokens: tokens.a / tokens.s, BF16_TOLERANCE)


def bf16_forward(problem: bitnet.Ternary) -> Contender:
    return _cublas(problem, problem.w * problem.ws, lambda tokens: tokens.x, REQUANTISED_TOLERANCE)


def _cublas(
    problem: Problem, dense: torch.Tensor, activations: Callable[[Any], torch.Tensor], tolerance: float
) -> Contender:
    copies = problem.cold_copies(dense.contiguous(), dense.nbytes)

    def calls(inputs: Any) -> list[Call]:
        x = activations(inputs)
        return [partial(linear, x, w) for w in copies]

    return Contender(calls, tolerance)


def int_mm(problem: bitnet.Ternary) -> Contender:
    """It reads unpacked weights and writes unscaled sums; its scaling is not timed."""
    copies = problem.cold_copies(problem.w, problem.w.nbytes)

    def calls(tokens: bitnet.Tokens) -> list[Call]:
        m = len(tokens.a)
        a = tokens.a if m > 16 else pad(tokens.a, (0, 0, 0, 32 - m))  # It refuses 16 rows or fewer.
        return [partial(torch._int_mm, a, w.T) for w in copies]

    return Contender(calls, finish=lambda sums, tokens: problem.rescale(sums[: len(tokens.a)], tokens))


def int4pack(problem: gptq.Int4) -> Contender:
    """It works in bf16 only, and decodes (code - 8) * scale + offset."""
    codes, scales = problem.codes, problem.scales.float()
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), 8)
    offsets = (8 - problem.zeros.float()) * scales
    scales_and_offsets = torch.stack([scales.T, offsets.T], dim=2).bfloat16().contiguous()
    copies = problem.cold_copies((packed, scales_and_offsets), packed.nbytes + scales_and_offsets.nbytes)

    def calls(x: torch.Tensor) -> list[Call]:
        x = x.bfloat16()
        return [partial(torch._weight_int4pack_mm, x, w, gptq.GROUP_SIZE, sides) for w, sides in copies]

    return Contender(calls, BF16_TOLERANCE)
