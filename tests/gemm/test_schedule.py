"""Any schedule covers every output once, and a tile that is cut gives the same bits whoever ends last."""

import itertools
import random

import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.device.tickets import MARK
from cute_lowbit.formats.bitnet import layout
from cute_lowbit.gemm import select
from cute_lowbit.gemm.schedule import Cut, Grid
from cute_lowbit.gemm.spec import UNIT_K, Arguments, GemmSpec, Placement, Problem
from cute_lowbit.gemm.tcgen05.config import Tcgen05Tile
from cute_lowbit.gemm.tiled_mma.config import TiledMmaTile
from cute_lowbit.gemm.wgmma.config import WgmmaTile
from cute_lowbit.runtime.arguments import flatten
from cute_lowbit.runtime.devices import SIMULATED, Device
from cute_lowbit.runtime.launch import entry_point
from cute_lowbit.runtime.recipe import Recipe
from cute_lowbit.sim.simulation import SCHEDULES
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU, crossed, on
from tests.support.machines import SIMULATED as SIMULATED_MACHINES
from tests.support.subjects import FORMATS, subject
from tests.support.tiles import on_tile

ENCODING = layout.encoding(UNIT_K, fragment_layout=True)
TILES = {
    "mma": TiledMmaTile(tokens=48, row_tiles=1, warpgroups=2, stages=3, blocks=1),
    "wgmma": WgmmaTile(tokens=48, row_tiles=1, warpgroups=2, depth=1, stages=2, split_k=1),
    "tcgen05": Tcgen05Tile(tokens=64, decoders=2, depth=1, stages=2, split_k=1),
}
NAMED = SIMULATED_MACHINES + GPU[1:]
# Four tiles of seven stages: on so many SMs, they are cut so.
M, N, K = 70, 192, 7 * UNIT_K
CUTS = {"a-tail-in-three": (3, Cut(3, 3)), "spare-workers": (5, Cut(1, 5)), "four-pieces": (13, Cut(3, 2))}


def listed_work(tile, schedule, m, most_turns):
    table = torch.full((most_turns, schedule.workers, 8), -2, dtype=torch.int32)
    problem = Problem(*[0] * (len(Problem._fields) - len(Problem._field_defaults)))._replace(
        out=table, m=m, scale_edges=(0, 0, 0)
    )
    arguments = Arguments(problem, schedule._replace(scratch=0), Placement(0, 0))
    sources = select.recipe(ENCODING, tile).key("sm_80", 13)
    recipe = Recipe("tests.support.work_lister.WorkLister", (ENCODING, tile, sources))
    with simulate("sm_80"):
        entry_point(recipe, Device("sm_80", 1, SIMULATED))[0](*flatten(arguments), None)
    assert (table[0, :, 0] >= 0).all(), "a worker has no work"
    return table[table[..., 0] >= 0].tolist()


def test_every_stage_of_every_output_is_dealt_once():
    choose, tile, kinds = random.Random(0), TILES["mma"], set()
    for _ in range(150):
        m, rows, stages = choose.randint(1, 12 * tile.tokens), choose.randint(1, 6), choose.randint(1, 30)
        spec = GemmSpec(ENCODING, rows * tile.features - 16, stages * UNIT_K - 16)
        grid = Grid.over(tile, spec, m, resident=choose.randint(1, 24))
        cut = choose.choice(list(grid.cuts(handover=choose.uniform(0, 3))))
        schedule = grid.schedule(tile, cut, last_start=choose.choice([m, max(m - tile.tokens, 0)]))
        dealt, meetings = torch.zeros(m, rows, stages), {}
        for token, feature, end, first, last, place, piece, _ in listed_work(tile, schedule, m, grid.tiles):
            assert 0 < end - token <= tile.tokens and first < last <= stages
            dealt[token:end, feature // tile.features, first:last] += 1
            assert (place >= 0) == (last - first < stages)
            meetings.setdefault(place, []).append((first, piece, token, feature))
        assert dealt.eq(1).all() and schedule.workers <= grid.resident
        meetings.pop(-1, None)
        assert set(meetings) == set(range(grid.tail * (cut != grid.uncut)))
        for met in meetings.values():
            assert [each[1:] for each in sorted(met)] == [(i, *met[0][2:]) for i in range(grid.pieces(cut))]
        kinds.add((grid.whole_waves > 0, cut.parts > 1, grid.rest(cut) > 0))
    assert len(kinds) == 8


@pytest.mark.parametrize(
    ("machine", "kind", "name"),
    crossed(
        NAMED,
        list(itertools.product(FORMATS, CUTS)),
        keep=[(target, "bitnet", "a-tail-in-three") for target in ("sm_80", "sm_100a")]
        + [(target, "gptq", "four-pieces") for target in ("sm_90a", "sm_100a")],
    ),
)
def test_the_pieces_may_end_in_any_order(machine, kind, name):
    made, results = subject(kind, machine.device, n=N, k=K), []
    x = made.inputs(M)
    for schedule in SCHEDULES:
        with machine.running(schedule):
            results.append(on_tile(made.layer._packed, x, TILES[machine.backend], *CUTS[name]))
    made.check(results[0], x)
    for result in results[1:]:
        assert_same_bits(result, results[0])


@on(SIMULATED_MACHINES[1:2])
def test_scratch_may_hold_anything_and_keeps_no_mark(machine):
    made = subject("gptq", n=32, k=K)
    x = made.inputs(20)
    with machine.running() as run:
        out = on_tile(made.layer._packed, x, TILES[machine.backend], 3, Cut(3, 3))
        launch, want = run.launches[-1], out.clone()
        scratch = max(launch.tensors, key=lambda each: each.nbytes).view(torch.int64)
        for garbage in (0, 2, -1, MARK - 1, MARK + 256, None):
            assert not (scratch & -256).eq(MARK).any()
            if garbage is not None:
                scratch.fill_(garbage)
            out.fill_(torch.nan)
            run.execute(launch)
            assert_same_bits(out, want)


@on(GPU[1:])
def test_cut_tiles_on_two_streams_and_in_graphs(machine, back_to_back):
    made, tile = subject("gptq", machine.device, n=2560, k=4096), TILES[machine.backend]
    inputs = [made.inputs(M) for _ in range(2)]
    streams, graphs = [torch.cuda.Stream() for _ in inputs], [torch.cuda.CUDAGraph() for _ in inputs]

    def product(x):
        return on_tile(made.layer._packed, x, tile, 132, Cut(3, 10))

    wanted, results = [product(x) for x in inputs], []
    made.check(wanted[0], inputs[0])
    for graph, x in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            results.append([product(x) for _ in range(20)])
    for _ in range(25):
        for stream, graph, got in zip(streams, graphs, results, strict=True):
            with torch.cuda.stream(stream):
                for each in got:
                    each.fill_(torch.nan)
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(each, want) for got, want in zip(results, wanted, strict=True) for each in got)
