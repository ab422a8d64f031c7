"""Narrow codes cost no more instructions than 4-bit ones, and no spill."""

import re

import pytest
import torch

from cute_lowbit.formats.gptq import layout
from cute_lowbit.gemm import select
from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.runtime.devices import SIMULATED, Device
from cute_lowbit.sim.targets import TARGETS
from tests.support import sass

FP16, BF16 = torch.float16, torch.bfloat16


def recipes(target, dtype, **options):
    """Of a 4096 x 4096 layer, that for one token first."""
    encoding = layout.encoding(layout.Layout(scale_dtype=dtype, **options), dtype)
    device, spec = Device(target, TARGETS[target].sm_count, SIMULATED), GemmSpec(encoding, 4096, 4096)
    tiles = (select.choose(device, "auto", spec, 1), *select.menu(device, "auto", spec))
    return [select.recipe(encoding, tile) for tile in tiles]


def decoding_per_mma(bits, dtype):
    listing = sass.listing(recipes("sm_90a", dtype, bits=bits)[0], "sm_90a")
    opcodes = re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z]\w+)", listing)
    decoding = ("LOP3", "SHF", "PRMT", "HADD2", "HMUL2", "HFMA2", "LDS")
    return sum(map(opcodes.count, decoding)) / opcodes.count("HMMA")


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_fewer_bits_take_fewer_instructions(dtype):
    assert decoding_per_mma(2, dtype) < decoding_per_mma(3, dtype) < decoding_per_mma(4, dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("bits", [2, 3])
@pytest.mark.parametrize("zero_points", [False, True])
def test_no_tile_of_narrow_codes_spills(target, bits, zero_points):
    for recipe in recipes(target, FP16, bits=bits, zero_points=zero_points):
        assert sass.registers_and_spills(recipe, target)[1] == 0, recipe.arguments[1]
