"""The kernel has no race, and the two checkers notice the loss of any wait or fence.

Rings of two stages keep these runs short. The code is the same at every length.
"""

import re
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.gemm import select
from cute_lowbit.gemm.arguments import Operands, Scales
from cute_lowbit.gemm.schedule import Cut
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, GemmSpec
from cute_lowbit.gemm.tcgen05 import widen
from cute_lowbit.gemm.tcgen05.config import LANES, Tcgen05Tile
from cute_lowbit.runtime.arguments import flatten
from cute_lowbit.runtime.launch import entry_point
from cute_lowbit.runtime.operation import operation
from cute_lowbit.sim import SimulationError
from cute_lowbit.sim.simulation import SCHEDULES
from tests.gemm.tcgen05.cases import BITNET, COMPUTED_QTIP, GPTQ, QTIP, WIDE_BITNET, Format, simulating
from tests.support import racecheck
from tests.support.machines import sampled
from tests.support.racecheck import assert_race_free, without_line

WAIT_OR_FENCE = re.compile(
    r"^\s*(mbarrier\.try_wait|bar\.|barrier\.(?!cluster\.arrive)|\S*fence|tcgen05\.wait|griddepcontrol\.wait)"
)
ORDERING_RULES = {
    "race",
    "release",
    "lane-release",
    "tcgen05-fence",
    "mbarrier-init-fence",
    "dependent-launch",
    "exit",
}
PROTOCOL_RULES = {"mbarrier", "mbarrier-phase", "barrier", "poison"}
LAST_ROW = 511 * 64
"""The mask that takes a row of QTIP's table from a hash."""


