"""The `mma.sync` mainloop for many tokens, for sm_80 and up.

Blocks are persistent. All warps fill one ring of activations by `cp.async`, and each fills its own ring of
weights. Reads of shared memory and decoding run ahead of the MMAs, across barriers and from unit to unit, so
that the tensor cores always have work that waits for nothing.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from cute_lowbit.device import pdl, ptx
from cute_lowbit.device.memory import shared_base
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.scheduler import Work
from cute_lowbit.gemm.common.smem import STEP_BYTES, SWIZZLE_BYTES
from cute_lowbit.gemm.common.warpgroup_epilogue import Consumer, WarpgroupEpilogue
from cute_lowbit.gemm.fusion import PLAIN, Fusion
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding, Problem, Schedule
from cute_lowbit.gemm.tiled_mma.config import TiledMmaTile
from cute_lowbit.runtime.hardware import WARP, WARPGROUP, ceil_div

_COPY_BYTES = 16
_SLICE_STEPS, _SLICE_PIECES = SWIZZLE_BYTES // STEP_BYTES, SWIZZLE_BYTES // _COPY_BYTES


class _Places(NamedTuple):
    """Where a thread works in the first slot of each ring."""

    thread: Int32
    x_in: Int32
    x_out: Int32
    weights: Int32


class _Sources(NamedTuple):
    """What a thread copies for an item of work. Offsets from these at or past an end give zeros."""

    x: Int64
    x_end: Int32
    tokens: Int32
    weights: list[Int64]
    weights_end: Int32


class _Ahead(NamedTuple):
    """What has been read and decoded before the MMAs need it."""

    x_slot: Int32
    """In bytes, as is `weight_slot`. Both are those being read."""
    weight_slot: Int32
    x: list[list[Int32]]
    units: list[Any]
    fragments: list[list[Int32]]


def _thread() -> Int32:
    """Read anew each time, or all that follows from it would be kept in registers beside the sums."""
    return ptx.emit("mov.u32 $0, %tid.x", [Int32])[0]


def _next_slot(offset: Int32, size: int, slots: int) -> Int32:
    return Int32(cutlass.select_(offset == (slots - 1) * size, 0, offset + size)) if slots > 1 else Int32(0)


class TiledMmaGemm(Gemm):
    def __init__(self, encoding: Encoding, tile: TiledMmaTile, fusion: Fusion = PLAIN) -> None:
        super().__init__(encoding, tile, fusion)
        self.epilogue = WarpgroupEpilogue(self, batches=ceil_div(tile.tokens * tile.row_tiles, 128))
        self.threads = WARPGROUP * tile.warpgroups
        self.slices = self.unit_x_bytes // SWIZZLE_BYTES
        self.x_bytes = tile.tokens * SWIZZLE_BYTES
        self.weight_bytes = tile.features // UNIT_ROWS * encoding.unit_bytes
        self.weight_slots = tile.weight_slots(encoding)
        self.pairs = tile.tokens // 16
        self.reads_ahead = min(tile.ahead, self.pairs)

    @cute.kernel
    def kernel(self, problem: Problem, schedule: Schedule) -> None:
        self.scheduler.start(problem, schedule)
        pdl.launch_dependents()
        places, turns = self._places(), self.scheduler.turns(problem, schedule)
        work = self.scheduler.work(problem, schedule, 0)
        pdl.wait()
        self._start(problem, places, work)
        # The mainloop's first barrier serves the table too.
        if cutlass.const_expr(self.encoding.table_bytes > 0):
            self.decoder.fill_table(shared_base(), problem.table, places.thread, self.threads)
        for turn in cutlass.range(turns, unroll=1):
            work, me = self.scheduler.work(problem, schedule, turn), self._consumer()
            fetched = self.epilogue.fetch_for(problem, work, me)
            fits = self.epilogue.prepare(problem, fetched, me)
            sums = self._multiply(problem, self._places(), work)
            if turn + 1 < turns:
                cute.arch.sync_threads()
                self._start(problem, self._places(), self.scheduler.work(problem, schedule, turn + 1))
            self.epilogue.finish_piece(problem, schedule, work, fits, sums, self._consumer())

    def _consumer(self) -> Consumer:
        thread, at = _thread(), self.tile.regions(self.encoding).at(shared_base())
        return self.epilogue.consumer(at, thread, Int32(cute.arch.make_warp_uniform(thread >> 7)))

    def _places(self) -> _Places:
        thread, at = _thread(), self.tile.regions(self.encoding).at(shared_base())

        def in_slice(token: Int32, piece: Int32) -> Int32:
            """The swizzle spares `ldmatrix` bank conflicts."""
            return at["x"] + token * SWIZZLE_BYTES + (piece ^ (token & 7)) * _COPY_BYTES

        x_in, x_out = (
            in_slice(thread >> 3, thread & 7),
            in_slice(thread & 7 | thread >> 1 & 8, thread >> 3 & 1),
        )
        warp_bytes = self.tile.row_tiles * self.encoding.unit_bytes
        return _Places(thread, x_in, x_out, at["weights"] + (thread >> 5) * warp_bytes)

    def _sources(self, problem: Problem, places: _Places, work: Work) -> _Sources:
        thread, row_tiles, problem = places.thread, self.tile.row_tiles, self.scheduler.within(problem, work)
        token, x_start = work.token + (thread >> 3), (thread & 7) * _COPY_BYTES
        first_row, weights_start = (
            (work.feature >> 4) + (thread >> 5) * row_tiles,
            (thread & 31) * _COPY_BYTES,
        )
        # Past the last features, those stand in, and the epilogue drops the result.
        rows = [cutlass.min(first_row + row, (problem.n >> 4) - 1) for row in range(row_tiles)]
        rows = [self.stored_tile(problem, row) for row in rows]
        return _Sources(
            x=problem.x + Int64(token) * Int64(problem.x_pitch) + Int64(x_start),
            x_end=cutlass.min(work.end_stage * self.unit_x_bytes, problem.x_pitch) - x_start,
            tokens=problem.m - token,
            weights=[
                problem.weights + Int64(r) * Int64(problem.weight_pitch) + Int64(weights_start) for r in rows
            ],
            weights_end=cutlass.min(work.end_stage * self.encoding.unit_bytes, problem.weight_pitch)
            - weights_start,
        )

    def _start(self, problem: Problem, places: _Places, work: Work) -> None:
        """Fill the rings, bar the slot that `_advance` takes to be the one just read."""
        sources = self._sources(problem, places, work)
        for slot in range(self.weight_slots):
            self._copy_weights(places, sources, work.first_stage + slot, slot * self.weight_bytes)
        for slot in range(self.tile.stages - 1):
            self._copy_x(problem, places, sources, work.first_stage * self.slices + slot, slot * self.x_bytes)
            cute.arch.cp_async_commit_group()

    @cute.jit
    def _multiply(self, problem: Problem, places: _Places, work: Work) -> list:
        """The sums, as [16 features][8 tokens][4 sums]."""
        sources = self._sources(problem, places, work)
        ahead = self._first_reads(problem, places, sources, work.first_stage)
        sums = [[[self.sum_type(0)] * 4 for _ in range(2 * self.pairs)] for _ in range(self.tile.row_tiles)]
        for unit in cutlass.range(work.first_stage, work.end_stage, unroll=1):
            sums, ahead = self._multiply_unit(problem, places, sources, unit, sums, ahead)
        cute.arch.cp_async_wait_group(0)
        return sums

    def _first_reads(self, problem: Problem, places: _Places, sources: _Sources, unit: Int32) -> _Ahead:
        x_slot = Int32((self.tile.stages - 1) * self.x_bytes)
        weight_slot = Int32((self.weight_slots - 1) * self.weight_bytes)
        ahead = self._advance(problem, places, sources, unit, 0, _Ahead(x_slot, weight_slot, [], [], []))
        x = [self._read_x(places, ahead, index) for index in range(self.reads_ahead)]
        return ahead._replace(x=x, fragments=self._decode(ahead, 0))

    def _multiply_unit(
        self, problem: Problem, places: _Places, sources: _Sources, unit: Int32, sums: list, ahead: _Ahead
    ) -> tuple[list, _Ahead]:
        """Each read of x feeds one step of 16 tokens."""
        sums, queue = [list(groups) for groups in sums], list(ahead.x)
        for step in range(self.unit_steps):
            fragments = ahead.fragments
            for pair in range(self.pairs):
                slice_, index = divmod(step * self.pairs + pair + self.reads_ahead, _SLICE_STEPS * self.pairs)
                if index == 0:
                    units, slice_ = divmod(slice_, self.slices)
                    ahead = self._advance(problem, places, sources, unit + units, slice_, ahead)
                queue.append(self._read_x(places, ahead, index))
                if pair == self.pairs - self.reads_ahead:
                    ahead = ahead._replace(fragments=self._decode(ahead, (step + 1) % self.unit_steps))
                x = queue.pop(0)
                for fragment, groups in zip(fragments, sums, strict=True):
                    for group, half in ((2 * pair, x[:2]), (2 * pair + 1, x[2:])):
                        groups[group] = ptx.mma(self.operand, fragment, half, groups[group])
        return sums, ahead._replace(x=queue)

    def _advance(
        self, problem: Problem, places: _Places, sources: _Sources, unit: Int32, slice_: int, ahead: _Ahead
    ) -> _Ahead:
        """Move on to reading that slice, and refill the slots that this leaves."""
        stages = self.tile.stages
        cute.arch.cp_async_wait_group(stages - 2)
        cute.arch.sync_threads()
        if slice_ == 0:
            slot = _next_slot(ahead.weight_slot, self.weight_bytes, self.weight_slots)
            rows = [
                places.weights + slot + row * self.encoding.unit_bytes for row in range(self.tile.row_tiles)
            ]
            units = [self.decoder.load(row, places.thread & 31, shared_base()) for row in rows]
            cute.arch.sync_warp()
            self._copy_weights(places, sources, unit + self.weight_slots, slot)
            ahead = ahead._replace(weight_slot=slot, units=units)
        self._copy_x(problem, places, sources, unit * self.slices + (slice_ + stages - 1), ahead.x_slot)
        cute.arch.cp_async_commit_group()
        return ahead._replace(x_slot=_next_slot(ahead.x_slot, self.x_bytes, stages))

    def _decode(self, ahead: _Ahead, step: int) -> list[list[Int32]]:
        return [self.decoder.fragment(unit, step) for unit in ahead.units]

    def _read_x(self, places: _Places, ahead: _Ahead, index: int) -> list[Int32]:
        step, pair = divmod(index, self.pairs)
        return ptx.load_matrices(
            (places.x_out + ahead.x_slot ^ step * STEP_BYTES) + 16 * pair * SWIZZLE_BYTES
        )

    def _copy_x(self, problem: Problem, places: _Places, sources: _Sources, slice_: Int32, slot: Any) -> None:
        offset, together = slice_ * SWIZZLE_BYTES, self.threads // _SLICE_PIECES
        for token in range(0, self.tile.tokens, together):
            left = self.tile.tokens - token
            ptx.copy_async(
                places.x_in + slot + token * SWIZZLE_BYTES,
                sources.x + Int64(problem.x_pitch) * token + Int64(offset),
                (offset >= sources.x_end) | (token >= sources.tokens),
                when=places.thread < left * _SLICE_PIECES if left < together else None,
            )

    def _copy_weights(self, places: _Places, sources: _Sources, unit: Int32, slot: Any) -> None:
        size, lane_offset = self.encoding.unit_bytes, (places.thread & 31) * _COPY_BYTES
        for row, source in enumerate(sources.weights):
            for offset in range(0, size, WARP * _COPY_BYTES):
                ptx.copy_async(
                    places.weights + lane_offset + slot + (row * size + offset),
                    source + Int64(unit * size) + offset,
                    unit * size >= sources.weights_end - offset,
                    when=lane_offset < size - offset if size - offset < WARP * _COPY_BYTES else None,
                )
