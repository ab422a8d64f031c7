"""Small, correct programs that between them use every kind of synchronisation.

Each reads 128 words from g0 and writes a word per thread to g1. A comment tags a line that has a twin.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.sim import programs
from tests.sim.programs import wait

# r0 is the thread's own word of shared memory, r1 its input, and d0 and d1 its places in the tensors.
_START = """
mad.lo.u32 r0, tid, 4, base;
and.b32 r1, tid, 127; mad.wide.u32 d0, r1, 4, g0;
mad.lo.u32 r1, block, 64, tid; mad.wide.u32 d1, r1, 4, g1;
griddepcontrol.wait;
ld.global.u32 r1, [d0];
"""


class Protocol(NamedTuple):
    body: str
    expected: Callable[[torch.Tensor], torch.Tensor]
    launch: dict

    def edited(self, edits):
        """Replaces the one line that contains each key."""
        lines = (_START + self.body).splitlines()
        for text, replacement in edits.items():
            (index,) = (n for n, line in enumerate(lines) if text in line)
            lines[index] = replacement
        return "\n".join(lines)

    def run(self, schedule, edits=None, seed=0):
        """Returns the output and what it should be."""
        words = torch.randint(-(2**30), 2**30, (128,), dtype=torch.int32)
        expected = self.expected(words)
        out = torch.full_like(expected, -1)
        programs.run(
            self.edited(edits or {}),
            words,
            out,
            schedule=schedule,
            seed=seed,
            unsettled=(words, out),
            **self.launch,
        )
        return out, expected


EXCHANGE = Protocol(
    """
    st.shared.u32 [r0], r1;
    bar.sync 0;
    xor.b32 r2, r0, 128;
    ld.shared.u32 r3, [r2];
    shfl.sync.bfly.b32 r4, r3, 1, 31, -1;
    st.global.u32 [d1], r4;
    """,
    lambda words: words[torch.arange(64) ^ 33],
    {"threads": 64},
)

# The leader hands on all lanes' stores, by a release that changes nothing.
TICKET = Protocol(
    """
    st.global.u32 [d1], r1;
    bar.warp.sync -1;
    @leader atom.acq_rel.gpu.global.add.u32 r2, [d1], 0;
    """,
    lambda words: words[:32],
    {},
)

ASYNC_COPY = Protocol(
    """
    cp.async.ca.shared.global [r0], [d0], 4;
    cp.async.commit_group; // first
    cp.async.ca.shared.global [r0+128], [d0+128], 4;
    cp.async.commit_group; // second
    cp.async.wait_group 1;
    ld.shared.u32 r2, [r0];
    st.global.u32 [d1], r2;
    """,
    lambda words: words[:32],
    {},
)

BULK_COPY = Protocol(
    f"""
    @leader mbarrier.init.shared.b64 [base+1024], 1;
    fence.mbarrier_init.release.cluster;
    bar.sync 0; // initialised
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [base+1024], 256;
    @leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [base], [g0], 256, [base+1024];
    {wait("base+1024")}
    ld.shared.u32 r2, [r0];
    not.b32 r2, r2;
    st.shared.u32 [r0+512], r2;
    fence.proxy.async;
    bar.sync 0; // written
    @leader cp.async.bulk.global.shared::cta.bulk_group [g1], [base+512], 256;
    @leader cp.async.bulk.commit_group;
    @leader cp.async.bulk.wait_group.read 0;
    """,
    lambda words: ~words[:64],
    {"threads": 64},
)

CLUSTER = Protocol(
    """
    st.shared.u32 [r0], r1;
    barrier.cluster.arrive; barrier.cluster.wait; // written
    xor.b32 r2, block, 1;
    mapa.shared::cluster.u32 r3, r0, r2;
    ld.shared::cluster.u32 r4, [r3];
    add.u32 r4, r4, block; st.global.u32 [d1], r4;
    barrier.cluster.arrive; barrier.cluster.wait; // read
    """,
    lambda words: torch.cat([words[:64], words[:64] + 1]),
    {"threads": 64, "blocks": 2, "cluster": 2},
)

SEND = Protocol(
    f"""
    @leader mbarrier.init.shared.b64 [base+1024], 1;
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [base+1024], 256;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed; barrier.cluster.wait;
    xor.b32 r2, block, 1; mapa.shared::cluster.u32 r3, r0, r2;
    mapa.shared::cluster.u32 r4, base, r2; // the barrier
    add.u32 r1, r1, block;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [r3], r1, [r4+1024];
    {wait("base+1024")}
    ld.shared.u32 r5, [r0]; st.global.u32 [d1], r5;
    """,
    lambda words: torch.cat([words[:64] + 1, words[:64]]),
    {"threads": 64, "blocks": 2, "cluster": 2},
)


def _byte_sums(words):
    return words.view(torch.int8).view(-1, 4).sum(1, dtype=torch.int32)


# In both products, B is 16 rows of 32 ones, with no swizzle: 128 bytes to the next K, 256 to the next rows.
_ONES = """
    st.shared.u32 [r0], 0x01010101;
    fence.proxy.async;
