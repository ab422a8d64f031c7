"""A block's work when each tile of tokens meets one of several matrices, as a table on the device says.

The grid is for the most tiles that any routing can give, so a graph replays for all of them.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from cute_lowbit.device import memory, pdl, ptx
from cute_lowbit.gemm.common.scheduler import TileScheduler, Work
from cute_lowbit.gemm.spec import FP32, Problem, Schedule, dtype_of

_ENTRY_BYTES = 16


class _GroupedScheduler(TileScheduler):
    @cute.jit
    def start(self, problem: Problem, schedule: Schedule) -> None:
        """This comes before the next kernel is let in, so that one finds the table final from its start."""
        if problem.weights_static == 0:
            pdl.wait()
        if self._is_idle(problem, schedule):
            # Or this kernel could end before the one that it follows.
            pdl.wait()
            ptx.emit("exit", [])

    def _is_idle(self, problem: Problem, schedule: Schedule) -> Boolean:
        raise NotImplementedError

    def within(self, problem: Problem, work: Work) -> Problem:
        groups = problem.groups._replace(first_tile=work.group * (problem.n >> 4))
        return problem._replace(m=work.end_token, groups=groups)

    def _whole(self, schedule: Schedule, group: Int32, token: Int32, end: Int32, row_block: Int32) -> Work:
        feature = row_block * self.tile.features
        return Work(token, feature, end, Int32(0), schedule.k_stages, Int32(-1), Int32(0), group)


class SortedScheduler(_GroupedScheduler):
    def _token_blocks(self, problem: Problem) -> Int32:
        return ptx.load("global", problem.groups.table)[0]

    def _is_idle(self, problem: Problem, schedule: Schedule) -> Boolean:
        return self.worker() >= self._token_blocks(problem) * schedule.row_blocks

    def turns(self, problem: Problem, schedule: Schedule) -> Int32:
        left = self._token_blocks(problem) * schedule.row_blocks - self.worker()
        return ptx.quotient(left + schedule.workers - 1, schedule.workers)

    def work(self, problem: Problem, schedule: Schedule, turn: Int32 | int) -> Work:
        index, found = turn * schedule.workers + self.worker(), self._token_blocks(problem)
        return self._entry(problem, schedule, *self.in_bands(schedule._replace(token_blocks=found), index))

    def token_tile(self, problem: Problem, schedule: Schedule, index: Int32) -> tuple[Problem, Int32]:
        work = self._entry(problem, schedule, index, Int32(0))
        return self.within(problem, work), work.token

    def _entry(self, problem: Problem, schedule: Schedule, token_block: Int32, row_block: Int32) -> Work:
        group, token, end, _ = ptx.load(
            "global", problem.groups.table + Int64(token_block + 1) * _ENTRY_BYTES, 4
        )
        return self._whole(schedule, group, token, end, row_block)


class RoutedScheduler(_GroupedScheduler):
    """For tiles of one token, with a block for each."""

    def _id(self, problem: Problem, route: Int32) -> Int32:
        """Negative if it is out of range."""
        groups = problem.groups
        expert, is_known = memory.read_id(groups.table, groups.id_bytes, route, groups.count)
        return ptx.either(is_known, expert, -1)

    def _is_idle(self, problem: Problem, schedule: Schedule) -> Boolean:
        return self._id(problem, ptx.quotient(self.worker(), schedule.row_blocks)) < 0

    def token_tile(self, problem: Problem, schedule: Schedule, index: Int32) -> tuple[Problem, Int32]:
        """x and its scales move, so that the route's number finds its token's."""
        work = self._whole(schedule, self._id(problem, index), index, index + 1, Int32(0))
        shift = Int64(ptx.quotient(index, problem.groups.fan_out) - index)
        scale_bytes = Int64(cutlass.select_(dtype_of(problem, "token_scales") == FP32, 4, 2))
        x, scales = problem.x + shift * Int64(problem.x_pitch), problem.token_scales + shift * scale_bytes
        return self.within(problem, work)._replace(x=x, token_scales=scales), index
