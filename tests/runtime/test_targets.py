"""Every GPU gets kernels that fit its shared memory and its registers."""

import itertools
import random

import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.formats import bitnet, gptq_units, qtip_units
from cute_lowbit.kernels.geometry import MmaTile, ceil_div
from cute_lowbit.ops.qtip import parse_config
from cute_lowbit.runtime import tiles
from cute_lowbit.runtime.devices import SIMULATED, Device
from cute_lowbit.sim.targets import TARGETS
from tests.support import sass, trellis
from tests.support.subjects import every_format, subject

FP16, BF16 = torch.float16, torch.bfloat16


def gptq(operand=FP16, **layout):
    return lambda device, n, k: gptq_units.encoding(gptq_units.Layout(**layout), operand)


def qtip(mode, bits):
    code, stored = parse_config(trellis.config(mode, bits)), FP16 if "lut" in mode else None
    return lambda device, n, k: qtip_units.encoding(code, n, k, FP16, stored, device.shared_bytes)


ENCODINGS = {
    "bitnet": lambda device, n, k: bitnet.encoding(k, fragment_layout=True),
    "bitnet_original": lambda device, n, k: bitnet.encoding(k, fragment_layout=False),
    "gptq": gptq(),
    "gptq_bf16_zeros": gptq(BF16, zero_points=True),
    "gptq_group_32": gptq(sets=4, zero_points=True),
    "gptq_group_16": gptq(sets=8, zero_points=True, scale_dtype=torch.float32),
    "gptq_8_bits": gptq(bits=8, zero_points=True),
    "qtip2": qtip("quantlut_sym", 2),
    "qtip3": qtip("quantlut_sym", 3),
    "qtip4": qtip("quantlut_sym", 4),
    "3inst": qtip("3inst", 2),
    "1mad": qtip("1mad", 8),
}


def recipes(target, name, n, k, backend="auto", sm_count=None):
    device = Device(target, sm_count or TARGETS[target].sm_count, SIMULATED)
    encoding = ENCODINGS[name](device, n, k)
    menu = tiles.menu(device, "mma" if name == "gptq_8_bits" else backend, encoding, n, k)
    return [tiles.recipe(encoding, tile) for tile in menu]


def spilling(target, some_recipes):
    return [recipe.arguments[1] for recipe in some_recipes if sass.registers_and_spills(recipe, target)[1]]


@pytest.mark.parametrize("target", TARGETS)
def test_tiles_of_any_shape_fit_the_gpu(target):
    choose = random.Random(target)
    for name, _ in itertools.product(ENCODINGS, range(20)):
        n, k = (32 * round(2 ** choose.uniform(0, 12)) for _ in range(2))
        backend, sm_count = choose.choice(["auto", "mma"]), choose.choice([1, 20, None, None])
        for recipe in recipes(target, name, n, k, backend, sm_count):
            encoding, tile = recipe.arguments
            assert tile.shared_bytes(encoding) <= TARGETS[target].shared_bytes
            if isinstance(tile, MmaTile):
                assert tile.threads <= 1024
                assert tile.row_warps == 1 or tile.k_warps < 16
                assert tile.stages > 1 or tile.k_warps * tile.depth >= ceil_div(k, 128)


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_120a"])
@pytest.mark.parametrize(
    ("name", "n", "k"), [("bitnet", 13824, 2560), ("gptq", 4096, 4096), ("qtip3", 14336, 4096)]
)
def test_no_kernel_spills_on_any_target(target, name, n, k):
    assert spilling(target, recipes(target, name, n, k)) == []


@pytest.mark.parametrize(
    ("name", "n", "k"),
    [
        ("bitnet", 2560, 2560),
        ("bitnet_original", 2560, 6912),
        ("gptq_bf16_zeros", 28672, 8192),
        ("gptq_group_32", 5120, 5120),
        ("qtip4", 4096, 4096),
        ("3inst", 14336, 4096),
    ],
)
def test_no_kernel_spills_at_other_shapes_and_settings(name, n, k):
    assert spilling("sm_90a", recipes("sm_90a", name, n, k)) == []


@pytest.mark.parametrize("target", ["sm_86", "sm_89", "sm_100a", "sm_103a", "sm_107a", "sm_120a", "sm_121a"])
@pytest.mark.parametrize("kind", ["bitnet", "gptq"])
def test_auto_is_right_on_the_other_targets(target, kind):
    made = subject(kind)
    with simulate(target) as run:
        for x in (made.inputs(1), made.inputs(20)):
            made.check(made.layer(x), x)
    assert any(opcode.startswith("mma.sync") for opcode in run.instructions)


@pytest.mark.parametrize("target", ["sm_87", "sm_110a"])
def test_the_jetson_targets_compile(target):
    assert spilling(target, recipes(target, "bitnet", 2560, 2560, sm_count=16)[:3]) == []


@pytest.mark.oldest_dsl
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_120a"])
@every_format
def test_every_mainloop_compiles_and_is_right(target, kind):
    made = subject(kind)
    with simulate(target) as run:
        for x in (made.inputs(1), made.inputs(20)):
            made.check(made.layer(x), x)
    assert not [name for name in run.instructions if name.startswith("cp.async.bulk.shared::cluster")]
