"""The kernels have no race, and the loss of any wait or fence is noticed. Short rings keep runs short."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.gemm import select
from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.schedule import Cut
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, GemmSpec
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Choice
from cute_lowbit.sim import SimulationError
from cute_lowbit.sim.simulation import SCHEDULES
from descriptors import InstrDescriptor
from tests.gemm.blockscaled.cases import Kernel, encoding_of
from tests.gemm.tcgen05.test_synchronisation import ORDERING_RULES, PROTOCOL_RULES, WAIT_OR_FENCE
from tests.support import racecheck

KERNELS = [
    *(Kernel("nvfp4", "sm_100a", 64, blocks) for blocks in (1, 2, 4)),
    Kernel("nvfp4", "sm_120a", 32, 1),
]
# Five stages share three slots of tensor memory, so one stage has a slot to itself.
STAGES = {"sm_100a": 5, "sm_120a": 2}
pytestmark = pytest.mark.exhaustive


@operation()
def product(choice, x, weights, input_scale, bias, dtype):
    out, spec = (
        x.new_empty((len(x), len(bias)), dtype=dtype),
        GemmSpec(encoding_of("nvfp4"), len(bias), x.shape[1]),
    )
    operands = Operands(x, weights, out, bias, input_scale, weights_static=False)
    return select.mainloop_of(choice.tile).plan(choice.tile, choice.device, spec, operands, choice.cut)


def launches(kernel, row_blocks, stages, dtype=torch.bfloat16, cut=None):
    """The quantiser's and the product's. The previous kernel may be using any of their tensors."""
    tile, k = kernel.tile._replace(stages=STAGES[kernel.target]), stages * kernel.tile.depth * UNIT_K
    n, device = row_blocks * tile.features, Device(kernel.target, kernel.sms(cut.parts if cut else 1))
    weights = torch.zeros(n // UNIT_ROWS, k // UNIT_K * encoding_of("nvfp4").unit_bytes, dtype=torch.uint8)
    tensors = torch.zeros(32, k).bfloat16(), weights, torch.ones(1), torch.zeros(n)
    with simulate(kernel.target) as run:
        product.run_as(Choice(device, tile=tile, cut=cut or Cut(1, stages)), *tensors, dtype)
    return [replace(launch, unsettled=launch.tensors) for launch in run.launches]


def objection(kernel, launches):
    try:
        for schedule in SCHEDULES:
            with simulate(kernel.target, schedule) as run:
                for launch in launches:
                    run.execute(launch)
    except SimulationError as error:
        return error.rule
    return None


def readable(kernel, launch):
    """sentryward can't read our block-scaled `tcgen05.mma`, so an int8 one of the same codes stands in.

    The copies of scales go too, which leaves those to the simulator.
    """
    if kernel.target == "sm_120a":
        return launch
    int8 = InstrDescriptor("i8", "s8", "s8", m=128, n=kernel.tokens, a_in_tmem=True)
    scaled = r"tcgen05\.mma\S+ (\S+ \S+ descriptor,) \S+ \S+ \S+"
    ptx = re.sub(scaled, rf"{int8.opcode} \1 {int8.encode()},", launch.ptx)
    # It follows an address in tensor memory through `add`, but not through `mad`.
    slot = rf"mad\.lo\.s32\s+(\S+), (\S+, {kernel.tile.operand_columns(encoding_of('nvfp4'))}), (\S+);"
    ptx = re.sub(slot, r"mul.lo.s32 \1, \2; add.s32 \1, \1, \3;", ptx)
    return replace(launch, ptx=re.sub(r"tcgen05\.cp[^;]*;", "", ptx))


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel.blocks == 1], ids=str)
@pytest.mark.parametrize("stages", [1, 4])
def test_sentryward_finds_no_race(kernel, stages):
    """It can't read the multicast of a plain bulk copy, which clusters use."""
    racecheck.assert_race_free(readable(kernel, launches(kernel, 3, stages)[1]))


def test_the_quantiser_waits_for_its_input():
    quantiser = launches(KERNELS[-1], 1, 1)[0]
    assert objection(KERNELS[-1], [quantiser]) is None
    hasty = replace(quantiser, ptx=quantiser.ptx.replace("griddepcontrol.wait;", ""))
    assert objection(KERNELS[-1], [hasty]) == "dependent-launch"


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_deleting_any_wait_or_fence_is_caught(kernel):
    cases = [(3, 4), (3, 1), (3, 1, torch.float32), (1, 3, torch.bfloat16, Cut(3, 1))]
    runs = [launches(kernel, *case)[1] for case in cases]
    assert objection(kernel, runs) is None
    lines = runs[0].ptx.split("\n")
    sites = [number for number, line in enumerate(lines) if WAIT_OR_FENCE.match(line)]
    if kernel.blocks > 1:
        # Only sentryward can miss the decoders' own barriers, so those are tried in the kernel for one block.
        signals = [
            b for a, b in pairwise(sites) if "bar.warp.sync" in lines[b] and "tcgen05.fence" in lines[a]
        ]
        assert len(signals) == STAGES[kernel.target]
        sites = [number for number in sites if number not in signals]
    assert len(sites) >= 12

    def is_caught(number):
        broken = [replace(run, ptx=racecheck.without_line(run.ptx, number)) for run in runs]
        rule = objection(kernel, broken)
        if rule or "bar.warp.sync" not in lines[number]:
            return rule in ORDERING_RULES | PROTOCOL_RULES | {"proxy-fence"}
        # On the chip the simulator takes a warp's lanes for one, and sentryward does not.
        return next(racecheck.reports(readable(kernel, broken[0])))["result"] in (
            "potential_race",
            "invalid_lifecycle",
        )

    assert [(number + 1, lines[number]) for number in sites if not is_caught(number)] == []
