"""A kernel that only writes down the work that the scheduler gives each block."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from cute_lowbit.device import ptx
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.scheduler import Work
from cute_lowbit.gemm.spec import Problem, Schedule


class WorkLister(Gemm):
    """`problem.out` is int32 [turn][block][field of `Work`]."""

    threads = 32

    def __init__(self, encoding, tile, sources):
        """The cache reads only the package's own modules, so `sources` has to change with the scheduler."""
        super().__init__(encoding, tile)

    @cute.kernel
    def kernel(self, problem: Problem, schedule: Schedule):
        for turn in cutlass.range(self.scheduler.turns(problem, schedule), unroll=1):
            row = turn * Int32(cute.arch.grid_dim()[0]) + Int32(cute.arch.block_idx()[0])
            work = self.scheduler.work(problem, schedule, turn)
            for field in cutlass.range_constexpr(len(Work._fields)):
                ptx.store("global", problem.out + Int64(4 * (row * len(Work._fields) + field)), [work[field]])
