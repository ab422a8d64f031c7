"""Figures from the kernels. `python -m tests.gemm.tcgen05.machine_code` prints those of the manual."""

import re
from typing import NamedTuple

import torch

from cute_lowbit.formats import registry
from cute_lowbit.formats.bitnet import layout as bitnet_layout
from cute_lowbit.formats.gptq import layout as gptq_layout
from cute_lowbit.gemm import select
from cute_lowbit.gemm.spec import UNIT_K
from cute_lowbit.gemm.tcgen05.config import LANES
from cute_lowbit.gemm.tcgen05.mainloop import l2_demand
from tests.gemm.tcgen05.cases import BITNET, WIDE_BITNET, qtip_encoding
from tests.support import sass
from tests.support.tiles import encoding_of

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\w+)([^;]*);", re.MULTILINE)
_BIT_OPERATIONS = ("LOP3", "SHF", "PRMT", "F2FP")


class Figures(NamedTuple):
    registers: int
    spilled_bytes: int
    decode: float
    """Instructions per weight in the decoders' loop, barriers and counters included."""
    bit_operations: float
    """Those of them that run at half rate."""
    whole: float
    """`decode`, plus the loops of the warps that load and multiply."""


def figures(encoding, tile, target):
    recipe = select.recipe(encoding, tile)
    [decode], others = main_loops(recipe, target)
    assert len(others) == 3
    per_weight, decode_warps = 32 / (LANES * tile.depth * UNIT_K), 4 * tile.decoders
    return Figures(
        *sass.registers_and_spills(recipe, target),
        per_weight * decode_warps * len(decode),
        per_weight * decode_warps * sum(name in _BIT_OPERATIONS for name in decode),
        per_weight * (decode_warps * len(decode) + sum(map(len, others))),
    )


def main_loops(kernel, target):
    """Of a recipe or an object file: the loops that decode, and those that load or multiply."""
    listing = sass.listing(kernel, target)
    code = [(int(address, 16), name, rest) for address, name, rest in _INSTRUCTION.findall(listing)]
    others = _loops_around(code, "UTMALDG|UBLKCP|UTC.MMA")
    assert len(others) >= 2
    return _loops_around(code, "STTM"), others


def _loops_around(code, pattern):
    """The opcodes of each innermost loop that holds such an instruction."""
    # Retries of a failed wait lie after the last EXIT, and their jumps back are not loops.
    end = max(address for address, name, _ in code if name == "EXIT")
    jumps = [(int(rest.split()[-1], 16), at) for at, name, rest in code if name == "BRA" and at < end]
    loops = {
        min((jump for jump in jumps if jump[0] <= address <= jump[1]), key=lambda jump: jump[1] - jump[0])
        for address, name, _ in code
        if re.fullmatch(pattern, name)
    }
    # The loop over strips of tokens lies inside that over stages, and counts once with it.
    loops -= {inner for inner in loops for outer in loops if outer[0] < inner[0] and inner[1] < outer[1]}
    return [[name for address, name, _ in code if first <= address <= last] for first, last in loops]


def _of_sample(name, dtype):
    return encoding_of(registry.random_layer(name, 128, 128)._packed, BITNET.device(), dtype)


def _published():
    half, layout = torch.float16, gptq_layout.Layout()
    yield "BitNet, original layout", bitnet_layout.encoding(128, fragment_layout=False)
    yield "GPTQ, fp16", gptq_layout.encoding(layout, half)
    yield "GPTQ, fp16, zero points", gptq_layout.encoding(layout._replace(zero_points=True), half)
    yield "GPTQ, bf16 with fp16 scales", gptq_layout.encoding(layout, torch.bfloat16)
    for bits in (2, 3, 8):
        yield f"GPTQ, fp16, {bits} bits", _of_sample(f"gptq{bits}", half)
    for name, sample in (
        ("NVFP4", "nvfp4"),
        ("MXFP4", "mxfp4"),
        ("FP8", "fp8"),
        ("FP8 by block", "fp8:block"),
    ):
        yield f"{name}, bf16", _of_sample(sample, torch.bfloat16)
    for bits in (2, 3, 4):
        yield f"QTIP, {bits} bits", qtip_encoding("quantlut_sym", bits, half)
    yield "QTIP `3inst`, 2 bits", qtip_encoding("3inst", 2, half)


def main():
    others = [BITNET._replace(name=name, encoding=encoding) for name, encoding in _published()]
    for form in (BITNET._replace(name="BitNet"), WIDE_BITNET._replace(name="BitNet as fp16"), *others):
        tiles, encoding = [*form.tiles(), form.widest_cluster()], form.encoding
        found = [figures(encoding, tile, form.target) for tile in tiles]
        counts = " | ".join(f"{value:.2f}" for value in found[0][2:])
        ring = tiles[0].stages * tiles[0].weight_bytes(encoding) / 1024
        alone, shared = (l2_demand(tile, encoding) for tile in tiles[-2:])
        l2 = f"{alone:.0f} | {shared:.1f} ({tiles[-1].abreast})"
        most, spilled = max(each.registers for each in found), sum(each.spilled_bytes for each in found)
        print(f"| {form} | {counts} | {ring:.0f} | {l2} | {most} | {spilled} |", flush=True)


if __name__ == "__main__":
    main()
