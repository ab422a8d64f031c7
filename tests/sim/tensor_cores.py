"""Single mma.sync and wgmma instructions on operands that expose how a tensor core sums floats."""

import torch

THREADS = 128
TYPES = {"f16": torch.half, "bf16": torch.bfloat16}

# Each thread has a record of twelve words: four of A, two of B and two spare, and four of C.
_LOAD = """
    mad.lo.u32 r0, block, 128, tid; mad.wide.u32 d0, r0, 48, g0; mad.wide.u32 d1, r0, 16, g1;
    ld.global.v4.b32 {r0, r1, r2, r3}, [d0];
    ld.global.v2.b32 {r4, r5}, [d0+16];
    ld.global.v4.b32 {r8, r9, r10, r11}, [d0+32];
"""
_A, _C = "{r0, r1, r2, r3}", "{r8, r9, r10, r11}"
INSTRUCTIONS = {
    "mma": f"mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 {_C}, {_A}, {{r4, r5}}, {_C};",
    "wgmma": f"""
        mad.lo.u32 r6, tid, 4, base; st.shared.b32 [r6], r4; fence.proxy.async; bar.sync 0;
        shr.u32 r6, base, 4; cvt.u64.u32 d2, r6; or.b64 d2, d2, 0x1000080000;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.TYPE.TYPE {_C}, {_A}, d2, 1, 1, 1, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    """,
}


def records(kind):
    """A block each of: ordinary numbers, no C, a large C, wide exponents, tiny, huge, and special values."""
    dtype = TYPES[kind]
    tiny, huge = (2.0**-14, 2.0**12) if kind == "f16" else (2.0**-68, 2.0**63)
    blocks = []
    for scale, spread, c_scale, special in [
        (1, 0, 1, False),
        (1, 0, 0, False),
        (1, 0, 1000, False),
        (1, 6, 1, False),
        (tiny, 4, tiny**2, False),
        (tiny, 4, 0, False),
        (huge, 0, huge**2, False),
        (1, 0, 1, True),
    ]:
        operands = scale * torch.randn(THREADS, 16) * 2.0 ** torch.randint(-spread, spread + 1, (THREADS, 16))
        if special:
            values = torch.tensor([torch.inf, -torch.inf, torch.nan, *[0.0, -0.0] * 50])
            chosen = values[torch.randint(len(values), operands.shape)]
            operands = torch.where(torch.rand(operands.shape) < 0.8, chosen, operands)
        c = c_scale * torch.randn(THREADS, 4)
        blocks.append(torch.hstack([operands.to(dtype).view(torch.int32), c.view(torch.int32)]))
    return torch.cat(blocks)


def multiply(run, instruction, kind, inputs):
    """`run` is one of the two in `programs`."""
    body = f"{_LOAD} {INSTRUCTIONS[instruction].replace('TYPE', kind)} st.global.v4.b32 [d1], {_C};"
    sums = torch.full((len(inputs), 4), 12345.0)
    run(body, inputs, sums, threads=THREADS, blocks=len(inputs) // THREADS)
    return sums
