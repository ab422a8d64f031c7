"""Planning the product of activations and packed weights, in any format."""

from dataclasses import replace

from cute_lowbit.gemm import first_use, select
from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.mma.config import MmaTile
from cute_lowbit.gemm.spec import Encoding, GemmSpec
from cute_lowbit.ops.gather import gather
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, Proviso, launch
from cute_lowbit.runtime.recipe import Recipe

# The product gathers a single token itself if the token leaves room for weights, and the map fits registers.
_FUSED_INPUTS_PER_THREAD = 64
_FUSED_MOST_K = 8192
# A layer this large has several blocks for each SM, and every one would repeat the gather.
_FUSED_MOST_WEIGHTS = 2**26 + 2**25
_FUSED_ROOM_STEP = 4096


def product(
    choice: Choice,
    encoding: Encoding,
    operands: Operands,
    sample: first_use.Sample | None = None,
    x_map: Buffer | None = None,
) -> Plan:
    """For at least one token. With a static `x_map`, the weights meet `x[..., x_map]`.

    `sample` is for the check of a mainloop that has not run on hardware. Without one, there is no check.
    """
    device, backend, m = choice.device, choice.backend, operands.m
    assert device is not None
    spec = GemmSpec(encoding, operands.out.shape[-1], (operands.x if x_map is None else x_map).shape[-1])
    menu, plan = select.menu(device, backend, spec), Plan()
    # A map as wide as x is a permutation.
    may_fuse = x_map is not None and m == 1 and spec.k == operands.x.shape[-1] and choice.tile is None
    recipe = _gathering(device, backend, spec) if may_fuse else None
    if recipe:
        operands = operands._replace(table=x_map)
        spec, tile = spec._replace(encoding=recipe.arguments[0]), recipe.arguments[1]
        arguments = select.mainloop_of(tile).arguments(tile, device, spec, operands, choice.cut)
        plan = launch(recipe, arguments, operands.out, static=operands.static)
    else:
        tile = choice.tile or select.choose(device, backend, spec, m)
        if x_map is not None:
            plan = gather.plan(choice, operands.x, x_map)
            operands = operands._replace(x=plan.result, after_pre_pass=True)
        plan += select.mainloop_of(tile).plan(tile, device, spec, operands, choice.cut)
    # Even if this M does not use it: a graph of more tokens may be captured after a warm-up with one.
    unproven = [tile for tile in menu if not select.mainloop_of(tile).is_proven]
    if unproven and sample and backend == "auto" and choice.tile is None:
        holds = first_use.Check(device, spec, unproven, sample)
        plan = replace(plan, proviso=Proviso(holds, select.BASELINE))
    return replace(plan, menu=menu)


def _gathering(device: Device, backend: str, spec: GemmSpec) -> Recipe | None:
    if spec.k > _FUSED_MOST_K or spec.n * spec.k > _FUSED_MOST_WEIGHTS:
        return None
    roomy = spec.encoding._replace(table_bytes=_FUSED_ROOM_STEP * ceil_div(2 * spec.k, _FUSED_ROOM_STEP))
    tile = select.choose(device, backend, spec._replace(encoding=roomy), 1)
    if not isinstance(tile, MmaTile) or spec.k > _FUSED_INPUTS_PER_THREAD * tile.threads:
        return None
    return Recipe(f"{__package__}.mma.gathering_kernel.GatheringMmaGemm", (roomy, tile))
