"""A dense product for few tokens and many rows, with an RMS norm before it and an argmax after.

Each SM has one block. Each warp streams its own rows of the weights through its own ring, in passes of a few
row tiles, and never stops between them. The block keeps a panel of the normalised x in shared memory. If that
holds all of K it is filled once. If not, it is filled again as the warps move along K, while their rings and
the other SMs keep memory busy.
"""

from functools import reduce
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx, ranks
from cute_lowbit.device.dtypes import PIECE_BYTES, PIECE_VALUES
from cute_lowbit.device.memory import read_floats, shared_base
from cute_lowbit.device.reduce import sum_over_lanes
from cute_lowbit.device.tickets import Ticket
from cute_lowbit.ops.head_argmax_kernel import decide, entry_at
from cute_lowbit.ops.head_config import MOST_TOKENS, PADDING, HeadArguments, Tile
from cute_lowbit.runtime.hardware import WARP

_LOADS_IN_FLIGHT = 8


class _Warp(NamedTuple):
    index: Int32
    lane: Int32
    ring: Int32
    first_row: Int32
    """The block's."""
    rows: Int32
    runs: Int32
    """In all of K."""


class Head:
    """See `ops.head.head`. A cursor is the pass, the run and the slot that a warp fetches next."""

    def __init__(self, dtype: torch.dtype, gain: torch.dtype | None, tile: Tile) -> None:
        self.dtype, self.gain, self.tile = dtypes.OF[dtype], gain and dtypes.OF[gain], tile
        self.groups, self.pitch = tile.tokens // 8, tile.run_bytes + PADDING

    @cute.jit
    def __call__(self, arguments: HeadArguments, stream: CUstream) -> None:
        kernel, grid, smem = self.kernel(arguments), [arguments.contest.blocks], arguments.shared_bytes
        pdl.launch(kernel, arguments.pdl, stream, grid, self.tile.threads, smem, min_blocks_per_mp=1)

    @cute.kernel
    def kernel(self, arguments: HeadArguments) -> None:
        pdl.launch_dependents()
        warp, cursor = self._place(arguments), [Int32(0), Int32(0), Int32(0)]
        for _ in cutlass.range(self.tile.stages, unroll=1):
            cursor = self._fetch(arguments, warp, cursor)
        pdl.wait()
        if cutlass.const_expr(self.gain is not None):
            self._find_norms(arguments, warp)

        best = [Int32(0) for _ in range(2 * self.groups)]
        for turn in cutlass.range(arguments.passes, unroll=1):
            sums = [[[Float32(0)] * 4 for _ in range(self.groups)] for _ in range(self.tile.row_tiles)]
            for first in cutlass.range(0, warp.runs, arguments.panel_runs, unroll=1):
                if (turn == 0) | (arguments.panel_runs < warp.runs):
                    self._fill_panel(arguments, warp, first)
                for run in cutlass.range(cutlass.min(arguments.panel_runs, warp.runs - first), unroll=1):
                    sums = self._multiply(arguments, warp, sums, run, cursor[2])
                    cursor = self._fetch(arguments, warp, cursor)
            best = self._store(arguments, warp, turn, sums, best)
        self._compete(arguments, warp, best)

    def _place(self, arguments: HeadArguments) -> _Warp:
        thread, tile = Int32(cute.arch.thread_idx()[0]), self.tile
        index = Int32(cute.arch.make_warp_uniform(thread >> 5))
        share = ptx.even_share(
            arguments.vocabulary, arguments.contest.blocks, Int32(cute.arch.block_idx()[0])
        )
        runs = ptx.quotient(2 * arguments.k - 1, tile.run_bytes) + 1
        return _Warp(index, thread & 31, self._ring(index), *share, runs)

    def _ring(self, warp: Int32 | int) -> Int32:
        return shared_base() + 4 * MOST_TOKENS + warp * (self.tile.stages * self.tile.stage_bytes)

    def _panel_row(self, arguments: HeadArguments, token: Int32) -> Int32:
        return self._ring(self.tile.warps) + token * (arguments.panel_runs * self.tile.run_bytes + PADDING)

    def _rows(self, arguments: HeadArguments, warp: _Warp, turn: Int32) -> tuple[Int32, Int32]:
        """A warp's first row in a pass, counted from the block's, and how many it has."""
        return ptx.even_share(
            warp.rows, arguments.passes * self.tile.warps, turn * self.tile.warps + warp.index
        )

    # The weights

    @cute.jit
    def _fetch(self, arguments: HeadArguments, warp: _Warp, cursor: list) -> list:
        turn, run, slot = cursor
        cute.arch.sync_warp()
        if turn < arguments.passes:
            self._copy(arguments, warp, turn, run, warp.ring + slot * self.tile.stage_bytes)
        cute.arch.cp_async_commit_group()
        ends = run + 1 == warp.runs
        slot = ptx.select(slot + 1 < self.tile.stages, slot + 1, 0)
        return [turn + Int32(ends), ptx.select(~ends, run + 1, 0), slot]

    def _copy(self, arguments: HeadArguments, warp: _Warp, turn: Int32, run: Int32, stage: Int32) -> None:
        """Zeros stand for what lies past the warp's rows or past K."""
        across, row_bytes = self.tile.run_bytes // PIECE_BYTES, 2 * arguments.k
        (first, count), (row, piece) = self._rows(arguments, warp, turn), ptx.divide(warp.lane, across)
        column = run * self.tile.run_bytes + piece * PIECE_BYTES
        source = arguments.weight + Int64(warp.first_row + first + row) * Int64(row_bytes) + Int64(column)
        target, rows = (
            stage + row * self.pitch + piece * PIECE_BYTES,
            ptx.select(column < row_bytes, count - row, 0),
        )
        for down in range(0, self.tile.rows, WARP // across):
            ptx.copy_async(target + down * self.pitch, source, rows <= down)
            # As plain arithmetic, every multiple of the stride would be kept in registers.
            source = ptx.compute("mad.wide.u32", Int64, row_bytes, WARP // across, source)

    def _multiply(self, arguments: HeadArguments, warp: _Warp, sums: list, run: Int32, slot: Int32) -> list:
        tile, lane, sums = self.tile, warp.lane, [list(groups) for groups in sums]
        weights = warp.ring + slot * tile.stage_bytes + (lane & 15) * self.pitch + (lane >> 4) * PIECE_BYTES
        # Lanes past the last token read that token again.
        tokens = [cutlass.min(8 * group + (lane & 7), arguments.m - 1) for group in range(self.groups)]
        rows = [self._panel_row(arguments, each) + (lane >> 3) * PIECE_BYTES for each in tokens]
        cute.arch.cp_async_wait_group(tile.stages - 1)
        cute.arch.sync_warp()
        for at in range(0, tile.run_bytes, 64):
            starts = [weights + (row * self.pitch + at) for row in range(0, tile.rows, 16)]
            fragments = [[ptx.load_matrices(start + step) for start in starts] for step in (0, 32)]
            for group, row in enumerate(rows):
                x = ptx.load_matrices(row + run * tile.run_bytes + at)
                for step, pair in zip(fragments, (x[:2], x[2:]), strict=True):
                    for fragment, groups in zip(step, sums, strict=True):
                        groups[group] = ptx.mma(self.dtype, fragment, pair, groups[group])
        return sums

    # The activations

    @cute.jit
    def _find_norms(self, arguments: HeadArguments, warp: _Warp) -> None:
        share = ptx.reciprocal(Float32(arguments.k))
        for token in cutlass.range(warp.index, arguments.m, self.tile.warps, unroll=1):
            squares = Float32(0)
            for first in cutlass.range(0, arguments.k, 2 * _LOADS_IN_FLIGHT * WARP * PIECE_VALUES, unroll=1):
                squares += self._squares(arguments, token, first + warp.lane * PIECE_VALUES)
            factor = ptx.rsqrt(sum_over_lanes(squares, WARP) * share + arguments.eps)
            ptx.store("shared", shared_base() + 4 * token, [factor], when=warp.lane == 0)

    def _squares(self, arguments: HeadArguments, token: Int32, first: Int32) -> Float32:
        columns = [first + i * WARP * PIECE_VALUES for i in range(2 * _LOADS_IN_FLIGHT)]
        start = token * arguments.k
        pieces = [
            read_floats(self.dtype, arguments.x, start + at, PIECE_VALUES, at < arguments.k) for at in columns
        ]
        return sum(sum(x * x for x in piece) for piece in pieces)

    @cute.jit
    def _fill_panel(self, arguments: HeadArguments, warp: _Warp, first_run: Int32) -> None:
        """A warp's turn is 32 pieces of several tokens, which share their gains."""
        width = arguments.panel_runs * (self.tile.run_bytes // 2)
        batches = ptx.quotient(arguments.m - 1, _LOADS_IN_FLIGHT) + 1
        turns = batches * (ptx.quotient(width - 1, WARP * PIECE_VALUES) + 1)
        cute.arch.sync_threads()
        for turn in cutlass.range(warp.index, turns, self.tile.warps, unroll=1):
            stripe, batch = ptx.divide(turn, batches)
            column = (stripe * WARP + warp.lane) * PIECE_VALUES
            if column < width:
                self._fill_pieces(
                    arguments, batch * _LOADS_IN_FLIGHT, first_run * (self.tile.run_bytes // 2), column
                )
        cute.arch.sync_threads()

    def _fill_pieces(self, arguments: HeadArguments, first_token: Int32, start: Int32, column: Int32) -> None:
        at, tokens = start + column, [first_token + i for i in range(_LOADS_IN_FLIGHT)]
        inside, exist = at < arguments.k, [token < arguments.m for token in tokens]
        gains = read_floats(self.gain, arguments.gain, at, PIECE_VALUES, inside) if self.gain else []
        sources = [arguments.x + Int64(2 * (token * arguments.k + at)) for token in tokens]
        pieces = [
            ptx.load("global", each, 4, when=inside & real) for each, real in zip(sources, exist, strict=True)
        ]
        for token, exists, words in zip(tokens, exist, pieces, strict=True):
            if gains:
                [factor] = ptx.load("shared", shared_base() + 4 * token, 1, Float32, exists)
                values = zip(dtypes.to_floats(self.dtype, words), gains, strict=True)
                words = dtypes.to_words(self.dtype, [x * factor * gain for x, gain in values])
            ptx.store("shared", self._panel_row(arguments, token) + 2 * column, words, exists)

    # The results

    def _store(self, arguments: HeadArguments, warp: _Warp, turn: Int32, sums: list, best: list) -> list:
        """Also gives the best rank so far of each of a lane's tokens."""
        (first, count), down, best = self._rows(arguments, warp, turn), warp.lane >> 2, list(best)
        for i in range(len(best)):
            token = i // 2 * 8 + 2 * (warp.lane & 3) + i % 2
            target = arguments.logits + Int64(
                2 * (token * arguments.vocabulary + warp.first_row + first + down)
            )
            rows = ptx.select(token < arguments.m, count - down, 0)
            for row, value in enumerate(x for groups in sums for x in groups[i // 2][i % 2 :: 2]):
                half = ptx.pack_pair(self.dtype, value, value)
                ptx.store_narrow("global", target + 16 * row, half, 16, 8 * row < rows)
                rank = ranks.with_place(half, first + down + 8 * row)
                best[i] = ranks.higher(best[i], ptx.select(8 * row < rows, rank, 0))
        return best

    @cute.jit
    def _compete(self, arguments: HeadArguments, warp: _Warp, best: list) -> None:
        contest, thread = arguments.contest, WARP * warp.index + warp.lane
        ticket = Ticket.look_at(contest.tickets, thread == 0)
        self._leave(warp, best)
        cute.arch.sync_threads()
        if thread < arguments.m:
            each = [ptx.load("shared", self._ring(index) + 4 * thread)[0] for index in range(self.tile.warps)]
            rank = reduce(ranks.higher, each)
            entry = [ranks.without_place(rank), warp.first_row + ranks.place_of(rank)]
            ptx.store("global.cg", entry_at(contest, thread, Int32(cute.arch.block_idx()[0])), entry)
        if Ticket.is_last(ticket, contest.blocks, self.tile.threads):
            for token in cutlass.range(warp.index, arguments.m, self.tile.warps, unroll=1):
                decide(contest, token, warp.lane)

    def _leave(self, warp: _Warp, best: list[Int32]) -> None:
        """A warp's ring takes its best rank for each token."""
        for distance in (4, 8, 16):
            best = [ranks.higher(rank, cute.arch.shuffle_sync_bfly(rank, distance)) for rank in best]
        for group in range(self.groups):
            pair = best[2 * group : 2 * group + 2]
            ptx.store("shared", warp.ring + 32 * group + 8 * warp.lane, pair, when=warp.lane < 4)
