"""A model's last norm, its dense head and the likeliest token."""

from torch import Tensor, int64
from torch.nn import functional

from cute_lowbit.ops.norm_act import rms_norm
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call


def _reference(x: Tensor, weight: Tensor, gain: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    logits = functional.linear(x if gain is None else rms_norm(x, gain, eps).to(x.dtype), weight)
    return logits, logits.argmax(dim=-1, keepdim=True)


@operation()
def head(choice: Choice, x: Buffer, weight: Buffer, gain: Buffer | None, eps: float) -> Plan:
    """The logits `norm(x) @ weight.T`, and their int64 argmax as [..., 1]. Without a `gain`, no norm."""
    logits, ids = x.new_empty((*x.shape[:-1], len(weight))), x.new_empty((*x.shape[:-1], 1), dtype=int64)
    return call(_reference, (x, weight, gain, eps), logits, ids)
