"""Attention for one new token: the rotary embedding, the write to the cache and the softmax, together.

A block serves one query head. A team of lanes holds a head's width, eight values to a lane, and keeps a
running softmax over its share of the positions. Teams are merged through shared memory; where several
blocks split the positions, a second kernel merges those.
"""

import math
from functools import reduce

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx
from cute_lowbit.device.memory import shared_base
from cute_lowbit.device.reduce import sum_over_lanes
from cute_lowbit.ops.attention import Arguments

_TEAMS = 16
_POSITIONS_IN_FLIGHT = 4
# Finite, so that a team that has seen no position weighs 0 rather than NaN.
_NO_PEAK = -1e30


def _larger(first: Float32, second: Float32) -> Float32:
    return ptx.compute("max.f32", Float32, first, second)


class DecodeAttention:
    """See `ops.attention.attend` for the tensors.

    A running softmax is a list: the weighted values, the largest score, and the sum of the weights.
    In memory it is a record of `width + 4` floats, in that order.
    """

    def __init__(self, dtype: torch.dtype, width: int, splits: int) -> None:
        self.dtype, self.width, self.splits = dtypes.OF[dtype], width, splits
        self.lanes = width // dtypes.PIECE_VALUES
        self.head_bytes, self.record_bytes = 2 * width, 4 * (width + 4)

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        rows, smem = arguments.batch * arguments.heads, _TEAMS * self.record_bytes
        kernel, grid = self.kernel(arguments, arguments.scale * math.log2(math.e)), [rows, self.splits]
        # Without the hint, ptxas saves registers by taking the cache's loads in turn.
        pdl.launch(kernel, arguments.pdl, stream, grid, _TEAMS * self.lanes, smem, min_blocks_per_mp=1)
        if cutlass.const_expr(self.splits > 1):
            merge = self.merge_splits(arguments.records, arguments.out)
            pdl.launch(merge, arguments.pdl, stream, [rows], self.width)

    @cute.kernel
    def kernel(self, arguments: Arguments, scale: Float32) -> None:
        qkv, cos, sin, position, cache, records, out, _, heads, key_heads, capacity, *_ = arguments
        pdl.launch_dependents()
        thread = Int32(cute.arch.thread_idx()[0])
        row, split = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.block_idx()[1])
        sequence, head = ptx.divide(row, heads)
        key_head, sibling = ptx.divide(head, ptx.quotient(heads, key_heads))
        team, lane = ptx.divide(thread, self.lanes)
        piece = lane * dtypes.PIECE_BYTES
        token = qkv + Int64(sequence * (heads + 2 * key_heads)) * self.head_bytes
        new_key = token + Int64(heads + key_head) * self.head_bytes
        cached_head_bytes = Int64(capacity) * self.head_bytes
        keys = cache + Int64(2 * sequence * key_heads + key_head) * cached_head_bytes + Int64(piece)
        values = keys + Int64(key_heads) * cached_head_bytes
        pdl.wait()

        length = ptx.load("global", position)[0]
        past_end = Int64(length) * self.head_bytes
        query = self._with_partner(token + Int64(head) * self.head_bytes, piece)
        key = self._with_partner(new_key, piece)
        value = ptx.load("global", new_key + Int64(key_heads * self.head_bytes + piece), 4)
        rotation = [ptx.load("global", table + past_end + Int64(piece), 4) for table in (cos, sin)]
        q = [x * scale for x in self._rotated(query, rotation)]
        key = dtypes.to_words(self.dtype, self._rotated(key, rotation))

        # Nobody reads the new token from the cache: the team that comes first has it in registers.
        first = split * _TEAMS + team
        ptx.store("global", keys + past_end, key, when=first + sibling == 0)
        ptx.store("global", values + past_end, value, when=first + sibling == 0)
        nothing = [*[Float32(0)] * dtypes.PIECE_VALUES, Float32(_NO_PEAK), Float32(0)]
        softmax = self._absorb(nothing, q, [key], [value], [first == 0])
        stride = _TEAMS * self.splits
        for start in cutlass.range(split * _TEAMS, length, stride * _POSITIONS_IN_FLIGHT, unroll=1):
            softmax = DecodeAttention._absorb_cached(self, softmax, q, keys, values, start + team, length)

        record = shared_base() + team * self.record_bytes
        ptx.store("shared", record + 2 * piece, softmax[:4])
        ptx.store("shared", record + 2 * piece + 16, softmax[4:8])
        ptx.store("shared", record + 4 * self.width, softmax[8:], when=lane == 0)
        cute.arch.sync_threads()
        if thread < self.width:
            DecodeAttention._merge_teams(self, records, out, row, split, thread)

    @cute.kernel
    def merge_splits(self, records: Int64, out: Int64) -> None:
        pdl.launch_dependents()
        row, column = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.thread_idx()[0])
        first = records + Int64(row * self.splits) * self.record_bytes
        pdl.wait()
        self._finish(out, row, column, self._merged("global", first, Int64(4 * column), self.splits))

    def _with_partner(self, head: Int64, piece: Int32) -> list[list[Int32]]:
        """A piece of a head, and the one at the same place in its other half."""
        return [ptx.load("global", head + Int64(at), 4) for at in (piece, piece ^ self.head_bytes // 2)]

    def _rotated(self, pair: list[list[Int32]], rotation: list[list[Int32]]) -> list[Float32]:
        operands = [dtypes.to_floats(self.dtype, words) for words in (*pair, *rotation)]
        return [own * cos + partner * sin for own, partner, cos, sin in zip(*operands, strict=True)]

    def _absorb_cached(
        self, softmax: list, q: list, keys: Int64, values: Int64, first: Int32, length: Int32
    ) -> list[Float32]:
        positions = [first + i * _TEAMS * self.splits for i in range(_POSITIONS_IN_FLIGHT)]
        loaded = [
            [ptx.load("global", start + Int64(at) * self.head_bytes, 4, when=at < length) for at in positions]
            for start in (keys, values)
        ]
        return self._absorb(softmax, q, loaded[0], loaded[1], [at < length for at in positions])

    def _absorb(self, softmax: list, q: list, keys: list, values: list, real: list) -> list[Float32]:
        *sums, old_peak, total = softmax
        scores = []
        for key, counts in zip(keys, real, strict=True):
            products = sum(a * b for a, b in zip(q, dtypes.to_floats(self.dtype, key), strict=True))
            score = sum_over_lanes(products, self.lanes)
            scores.append(ptx.compute("selp.f32", Float32, score, Float32(-math.inf), counts))
        peak = reduce(_larger, scores, old_peak)
        fade = ptx.exp2(old_peak - peak)
        sums, total = [x * fade for x in sums], total * fade
        for score, value in zip(scores, values, strict=True):
            weight = ptx.exp2(score - peak)
            sums = [x + weight * v for x, v in zip(sums, dtypes.to_floats(self.dtype, value), strict=True)]
            total += weight
        return [*sums, peak, total]

    def _merged(self, space: str, first: Int32 | Int64, offset: Int32 | Int64, count: int) -> list[Float32]:
        """One column of the softmax over `count` records."""
        records = [first + i * self.record_bytes for i in range(count)]
        sums = [ptx.load(space, record + offset, 1, Float32)[0] for record in records]
        peaks, totals = zip(*(ptx.load(space, r + 4 * self.width, 2, Float32) for r in records), strict=True)
        peak = reduce(_larger, peaks)
        weights = [ptx.exp2(each - peak) for each in peaks]
        merged = [sum(w * x for w, x in zip(weights, xs, strict=True)) for xs in (sums, totals)]
        return [merged[0], peak, merged[1]]

    def _merge_teams(self, records: Int64, out: Int64, row: Int32, split: Int32, column: Int32) -> None:
        softmax = self._merged("shared", shared_base(), 4 * column, _TEAMS)
        if self.splits == 1:
            self._finish(out, row, column, softmax)
        else:
            record = records + Int64(row * self.splits + split) * self.record_bytes
            ptx.store("global", record + Int64(4 * column), softmax[:1])
            ptx.store("global", record + 4 * self.width, softmax[1:], when=column == 0)

    def _finish(self, out: Int64, row: Int32, column: Int32, softmax: list[Float32]) -> None:
        result = softmax[0] / softmax[2]
        target = out + Int64(row) * self.head_bytes + Int64(2 * column)
        ptx.store_narrow("global", target, ptx.pack_pair(self.dtype, result, result), 16)
