"""Planning EXL3's products between their transforms: of layers that share an input, and of experts."""

from collections.abc import Sequence
from functools import partial

import torch

from cute_lowbit.formats.exl3 import layout
from cute_lowbit.gemm.arguments import Matrix, Routed, Scales, Sorted
from cute_lowbit.gemm.expand import transposed_product
from cute_lowbit.gemm.grouped import grouped_product
from cute_lowbit.gemm.plan import product, takes_source
from cute_lowbit.gemm.spec import UNIT_ROWS
from cute_lowbit.layers.format import PackedWeights
from cute_lowbit.ops import hadamard_blocks, rowwise
from cute_lowbit.ops.hadamard import HEADROOM_BITS, gain_for
from cute_lowbit.ops.hadamard_blocks import BLOCK, Routes, Side, padded
from cute_lowbit.ops.steps import Gate, Norm, Source, Transform
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.devices import check_target
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call


def matrix(choice: Choice, dtype: torch.dtype, part: PackedWeights) -> Matrix:
    """What lies between the transforms. It takes interleaved inputs."""
    described, weights, device = part.format, part.tensors["weights"], choice.for_kernels
    assert device is not None
    check_target(device)
    checks.half_operand(buffer(0, dtype=dtype))
    encoding = layout.encoding(described.codebook, described.bits, dtype, device.target)
    sample = partial(layout.random_units, described.bits)
    return Matrix(encoding, len(weights) * UNIT_ROWS, padded(described.k), weights, sample)


def bare(choice: Choice, x: Buffer, part: PackedWeights, source: Source | None = None) -> Plan:
    """With a `source`, even an empty one, it is one of a layer's steps."""
    described, weights = part.format, part.tensors["weights"]
    out = x.new_empty((*x.shape[:-1], padded(described.n)))
    if choice.for_kernels is None:
        return call(layout.product, (x, weights, described.codebook, described.bits), out)
    inner = matrix(choice, x.dtype, part)
    # Even a product that transforms its own input follows the small kernel that ends another layer.
    operands = inner.operands(x, out, source=source or Source(), after_pre_pass=source is not None)
    return product(choice, inner.encoding, operands, inner.sample)


def fit_together(parts: Sequence[PackedWeights], gate: Gate | None) -> bool:
    """Whether one launch can transform all their inputs, and one their outputs."""
    pairs_up = gate is None or (len(parts) == 2 and parts[0].format.n == parts[1].format.n)
    return pairs_up and all(hadamard_blocks.are_alike([*map(side, parts)]) for side in (_way_in, _way_out))


def layers(
    choice: Choice,
    x: Buffer,
    parts: Sequence[PackedWeights],
    norm: Norm | None = None,
    gate: Gate | None = None,
    residual: Buffer | None = None,
) -> Plan:
    """`residual + gate(cat(layer(norm(x))))`. More than one plain layer has to `fit_together`."""
    sources = [Source(norm, transform=Transform(part.tensors["suh"], part.tensors["gain"])) for part in parts]
    if all(_takes_source(choice, x, *each) for each in zip(parts, sources, strict=True)):
        plan, inputs = Plan(), [x] * len(parts)
    else:
        plan = rowwise.plan(choice, x, Source(norm)) if norm else Plan(results=(x,))
        plan += hadamard_blocks.inbound(choice, plan.result, [*map(_way_in, parts)], interleaves=True)
        inputs, sources = [*plan.results], [Source()] * len(parts)
    if choice.for_kernels and len(parts) == 1 and not parts[0].format.n % BLOCK:
        return plan + _with_way_out(choice, inputs[0], parts[0], sources[0], residual)
    products = [bare(choice, *each) for each in zip(inputs, parts, sources, strict=True)]
    sums, sides = [each.result for each in products], [*map(_way_out, parts)]
    return sum(products, plan) + hadamard_blocks.outbound(choice, sums, sides, gate=gate, residual=residual)


def experts(
    choice: Choice,
    x: Buffer,
    stacks: Sequence[PackedWeights],
    groups: Sorted | Routed,
    ids: Buffer,
    gate: Gate | None,
) -> Plan:
    """A row for each of `ids`. Each has a transform of its own, so no row of a product is shared."""
    if gate and not fit_together(stacks, gate):
        first, second = (experts(choice, x, [stack], groups, ids, None) for stack in stacks)
        return (
            first
            + second
            + call(gate.reference, (first.result, second.result), torch.empty_like(first.result))
        )
    routes = Routes(ids, groups.experts, groups.fan_out if isinstance(groups, Routed) else 1)
    groups = groups._replace(fan_out=1) if isinstance(groups, Routed) else groups
    plan = hadamard_blocks.inbound(choice, x, [*map(_way_in, stacks)], True, routes)
    sums = [x.new_empty((ids.numel(), padded(stack.format.n))) for stack in stacks]
    for rows, stack, out in zip(plan.results, stacks, sums, strict=True):
        plan += grouped_product(
            choice, matrix(choice, x.dtype, stack), rows, out, groups, follows_product=True
        )
    return plan + hadamard_blocks.outbound(choice, sums, [*map(_way_out, stacks)], gate=gate, routes=routes)


def backward_gains(svh: torch.Tensor) -> dict[str, torch.Tensor]:
    """Gradients are small, so they keep their size, and the expanded weights shrink for the sums."""
    gain, shrink = gain_for(svh) * 2**HEADROOM_BITS, 2.0 ** -(len(svh).bit_length() // 2)
    return {"upstream_gain": gain, "weight_gain": torch.full_like(gain, shrink), "sum_gain": gain * shrink}


def backward(choice: Choice, y: Buffer, part: PackedWeights) -> Plan:
    """Both transforms are symmetric, so they only change places."""
    (described, held), inner = part, matrix(choice, y.dtype, part)
    inner = inner._replace(scales=Scales(None, held["weight_gain"], inner.n))
    way_in = Side(held["svh"], None, held["upstream_gain"], described.n)
    way_out = Side(held["suh"], None, held["sum_gain"], described.k)
    plan = hadamard_blocks.inbound(choice, y, [way_in], interleaves=False)
    plan += transposed_product(choice, inner, plan.result, inner.k)
    return plan + hadamard_blocks.outbound(choice, plan.results, [way_out], interleaves=True)


def _way_in(part: PackedWeights) -> Side:
    return Side(part.tensors["suh"], None, part.tensors["gain"], part.format.k)


def _way_out(part: PackedWeights) -> Side:
    return Side(part.tensors["svh"], part.tensors.get("bias"), part.tensors["gain"], part.format.n)


def _with_way_out(
    choice: Choice, x: Buffer, part: PackedWeights, source: Source, residual: Buffer | None
) -> Plan:
    scales = Scales(None, part.tensors["sum_scales"], 1)
    inner = matrix(choice, x.dtype, part)._replace(bias=part.tensors.get("bias"), scales=scales)
    out = x.new_empty((*x.shape[:-1], inner.n))
    operands = inner.operands(x, out, source=source, residual=residual, transform=_way_out(part))
    return product(choice, inner.encoding, operands._replace(after_pre_pass=True), inner.sample)


def _takes_source(choice: Choice, x: Buffer, part: PackedWeights, source: Source) -> bool:
    if choice.for_kernels is None or not source.fits_kernels(x):
        return False
    inner = matrix(choice, x.dtype, part)
    operands = inner.operands(x, x.new_empty((*x.shape[:-1], inner.n)), source=source)
    return takes_source(choice, inner.encoding, operands)
