"""Attention for one new token, from its norms and rotation to the softmax, in one launch.

A block serves up to eight query heads of one key head, over a run of positions. Each warp streams steps of 16
positions through a ring of its own. Keys and values are the MMAs' A operands and the query heads their eight
columns, so a lane has the scores and the sums of the same two heads. Warps merge their softmaxes in shared
memory. Where blocks split the positions, the last to finish merges theirs, in the order of the positions.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx
from cute_lowbit.device.dtypes import PIECE_BYTES
from cute_lowbit.device.memory import read_floats, shared_base
from cute_lowbit.device.tickets import Ticket
from cute_lowbit.ops.attention_config import STEP, Arguments, Heads
from cute_lowbit.ops.rotary_kernel import Piece, Rotation
from cute_lowbit.runtime.hardware import WARP, ceil_div

# Finite, so that a warp that has seen no position weighs 0 rather than NaN.
_NO_PEAK = -1e30
_SPLITS_IN_FLIGHT = 16


class _Work(NamedTuple):
    """One block's. `first`, `end` and `newest` are slots of the cache."""

    row: Int32
    sequence: Int32
    head: Int32
    split: Int32
    splits: Int32
    first: Int32
    end: Int32
    newest: Int32
    angle: Int32
    """The row of the rotary tables."""
    cached: list[Int64]
    """Where its keys start, and its values."""
    writes_cache: Boolean
    qkv_heads: list[Int32]
    """The places of its key and value among the new token's heads."""


class _Quad(NamedTuple):
    """Four columns of the result."""

    head: Int32
    column: Int32
    exists: Boolean
    sink: list[Float32]
    places: list[Int32]


