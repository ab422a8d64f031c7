"""Our main loop beside NVIDIA's on the same tile. Run as a module, it prints the manual's table.

Both are compiled here. Bytes are counted in the simulator, and instructions in the machine code.
"""

import math
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from cutlass import Float32, Int4, Int32

from cute_lowbit.gemm import select
from cute_lowbit.gemm.spec import UNIT_K
from cute_lowbit.sim.tensor_map import TensorMap
from tests.gemm.tcgen05.cases import BITNET, GPTQ, executed, simulating
from tests.gemm.tcgen05.machine_code import main_loops
from tests.sim import nvidia_gemms
from tests.support import sass

_TARGET = "sm_100a"
_K = 4 * UNIT_K
_THEIR_DECODE_WARPS = 4


class Row(NamedTuple):
    """For one SM, and one MMA of its pair."""

    l2_bytes: float
    instructions: float
    stages: int
    registers: int


class _Theirs:
    """A pair's tile of 256 features, with K in stages of 128 and 16-bit results, as ours."""

    def __init__(self, tokens, abreast, *types):
        nvidia_gemms.Gemm.__init__(self, (128 * abreast, tokens, _K), *types)
        self.cluster = (abreast, 1)


class _Int4(_Theirs, nvidia_gemms.MixedInput):
    def call(self, a, b, c, scale, stream):
        kernel = nvidia_gemms.sm100_mixed_input_impl.MixedInputGemmKernel(
            1, UNIT_K, Float32, True, (256, self.n, UNIT_K), self.cluster, True, False, Int4
        )
        groups = self.k // UNIT_K
        scales = nvidia_gemms.tensor(scale, self.b_type, (1, self.m, groups), (self.m * groups, 1, self.m))
        kernel(a, scales, b, c, 1, stream)
        self.stages, self.steps = kernel.num_load2trans_stage, kernel.mma_tiler[2] // 16


class _Int8(_Theirs, nvidia_gemms.Gemm):
    def call(self, a, b, c, scale, stream):
        scheduler = nvidia_gemms.operator_helpers.PersistentTileSchedulerType.STATIC_PERSISTENT
        kernel = nvidia_gemms.sm100_persistent_impl.PersistentDenseGemmKernel(
            Int32, True, (256, self.n), self.cluster, True, scheduler, lambda x: x
        )
        kernel(a, b, c, stream, 1)
        self.stages, self.steps = kernel.num_ab_stage, kernel.mma_tiler[2] // 32


def _bytes_for_each_mma(multiply, abreast, waived=(), stored_bytes=0):
    """A multicast reads its box once."""
    with (
        mock.patch.object(TensorMap, "clip", autospec=True, side_effect=TensorMap.clip) as clip,
        simulating(_TARGET, "late", abreast) as run,
    ):
        run.waived |= set(waived)
        multiply(run)
    copied = sum(math.prod(call.args[0].tile_shape) for call in clip.call_args_list)
    return (copied - stored_bytes) / (2 * executed(run, "tcgen05.mma.cta_group::2"))


def _instructions(code, decode_warps):
    """In a stage, on the SM that issues the MMAs."""
    decoding, others = main_loops(code, _TARGET)
    return decode_warps * sum(map(len, decoding)) + sum(map(len, others))


def ours(form, tokens, abreast):
    tile = form.tile(tokens, abreast=abreast)
    recipe = select.recipe(form.encoding, tile)
    return Row(
        _bytes_for_each_mma(lambda _: form.check(tokens, tile.features, _K, "tcgen05", tile), abreast),
        _instructions(recipe, 4 * tile.decoders) / tile.steps(form.encoding),
        tile.stages,
        sass.registers_and_spills(recipe, _TARGET)[0],
    )


def theirs(form, tokens, abreast):
    if form is BITNET:
        kernel = _Int8(tokens, abreast, torch.int8, torch.int8, torch.int32)
    else:
        kernel = _Int4(tokens, abreast, torch.int4, torch.bfloat16, torch.bfloat16)
    with warnings.catch_warnings(action="ignore"):
        code = kernel.built.object_file

    def multiply(run):
        got, want = kernel.run(run)
        assert torch.equal(got, want.to(kernel.c_type).double())

    return Row(
        _bytes_for_each_mma(multiply, abreast, kernel.waived, kernel.m * kernel.n * kernel.c_type.itemsize),
        _instructions(code, _THEIR_DECODE_WARPS) / kernel.steps,
        kernel.stages,
        sass.registers_and_spills(code, _TARGET)[0],
    )


def main():
    for form, names in ((GPTQ, ("GPTQ", "NVIDIA's int4")), (BITNET, ("BitNet", "NVIDIA's int8"))):
        for tokens, abreast in ((192, 2), (128, 4)):
            for name, row in zip(
                names, (each(form, tokens, abreast) for each in (ours, theirs)), strict=True
            ):
                loads = f"{row.l2_bytes:.0f} | {row.l2_bytes / (tokens / 2):.1f}"
                rest = f"{row.instructions:.0f} | {row.stages} | {row.registers}"
                print(f"| {128 * abreast} x {tokens} | {name} | {loads} | {rest} |", flush=True)


if __name__ == "__main__":
    main()
