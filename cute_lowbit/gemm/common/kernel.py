"""What every mainloop shares: its entry point and its decoder."""

import pkgutil
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32

from cute_lowbit.device import dtypes, pdl
from cute_lowbit.gemm.common.decoder import Decoder
from cute_lowbit.gemm.common.scheduler import TileScheduler
from cute_lowbit.gemm.common.smem import STEP_BYTES, unit_x_bytes
from cute_lowbit.gemm.fusion import PLAIN, Fusion, GroupArguments, StepArguments
from cute_lowbit.gemm.spec import Arguments, Encoding, Problem
from cute_lowbit.ops.steps import SourceArguments
from cute_lowbit.runtime.arguments import dsl_types


class Gemm:
    """A mainloop around a decoder. Weights are the MMA's A operand, and tokens its N side."""

    threads: int
    kernel: Any

    def __init__(self, encoding: Encoding, tile: Any, fusion: Fusion = PLAIN) -> None:
        decoder_class = pkgutil.resolve_name(encoding.decoder)
        self.encoding, self.tile, self.fusion = encoding, tile, fusion
        scheduler_class = pkgutil.resolve_name(fusion.scheduler) if fusion.scheduler else TileScheduler
        self.scheduler: TileScheduler = scheduler_class(tile)
        self.operand = dtypes.OF[encoding.operand]
        self.decoder: Decoder = decoder_class(self.operand, **dict(encoding.options))
        self.sum_type = Int32 if self.operand is cutlass.Int8 else cutlass.Float32
        self.unit_x_bytes = unit_x_bytes(encoding)
        self.unit_steps = self.unit_x_bytes // STEP_BYTES

    @property
    def layout(self) -> Arguments:
        kinds = {"source": SourceArguments, "steps": StepArguments, "groups": GroupArguments}
        parts = {
            name: dsl_types(kind)
            for (name, kind), part in zip(kinds.items(), self.fusion, strict=False)
            if part
        }
        plain = dsl_types(Arguments)
        return plain._replace(problem=plain.problem._replace(**parts))

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        problem, schedule, placement = arguments
        cluster = self.scheduler.cluster
        self.kernel(problem, schedule, *self.describe(problem)).launch(
            grid=[schedule.workers * cluster],
            block=[self.threads],
            cluster=[cluster, 1, 1] if cluster > 1 else None,
            smem=placement.shared_bytes,
            stream=stream,
            min_blocks_per_mp=self.tile.blocks_per_sm(self.encoding),
            **pdl.launch_options(placement.pdl),
        )

    def describe(self, problem: Problem) -> tuple:
        """What else the kernel takes, made on the host."""
        return ()

    def stored_tile(self, problem: Problem, index: Int32) -> Int32:
        """Where the weights keep the tile of 16 features that the kernel takes as its `index`-th."""
        if self.fusion.gate:
            index = (index >> 1) + (index & 1) * (problem.n >> 5)
        return index + problem.groups.first_tile if problem.groups else index

    def stored_feature(self, problem: Problem, feature: Int32) -> Int32:
        is_moved = self.fusion.gate or problem.groups
        return self.stored_tile(problem, feature >> 4) << 4 | feature & 15 if is_moved else feature
