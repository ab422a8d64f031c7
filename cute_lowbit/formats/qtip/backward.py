"""The gradient of a QTIP layer's input, on kernels.

The outputs' transform meets the expanded weights, and the inputs' one the product. All that passes between
the steps is then as large as in a dense layer, so fp16 loses no small gradient and overflows no sooner.
"""

from functools import cache

import torch

from cute_lowbit.gemm import expand
from cute_lowbit.gemm.arguments import Matrix
from cute_lowbit.layers.format import PackedWeights
from cute_lowbit.ops import hadamard_matrices
from cute_lowbit.ops.hadamard import HEADROOM_BITS, scaled_hadamard
from cute_lowbit.runtime import stamps
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call


def plan(choice: Choice, y: Buffer, matrix: Matrix, weights: PackedWeights) -> Plan:
    """`matrix` is what lies between the transforms."""
    described, held = weights
    signs, gain, loss = (torch.empty_like(held[name]) for name in ("in_signs", "gain", "gain"))
    steps = call(_constants, (held["gain"], len(signs)), signs, gain, loss)
    steps += expand.expanded(choice, matrix, described.k, y.dtype)
    outputs = (held["out_signs"], held["sv"], None, gain, described.out_width, False)
    steps += scaled_hadamard.plan(choice, steps.result, *outputs)
    steps += expand.dense_product(y, steps.result)
    inputs = (signs, held["su"], None, loss, described.in_width, False)
    return steps + scaled_hadamard.plan(choice, steps.result, *inputs)


def _constants(forward_gain: torch.Tensor, order: int) -> tuple[torch.Tensor, ...]:
    """The inputs' matrix, not transposed; and gains that move the size of `SU` into the weights."""
    gain = forward_gain * 2**HEADROOM_BITS
    constants = (_signs(order, gain.device), gain, gain.reciprocal())
    stamps.fence(gain.device)  # The transforms take them for static.
    return constants


@cache
def _signs(order: int, device: torch.device) -> torch.Tensor:
    """Kept, since a copy to the device waits for it."""
    return hadamard_matrices.packed_signs(order, False).to(device)
