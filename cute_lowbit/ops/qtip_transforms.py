"""The scaled Hadamard transforms before and after QTIP's product."""

from typing import Any

import torch

from cute_lowbit.formats import hadamard
from cute_lowbit.ops.checks import dense
from cute_lowbit.ops.qtip import check_operand
from cute_lowbit.ops.registry import operator
from cute_lowbit.runtime import hadamard as kernels
from cute_lowbit.runtime import stamps
from cute_lowbit.runtime.devices import Unavailable, device_for, fall_back


def transform_width(name: str, length: int, blocks: int) -> int:
    """The width of each transform, when `blocks` of them cover the vector of that name."""
    if length % blocks:
        raise ValueError(f"{name} has {length} values; wanted a multiple of tp_rank = {blocks}, given rcp")
    width = length // blocks
    if not hadamard.exists(width):
        split = f" in tp_rank = {blocks} blocks" if blocks > 1 else ""
        raise ValueError(
            f"{name} has {length} values{split}, and QTIP has no Hadamard transform of width {width}; "
            f"wanted a power of two times 1 or one of {', '.join(map(str, hadamard.FACTORS))}"
        )
    return width


def _transformed_like(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


@operator(_transformed_like)
def scaled_hadamard(
    x: torch.Tensor,
    signs: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    gain: torch.Tensor,
    width: int,
    inbound: bool,
    backend: str,
) -> torch.Tensor:
    """`U(x * scales) * gain` if `inbound`, and else `U(x) / gain * scales + bias`, worked in fp32.

    U acts on each run of `width`. All tensors but x are settled.
    """
    device = device_for(x, backend)
    out = x.new_empty(x.shape)
    if not x.numel():
        return out
    if device is not None:
        try:
            check_operand(x)
            stamps.fence_if_written(signs, scales, bias, gain)
            kernels.transform(device, dense(x), signs, scales, bias, gain, width, inbound, out)
            return out
        except Unavailable as reason:
            fall_back(reason, backend)
    if inbound:
        return out.copy_(hadamard.transform(x.float() * scales, signs, width) * gain)
    result = hadamard.transform(x.float(), signs, width) / gain * scales
    return out.copy_(result if bias is None else result + bias)
