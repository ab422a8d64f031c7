"""Ordinary instructions against NumPy and Python's integers. A GPU must give the same answers."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.sim import programs
from tests.support.compare import assert_same_bits
from tests.support.machines import needs_gpu

THREADS = 256
BITS = 2**32


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return int(Fraction(a, b))


def byte(word, n):
    return word >> 8 * n & 255


def permute(a, b, selectors):
    def pick(nibble):
        chosen = byte(b << 32 | a, nibble & 7)
        return 255 * (chosen >> 7) if nibble & 8 else chosen

    return sum(pick(selectors >> 4 * n & 15) << 8 * n for n in range(4))


def truth_table(table):
    def evaluate(a, b, c):
        rows = (4 * (a >> n & 1) + 2 * (b >> n & 1) + (c >> n & 1) for n in range(32))
        return sum((table >> row & 1) << n for n, row in enumerate(rows))

    return evaluate


def saturated_byte(word):
    return min(max(signed(word), -128), 127) & 255


def high_half(line):
    return f"{line} mov.b64 {{r4, x}}, d4;"


def truth(line):
    return f"{line} selp.u32 x, 1, 0, p0;"


# The PTX that computes x from the words a, b and c, and the same for one lane in Python.
INTEGER = {
    "add.s32 x, a, -7;": lambda a, b, c: a - 7,
    "sub.u32 x, a, b;": lambda a, b, c: a - b,
    "neg.s32 x, a;": lambda a, b, c: -a,
    "abs.s32 x, a;": lambda a, b, c: abs(signed(a)),
    "min.s32 x, a, b;": lambda a, b, c: min(signed(a), signed(b)),
    "max.u32 x, a, b;": lambda a, b, c: max(a, b),
    "mad.lo.s32 x, a, b, c;": lambda a, b, c: a * b + c,
    "mul.hi.u32 x, a, b;": lambda a, b, c: a * b >> 32,
    "mul.hi.s32 x, a, b;": lambda a, b, c: signed(a) * signed(b) >> 32,
    "or.b32 r4, b, 1; div.u32 x, a, r4;": lambda a, b, c: a // (b | 1),
    "div.s32 x, a, -7;": lambda a, b, c: quotient(signed(a), -7),
    "rem.s32 x, a, 7;": lambda a, b, c: signed(a) - 7 * quotient(signed(a), 7),
    high_half("mul.wide.s32 d4, a, b;"): lambda a, b, c: signed(a) * signed(b) >> 32,
    high_half("mov.b64 d5, {c, c}; mad.wide.u32 d4, a, b, d5;"): lambda a, b, c: a * b + c * (BITS + 1) >> 32,
    high_half("mov.b64 d5, {a, b}; mul.hi.u64 d4, d5, d5;"): lambda a, b, c: (b << 32 | a) ** 2 >> 96,
    high_half("cvt.s64.s32 d4, a;"): lambda a, b, c: signed(a) >> 32,
    high_half("mov.b64 d5, {a, b}; shl.b64 d4, d5, 13;"): lambda a, b, c: (b << 32 | a) >> 19,
    "dp4a.u32.s32 x, a, b, c;": lambda a, b, c: c + sum(byte(a, n) * signed(byte(b, n), 8) for n in range(4)),
    "and.b32 r4, a, b; xor.b32 r4, r4, c; not.b32 x, r4;": lambda a, b, c: ~(a & b ^ c),
    **{f"lop3.b32 x, a, b, c, {table};": truth_table(table) for table in (0xEA, 0x6A, 0x1B, 0xCA, 0x96)},
    "shl.b32 x, a, b;": lambda a, b, c: a << min(b, 32),
    "shr.u32 x, a, b;": lambda a, b, c: a >> b,
    "shr.s32 x, a, b;": lambda a, b, c: signed(a) >> b,
    "shr.s32 x, a, 5;": lambda a, b, c: signed(a) >> 5,
    "shf.l.wrap.b32 x, a, b, c;": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.wrap.b32 x, a, b, c;": lambda a, b, c: (b << 32 | a) >> c % 32,
    "shf.r.clamp.b32 x, a, b, c;": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "prmt.b32 x, a, b, c;": permute,
    "bfe.u32 x, a, 5, 11;": lambda a, b, c: a >> 5 & 2047,
    "bfe.s32 x, a, 5, 11;": lambda a, b, c: signed(a >> 5, 11),
    "bfe.s32 x, a, 28, 8;": lambda a, b, c: signed(a) >> 28,
    "bfi.b32 x, a, b, 4, 12;": lambda a, b, c: b & ~0xFFF0 | a << 4 & 0xFFF0,
    "popc.b32 x, a;": lambda a, b, c: a.bit_count(),
    "clz.b32 x, a;": lambda a, b, c: 32 - a.bit_length(),
    "brev.b32 x, a;": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "bfind.u32 x, a;": lambda a, b, c: a.bit_length() - 1,
    "cvt.s32.s8 x, a;": lambda a, b, c: signed(a, 8),
    "cvt.u16.u32 h0, a; cvt.s32.s16 x, h0;": lambda a, b, c: signed(a, 16),
    "cvt.sat.u8.s32 x, a;": lambda a, b, c: min(max(signed(a), 0), 255),
    "cvt.pack.sat.s8.s32.b32 x, a, b, c;": lambda a, b, c: (
        c << 16 | saturated_byte(a) << 8 | saturated_byte(b)
    ),
    "mov.b32 {h0, h1}, a; add.s16 h0, h0, h1; mov.b32 x, {h1, h0};": lambda a, b, c: (
        a + (a >> 16) << 16 | a >> 16
    ),
    truth("setp.lt.s32 p0, a, b;"): lambda a, b, c: signed(a) < signed(b),
    truth("setp.hs.u32 p0, a, b;"): lambda a, b, c: a >= b,
    truth("setp.eq.u32 p1, c, 0; setp.gt.and.u32 p0, a, b, !p1;"): lambda a, b, c: a > b and c != 0,
    "mov.u32 x, c; setp.gt.u32 p0, a, b; @!p0 mov.u32 x, a;": lambda a, b, c: c if a > b else a,
    "and.b32 r4, a, 7; mov.u32 x, b; again: mul.lo.u32 x, x, 3; sub.u32 r4, r4, 1; "
    "setp.ge.s32 p0, r4, 0; @p0 bra again;": lambda a, b, c: b * 3 ** (a % 8 + 1),
}


def rounded(exact, dtype):
    """The nearest value of `dtype`, ties to even, found by comparing the neighbours' exact distances."""
    near = torch.tensor(float(exact), dtype=torch.double).to(dtype)
    others = (torch.nextafter(near, torch.tensor(side, dtype=dtype)) for side in (-torch.inf, torch.inf))
    finite = (each for each in (near, *others) if each.isfinite())
    return min(
        finite, key=lambda each: (abs(Fraction(each.item()) - exact), each[None].view(torch.uint8)[0] % 2)
    )