class Kernel(NamedTuple):
    form: Format
    split: int
    abreast: int = 1
    lap: int = 0

    def __str__(self):
        kind = "split" if self.split > 1 else {1: "persistent", 2: "pair", 4: "two-pairs"}[self.abreast]
        return f"{self.form}-{kind}{'-laps' * bool(self.lap)}"

    @property
    def tile(self):
        return Tcgen05Tile(64, 2, 1, 2, self.split, self.abreast, self.form is WIDE_BITNET, self.lap)

    def launch(self, m, row_blocks, stages, dtype=None, cut=None, static=False):
        """Captured on few SMs, with `stages` for each tile.

        The previous kernel may be using any tensor, bar weights and a table that are `static`.
        """
        encoding, tile = self.form.encoding, self.tile
        n, units = (row_blocks - 1) * tile.features + tile.features - LANES + UNIT_ROWS, stages * tile.split_k
        x = torch.zeros(m, units * UNIT_K, dtype=tile.multiplied(encoding).operand)
        weights = torch.zeros(n // UNIT_ROWS, units * encoding.unit_bytes, dtype=torch.uint8)
        out = torch.empty(m, n, dtype=dtype or self.output_dtypes[0])
        table = torch.zeros(512, 2).half() if encoding.table_bytes else None
        scales = Scales(torch.ones(m), torch.ones(1), n) if encoding.is_integer else None
        operands = Operands(x, weights, out, torch.zeros(n), table, scales, weights_static=static)
        sms = (cut.parts if cut else 1) * (5 if self.abreast == 4 else self.abreast)
        device, spec = self.form.device(sms), GemmSpec(encoding, n, x.shape[1])
        arguments = flatten(select.mainloop_of(tile).arguments(tile, device, spec, operands, cut))
        held = [
            torch.zeros_like(a, device="cpu") if getattr(a, "is_meta", False) else 0 if a is None else a
            for a in arguments
        ]
        entry, _ = entry_point(select.recipe(encoding, tile), device)
        with simulating(self.form.target, sm_count=1) as run:
            entry(*held, None)
        settled = [each.data_ptr() for each in (weights, table) if static and each is not None]
        [launch] = run.launches
        return replace(launch, unsettled=[each for each in launch.tensors if each.data_ptr() not in settled])

    @property
    def output_dtypes(self):
        """One for each of the epilogue's ways out."""
        operand = self.form.encoding.operand
        return [*([torch.bfloat16, torch.float16] if operand == torch.int8 else [operand]), torch.float32]

    def objection(self, launches):
        """The first rule that the simulator finds broken."""
        for schedule in SCHEDULES:
            for launch in launches:
                try:
                    with simulate(self.form.target, schedule) as run:
                        run.execute(launch)
                except SimulationError as error:
                    return error.rule
        return None


@pytest.mark.parametrize(
    ("kernel", "m", "row_blocks", "stages", "dtype"),
    sampled(
        [
            (Kernel(BITNET, 1), 1, 5, 1, torch.float32),
            (Kernel(BITNET, 1), 33, 1, 2, torch.bfloat16),
            (Kernel(BITNET, 2), 2, 1, 3, torch.bfloat16),
            (Kernel(BITNET, 1, 2), 33, 3, 1, torch.bfloat16),
            (Kernel(BITNET, 1, 4), 33, 3, 1, torch.bfloat16),
            (Kernel(WIDE_BITNET, 1, lap=1), 1, 1, 3, torch.bfloat16),
            (Kernel(GPTQ, 1), 1, 3, 1, torch.float16),
            (Kernel(COMPUTED_QTIP, 1), 1, 1, 3, torch.bfloat16),
        ],
        lambda kernel, *_: kernel.form is GPTQ,
    ),
    ids=str,
)
def test_sentryward_finds_no_race(kernel, m, row_blocks, stages, dtype):
    assert_race_free(kernel.launch(m, row_blocks, stages, dtype))


@pytest.mark.exhaustive
def test_sentryward_finds_no_race_around_a_shared_table():
    """It can't follow an address that depends on data, so every look-up is pinned to the last row."""
    launch = Kernel(QTIP, 1).launch(1, 1, 3)
    [mask] = re.findall(rf"mov\.b32\s+(%r\d+), {LAST_ROW};", launch.ptx)
    look_up = rf"lop3\.b32 (%r\d+), %r\d+, {mask}, (%r\d+), 0x6a;"
    ptx, look_ups = re.subn(look_up, rf"or.b32 \1, {mask}, \2;", launch.ptx)
    assert look_ups == 32
    assert_race_free(replace(launch, ptx=ptx))


@pytest.mark.parametrize(
    "kernel",
    sampled(
        zip(
            [
                Kernel(BITNET, 1),
                Kernel(BITNET, 2),
                Kernel(QTIP, 1),
                Kernel(BITNET, 1, 2),
                Kernel(BITNET, 1, 4),
                Kernel(WIDE_BITNET, 1, lap=1),
            ]
        ),
        lambda kernel: kernel.split > 1,
    ),
    ids=str,
)
def test_deleting_any_wait_or_fence_is_caught(kernel):
    row_blocks, stages = (1, 3) if kernel.split > 1 else (3, 1)
    launches = [kernel.launch(32, row_blocks, stages, dtype) for dtype in kernel.output_dtypes]
    if kernel.split == 1:
        launches.append(kernel.launch(32, 1, 3, cut=Cut(3, 1)))
    if kernel.form.encoding.table_bytes:
        launches.append(kernel.launch(32, 1, 1, static=True))
    if kernel.lap:
        launches.append(kernel.launch(32, 1, 4))
    assert kernel.objection(launches) is None
    ptx, smallest = launches[0].ptx, kernel.launch(1, 1, 1)
    sites = {number: line.strip() for number, line in enumerate(ptx.split("\n")) if WAIT_OR_FENCE.match(line)}
    assert len(sites) >= 25

    missed = []
    for number, line in sites.items():
        broken = without_line(ptx, number)
        verdict = kernel.objection([replace(launch, ptx=broken) for launch in launches])
        caught = verdict in ORDERING_RULES | PROTOCOL_RULES
        if not caught and line.startswith("bar.warp.sync"):
            # On the chip the simulator takes a warp's lanes for one, and sentryward does not.
            verdict = next(racecheck.reports(replace(smallest, ptx=broken)))["result"]
            caught = verdict in ("potential_race", "invalid_lifecycle")
        if not caught:
            missed.append((number + 1, line, verdict))
    assert missed == []


@pytest.mark.parametrize("kernel", [Kernel(BITNET, 1), Kernel(BITNET, 2), Kernel(BITNET, 1, 2)], ids=str)
def test_tensor_memory_is_taken_after_the_last_kernel_and_before_the_next(kernel):
    """Either neighbour may be somebody else's, which signals or allocates whenever it likes."""
    ptx = kernel.launch(1, 1, 1).ptx
    # Labels and branches end a run of instructions that a warp executes in order.
    [run] = [each for each in re.split(r"(?m)^\S+:$|\bbra\b", ptx) if "tcgen05.alloc" in each]
    order = re.findall(r"griddepcontrol\.\w+|tcgen05\.alloc", run)
    assert order == ["griddepcontrol.wait", "tcgen05.alloc", "griddepcontrol.launch_dependents"]
    assert ptx.count("launch_dependents") == 1


def test_widening_is_exact_and_waits_for_its_codes():
    codes = torch.arange(3 * 4112).remainder(257).to(torch.int8).view(3, -1)
    with simulate("sm_103a") as run:
        halves = operation()(lambda choice, x: widen.widened(x))("auto", codes)
        assert torch.equal(halves, codes.view(3, -1, 8, 2).transpose(2, 3).reshape(3, -1).half())
        launch = replace(run.launches[0], unsettled=[codes])
        run.execute(launch)
        with pytest.raises(SimulationError, match="dependent-launch"):
            run.execute(replace(launch, ptx=launch.ptx.replace("griddepcontrol.wait;", "")))
