"""Planning the product of activations and packed weights, in any format.

What the operands ask for around it runs inside its kernel where the tile allows, and else before or after.
"""

from dataclasses import replace
from typing import Any

from cute_lowbit.gemm import first_use, select
from cute_lowbit.gemm.arguments import Operands, Sample
from cute_lowbit.gemm.spec import Encoding, GemmSpec
from cute_lowbit.ops import hadamard_blocks, rowwise
from cute_lowbit.ops.steps import Source
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import Choice, Plan, Proviso

# The product takes in the source of a single token that leaves room for weights.
_SOURCED_MOST_K, _SOURCED_K_STEP = 8192, 2048
# A layer this large has several blocks for each SM, and every one would repeat the work.
_SOURCED_MOST_WEIGHTS = 2**26 + 2**25
# Beyond this, a norm does better in a kernel of its own, beneath which the product fetches its weights.
_NORMED_MOST_WEIGHTS = 2**24


def product(choice: Choice, encoding: Encoding, operands: Operands, sample: Sample | None = None) -> Plan:
    """For at least one token. Where there are steps, the result may be another buffer than `operands.out`.

    `sample` is for the check of a mainloop that has not run on hardware. Without one, there is no check.
    """
    device, backend = choice.device, choice.backend
    assert device is not None
    spec, plan = GemmSpec(encoding, operands.n, operands.k), Plan()
    menu = select.menu(device, backend, spec)
    roomy = _with_room_for_source(choice, spec, operands)
    if operands.source and not roomy:
        plan = rowwise.plan(choice, operands.x, operands.source)
        made = (
            operands.with_codes(*plan.results)
            if operands.source.quantiser
            else operands._replace(x=plan.result)
        )
        operands = made._replace(source=Source(), after_pre_pass=True)
    plan += on_tile(choice, _tile(choice, roomy or spec, operands), roomy or spec, operands)
    # Even if this M does not use it: a graph of more tokens may be captured after a warm-up with one.
    unproven = [tile for tile in menu if not select.mainloop_of(tile).is_proven]
    if unproven and sample and backend == "auto" and choice.tile is None:
        check = first_use.TransformCheck if operands.transform and not operands.has_steps else first_use.Check
        holds = check(device, spec, unproven, sample)
        plan = replace(plan, proviso=Proviso(holds, select.BASELINE))
    return replace(plan, menu=menu)


def takes_source(choice: Choice, encoding: Encoding, operands: Operands) -> bool:
    """Whether the product's kernel would make its own activations."""
    return _with_room_for_source(choice, GemmSpec(encoding, operands.n, operands.k), operands) is not None


def on_tile(choice: Choice, tile: Any, spec: GemmSpec, operands: Operands) -> Plan:
    """The product, and after it the steps that its epilogue can't take."""
    assert choice.device is not None
    mainloop, out, order = select.mainloop_of(tile), operands.out, operands.order
    fits = not operands.has_steps or mainloop.takes_steps(tile, operands)
    if operands.transform and not (fits and mainloop.takes_transform(tile, spec.encoding)):
        bare = operands._replace(transform=None, scales=None, bias=None, residual=None)
        plan = on_tile(choice, tile, spec, bare)
        return plan + hadamard_blocks.outbound(
            choice, [out], [operands.transform], residual=operands.residual
        )
    if fits:
        return mainloop.plan(tile, choice.device, spec, operands, choice.cut)
    if order:
        plan = on_tile(choice, tile, spec, operands._replace(order=None))
        return plan + rowwise.plan(choice, plan.result, Source(x_map=order.x_map))
    sums = out.new_empty((*out.shape[:-1], spec.n))
    plan = on_tile(choice, tile, spec, operands._replace(out=sums, gate=None, residual=None))
    return plan + rowwise.plan(choice, sums, Source(), operands.gate, operands.residual)


def _tile(choice: Choice, spec: GemmSpec, operands: Operands) -> Any:
    device: Any = choice.device
    tile = choice.tile or select.choose(device, choice.backend, spec, operands.m)
    return select.mainloop_of(tile).for_gate(tile, device, spec) if operands.gate else tile


def _with_room_for_source(choice: Choice, spec: GemmSpec, operands: Operands) -> GemmSpec | None:
    """If the kernel should make its own activations: the product with room for them, as a table."""
    source, encoding = operands.source, spec.encoding
    is_only_norm = source.norm and not (source.quantiser or source.transform)
    most = _NORMED_MOST_WEIGHTS if is_only_norm else _SOURCED_MOST_WEIGHTS
    is_small = operands.m == 1 and spec.k <= _SOURCED_MOST_K and spec.n * spec.k <= most
    if not (source and is_small and source.fits_kernels(operands.x)) or encoding.table_bytes or choice.tile:
        return None
    kind, values = source.kind(operands.x.dtype), _SOURCED_K_STEP * ceil_div(spec.k, _SOURCED_K_STEP)
    room = values * encoding.operand.itemsize + kind.scratch_bytes
    streamed = encoding.streamed and encoding.streamed._replace(table_bytes=room)
    roomy = spec._replace(encoding=encoding._replace(table_bytes=room, streamed=streamed))
    tile = _tile(choice, roomy, operands)
    return roomy if select.mainloop_of(tile).takes_source(tile, kind, values) else None