def fused(a, b, c):
    """One rounding of a * b + c."""
    result = (a.double() * b.double() + c.double()).to(a.dtype)
    for n in torch.nonzero(result.isfinite() & (result != 0)).ravel().tolist():
        result[n] = rounded(Fraction(a[n].item()) * Fraction(b[n].item()) + Fraction(c[n].item()), a.dtype)
    return result


def towards_zero(exact):
    near = exact.float()
    return torch.where(near.double().abs() > exact.abs(), torch.nextafter(near, torch.zeros(())), near)


def to_int32(whole):
    return whole.double().nan_to_num(0).clip(-(2**31), 2**31 - 1).int()


def pairs(low, high):
    return torch.stack([low, high], dim=1).ravel()


F32, F16, BF16 = torch.float, torch.half, torch.bfloat16
# The PTX, the type that a, b and c hold, and the same on whole tensors.
FLOAT = {
    "add.rn.f32 x, a, b;": (F32, lambda a, b, c: a + b),
    "mul.rn.f32 x, a, b;": (F32, lambda a, b, c: a * b),
    "mul.rz.f32 x, a, b;": (F32, lambda a, b, c: towards_zero(a.double() * b.double())),
    "div.rn.f32 x, a, b;": (F32, lambda a, b, c: a / b),
    "rcp.rn.f32 x, a;": (F32, lambda a, b, c: 1 / a),
    "sqrt.rn.f32 x, a;": (F32, lambda a, b, c: a.double().sqrt().float()),
    "fma.rn.f32 x, a, b, c;": (F32, fused),
    "abs.f32 r4, a; abs.f32 r5, b; max.f32 x, r4, r5;": (F32, lambda a, b, c: a.abs().fmax(b.abs())),
    "abs.f32 r4, a; min.NaN.f32 x, r4, 0f3F800000;": (F32, lambda a, b, c: a.abs().minimum(torch.ones(()))),
    truth("setp.lt.f32 p0, a, b;"): (F32, lambda a, b, c: (a < b).int()),
    truth("setp.geu.f32 p0, a, b;"): (F32, lambda a, b, c: (~(a < b)).int()),
    "cvt.rni.s32.f32 x, a;": (F32, lambda a, b, c: to_int32(a.round())),
    "cvt.rzi.s32.f32 x, a;": (F32, lambda a, b, c: to_int32(a.trunc())),
    "cvt.rni.f32.f32 x, a;": (F32, lambda a, b, c: a.round()),
    "cvt.rn.f32.s32 x, a;": (F32, lambda a, b, c: a.view(torch.int32).float()),
    "cvt.rn.f16x2.f32 x, a, b;": (F32, lambda a, b, c: pairs(b, a).half()),
    "cvt.rn.bf16x2.f32 x, a, b;": (F32, lambda a, b, c: pairs(b, a).bfloat16()),
    "mov.b32 {h0, h1}, a; cvt.f32.f16 x, h1;": (F16, lambda a, b, c: a[1::2].float()),
    "mov.b32 {h0, h1}, a; cvt.f32.bf16 x, h0;": (BF16, lambda a, b, c: a[::2].float()),
    "sub.rn.f16x2 x, a, b;": (F16, lambda a, b, c: a - b),
    "mul.rn.f16x2 x, a, b;": (F16, lambda a, b, c: a * b),
    "fma.rn.f16x2 x, a, b, c;": (F16, fused),
    "fma.rn.bf16x2 x, a, b, c;": (BF16, fused),
}

