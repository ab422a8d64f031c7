"""Our main loops beside NVIDIA's for the same tiles, as in the manual.

    python -m tests.gemm.blockscaled.beside_nvidia [CUTLASS]

NVIDIA's kernel for sm_120a is in no wheel, so those rows need the path of a checkout of CUTLASS.
"""

import importlib
import re
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import cutlass
import cutlass.cute as cute

from cute_lowbit import simulate
from cute_lowbit.gemm import select
from cute_lowbit.sim.instructions import bulk_copies
from cute_lowbit.sim.machine import Block
from tests.gemm.blockscaled.cases import Kernel, encoding_of
from tests.sim import nvidia_gemms, scaled_gemms
from tests.support import sass
from tests.support.small_floats import BLOCK

_K = 1024
_EXAMPLE = "examples/python/CuTeDSL/cute/blackwell_geforce/kernel/blockscaled_gemm"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\w+)([^;]*);")


class Figures(NamedTuple):
    """The first two are an SM's, for each MMA that it takes part in."""

    l2_bytes: float
    instructions: float
    stages: int
    registers: int


class Geforce(scaled_gemms.Nvidia):
    target = "sm_120a"

    def make(self, block, tile, cluster):
        example = importlib.import_module("dense_blockscaled_gemm_persistent_cooperative")
        return example.Sm120BlockScaledGemmKernel(cutlass.Float32, block, (*tile, 128), (64, 32))

    def call(self, pointers, k, stream):
        (m, n, _), k = self.shape, cute.assume(k, 32)
        layouts = [
            cute.make_ordered_layout((*each, 1), (1, 0, 2)) for each in [*[(m, k), (n, k)] * 2, (m, n)]
        ]
        self.kernel(*map(cute.make_tensor, pointers, layouts), nvidia_gemms.CLUSTERS, stream)


def _fetched(target, multiply):
    """The bytes that all copies read, in the simulator. A multicast reads once."""
    with (
        mock.patch.object(bulk_copies, "_start_load", wraps=bulk_copies._start_load) as loads,
        simulate(target, "eager") as run,
    ):
        multiply(run)
    tiles = {id(call.args[1]): call.args[1] for call in loads.call_args_list}.values()
    mmas = {opcode: count for opcode, count in run.instructions.items() if "block_scale" in opcode}
    shares = sum(count * (1 + ("cta_group::2" in opcode)) for opcode, count in mmas.items())
    return sum(tile.inside[1].size for tile in tiles if tile.inside) / shares


def issued(listing, kernel):
    """Every loop over stages, in the machine code, times the warps that run it. No wait is retried."""
    code = [(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(listing)]
    end = max(at for at, name, _ in code if name == "EXIT")
    jumps = [(int(rest.split()[-1], 16), at) for at, name, rest in code if name == "BRA" and at < end]
    loops = [[name for at, name, _ in code if first <= at <= last] for first, last in jumps]
    group = min(kernel.blocks, 2)
    # Only a pair's even block multiplies.
    warps = {"UTMALDG": 1, "UBLKCP": 1, "STTM": 4, "UTCOMMA": 1 / group, "OMMA": 8}
    # One turn of our decoders' loop is a whole lap of the ring.
    warps["STTM"] /= kernel.tile.stages
    inmost = {name: min((loop for loop in loops if name in loop), key=len, default=[]) for name in warps}
    mmas = inmost["UTCOMMA"].count("UTCOMMA") + warps["OMMA"] * inmost["OMMA"].count("OMMA")
    return sum(warps[name] * len(loop) for name, loop in inmost.items()) / mmas


def _figures(kernel, built, stages, multiply):
    count = issued(sass.listing(built, kernel.target), kernel)
    return Figures(
        _fetched(kernel.target, multiply), count, stages, sass.registers_and_spills(built, kernel.target)[0]
    )


def ours(kernel):
    tile = kernel.tile
    recipe = select.recipe(encoding_of(kernel.name), tile)
    return _figures(kernel, recipe, tile.stages, lambda _: kernel.check(tile.tokens, tile.features, _K))


def nvidias(kernel):
    tile, is_geforce = kernel.tile, kernel.target == "sm_120a"
    shape, mma = (tile.features, tile.tokens, _K), (128 * min(kernel.blocks, 2), tile.tokens)
    with warnings.catch_warnings(action="ignore"):
        theirs = (Geforce if is_geforce else scaled_gemms.Nvidia)(
            shape, BLOCK[kernel.name], mma, (kernel.blocks, 1), cutlass.BFloat16
        )
        built = theirs.built.object_file

    def multiply(run):
        run.waived |= set(theirs.waived)
        # The example exits without waiting for its last store.
        with mock.patch.object(Block, "check_exit") if is_geforce else nullcontext():
            got, expected = theirs.run(run)
        assert got.equal(expected)

    return _figures(
        kernel, built, getattr(theirs.kernel, "ab_stage" if is_geforce else "num_ab_stage"), multiply
    )


def _shown(value):
    return f"{value:.2f}" if value < 10 and value % 1 else f"{value:.0f}"


def main(checkout=None):
    # NVIDIA's tile of 256 tokens never ends in the simulator: a lane arrives where 32 are awaited.
    shapes = [("sm_100a", *each) for each in ((128, 1), (128, 2), (192, 2), (192, 4))]
    if checkout:
        sys.path.append(str(Path(checkout, _EXAMPLE)))
        shapes.append(("sm_120a", 128, 1))
    for kernel in (Kernel(name, *shape) for shape in shapes for name in BLOCK):
        cells = [" / ".join(map(_shown, pair)) for pair in zip(ours(kernel), nvidias(kernel), strict=True)]
        tile = f"{kernel.tile.features} x {kernel.tokens}"
        print("|", " | ".join([kernel.target, tile, kernel.name.upper(), *cells]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
