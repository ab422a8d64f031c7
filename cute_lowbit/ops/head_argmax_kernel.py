"""Finding the largest score of each token, across blocks."""

from functools import reduce

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx, ranks
from cute_lowbit.device.memory import read_floats, shared_base
from cute_lowbit.device.tickets import Ticket
from cute_lowbit.ops.head_config import MOST_BLOCKS, Contest, LikeliestArguments
from cute_lowbit.runtime.hardware import WARP

Entry = list[Int32]
"""A score's rank and its index."""


def _best_of_warp(entries: list[Entry]) -> Entry:
    rank = ranks.over_warp("max", reduce(ranks.higher, (rank for rank, _ in entries)))
    indices = (ptx.select(each == rank, index, 2**31 - 1) for each, index in entries)
    return [rank, ranks.over_warp("min", reduce(cutlass.min, indices))]


def entry_at(contest: Contest, token: Int32, block: Int32) -> Int64:
    return contest.entries + Int64(token * contest.blocks + block) * 8


def decide(contest: Contest, token: Int32, lane: Int32) -> None:
    """By a warp of the last block."""
    first, count = entry_at(contest, token, lane), contest.blocks - lane
    entries = [ptx.load("global.cg", first + 8 * i, 2, when=i < count) for i in range(0, MOST_BLOCKS, WARP)]
    rank, index = _best_of_warp(entries)
    index = ptx.select((contest.marks_nan == 0) | (rank != ranks.NAN), index, -1)
    ptx.store("global", contest.ids + Int64(token) * 8, [index, index >> 31], when=lane == 0)


class Likeliest:
    """See `ops.head.likeliest`. A row may start anywhere, so each load takes one score."""

    def __init__(self, dtype: torch.dtype, threads: int, depth: int) -> None:
        self.dtype, self.threads, self.depth = dtypes.OF[dtype], threads, depth

    @cute.jit
    def __call__(self, arguments: LikeliestArguments, stream: CUstream) -> None:
        grid = [arguments.m, arguments.contest.blocks]
        pdl.launch(
            self.kernel(arguments), arguments.pdl, stream, grid, self.threads, 8 * self.threads // WARP
        )

    @cute.kernel
    def kernel(self, arguments: LikeliestArguments) -> None:
        pdl.launch_dependents()
        contest, thread = arguments.contest, Int32(cute.arch.thread_idx()[0])
        token, block = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.block_idx()[1])
        row = arguments.scores + Int64(token) * Int64(arguments.vocabulary) * (self.dtype.width // 8)
        best, stride = [Int32(0), Int32(0)], self.threads * self.depth
        pdl.wait()

        ticket = Ticket.look_at(contest.tickets + Int64(token) * 8, thread == 0)
        for first in cutlass.range(block * stride, arguments.vocabulary, contest.blocks * stride, unroll=1):
            best = self._scan(best, row, first + thread, arguments.vocabulary)
        ptx.store("shared", shared_base() + 8 * (thread >> 5), _best_of_warp([best]), when=thread & 31 == 0)
        cute.arch.sync_threads()
        best = ptx.load("shared", shared_base() + 8 * (thread & 31), 2, when=thread < self.threads // WARP)
        ptx.store("global.cg", entry_at(contest, token, block), _best_of_warp([best]), when=thread == 0)
        if Ticket.is_last(ticket, contest.blocks, self.threads) & (thread < WARP):
            decide(contest, token, thread)

    def _scan(self, best: Entry, row: Int64, first: Int32, end: Int32) -> Entry:
        """Past the end it takes the last score again."""
        indices = [cutlass.min(first + i * self.threads, end - 1) for i in range(self.depth)]
        scores: list[Float32] = [read_floats(self.dtype, row, index, 1)[0] for index in indices]
        for index, score in zip(indices, scores, strict=True):
            rank = ranks.higher(best[0], ranks.of_float(score))
            best = [rank, ptx.select(rank == best[0], best[1], index)]
        return best