LANE = np.arange(32)
# The same for whole warps, on arrays that are indexed by warp and lane.
WARP_WIDE = {
    "shfl.sync.idx.b32 x, a, b, 31, -1;": lambda a, b, c: np.take_along_axis(a, b % 32, 1),
    "shfl.sync.idx.b32 x, a, 3, 0x181F, -1;": lambda a, b, c: a[:, LANE // 8 * 8 + 3],
    "shfl.sync.bfly.b32 x, a, 5, 31, -1;": lambda a, b, c: a[:, LANE ^ 5],
    "shfl.sync.up.b32 x, a, 3, 0, -1;": lambda a, b, c: np.hstack([a[:, :3], a[:, :-3]]),
    "shfl.sync.down.b32 x, a, 3, 31, -1;": lambda a, b, c: np.hstack([a[:, 3:], a[:, -3:]]),
    "setp.lt.u32 p0, a, b; vote.sync.ballot.b32 x, p0, -1;": lambda a, b, c: ((a < b) << LANE).sum(1)[
        :, None
    ],
    "redux.sync.add.u32 x, a, -1;": lambda a, b, c: a.sum(1)[:, None],
    "redux.sync.min.s32 x, a, -1;": lambda a, b, c: signed(a).min(1)[:, None],
    "movmatrix.sync.aligned.m8n8.trans.b16 x, a;": lambda a, b, c: (
        a.astype("u4").view("u2").reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1, 64).view("u4")
    ),
}

runners = pytest.mark.parametrize(
    "run",
    [
        pytest.param(programs.run, id="simulated"),
        pytest.param(programs.run_on_gpu, id="gpu", marks=[needs_gpu, pytest.mark.gpu]),
    ],
)


