"""The simulator's `cvt` from small floats, for every pair of codes."""

import pytest
import torch

from tests.sim import programs
from tests.support.compare import assert_same_bits
from tests.support.small_floats import E4M3, SIZES


@pytest.mark.parametrize(("suffix", "dtype"), [("f16", torch.half), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("source", ["e2m1", "e4m3"])
def test_each_code_becomes_its_value_and_the_lower_one_comes_first(suffix, dtype, source):
    given = torch.stack([torch.randperm(256) for _ in range(4)], 1).byte()
    if source == "e2m1":
        split, part = ".reg .b8 c<4>; mov.b32 {c0, c1, c2, c3}, r0;", "c2"
        want = torch.cat([SIZES, -SIZES])[torch.stack([given[:, 2] % 16, given[:, 2] // 16], 1).long()]
    else:
        split, part, want = "mov.b32 {h0, h1}, r0;", "h1", given[:, 2:].view(E4M3)
    got = torch.full((256, 2), 7.5, dtype=dtype)
    body = f"""mad.wide.u32 d0, tid, 4, g0; mad.wide.u32 d1, tid, 4, g1; ld.global.b32 r0, [d0];
        {split} cvt.rn.{suffix}x2.{source}x2 r1, {part}; st.global.b32 [d1], r1;"""
    programs.run(body, given, got, threads=256)
    assert_same_bits(got, want.to(dtype))
