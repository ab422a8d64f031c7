"""One wrong line in a correct program is reported, with the rule, the warp and the instruction."""

import re

import pytest
import torch

from cute_lowbit.sim import SimulationError
from cute_lowbit.sim.simulation import SCHEDULES
from tests.sim import programs, protocols
from tests.sim.programs import wait
from tests.sim.protocols import AFTER, ALLOC, BEFORE, COMMIT, MMA, RELINQUISH, S8_128_BY_16

LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.global.shared::cta.bulk_group"
FREE = "@p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 r3,"
READ_SUMS = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {r6},"
FIRST_OF_TWO = "@leader mov.u32 r9, r1; setp.lt.u32 p6, tid, 2;"


def instruction_descriptor(flipped):
    return {"mov.u32 r4": f"mov.u32 r4, {S8_128_BY_16 ^ flipped};"}


# For each program: the fault, its rule, an instruction that the report must name, and the edits.
# A read that races with the first write, and wins, finds poison.
FAULTS = {
    "exchange": [
        ("global overrun", "bounds", "st.global", {"st.global": "st.global.u32 [d1+4], r4;"}),
        ("shared overrun", "bounds", "ld.shared", {"ld.shared": "ld.shared.u32 r3, [r2+8192];"}),
        ("global misaligned", "alignment", "ld.global", {"ld.global": "ld.global.u32 r1, [d0+2];"}),
        ("shared misaligned", "alignment", "st.shared", {"st.shared": "st.shared.v2.u32 [r0], {r1, r1};"}),
        ("unwritten register", "poison", "st.global", {"st.shared": "st.shared.u32 [r0], r9;"}),
        (
            "one unwritten lane of two",
            "poison",
            "st.global",
            {"st.shared": f"{FIRST_OF_TWO} @p6 add.u32 r1, r9, 0; st.shared.u32 [r0], r1;"},
        ),
        (
            "one unwritten lane of two that store",
            "poison",
            "st.global",
            {"st.shared": f"{FIRST_OF_TWO} st.shared.u32 [r0], r1; @p6 st.shared.u32 [r0], r9;"},
        ),
        ("unwritten memory", "poison", "st.global", {"st.shared": ""}),
        (
            "one unwritten byte",
            "poison",
            "st.global",
            {"st.shared": "st.shared.u16 [r0], r1; st.shared.u8 [r0+2], r1;"},
        ),
        ("undefined address", "poison", "ld.shared", {"xor.b32": ""}),
        ("undefined guard", "poison", "st.global", {"st.global": "@p5 st.global.u32 [d1], r4;"}),
        ("no barrier", "race|poison", "ld.shared|st.global", {"bar.sync": ""}),
        ("early overwrite", "race", "st.shared", {"st.global": "st.shared.u32 [r0], r4;"}),
        ("too few arrive", "deadlock", "bar.sync", {"bar.sync": "bar.sync 0, 96;"}),
        ("different barriers", "deadlock", "bar.sync", {"bar.sync": "bar.sync warp;"}),
        ("no such barrier", "barrier", "bar.sync", {"bar.sync": "bar.sync 0, 48;"}),
        ("no such count", "barrier", "bar.red", {"bar.sync": "bar.red.popc.u32 r9, 0, 80, leader;"}),
        ("no such number", "barrier", "bar.red", {"bar.sync": "bar.red.popc.u32 r9, 16, leader;"}),
        (
            "part of a shuffle",
            "divergence",
            "shfl",
            {"shfl": "@!leader shfl.sync.bfly.b32 r4, r3, 1, 31, -1;"},
        ),
        ("trap", "trap", "trap", {"shfl": "trap;"}),
        ("no wait for the last kernel", "dependent-launch", "ld.global", {"griddepcontrol": ""}),
    ],
    "ticket": [
        ("no barrier", "lane-release", "atom", {"bar.warp": ""}),
        (
            "a shuffle is no barrier",
            "lane-release",
            "atom",
            {"bar.warp": "shfl.sync.idx.b32 r2, r1, 0, 31, -1;"},
        ),
        ("a fence is no barrier", "lane-release", "atom", {"bar.warp": "fence.acq_rel.gpu;"}),
        (
            "a barrier of half the lanes",
            "lane-release",
            "atom",
            {"bar.warp": "setp.lt.u32 p0, lane, 16; @p0 bar.warp.sync 0xffff;"},
        ),
        (
            "a relaxed barrier",
            "lane-release",
            "atom",
            {"bar.warp": "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"},
        ),
        (
            "a flag too early",
            "lane-release",
            "st.release",
            {"bar.warp": "@leader st.release.gpu.global.u32 [d1], r1;"},
        ),
    ],
    "cp.async": [
        ("no wait", "race", "ld.shared", {"wait_group": ""}),
        ("a group too early", "race", "ld.shared", {"ld.shared": "ld.shared.u32 r2, [r0+128];"}),
        ("no commit", "race", "ld.shared", {"// second": ""}),
    ],
    "bulk copy": [
        ("uninitialised barrier", "mbarrier", "mbarrier.", {"mbarrier.init": ""}),
        (
            "count of zero",
            "mbarrier",
            "mbarrier.init",
            {"mbarrier.init": "@leader mbarrier.init.shared.b64 [base+1024], 0;"},
        ),
        (
            "misaligned barrier",
            "alignment",
            "mbarrier.init",
            {"mbarrier.init": "@leader mbarrier.init.shared.b64 [base+1028], 1;"},
        ),
        ("no init fence", "mbarrier-init-fence", LOAD, {"fence.mbarrier_init": ""}),
        (
            "too many arrivals",
            "mbarrier",
            "mbarrier.arrive",
            {"expect_tx": "mbarrier.arrive.expect_tx.shared.b64 _, [base+1024], 256;"},
        ),
        (
            "too many bytes",
            "deadlock",
            "try_wait",
            {"expect_tx": "@leader mbarrier.arrive.expect_tx.shared.b64 _, [base+1024], 272;"},
        ),
        (
            "byte overflow",
            "mbarrier",
            "expect_tx",
            {"expect_tx": "@leader mbarrier.arrive.expect_tx.shared.b64 _, [base+1024], 1048576;"},
        ),
        (
            "unwatched phase",
            "mbarrier-phase",
            "mbarrier.arrive",
            {"expect_tx": "@leader mbarrier.arrive.shared.b64 _, [base+1024];" * 2},
        ),
        ("data over the barrier", "mbarrier", "st.shared", {"st.shared": "st.shared.u32 [r0+1024], r2;"}),
        (
            "invalidated barrier",
            "mbarrier",
            "mbarrier.",
            {"fence.mbarrier_init": "@leader mbarrier.inval.shared.b64 [base+1024];"},
        ),
        ("load from every lane", "single-issuer", LOAD, {LOAD: f"{LOAD} [base], [g0], 256, [base+1024];"}),
        ("load of odd size", "shape", LOAD, {LOAD: f"@leader {LOAD} [base], [g0], 250, [base+1024];"}),
        ("load past the end", "bounds", LOAD, {LOAD: f"@leader {LOAD} [base], [g0+272], 256, [base+1024];"}),
        ("load misaligned", "alignment", LOAD, {LOAD: f"@leader {LOAD} [base+8], [g0], 256, [base+1024];"}),
        ("read under a load", "race", LOAD, {"try_wait": ""}),
        ("no proxy fence", "proxy-fence", STORE, {"fence.proxy": ""}),
        ("store from every lane", "single-store-issuer", STORE, {STORE: f"{STORE} [g1], [base+512], 256;"}),
        ("store of unwritten memory", "poison", STORE, {"st.shared": ""}),
        ("write under a store", "race", STORE, {"wait_group": "@leader st.shared.u32 [base+512], r2;"}),
        ("exit under a store", "exit", STORE, {"wait_group": ""}),
        (
            "load before the last kernel ends",
            "dependent-launch",
            LOAD,
            {"griddepcontrol": "", "ld.global": ""},
        ),
        ("exit under a load", "exit", LOAD, {"try_wait": "ret;"}),
    ],
    "cluster": [
        (
            "relaxed barrier",
            "release",
            "ld.shared::cluster",
            {"// written": "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"},
        ),
        ("wait without arrival", "barrier", "barrier.cluster.wait", {"// written": "barrier.cluster.wait;"}),
        ("no such block", "bounds", "ld.shared::cluster", {"xor.b32": "mov.u32 r2, 2;"}),
        ("remote address, local load", "bounds", "ld.shared", {"ld.shared": "ld.shared.u32 r4, [r3];"}),
        ("exit under a reader", "exit", "ld.shared::cluster", {"// read": ""}),
        (
            "exit under an arrival",
            "exit",
            "mbarrier.arrive",
            {
                "st.shared": "@leader mbarrier.init.shared.b64 [base], 64; fence.acq_rel.cluster;",
                "mapa": "mapa.shared::cluster.u32 r3, base, r2;",
                "ld.shared": "mbarrier.arrive.shared::cluster.b64 _, [r3];\nret;",
            },
        ),
    ],
    "st.async": [
        ("no wait", "race|poison", "ld.shared|st.global", {"try_wait": ""}),
        ("no cluster barrier", "race|mbarrier|mbarrier-init-fence", "st.async", {"barrier.cluster": ""}),
        ("no fence", "mbarrier-init-fence", "st.async", {"fence.mbarrier_init": ""}),
        ("the sender's barrier", "mbarrier", "st.async", {"// the barrier": "mov.u32 r4, base;"}),
        ("one place for both warps", "race", "st.async", {"add.u32 r1": "and.b32 r3, r3, -129;"}),
    ],
    "wgmma": [
        ("no fence", "wgmma-fence", "wgmma.mma_async", {"wgmma.fence": ""}),
        ("no wait", "wgmma-wait", "st.global", {"wait_group": ""}),
        ("no proxy fence", "proxy-fence", "wgmma.mma_async", {"fence.proxy": ""}),
        ("write under it", "race", "wgmma.mma_async", {"wait_group": "st.shared.u32 [r0], r1; ret;"}),
        (
            "reserved bit",
            "descriptor",
            "wgmma.mma_async",
            {"wgmma.fence": "or.b64 d2, d2, 0x4000; wgmma.fence.sync.aligned;"},
        ),
    ],
    "tcgen05": [
        ("48 columns", "tmem-allocation", "tcgen05.alloc", {ALLOC: f"{ALLOC} 48;"}),
        ("larger second request", "tmem-allocation", "tcgen05.alloc", {RELINQUISH: f"{ALLOC} 64;"}),
        ("too many columns", "tmem-allocation", "tcgen05.alloc", {ALLOC: f"{ALLOC} 512;" * 2}),
        (
            "after relinquishing",
            "tmem-allocation",
            "tcgen05.alloc",
            {RELINQUISH: f"{RELINQUISH} {ALLOC} 32;"},
        ),
        ("leak", "tmem-leak", "ret", {FREE: ""}),
        ("freed with another size", "tmem-allocation", "dealloc", {ALLOC: f"{ALLOC} 64;"}),
        (
            "freed while in use",
            "race",
            "dealloc",
            {
                "// loaded": f"{wait('base+1032')} {AFTER}",
                "tcgen05.wait::ld": "",
                FREE: f"bar.sync 0; {FREE} 32;",
            },
        ),
        ("address taken for zero", "tmem-bounds", "tcgen05.st", {"ld.shared": "mov.u32 r3, 0;"}),
        ("outside the allocation", "tmem-bounds", "tcgen05.ld", {READ_SUMS: f"{READ_SUMS} [r5+32];"}),
        ("another warp's lanes", "tmem-lanes", "tcgen05.st", {"mad.lo.u32 r5": "mov.u32 r5, r3;"}),
        (
            "an address per lane",
            "divergence",
            "tcgen05.st",
            {"mad.lo.u32 r5": "mad.lo.u32 r5, tid, 0x10000, r3;"},
        ),
        ("part of a warp", "divergence", "tcgen05.ld", {READ_SUMS: f"@!leader {READ_SUMS} [r5+31];"}),
        (
            "part of a warp allocates",
            "divergence",
            "tcgen05.alloc",
            {ALLOC: f"{ALLOC.replace('p0', 'p1')} 32;"},
        ),
        ("unwritten columns", "poison", "st.global", {READ_SUMS: f"{READ_SUMS} [r5+8];"}),
        ("unwritten A", "poison", "st.global", {"tcgen05.st": ""}),
        ("unwritten B", "poison", "st.global", {"0x01010101": ""}),
        ("adds to garbage", "poison", "st.global", {MMA: f"@p1 {MMA.replace(' 0;', ' 1;')}"}),
        ("MMA from every lane", "single-issuer", "tcgen05.mma", {MMA: MMA}),
        ("M of 96", "descriptor", "tcgen05.mma", instruction_descriptor(14 << 24)),
        ("int8 with N of 40", "descriptor", "tcgen05.mma", instruction_descriptor(7 << 17)),
        ("reserved bit", "descriptor", "tcgen05.mma", instruction_descriptor(1 << 6)),
        ("f32 sums of int8", "descriptor", "tcgen05.mma", instruction_descriptor(3 << 4)),
        ("M-major A", "descriptor", "tcgen05.mma", instruction_descriptor(1 << 15)),
        ("Hopper's descriptor", "descriptor", "tcgen05.mma", {"// version": ""}),
        (
            "no such swizzle",
            "descriptor",
            "tcgen05.mma",
            {"// version": "or.b64 d2, d2, 0x6000400000000000;"},
        ),
        ("no proxy fence", "proxy-fence", "tcgen05.mma", {"fence.proxy": ""}),
        ("no wait::st", "race", "tcgen05.st", {"wait::st": ""}),
        ("no wait::ld", "race", "tcgen05.ld", {"wait::ld": ""}),
        ("no wait for the sums", "race|poison", "tcgen05.ld|st.global", {"// for the sums": ""}),
        ("no wait for the operands", "race", "tcgen05.mma", {"// for the operands": ""}),
        ("commit from another lane", "race", "tcgen05.mma", {COMMIT: f"setp.eq.u32 p1, tid, 129; {COMMIT}"}),
        ("no commit", "deadlock", "try_wait", {COMMIT: ""}),
        (
            "B overwritten under it",
            "race",
            "tcgen05.mma",
            {COMMIT: f"@p1 st.shared.u32 [base], r1; {COMMIT}"},
        ),
        ("exit under a commit", "exit", "tcgen05.commit", {FREE: f"{FREE} 32; {COMMIT}"}),
        ("no fence after storing", "tcgen05-fence", "tcgen05.mma", {"// stored": ""}),
        ("no fence before the MMA", "tcgen05-fence", "tcgen05.mma", {"// ready": ""}),
        ("no fence before loading", "tcgen05-fence", "tcgen05.ld", {"// summed": ""}),
        ("no fence after loading", "tcgen05-fence", "dealloc", {"// loaded": f"bar.sync 0; {AFTER}"}),
        ("no fence before freeing", "tcgen05-fence", "dealloc", {"// loaded": f"{BEFORE} bar.sync 0;"}),
    ],
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", protocols.ALL)
def test_the_intact_programs_are_right(name, schedule):
    for seed in range(5):
        assert torch.equal(*protocols.ALL[name].run(schedule, seed=seed))


@pytest.mark.parametrize(
    ("name", "rule", "culprit", "edits"),
    [pytest.param(name, *rest, id=f"{name}: {fault}") for name in FAULTS for fault, *rest in FAULTS[name]],
)
def test_a_fault_is_reported_under_every_schedule(name, rule, culprit, edits):
    for schedule in SCHEDULES:
        with pytest.raises(SimulationError) as caught:
            protocols.ALL[name].run(schedule, edits)
        report = str(caught.value)
        assert re.match(rf"\[({rule})\]", report), (schedule, report)
        assert re.search(r"warp \d of block \(\d, 0, 0\)", report), (schedule, report)
        assert re.search(rf"line \d+, `[^`]*({culprit})", report), (schedule, report)


@pytest.mark.parametrize(
    "edits",
    [
        {"bar.warp": "bar.sync 0;"},
        {"bar.warp": "bar.red.popc.u32 r2, 0, leader;"},
        {"bar.warp": "barrier.cluster.arrive; barrier.cluster.wait;"},
        {
            "griddepcontrol": "griddepcontrol.wait; @leader mbarrier.init.shared.b64 [base], 32; bar.sync 0;",
            "bar.warp": f"mbarrier.arrive.shared.b64 _, [base]; {wait('base')}",
        },
        {"bar.warp": "", "atom": "red.release.gpu.global.add.u32 [d1], 0;"},
        {"bar.warp": "", "atom": "@leader red.relaxed.gpu.global.add.u32 [d1], 0;"},
    ],
    ids=["block", "vote", "cluster", "mbarrier", "every lane releases", "no lane releases"],
)
def test_other_ways_to_a_ticket_are_allowed(edits):
    assert torch.equal(*protocols.TICKET.run("random", edits))


def test_a_deadlock_says_who_waits_for_what():
    with pytest.raises(SimulationError) as caught:
        protocols.TCGEN05.run(
            "random", {"[base+1024], 128": "@leader mbarrier.init.shared.b64 [base+1024], 129;"}
        )
    lines = str(caught.value).splitlines()[1:]
    assert [line.split()[1] for line in lines] == ["0", "1", "2", "3", "4"]
    assert all("mbarrier at 0x808" in line and "lacks 1 of 1 arrivals" in line for line in lines[:4])
    assert "mbarrier at 0x800" in lines[4] and "lacks 1 of 129 arrivals" in lines[4]


@pytest.mark.parametrize(
    "line",
    [
        "sin.approx.f32 r0, r1;",
        "add.sat.s32 r0, r1, r2;",
        "add.u16x2 r0, r1, r2;",
        "add.cc.u32 r0, r1, r2;",
        "add.u32 r0, r1, r2, r3;",
        "cvt.rn.satfinite.e5m2x2.f32 h0, r1, r2;",
        "prmt.b32.f4e r0, r1, r2, r3;",
        "mov.u32 r0, %smid;",
        "tcgen05.mma.cta_group::1.kind::tf32 [r0], d0, d1, r1, p0;",
        "tcgen05.ld.sync.aligned.32x32b.x1.pack::16b.b32 {r0}, [r1];",
        "tcgen05.cp.cta_group::1.128x256b [r0], d0;",
    ],
)
def test_an_unknown_instruction_is_an_error_even_where_it_is_not_reached(line):
    with pytest.raises(SimulationError, match=rf"(?s)^\[unsupported\].*{re.escape(line[:-1])}"):
        programs.run(f"ret; {line}")
