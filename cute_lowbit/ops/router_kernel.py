"""A router's norm, product, top k and softmax, for few tokens, where all that counts is latency.

A block has eight experts and a few tokens, and its warps split K. Their weights are in registers before x
exists. Of the blocks that share tokens, the last to finish chooses the experts, with a warp for each token.
"""

import math
from functools import reduce

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx, ranks
from cute_lowbit.device.dtypes import PIECE_BYTES, PIECE_VALUES
from cute_lowbit.device.memory import read_floats, shared_base
from cute_lowbit.device.reduce import sum_over_lanes
from cute_lowbit.device.tickets import Ticket
from cute_lowbit.ops.router import BLOCK_EXPERTS, Arguments, Tile
from cute_lowbit.runtime.hardware import WARP, ceil_div

_STRIPE_BYTES = WARP * PIECE_BYTES
_CHUNK_BYTES = 4 * PIECE_BYTES
"""Of K, in two MMAs. Both operands give each lane a piece, which permutes K in the same way for both."""


class Router:
    """See `ops.router.route`. Each warp has `stripes` runs of 256 inputs, of which a lane loads a piece."""

    def __init__(
        self, dtype: torch.dtype, gain: torch.dtype | None, experts: int, stripes: int, tile: Tile
    ) -> None:
        self.dtype, self.gain = dtypes.OF[dtype], gain and dtypes.OF[gain]
        self.experts, self.stripes, self.tile, self.threads = experts, stripes, tile, WARP * tile.warps
        self.blocks = ceil_div(experts, BLOCK_EXPERTS)
        # Shared memory has a row of x for each token, then its sums, then its squares, for each warp.
        self.pitch = stripes * tile.warps * _STRIPE_BYTES + _CHUNK_BYTES
        self.sums_at = tile.tokens * self.pitch
        self.squares_at = self.sums_at + 4 * tile.tokens * BLOCK_EXPERTS * tile.warps

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        kernel = self.kernel(arguments, 1 / Float32(arguments.k))
        grid = [self.blocks, ceil_div(arguments.m, self.tile.tokens)]
        smem = self.squares_at + 4 * self.tile.tokens * self.tile.warps
        pdl.launch(kernel, arguments.pdl, stream, grid, self.threads, smem, min_blocks_per_mp=1)

    @cute.kernel
    def kernel(self, arguments: Arguments, share: Float32) -> None:
        pdl.launch_dependents()
        thread = Int32(cute.arch.thread_idx()[0])
        warp, lane = Int32(cute.arch.make_warp_uniform(thread >> 5)), thread & 31
        block, batch = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.block_idx()[1])
        first_token, first_expert = batch * self.tile.tokens, block * BLOCK_EXPERTS
        columns = [(i * self.threads + thread) * PIECE_VALUES for i in range(self.stripes)]
        weights = self._load_weights(arguments, first_expert, warp, lane)
        gains = self._load_gains(arguments, columns)
        # In the end a warp has a token, and each of its first lanes an expert.
        token, expert = first_token + warp, first_expert + lane
        has_token = (warp < self.tile.tokens) & (token < arguments.m)
        has_expert = (lane < BLOCK_EXPERTS) & (expert < self.experts)
        [bias] = read_floats(self.dtype, arguments.bias, expert, 1, has_expert & (arguments.bias != 0))
        pdl.wait()

        rows = self._load_x(arguments, first_token, columns)
        ticket = Ticket.look_at(arguments.tickets + Int64(8 * batch), (thread == 0) & (self.blocks > 1))
        if cutlass.const_expr(self.gain is not None):
            rows = self._normalise(rows, gains, share, arguments.eps, warp, lane)
            self._store_x(arguments, rows, first_token, columns, block == 0)
        self._multiply(rows, weights, columns, warp, lane)
        cute.arch.sync_threads()
        logit = self._total(self.sums_at, warp * BLOCK_EXPERTS + lane, has_token & has_expert) + bias
        rank = ranks.with_place(ptx.pack_pair(self.dtype, logit, logit), expert)
        if cutlass.const_expr(self.blocks == 1):
            if has_token:
                self._choose(arguments, token, lane, [ptx.select(has_expert, rank, 0)])
        else:
            own = arguments.ranks + Int64(4 * (token * self.experts + lane))
            ptx.store("global.cg", own + Int64(4 * first_expert), [rank], when=has_token & has_expert)
            if Ticket.is_last(ticket, self.blocks, self.threads) & has_token:
                self._choose(arguments, token, lane, self._load_ranks(own, lane))

    def _chunks(self, warp: Int32, lane: Int32) -> list[Int32]:
        """Where in a row a lane's operands lie, in bytes."""
        own = warp * _STRIPE_BYTES + (lane & 3) * PIECE_BYTES
        stripes = (i * self.tile.warps * _STRIPE_BYTES for i in range(self.stripes))
        return [own + (stripe + at) for stripe in stripes for at in range(0, _STRIPE_BYTES, _CHUNK_BYTES)]

    def _load_weights(
        self, arguments: Arguments, first: Int32, warp: Int32, lane: Int32
    ) -> list[list[Int32]]:
        expert, row_bytes = cutlass.min(first + (lane >> 2), self.experts - 1), 2 * arguments.k
        row = arguments.weight + Int64(expert * row_bytes)
        return [
            ptx.load("global", row + Int64(at), 4, when=at < row_bytes) for at in self._chunks(warp, lane)
        ]

    def _load_gains(self, arguments: Arguments, columns: list[Int32]) -> list[list[Float32]]:
        if self.gain is None:
            return []
        return [read_floats(self.gain, arguments.gain, at, PIECE_VALUES, at < arguments.k) for at in columns]

    def _pieces(self, arguments: Arguments, first_token: Int32, columns: list[Int32]) -> list[list[tuple]]:
        """For each token, where a thread's pieces lie in x, and whether they exist."""
        tokens = (first_token + i for i in range(self.tile.tokens))
        return [
            [
                (Int64(2 * (token * arguments.k + at)), (token < arguments.m) & (at < arguments.k))
                for at in columns
            ]
            for token in tokens
        ]

    def _load_x(self, arguments: Arguments, first_token: Int32, columns: list[Int32]) -> list:
        rows = self._pieces(arguments, first_token, columns)
        return [[ptx.load("global", arguments.x + at, 4, when=exists) for at, exists in row] for row in rows]

    def _store_x(
        self, arguments: Arguments, rows: list, first_token: Int32, columns: list, when: Boolean
    ) -> None:
        for row, places in zip(rows, self._pieces(arguments, first_token, columns), strict=True):
            for words, (at, exists) in zip(row, places, strict=True):
                ptx.store("global", arguments.normed + at, words, when & exists)

    def _contribute(
        self, region: int, index: Int32 | int, warp: Int32, value: Float32, when: Boolean
    ) -> None:
        ptx.store("shared", shared_base() + region + 4 * (index * self.tile.warps + warp), [value], when)

    def _total(self, region: int, index: Int32 | int, when: Boolean | None = None) -> Float32:
        """Of what the warps contributed. They come in fours."""
        start = shared_base() + region + 4 * self.tile.warps * index
        fours = [ptx.load("shared", start + 4 * i, 4, Float32, when) for i in range(0, self.tile.warps, 4)]
        return sum((a + b) + (c + d) for a, b, c, d in fours)

    def _normalise(
        self, rows: list, gains: list, share: Float32, eps: Float32, warp: Int32, lane: Int32
    ) -> list:
        squares = [
            sum(sum(x * x for x in dtypes.to_floats(self.dtype, words)) for words in row) for row in rows
        ]
        for token, each in enumerate([sum_over_lanes(each, WARP) for each in squares]):
            self._contribute(self.squares_at, token, warp, each, lane == 0)
        cute.arch.sync_threads()

        def scaled(words: list[Int32], factor: Float32, gains: list[Float32]) -> list[Int32]:
            values = zip(dtypes.to_floats(self.dtype, words), gains, strict=True)
            return dtypes.to_words(self.dtype, [x * factor * gain for x, gain in values])

        factors = [ptx.rsqrt(self._total(self.squares_at, token) * share + eps) for token in range(len(rows))]
        return [
            [scaled(words, factor, each) for words, each in zip(row, gains, strict=True)]
            for row, factor in zip(rows, factors, strict=True)
        ]

    def _multiply(self, rows: list, weights: list, columns: list[Int32], warp: Int32, lane: Int32) -> None:
        """A warp reads back only what it wrote. Tokens are the upper rows of A, and experts the columns."""
        for token, row in enumerate(rows):
            for words, at in zip(row, columns, strict=True):
                ptx.store("shared", shared_base() + token * self.pitch + 2 * at, words)
        cute.arch.sync_warp()
        token, zero = lane >> 2, Int32(0)
        own = shared_base() + cutlass.min(token, self.tile.tokens - 1) * self.pitch
        pieces = [ptx.load("shared", own + at, 4) for at in self._chunks(warp, lane)]
        chains = [[Float32(0)] * 4 for _ in range(4)]  # Several, for less latency.
        for i, (x, weight) in enumerate(zip(pieces, weights, strict=True)):
            for half in (0, 2):
                chain = i % 2 + half
                a = [x[half], zero, x[half + 1], zero]
                chains[chain] = ptx.mma(self.dtype, a, weight[half : half + 2], chains[chain])
        for side in range(2):
            total = sum(chain[side] for chain in chains)
            self._contribute(self.sums_at, 2 * lane + side, warp, total, token < self.tile.tokens)

    def _load_ranks(self, own: Int64, lane: Int32) -> list[Int32]:
        firsts = range(0, self.experts, WARP)
        return [
            ptx.load("global.cg", own + 4 * first, when=lane < self.experts - first)[0] for first in firsts
        ]

    @cute.jit
    def _choose(self, arguments: Arguments, token: Int32, lane: Int32, own: list) -> None:
        """Lane i keeps the i-th best. Ranks are all different, since they hold their experts."""
        best = ranks.over_warp("max", reduce(ranks.higher, own))
        kept, latest = best, best
        for place in cutlass.range(1, arguments.count, unroll=1):
            latest = self._next_best(own, latest)
            kept = ptx.select(lane == place, latest, kept)
        chosen, weight = lane < arguments.count, self._weight(kept, best)
        of_all = sum([ptx.select(rank != 0, self._weight(rank, best), 0) for rank in own])
        counted = ptx.select(arguments.renormalise == 0, of_all, ptx.select(chosen, weight, 0))
        share, at = (
            weight * ptx.reciprocal(sum_over_lanes(counted, WARP)),
            Int64(4 * (token * arguments.count + lane)),
        )
        ptx.store("global", arguments.ids + at, [ranks.place_of(kept)], chosen)
        ptx.store("global", arguments.shares + at, [share], chosen)

    def _next_best(self, own: list[Int32], latest: Int32) -> Int32:
        """Counted from `latest`, the ranks below it wrap round to the top, and keep their order."""
        return ranks.over_warp("max", reduce(ranks.higher, [rank - latest for rank in own])) + latest

    def _weight(self, rank: Int32, best: Int32) -> Float32:
        gap = ranks.value_of(self.dtype, rank) - ranks.value_of(self.dtype, best)
        return ptx.exp2(gap * math.log2(math.e))
