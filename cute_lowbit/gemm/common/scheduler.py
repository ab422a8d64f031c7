"""A block's work, from the `Schedule` that the host has made."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_lowbit.device import ptx
from cute_lowbit.gemm.spec import Problem, Schedule

# Tiles that run together span this many token blocks, so that L2 holds both of their inputs.
_BAND = 8


class Work(NamedTuple):
    """A tile, or a piece of its K."""

    token: Int32
    feature: Int32
    end_token: Int32
    """Where the next tile takes over. A ragged last tile may have moved back over this one."""
    first_stage: Int32
    end_stage: Int32
    place: Int32
    """The tile's index in the tail, or -1 if it is not cut."""
    piece: Int32
    group: Int32


def pieces(schedule: Schedule) -> Int32:
    """Of each tile in the tail."""
    return schedule.parts + Int32(schedule.parts * schedule.part_stages < schedule.k_stages)


class TileScheduler:
    """A worker is a block, or a cluster whose blocks split K or stand `abreast` along the features."""

    def __init__(self, tile: Any) -> None:
        self.tile, self.abreast = tile, getattr(tile, "abreast", 1)
        self.cluster = tile.split_k * self.abreast

    def rank(self) -> Int32:
        """In its cluster."""
        return ptx.divide(Int32(cute.arch.block_idx()[0]), self.cluster)[1]

    def worker(self) -> Int32:
        return ptx.quotient(Int32(cute.arch.block_idx()[0]), self.cluster)

    def start(self, problem: Problem, schedule: Schedule) -> None:
        """By every thread, before anything else. A block without work ends here."""

    def within(self, problem: Problem, work: Work) -> Problem:
        """The problem as that work's loads have to see it."""
        return problem

    def token_tile(self, problem: Problem, schedule: Schedule, index: Int32) -> tuple[Problem, Int32]:
        """Likewise for a kernel that deals out the features itself, and the tile's first token."""
        return problem, index * self.tile.tokens

    def turns(self, problem: Problem, schedule: Schedule) -> Int32 | int:
        """How many items of work this block has: at least one."""
        if self.tile.split_k > 1:
            return 1
        busy = schedule.parts * schedule.tail
        spare, spares = self.worker() - busy, cutlass.max(schedule.workers - busy, 1)
        rests = ptx.either(pieces(schedule) > schedule.parts, schedule.tail - spare + spares - 1, 0)
        return schedule.whole_waves + ptx.either(spare < 0, 1, ptx.quotient(rests, spares))

    def work(self, problem: Problem, schedule: Schedule, turn: Int32 | int) -> Work:
        worker, split = self.worker(), self.tile.split_k
        if split > 1:
            first, end = (ptx.quotient(i * schedule.k_stages, split) for i in (self.rank(), self.rank() + 1))
            return Work(*self._tile(problem, schedule, worker), first, end, Int32(-1), Int32(0), Int32(0))
        busy, extra_turns = schedule.parts * schedule.tail, turn - schedule.whole_waves
        in_tail, is_spare = extra_turns >= 0, worker >= busy
        piece, place = ptx.divide(worker, schedule.tail)
        piece = ptx.either(in_tail, cutlass.min(piece, schedule.parts), 0)
        place = ptx.either(is_spare, worker - busy + extra_turns * (schedule.workers - busy), place)
        index = cutlass.min(turn, schedule.whole_waves) * schedule.workers + ptx.either(
            in_tail, place, worker
        )
        first = piece * schedule.part_stages
        end = cutlass.min(first + schedule.part_stages, schedule.k_stages)
        end = ptx.either(in_tail & ~is_spare, end, schedule.k_stages)
        place = ptx.either(end - first < schedule.k_stages, place, -1)
        return Work(*self._tile(problem, schedule, index), first, end, place, piece, Int32(0))

    def in_bands(self, schedule: Schedule, index: Int32) -> tuple[Int32, Int32]:
        """A tile's token block and row block."""
        band, inside = ptx.divide(index, _BAND * schedule.row_blocks)
        row_block, token_block = ptx.divide(inside, cutlass.min(schedule.token_blocks - band * _BAND, _BAND))
        return token_block + band * _BAND, row_block

    def _tile(self, problem: Problem, schedule: Schedule, index: Int32) -> tuple[Int32, Int32, Int32]:
        token_block, row_block = self.in_bands(schedule, index)
        token, end = (
            cutlass.min(i * self.tile.tokens, schedule.last_start) for i in (token_block, token_block + 1)
        )
        end = ptx.either(token_block + 1 < schedule.token_blocks, end, problem.m)
        feature = row_block * self.tile.features
        if self.abreast > 1:
            feature += self.rank() * (self.tile.features // self.abreast)
        return token, feature, end
