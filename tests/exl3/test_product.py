"""The product between the transforms, on every mainloop."""

import itertools

import pytest
import torch

from cute_lowbit import EXL3Linear
from cute_lowbit.formats.exl3.trellis import HALF_RATES, WHOLE_RATES
from cute_lowbit.ops.hadamard_blocks import interleave
from tests.support import exl3, golden
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU, ONE_OF_EACH, SIMULATED, crossed, on
from tests.support.tiles import bare

FP16, BF16 = torch.float16, torch.bfloat16
CODES = [*itertools.product(exl3.MULTIPLIERS, WHOLE_RATES), *(("mul1", bits) for bits in HALF_RATES)]
GOLDEN = {
    (case["cfg"]["codebook"], case["cfg"]["bits"]): case for (case,), *_ in golden.cases("exl3", "decode_")
}


def product(machine, trellis, codebook, x, **simulation):
    suh, svh = (torch.ones(16 * tiles) for tiles in trellis.shape[:2])
    layer = bare(EXL3Linear(trellis, suh, svh, codebook=codebook, backend=machine.backend).to(machine.device))
    with machine.running(**simulation):
        return layer(machine.put(interleave(x))).cpu()


def assert_recovers_weights(machine, codebook, bits, dtype, tokens):
    """One-hot tokens, in batches. A sum can't keep the sign of a zero."""
    case = GOLDEN[codebook, bits]
    want = (
        case["W"] if dtype == FP16 else exl3.decode(case["trellis"], exl3.codebook(codebook, rounded=False))
    )
    batches = torch.eye(128, dtype=dtype).split(tokens)
    got = torch.cat([product(machine, case["trellis"], codebook, x) for x in batches])
    assert_same_bits(got + 0, want.to(dtype) + 0)


@pytest.mark.parametrize(
    ("machine", "codebook", "bits", "dtype"),
    crossed(
        SIMULATED + GPU,
        [(*code, FP16) for code in CODES] + [(name, 3, BF16) for name in exl3.MULTIPLIERS],
        keep=[("sm_90a", "mcg", 3, BF16), ("sm_100a", "mul1", 3.5, FP16)],
    ),
)
def test_one_hot_tokens_return_the_weights(machine, codebook, bits, dtype):
    assert_recovers_weights(machine, codebook, bits, dtype, 128)


@pytest.mark.parametrize(
    ("machine", "codebook", "bits", "dtype"),
    crossed(
        ONE_OF_EACH,
        [*(("mul1", bits, FP16) for bits in WHOLE_RATES + HALF_RATES), ("mul1", 6, BF16), ("3inst", 2, FP16)],
        keep=[("sm_90a", "mul1", 3, FP16)],
    ),
)
def test_few_one_hot_tokens_do_too(machine, codebook, bits, dtype):
    """There `mul1` has another decoder."""
    assert_recovers_weights(machine, codebook, bits, dtype, 16)


@on(GPU)
@pytest.mark.parametrize(("codebook", "bits"), [("mul1", 3), ("mul1", 4), ("mul1", 2.5), ("mcg", 6)])
def test_each_side_of_every_kernel_switch(machine, codebook, bits):
    problem = exl3.problem(1792, 2560, codebook, bits, bias=True)
    layer, dense = problem.layer(machine.backend).to(machine.device), problem.dense()
    for m in (1, 2, 7, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257, 1000):
        x = torch.randn(m, 2560).half()
        exl3.assert_close(layer(machine.put(x)), x.double() @ dense + problem.bias)