class DecodeAttention:
    """See `ops.attention.attend` for the tensors.

    A softmax so far is a list: weighted values, then the largest score and the sum of the weights.
    """

    def __init__(self, heads: Heads, warps: int, slots: int) -> None:
        self.heads, self.dtype, self.warps, self.slots = heads, dtypes.OF[heads.dtype], warps, slots
        self.threads, self.head_bytes, self.slot_bytes = WARP * warps, 2 * heads.width, STEP * heads.pitch
        self.rotation = Rotation(heads)

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        kernel, smem = self.kernel(arguments), self.heads.shared_bytes(self.warps * self.slots)
        pdl.launch(kernel, arguments.pdl, stream, [arguments.blocks], self.threads, smem, min_blocks_per_mp=2)

    @cute.kernel
    def kernel(self, arguments: Arguments) -> None:
        pdl.launch_dependents()
        if arguments.settled == 0:
            pdl.wait()
        work = self._find_work(arguments)
        if work.split < work.splits:
            self._attend(arguments, work)
        else:
            pdl.wait()
            if arguments.linger_ns > 0:
                ptx.emit("nanosleep.u32 $0", [], arguments.linger_ns)

    def _find_work(self, arguments: Arguments) -> _Work:
        split, row = ptx.divide(Int32(cute.arch.block_idx()[0]), arguments.rows)
        sequence, head = ptx.divide(row * self.heads.group, arguments.heads)
        [slot] = ptx.emit("ld.global.b64 $0, [$1]", [Int64], arguments.position)
        [start] = ptx.load("global", arguments.starts + Int64(4 * sequence), when=arguments.starts != 0)
        key_head, sibling = ptx.divide(head, ptx.quotient(arguments.heads, arguments.key_heads))
        head_bytes = Int64(arguments.capacity) * self.head_bytes
        keys = arguments.cache + Int64(2 * sequence * arguments.key_heads + key_head) * head_bytes
        ptx.emit("trap", [], when=(slot < 0) | (slot >= Int64(arguments.capacity)))

        newest = Int32(slot)
        start = cutlass.min(cutlass.max(start, 0), newest)
        oldest = cutlass.max(start, newest + 1 - arguments.window)
        steps = ptx.quotient(newest - oldest, STEP) + 1
        even_share = cutlass.max(ptx.quotient(steps - 1, arguments.splits) + 1, self.warps)
        share = ptx.select(newest - oldest < arguments.alone, steps, even_share)
        splits, first = ptx.quotient(steps - 1, share) + 1, oldest + split * share * STEP
        return _Work(
            row=row,
            sequence=sequence,
            head=head,
            split=split,
            splits=splits,
            first=first,
            end=cutlass.min(first + share * STEP, newest + 1),
            newest=newest,
            angle=newest - start,
            cached=[keys, keys + Int64(arguments.key_heads) * head_bytes],
            writes_cache=(split == 0) & (sibling == 0),
            qkv_heads=[arguments.heads + key_head, arguments.heads + arguments.key_heads + key_head],
        )

    @cute.jit
    def _attend(self, arguments: Arguments, work: _Work) -> None:
        thread = Int32(cute.arch.thread_idx()[0])
        warp, lane = Int32(cute.arch.make_warp_uniform(thread >> 5)), thread & 31
        ring, first = self._ring(warp), work.first + warp * STEP
        pieces, quads = self._pieces(arguments, work, thread), self._quads(arguments, work, thread)
        for slot in cutlass.range_constexpr(self.slots):
            self._fetch(work, lane, first, slot, ring + slot * self.slot_bytes)
        pdl.wait()

        ticket = Ticket.look_at(arguments.tickets + Int64(8 * work.row), (thread == 0) & (work.splits > 1))
        self._prepare(arguments, work, pieces)
        cute.arch.sync_threads()
        self._leave(ring, lane, self._stream(work, lane, ring, first, arguments.scale))
        cute.arch.sync_threads()
        softmaxes = [self._merge_warps(quad) for quad in quads]
        finishes = Boolean(True)
        if work.splits > 1:
            records = arguments.records + Int64(work.row * arguments.splits) * self._split_bytes()
            self._save(records + Int64(work.split * self._split_bytes()), quads, softmaxes)
            finishes = Ticket.is_last(ticket, work.splits, self.threads)
            if finishes:
                softmaxes = [self._merge_splits(records, work.splits, quad) for quad in quads]
        if finishes:
            self._finish(arguments, work, quads, softmaxes)

    def _ring(self, warp: Int32 | int) -> Int32:
        return shared_base() + self.heads.shared_bytes(0) + warp * (self.slots * self.slot_bytes)

    def _split_bytes(self) -> int:
        return self.heads.group * self.heads.record_bytes

    # The new token

    def _pieces(self, arguments: Arguments, work: _Work, thread: Int32) -> list[Piece]:
        group, firsts = self.heads.group, range(0, (self.heads.group + 2) * self.rotation.team, self.threads)
        return [self.rotation.piece(arguments, first + thread, group, 1, work.angle) for first in firsts]

    def _prepare(self, arguments: Arguments, work: _Work, pieces: list[Piece]) -> None:
        """Every block prepares its own copy in shared memory, so none reads the new token from the cache."""
        heads, loaded = self.heads, []
        earlier_heads = Int64(work.sequence * (arguments.heads + 2 * arguments.key_heads))
        for piece in pieces:
            key_or_value = ptx.select(piece.head == heads.group, *work.qkv_heads)
            head = ptx.select(piece.head < heads.group, work.head + piece.head, key_or_value)
            loaded.append(self.rotation.load(piece, arguments.qkv + earlier_heads * self.head_bytes, head))
        for piece, values in zip(pieces, loaded, strict=True):
            words = self.rotation.words(arguments, piece, *values)
            ptx.store(
                "shared", shared_base() + piece.head * heads.pitch + 2 * piece.column, words, piece.exists
            )
            cached = Int64(cutlass.select_(piece.head == heads.group, *work.cached))
            target = cached + Int64(work.newest) * self.head_bytes + Int64(2 * piece.column)
            ptx.store("global", target, words, work.writes_cache & piece.exists & (piece.head >= heads.group))

    # The cache

    @cute.jit
    def _fetch(self, work: _Work, lane: Int32, first: Int32, ahead: cutlass.Constexpr, slot: Int32) -> None:
        """What a warp needs so many slots after the keys from `first` on, if anything."""
        first = first + ahead // 2 * self.warps * STEP
        cute.arch.sync_warp()
        if first < work.end:
            self._copy(work.cached[ahead % 2], first, work.newest, lane, slot)
        cute.arch.cp_async_commit_group()

    def _copy(self, cached: Int64, first: Int32, end: Int32, lane: Int32, slot: Int32) -> None:
        """From `end` on the cache may hold anything, so zeros stand for it."""
        across = math.gcd(self.head_bytes // PIECE_BYTES, WARP)
        row, piece = ptx.divide(lane, across)
        source = cached + Int64(first + row) * self.head_bytes + Int64(piece * PIECE_BYTES)
        target, rows = slot + row * self.heads.pitch + piece * PIECE_BYTES, end - first - row
        for down in range(0, STEP, WARP // across):
            for right in range(0, self.head_bytes, across * PIECE_BYTES):
                to, at = target + (down * self.heads.pitch + right), source + (down * self.head_bytes + right)
                ptx.copy_async(to, at, rows <= down)

    def _take(self, work: _Work, lane: Int32, first: Int32, is_value: bool, slot: Int32) -> list[list[Int32]]:
        """A step's keys, or its values transposed, as A fragments."""
        down, right = (lane >> 4, lane >> 3 & 1) if is_value else (lane >> 3 & 1, lane >> 4)
        row, new = 8 * down + (lane & 7), shared_base() + (self.heads.group + is_value) * self.heads.pitch
        start = (
            ptx.select(first + row == work.newest, new, slot + row * self.heads.pitch) + right * PIECE_BYTES
        )
        cute.arch.cp_async_wait_group(self.slots - 1)
        cute.arch.sync_warp()
        return [ptx.load_matrices(start + at, is_value) for at in range(0, self.head_bytes, 32)]

    def _queries(self, lane: Int32) -> list[list[Int32]]:
        """B fragments. Spare columns repeat the last head."""
        row = shared_base() + cutlass.min(lane & 7, self.heads.group - 1) * self.heads.pitch
        last, words = self.head_bytes - PIECE_BYTES, []
        for at in range(0, self.head_bytes, 4 * PIECE_BYTES):
            words += ptx.load_matrices(row + cutlass.min(at + (lane >> 3) * PIECE_BYTES, last))
        return [words[i : i + 2] for i in range(0, self.heads.width // 8, 2)]

    @cute.jit
    def _stream(self, work: _Work, lane: Int32, ring: Int32, first: Int32, scale: Float32) -> list:
        """Softmaxes of a lane's two heads: every eighth column, and a share of the weights' sum."""
        queries, slot = self._queries(lane), ring
        softmaxes = [self._nothing(self.heads.width // 8), self._nothing(self.heads.width // 8)]
        for at in cutlass.range(first, work.end, self.warps * STEP, unroll=1):
            keys = self._take(work, lane, at, False, slot)
            scores = self._scores(keys, queries, scale, work.end - at, lane)
            self._fetch(work, lane, at, self.slots, slot)
            slot = self._after(slot, ring)
            values = self._take(work, lane, at, True, slot)
            softmaxes, weights = self._weigh(softmaxes, scores)
            softmaxes = self._add_values(softmaxes, values, weights)
            self._fetch(work, lane, at, self.slots + 1, slot)
            slot = self._after(slot, ring)
        cute.arch.cp_async_wait_group(0)
        return softmaxes

    def _nothing(self, columns: int) -> list[Float32]:
        return [*[Float32(0)] * columns, Float32(_NO_PEAK), Float32(0)]

    def _after(self, slot: Int32, ring: Int32) -> Int32:
        return ptx.select(slot == ring + (self.slots - 1) * self.slot_bytes, ring, slot + self.slot_bytes)

    def _scores(self, keys: list, queries: list, scale: Float32, count: Int32, lane: Int32) -> list[Float32]:
        chains = [[Float32(0)] * 4, [Float32(0)] * 4]  # Two halve the latency.
        for i, (key, query) in enumerate(zip(keys, queries, strict=True)):
            chains[i % 2] = ptx.mma(self.dtype, key, query, chains[i % 2])
        scores = [(even + odd) * scale for even, odd in zip(*chains, strict=True)]
        return [ptx.select((lane >> 2) + i // 2 * 8 < count, x, -math.inf) for i, x in enumerate(scores)]

    def _weigh(self, softmaxes: list, scores: list[Float32]) -> tuple[list, list[Int32]]:
        """The softmaxes under their new peaks, and the step's weights as a B fragment."""
        faded, weights = [], []
        for head, (*sums, old_peak, total) in enumerate(softmaxes):
            peak = reduce(ptx.larger, scores[head::2], old_peak)
            for distance in (4, 8, 16):
                peak = ptx.larger(peak, cute.arch.shuffle_sync_bfly(peak, distance))
            fade, pair = ptx.exp2(old_peak - peak), [ptx.exp2(score - peak) for score in scores[head::2]]
            faded.append([*(x * fade for x in sums), peak, total * fade + (pair[0] + pair[1])])
            weights.append(pair)
        return faded, [ptx.transpose(ptx.pack_pair(self.dtype, *pair)) for pair in zip(*weights, strict=True)]

    def _add_values(self, softmaxes: list, values: list, weights: list[Int32]) -> list:
        left, right = (list(each) for each in softmaxes)
        for i, fragment in zip(range(0, len(left) - 2, 2), values, strict=True):
            sums = ptx.mma(self.dtype, fragment, weights, [left[i], right[i], left[i + 1], right[i + 1]])
            left[i], right[i], left[i + 1], right[i + 1] = sums
        return [left, right]

    # Merging

    def _leave(self, ring: Int32, lane: Int32, softmaxes: list) -> None:
        """A warp's ring takes its records. Leaving out the spare columns' would cost branches."""
        cute.arch.sync_warp()
        for side, (*sums, peak, total) in enumerate(softmaxes[: self.heads.group]):
            record = ring + (2 * (lane & 3) + side) * self.heads.record_bytes
            for i, value in enumerate(sums):
                ptx.store("shared", record + 4 * (lane >> 2) + 32 * i, [value])
            for distance in (4, 8, 16):
                total += cute.arch.shuffle_sync_bfly(total, distance)
            ptx.store("shared", record + 4 * self.heads.width, [peak, total], lane < 4)

    def _quads(self, arguments: Arguments, work: _Work, thread: Int32) -> list[_Quad]:
        heads, quads = self.heads, []
        for turn in range(ceil_div(heads.group * heads.width, 4 * self.threads)):
            head, column = ptx.divide(4 * (turn * self.threads + thread), heads.width)
            exists, head = head < heads.group, cutlass.min(head, heads.group - 1)
            sink, places = [], []
            if heads.sinks is not None:
                sink = read_floats(dtypes.OF[heads.sinks], arguments.sinks, work.head + head, 1)
            if heads.permutes:
                index = (work.head + head) * heads.width + column
                places = ptx.load("global", arguments.places + Int64(4 * index), 4)
            quads.append(_Quad(head, column, exists, sink, places))
        return quads

    def _merged(self, softmaxes: list[list[Float32]]) -> list[Float32]:
        *columns, peaks, totals = zip(*softmaxes, strict=True)
        peak = reduce(ptx.larger, peaks)
        weights = [ptx.exp2(each - peak) for each in peaks]
        *sums, total = (sum(w * x for w, x in zip(weights, xs, strict=True)) for xs in (*columns, totals))
        return [*sums, peak, total]

    def _merge_warps(self, quad: _Quad) -> list[Float32]:
        records = [self._ring(warp) + quad.head * self.heads.record_bytes for warp in range(self.warps)]
        sums = [ptx.load("shared", record + 4 * quad.column, 4, Float32) for record in records]
        ends = [ptx.load("shared", record + 4 * self.heads.width, 2, Float32) for record in records]
        return self._merged([a + b for a, b in zip(sums, ends, strict=True)])

    def _save(self, records: Int64, quads: list[_Quad], softmaxes: list) -> None:
        """Scaled so that the weights sum to 1, which spares the merging block a register for each."""
        for quad, (*sums, peak, total) in zip(quads, softmaxes, strict=True):
            record, share = records + Int64(quad.head * self.heads.record_bytes), ptx.reciprocal(total)
            ptx.store("global.cg", record + Int64(4 * quad.column), [x * share for x in sums], quad.exists)
            peak += ptx.compute("lg2.approx.ftz.f32", Float32, total)
            ptx.store("global.cg", record + 4 * self.heads.width, [peak], quad.exists & (quad.column == 0))

    @cute.jit
    def _merge_splits(self, records: Int64, splits: Int32, quad: _Quad) -> list:
        softmax = self._nothing(4)
        for first in cutlass.range(0, splits, _SPLITS_IN_FLIGHT, unroll=1):
            record = records + Int64(first * self._split_bytes() + quad.head * self.heads.record_bytes)
            softmax = self._merged([softmax, *self._saved(record, splits - first, quad)])
        return softmax

    def _saved(self, first: Int64, count: Int32, quad: _Quad) -> Iterator[list[Float32]]:
        for i in range(_SPLITS_IN_FLIGHT):
            record, wanted = first + i * self._split_bytes(), quad.exists & (i < count)
            sums = ptx.load("global.cg", record + Int64(4 * quad.column), 4, Float32, wanted)
            [peak] = ptx.load("global.cg", record + 4 * self.heads.width, 1, Float32, wanted)
            yield [*sums, ptx.select(wanted, peak, _NO_PEAK), Float32(1)]

    def _finish(self, arguments: Arguments, work: _Work, quads: list[_Quad], softmaxes: list) -> None:
        row = arguments.out + Int64(work.sequence * arguments.heads) * self.head_bytes
        for quad, (*sums, peak, total) in zip(quads, softmaxes, strict=True):
            for sink in quad.sink:
                total += ptx.exp2(sink * math.log2(math.e) - peak)
            share = ptx.reciprocal(total)
            words = dtypes.to_words(self.dtype, [x * share for x in sums])
            if not quad.places:
                index = (work.head + quad.head) * self.heads.width + quad.column
                ptx.store("global", row + Int64(2 * index), words, quad.exists)
            for i, place in enumerate(quad.places):
                ptx.store_narrow(
                    "global", row + Int64(2 * place), words[i // 2] >> i % 2 * 16, 16, quad.exists
                )
