"""The last steps of an epilogue, on results that are already rounded: gate, residual and scatter."""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from cute_lowbit.device import dtypes, memory, ptx
from cute_lowbit.gemm.fusion import Steps
from cute_lowbit.gemm.spec import UNIT_ROWS, Problem
from cute_lowbit.ops.gate_kernel import added, gated


class Run(NamedTuple):
    """A few outputs of one token, side by side, and what has been fetched for them."""

    token: Int32
    column: Int32
    inside: Boolean
    residual: list[Int32]
    places: list[Int32]


def features_of(column: Int32, is_gated: bool) -> list[Int32]:
    """Those that make an output column: itself, or its gate and its up."""
    first = column + (column & -UNIT_ROWS) if is_gated else column
    return [first, first + UNIT_ROWS] if is_gated else [first]


class EpilogueSteps:
    def __init__(self, steps: Steps) -> None:
        self.steps, self.dtype, self.shift = steps, dtypes.OF[steps.dtype], int(steps.gate is not None)

    def fetch(
        self, problem: Problem, token: Int32, feature: Int32, column: Int32, width: int, inside: Boolean
    ) -> Run:
        """For `width` outputs, from that `column` of a patch that starts at `feature`."""
        column = (feature >> self.shift) + column
        residual, places = [], []
        if self.steps.adds:
            address = problem.steps.residual + self._offset(problem, token, column)
            residual = memory.read("global", address, 2 * width, inside)
        if self.steps.scatters:
            places = memory.read("global", problem.steps.places + Int64(4 * column), 4 * width, inside)
        return Run(token, column, inside, residual, places)

    def store(self, problem: Problem, run: Run, words: list[Int32]) -> None:
        """With a gate, the second half of the words is the up projection's."""
        if self.steps.gate:
            words = gated(self.steps.gate, self.dtype, words[: len(words) // 2], words[len(words) // 2 :])
        if self.steps.adds:
            words = added(self.dtype, words, run.residual)
        if not self.steps.scatters:
            ptx.store("global", problem.out + self._offset(problem, run.token, run.column), words, run.inside)
        for index, place in enumerate(run.places):
            address = problem.out + self._offset(problem, run.token, place)
            ptx.store_narrow("global", address, words[index // 2] >> index % 2 * 16, 16, run.inside)

    def _offset(self, problem: Problem, token: Int32, column: Int32) -> Int64:
        return 2 * (Int64(token) * Int64(problem.n >> self.shift) + Int64(column))
