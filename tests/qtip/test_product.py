"""The fused product, without the transforms, on every mainloop."""

import pytest
import torch

from cute_lowbit.formats.qtip import layout as qtip_layout
from cute_lowbit.formats.qtip import trellis
from cute_lowbit.gemm import plan
from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.mma.config import MmaTile
from cute_lowbit.runtime.operation import operation
from tests.support import qtip
from tests.support.compare import assert_same_bits
from tests.support.gptq import assert_as_accurate_as_torch
from tests.support.machines import EVERYWHERE, GPU, ONE_OF_EACH, SIMULATED, in_turn, on
from tests.support.qtip import config
from tests.support.tiles import bare, on_tile

FP16, BF16 = torch.float16, torch.bfloat16


def product(machine, problem, x, **simulation):
    layer = problem.layer(machine.backend).to(machine.device)
    with machine.running(**simulation):
        return bare(layer)(machine.put(x)).cpu()


def assert_recovers_weights(machine, problem, dtype, tokens=None):
    """One-hot tokens, in batches. A sum can't keep the sign of a zero."""
    identity = torch.eye(len(problem.SU), dtype=dtype)
    got = torch.cat([product(machine, problem, x) for x in identity.split(tokens or len(identity))])
    assert_same_bits(got + 0, problem.decoded().T.to(dtype) + 0)


@in_turn(
    EVERYWHERE,
    "mode, bits, k, dtype",
    [
        ("quantlut_sym", 2, 128, FP16),
        ("quantlut_sym", 3, 128, BF16),
        ("quantlut_sym", 4, 160, FP16),
        ("3inst", 2, 128, FP16),
        ("1mad", 3, 144, BF16),
    ],
)
def test_one_hot_tokens_return_the_weights(machine, mode, bits, k, dtype):
    assert_recovers_weights(machine, qtip.problem(32, k, config(mode, bits)), dtype)


@on(ONE_OF_EACH)
@pytest.mark.parametrize(
    ("params", "k", "table_dtype", "dtype"),
    [
        (config(bits=3), 64, torch.float32, FP16),
        (config("3inst", 4), 32, None, BF16),
        (config("2mad", 8), 16, None, FP16),
        (config("quantlut_sym", 5, tlut_bits=7, L=19), 16, BF16, FP16),
        (config("lut", 1, tlut_bits=11, L=11, V=16), 32, FP16, BF16),
    ],
    ids=lambda value: value["decode_mode"] if isinstance(value, dict) else None,
)
def test_other_parameters_and_table_dtypes(machine, params, k, table_dtype, dtype):
    problem = qtip.problem(32, k, params)
    if table_dtype:
        problem = problem._replace(tlut=torch.randn(problem.tlut.shape).to(table_dtype))
    assert_recovers_weights(machine, problem, dtype, tokens=16)


@on(EVERYWHERE)
def test_any_table_is_read_on_every_mainloop(machine):
    problem, x = qtip.problem(48, 144, config("quantlut", V=1)), torch.randn(3, 144).half()
    assert_as_accurate_as_torch(product(machine, problem, x), x, problem.decoded().T.half())


@on(ONE_OF_EACH[1:])
@pytest.mark.parametrize(("copies", "signed"), [(16, False), (16, True), (32, True)])
def test_every_shape_of_shared_table(machine, copies, signed):
    problem, x = qtip.problem(32, 128), torch.randn(1, 128).half()
    layer = problem.layer().to(machine.device)
    encoding = qtip_layout.hybrid_encoding(2, 128, FP16, FP16, copies, signed)

    @operation()
    def with_that_table(choice, x, weights, tlut):
        if encoding.table_bytes > choice.device.shared_bytes:
            pytest.skip("this GPU has no room for the table")
        return plan.product(choice, encoding, Operands(x, weights, x.new_empty(1, 32), table=tlut))

    with machine.running():
        out = with_that_table("auto", machine.put(x), layer._weights, layer._tlut)
    assert_as_accurate_as_torch(out, x, problem.decoded().T.half())


@on(ONE_OF_EACH[1:])
@pytest.mark.parametrize(("bits", "k"), [(2, 2560), (3, 1152), (4, 160)])
def test_one_token_in_two_columns(machine, bits, k):
    problem, x = qtip.problem(96, k, config("quantlut_sym", bits)), torch.randn(1, k).half()
    weights, tile = (
        bare(problem.layer().to(machine.device))._packed,
        MmaTile(1, 1, 3, 2, 2, 2, folds_steps=True),
    )
    with machine.running(sm_count=1):
        got = on_tile(weights, machine.put(x), tile)
    assert_as_accurate_as_torch(got, x, problem.decoded().T.half())


@on(SIMULATED + GPU)
@pytest.mark.parametrize("schedule", ["eager", "late"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 32, 2560), (200, 96, 384)])
def test_long_rings_and_several_tiles_per_block(machine, schedule, m, n, k):
    problem, x = qtip.problem(n, k), torch.randn(m, k).half()
    got = product(machine, problem, x, schedule=schedule, sm_count=1)
    assert_as_accurate_as_torch(got, x, problem.decoded().T.half())


@on(GPU)
@pytest.mark.parametrize(("mode", "bits"), [*(("quantlut_sym", bits) for bits in (2, 3, 4)), ("3inst", 2)])
def test_each_side_of_every_kernel_switch(machine, mode, bits):
    problem = qtip.problem(1792, 2560, config(mode, bits))
    # The answers come from the CPU, since compute-sanitizer's racecheck crashes in cuBLAS at these shapes.
    layer, weights = bare(problem.layer(machine.backend).to(machine.device)), problem.decoded().T.half()
    for m in (1, 2, 7, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257, 1000):
        x = machine.put(torch.randn(m, 2560).half())
        assert_as_accurate_as_torch(layer(x), x, weights)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_the_decoders_reciprocal_rounds_every_byte_sum_as_the_division_does(dtype):
    sums = torch.arange(-510.0, 511.0)
    quotients = sums / torch.tensor(147.800537109375)
    assert_same_bits((sums * trellis.BYTE_SUM_RECIPROCAL).to(dtype), quotients.to(dtype))
    assert float(torch.tensor(3 * trellis.BYTE_SUM_RECIPROCAL)) == 3 * trellis.BYTE_SUM_RECIPROCAL