"""
_DESCRIPTOR = "shr.u32 r2, base, 4; cvt.u64.u32 d2, r2; or.b64 d2, d2, 0x1000080000;"

WGMMA = Protocol(
    f"""
    {_ONES}
    bar.sync 0;
    {_DESCRIPTOR}
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {{r4, r5, r6, r7}}, {{r1, r1, r1, r1}}, d2, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    st.global.u32 [d1], r4;
    """,
    lambda words: 2 * _byte_sums(words).view(-1, 4).sum(1, dtype=torch.int32).repeat_interleave(4),
    {"threads": 128, "target": "sm_90a"},
)

BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
ALLOC = "@p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [base+1040],"
RELINQUISH = "@p0 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
MMA = "tcgen05.mma.cta_group::1.kind::i8 [r3+16], [r3], d2, r4, 0;"
COMMIT = "@p1 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [base+1032];"
S8_128_BY_16 = 0x080404A0

# Warps 0 to 3 write A and B and read the sums. Warp 4 allocates, and multiplies.
TCGEN05 = Protocol(
    f"""
    setp.eq.u32 p0, warp, 4; setp.eq.u32 p1, tid, 128;
    @leader mbarrier.init.shared.b64 [base+1024], 128;
    @leader mbarrier.init.shared.b64 [base+1032], 1;
    fence.mbarrier_init.release.cluster;
    {ALLOC} 32;
    {RELINQUISH}
    {BEFORE} bar.sync 0; {AFTER} // allocated
    ld.shared.u32 r3, [base+1040];
    @p0 bra multiply;
    mad.lo.u32 r5, warp, 0x200000, r3;
    tcgen05.st.sync.aligned.32x32b.x8.b32 [r5], {{r1, r1, r1, r1, r1, r1, r1, r1}};
    {_ONES}
    tcgen05.wait::st.sync.aligned;
    {BEFORE} // stored
    mbarrier.arrive.shared.b64 _, [base+1024];
    {wait("base+1032")} // for the sums
    {AFTER} // summed
    tcgen05.ld.sync.aligned.32x32b.x1.b32 {{r6}}, [r5+31];
    tcgen05.wait::ld.sync.aligned;
    st.global.u32 [d1], r6;
    bra finish;
multiply:
    {wait("base+1024")} // for the operands
    {AFTER} // ready
    {_DESCRIPTOR}
    or.b64 d2, d2, 0x400000000000; // version
    mov.u32 r4, {S8_128_BY_16};
    @p1 {MMA}
    {COMMIT}
finish:
    {BEFORE} bar.sync 0; {AFTER} // loaded
    @p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 r3, 32;
    """,
    lambda words: 8 * _byte_sums(words),
    {"threads": 160},
)

ALL = {
    "exchange": EXCHANGE,
    "ticket": TICKET,
    "cp.async": ASYNC_COPY,
    "bulk copy": BULK_COPY,
    "cluster": CLUSTER,
    "st.async": SEND,
    "wgmma": WGMMA,
    "tcgen05": TCGEN05,
}
