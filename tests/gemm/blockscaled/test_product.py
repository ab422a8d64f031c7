"""Every tile gives the float64 product of the rounded operands, at the shapes that strain it."""

import re
from unittest import mock

import pytest
import torch

from cute_lowbit import FP4Linear, simulate
from cute_lowbit.gemm import select
from cute_lowbit.gemm.schedule import Cut
from cute_lowbit.gemm.spec import UNIT_K
from cute_lowbit.sim.instructions import tcgen05_mma
from cute_lowbit.sim.simulation import SCHEDULES
from descriptors import cli
from tests.gemm.blockscaled.cases import KERNELS, Kernel, Product, encoding_of
from tests.sim import calibration
from tests.small_floats.test_rounding import rounded, varied
from tests.support import sass
from tests.support.compare import assert_same_bits
from tests.support.machines import sampled
from tests.support.small_floats import BLOCK, E4M3, HALVES

QUICK = (Kernel("mxfp4", "sm_100a", 128, 2), Kernel("nvfp4", "sm_120a", 32, 1))
FAMILIES = [("sm_100a", 64, 1), ("sm_103a", 192, 2), ("sm_110a", 256, 4), ("sm_121a", 96, 2)]
ONE_OF_EACH = [Kernel(name, *family) for family in FAMILIES for name in BLOCK]


@pytest.mark.parametrize(
    ("kernel", "schedule"),
    sampled([(k, s) for k in KERNELS for s in SCHEDULES], lambda k, s: k in QUICK and s == "random"),
    ids=str,
)
def test_one_worker_takes_many_ragged_tiles(kernel, schedule):
    """Six tiles wrap every ring twice. K ends within a stage, and within a step."""
    tile = kernel.tile
    stages = tile.stages // 3 + 1
    k = stages * tile.depth * UNIT_K - 64 - BLOCK[kernel.name]
    with simulate(kernel.target, schedule) as run:
        kernel.check(2 * tile.tokens + 5, tile.features + 24, k)
    assert run.launches[-1].grid == (kernel.blocks, 1, 1)
    assert 6 * stages > 2 * tile.stages


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", ONE_OF_EACH, ids=str)
def test_a_tile_whose_k_is_cut_in_fp16(kernel):
    tile = kernel.tile
    with simulate(kernel.target) as run:
        kernel.check(tile.tokens - 3, tile.features, 5 * tile.depth * UNIT_K, 3, Cut(2, 2), torch.float16)
    assert run.launches[-1].grid == (3 * kernel.blocks, 1, 1)


@pytest.mark.parametrize(
    ("name", "target", "dtype"),
    sampled(
        [(name, target, dtype) for name in BLOCK for target in ("sm_100a", "sm_120a") for dtype in HALVES],
        lambda *case: case == ("nvfp4", "sm_120a", torch.bfloat16),
    ),
    ids=str,
)
def test_the_quantiser_takes_the_nearest_codes(name, target, dtype):
    """Weights that are the identity give them back. Some NVFP4 scales are subnormal, 0 or saturated."""
    k, unit, x = 96, 2**-8 if name == "nvfp4" else 1, varied(20, 96).to(dtype)
    x[3] *= 2**-12
    x[4] *= 2**-4 * torch.finfo(dtype).tiny
    want = (rounded(x, name, unit) * unit).to(dtype)
    x[5, 3], x[6, 40], want[5:7] = torch.nan, -torch.inf, torch.nan
    codes, ones = 2 * torch.eye(k, dtype=torch.uint8), torch.ones(k, k // BLOCK[name])
    scales = {"scales": ones.to(E4M3), "input_scale": torch.tensor(unit)}
    scales = scales if name == "nvfp4" else {"scales": 127 * ones.byte()}
    layer = FP4Linear(codes[:, ::2] | codes[:, 1::2] << 4, **scales, activations="fp4", backend="blockscaled")
    with simulate(target):
        assert_same_bits(layer(x) + 0, want + 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(12))
def test_any_shape_on_the_selectors_tile(seed):
    torch.manual_seed(seed)
    name, target = list(BLOCK)[seed % 2], ("sm_100a", "sm_120a")[seed // 2 % 2]
    m, n, blocks = (int(torch.randint(1, most, ())) for most in (300, 400, 30))
    product = Product(name, m, n, blocks * BLOCK[name])
    with simulate(target) as run:
        run.sm_count = 1 + seed
        product.check(product.layer("blockscaled")(product.x[None])[0])


@pytest.mark.calibration
@pytest.mark.parametrize("kernel", sampled(zip(KERNELS), QUICK.__contains__), ids=str)
def test_every_form_is_calibrated(kernel):
    with calibration.recording_mma_forms() as described, simulate(kernel.target) as run:
        kernel.check(1, 16, 32)
    opcodes = {opcode for launch in run.launches for opcode in re.findall(r"[a-z][\w.:]+", launch.ptx)}
    written = set(filter(calibration.is_of_blackwell, opcodes))
    assert any("block_scale" in opcode for opcode in written)
    assert (described | written) - calibration.calibrated_forms() == set()


def words_of(multiply):
    """The instruction descriptors that are executed, and those of shared memory without their addresses."""
    names = ("decode_shape", "shared_operand", "copied_rows")
    spies = {name: mock.Mock(wraps=getattr(tcgen05_mma, name)) for name in names}
    with mock.patch.multiple(tcgen05_mma, **spies):
        multiply()
    shapes, operands, copies = ([call.args for call in spy.call_args_list] for spy in spies.values())
    in_shared = [each[1] for each in operands] + [each[0] for each in copies]
    return {each[0] for each in shapes}, {word & ~0x3FFF for word in in_shared}


@pytest.mark.calibration
@pytest.mark.parametrize(
    ("kernel", "theirs"),
    [
        (Kernel("mxfp4", "sm_100a", 128, 2), "nvidia-mxfp4-two-pairs"),
        (Kernel("nvfp4", "sm_100a", 64, 1), "nvidia-nvfp4"),
    ],
    ids=str,
)
def test_our_words_are_nvidias_and_can_be_explained(kernel, theirs, capsys):
    with simulate(kernel.target):
        instructions, in_shared = words_of(lambda: kernel.check(1, 16, 32))
    assert (instructions, in_shared) == words_of(lambda: calibration.run(theirs, "late"))
    assert len(in_shared) == 2
    for word in (*instructions, *in_shared):
        assert cli.main([hex(word)]) == 0
    assert (
        f"block{BLOCK[kernel.name]}, e2m1 x e2m1 -> f32, M={kernel.tile.features}" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("kernel", "target"),
    sampled(
        [
            (kernel, target)
            for kernel in KERNELS
            for target in (("sm_100a", "sm_103a", "sm_107a", "sm_110a"), ("sm_120a", "sm_121a"))[
                "12" in kernel.target
            ]
        ],
        lambda kernel, target: kernel in QUICK and kernel.target == target,
    ),
    ids=str,
)
def test_no_tile_spills(kernel, target):
    assert sass.registers_and_spills(select.recipe(encoding_of(kernel.name), kernel.tile), target)[1] == 0