def apply(run, lines, operands):
    """`operands` has a row for each of a, b and c, with four bytes for each thread."""
    loads = "".join(f"ld.global.b32 {name}, [d0+{4 * THREADS * n}];" for n, name in enumerate("abc"))
    start = ".reg .b32 a, b, c, x; mad.wide.u32 d0, tid, 4, g0; mad.wide.u32 d1, tid, 4, g1;"
    out = torch.full((THREADS,), 0x5A5A5A5A, dtype=torch.int32)
    run(f"{start} {loads}\n{lines}\nst.global.b32 [d1], x;", operands, out, threads=THREADS)
    return out


def mixture(*kinds):
    return torch.stack(kinds).gather(0, torch.randint(len(kinds), kinds[0].shape)[None])[0]


def words():
    edges = torch.tensor([0, 1, 31, 32, 33, 2**31 - 1, 2**31, BITS - 1])[torch.randint(8, (3, THREADS))]
    return mixture(torch.randint(BITS, edges.shape), torch.randint(-200, 200, edges.shape) % BITS, edges)


def numbers(dtype):
    shape, limits = (3, 4 * THREADS // dtype.itemsize), torch.finfo(dtype)
    edges = torch.tensor([0.0, -0.0, 0.5, 2.5, torch.inf, -torch.inf, torch.nan, limits.max, limits.tiny / 4])
    any_bits = torch.randint(256, (3, 4 * THREADS), dtype=torch.uint8).view(dtype)
    ordinary = [(torch.randn(shape) * scale).to(dtype) for scale in (1, 1, 100)]
    return mixture(any_bits, edges[torch.randint(len(edges), shape)].to(dtype), *ordinary)


@runners
@pytest.mark.parametrize("lines", INTEGER)
def test_integers(run, lines):
    operands = words()
    expected = [INTEGER[lines](*lane) % BITS for lane in operands.T.tolist()]
    assert (apply(run, lines, operands.int()).long() % BITS).tolist() == expected


@runners
@pytest.mark.parametrize("lines", FLOAT)
def test_floats(run, lines):
    dtype, function = FLOAT[lines]
    operands = numbers(dtype)
    expected = function(*operands)
    assert_same_bits(apply(run, lines, operands).view(expected.dtype), expected)


@runners
@pytest.mark.parametrize("lines", WARP_WIDE)
def test_warp_wide(run, lines):
    operands = words()
    expected = WARP_WIDE[lines](*operands.numpy().reshape(3, -1, 32)).astype("u4")
    assert (apply(run, lines, operands.int()).numpy().view("u4").reshape(-1, 32) == expected).all()


def test_blackwells_three_way_maximum():
    operands = torch.randn(3, THREADS)
    assert_same_bits(apply(programs.run, "max.f32 x, a, b, c;", operands).view(F32), operands.amax(0))


def test_fma_rounds_once():
    """The exact sum lies just beyond a tie of fp32, and on the tie once it is rounded to float64."""
    operands = torch.tensor([1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80])[:, None].repeat(1, THREADS)
    assert (apply(programs.run, "fma.rn.f32 x, a, b, c;", operands).view(F32) == 1 + 2**-11 + 2**-23).all()


@runners
def test_atomics_from_several_blocks(run):
    counter, tickets = torch.zeros(1, dtype=torch.int32), torch.full((192,), -1, dtype=torch.int32)
    body = "atom.global.add.u32 r0, [g0], 1; mad.wide.u32 d0, r0, 4, g1; st.global.u32 [d0], block;"
    run(body, counter, tickets, threads=64, blocks=3)
    assert counter.item() == 192 and tickets.bincount().tolist() == [64, 64, 64]


@runners
def test_a_barrier_that_counts(run):
    operands = words()
    votes = apply(run, "setp.lt.u32 p0, a, b; bar.red.popc.u32 x, 0, p0;", operands.int())
    assert (votes == (operands[0] < operands[1]).sum()).all()


@runners
def test_compare_and_swap_has_one_winner(run):
    lock, seen = torch.full((1,), -1, dtype=torch.int32), torch.full((64,), -2, dtype=torch.int32)
    body = "atom.global.cas.b32 r0, [g0], -1, tid; mad.wide.u32 d0, tid, 4, g1; st.global.u32 [d0], r0;"
    run(body, lock, seen, threads=64)
    assert seen.tolist() == [-1 if thread == lock else lock.item() for thread in range(64)]
