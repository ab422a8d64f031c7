"""Every GPU gets kernels that fit its shared memory and its registers."""

import itertools
import random

import pytest
import torch

from cute_lowbit import simulate
from cute_lowbit.formats import registry
from cute_lowbit.formats.bitnet import layout as bitnet_layout
from cute_lowbit.formats.gptq import layout as gptq_layout
from cute_lowbit.formats.qtip import layout as qtip_layout
from cute_lowbit.formats.qtip.trellis import parse_config
from cute_lowbit.gemm import select
from cute_lowbit.gemm.mma.config import MmaTile
from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.runtime.devices import SIMULATED, Device
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.sim.targets import TARGETS
from tests.support import qtip, sass
from tests.support.machines import sampled
from tests.support.subjects import OTHERS, every_format, subject
from tests.support.tiles import encoding_of

FP16, BF16 = torch.float16, torch.bfloat16


def of_gptq(operand=FP16, **layout):
    return lambda device, n, k: gptq_layout.encoding(gptq_layout.Layout(**layout), operand)


def of_qtip(mode, bits):
    code, stored = parse_config(qtip.config(mode, bits)), FP16 if "lut" in mode else None
    return lambda device, n, k: qtip_layout.encoding(code, n, k, FP16, stored, device.shared_bytes)


def of_sample(name):
    weights = registry.random_layer(name, 128, 128)._packed
    return lambda device, n, k: encoding_of(weights, device, weights.format.ACTIVATIONS[0])


ENCODINGS = {
    "bitnet": lambda device, n, k: bitnet_layout.encoding(k, fragment_layout=True),
    "bitnet_original": lambda device, n, k: bitnet_layout.encoding(k, fragment_layout=False),
    "gptq": of_gptq(),
    "gptq_bf16_zeros": of_gptq(BF16, zero_points=True),
    "gptq_group_32": of_gptq(sets=4, zero_points=True),
    "gptq_group_16": of_gptq(sets=8, zero_points=True, scale_dtype=torch.float32),
    "gptq_8_bits": of_gptq(bits=8, zero_points=True),
    "qtip2": of_qtip("quantlut_sym", 2),
    "qtip3": of_qtip("quantlut_sym", 3),
    "qtip4": of_qtip("quantlut_sym", 4),
    "3inst": of_qtip("3inst", 2),
    "1mad": of_qtip("1mad", 8),
}

ENCODINGS |= {
    name: of_sample(name) for name in registry.samples() if name not in ENCODINGS and ":" not in name
}
TARGETS_OF_EACH_FAMILY = ("sm_80", "sm_90a", "sm_100a", "sm_120a")
LARGE = {"bitnet": (13824, 2560), "gptq": (4096, 4096), "qtip3": (14336, 4096)} | dict.fromkeys(
    OTHERS, (4096, 4096)
)


def recipes(target, name, n, k, backend="auto", sm_count=None, tiles=select.menu):
    device = Device(target, sm_count or TARGETS[target].sm_count, SIMULATED)
    encoding = ENCODINGS[name](device, n, k)
    menu = tiles(device, backend, GemmSpec(encoding, n, k))
    return [select.recipe(encoding, tile) for tile in menu]


def spilling(target, some_recipes):
    return [recipe.arguments[1] for recipe in some_recipes if sass.registers_and_spills(recipe, target)[1]]


@pytest.mark.parametrize("target", TARGETS)
def test_tiles_of_any_shape_fit_the_gpu(target):
    choose = random.Random(target)
    for name, _ in itertools.product(ENCODINGS, range(20)):
        n, k = (32 * round(2 ** choose.uniform(0, 12)) for _ in range(2))
        backend, sm_count = choose.choice(["auto", "mma"]), choose.choice([1, 20, None, None])
        for recipe in recipes(target, name, n, k, backend, sm_count, select.candidates):
            encoding, tile = recipe.arguments
            assert tile.shared_bytes(encoding) <= TARGETS[target].shared_bytes
            if isinstance(tile, MmaTile):
                assert tile.threads <= 1024
                assert tile.row_warps == 1 or tile.k_warps < 16
                assert tile.stages > 1 or tile.k_warps * tile.depth >= ceil_div(k, 128)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", LARGE)
def test_no_kernel_spills_on_any_target(target, name):
    assert spilling(target, recipes(target, name, *LARGE[name])) == []


@pytest.mark.parametrize(
    ("name", "target"), list(zip([*LARGE, "gptq", "bitnet"], itertools.cycle(TARGETS_OF_EACH_FAMILY)))
)
def test_the_narrowest_and_widest_tiles_spill_on_no_family(target, name):
    """A sample of the test above."""
    narrowest, *_, widest = recipes(target, name, *LARGE[name])
    assert spilling(target, [narrowest, widest]) == []


@pytest.mark.parametrize(("target", "tokens"), [("sm_90a", 160), ("sm_100a", 32)])
def test_tiles_with_no_register_to_spare_do_not_spill(target, tokens):
    tight = [
        each for each in recipes(target, "bitnet", *LARGE["bitnet"]) if each.arguments[1].tokens == tokens
    ]
    assert tight and spilling(target, tight) == []


@pytest.mark.exhaustive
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


@pytest.mark.parametrize(
    ("target", "kind"),
    sampled(
        itertools.product(
            ["sm_86", "sm_89", "sm_100a", "sm_103a", "sm_107a", "sm_120a", "sm_121a"], ["bitnet", "gptq"]
        ),
        lambda *case: case in [("sm_89", "bitnet"), ("sm_107a", "gptq")],
    ),
)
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
