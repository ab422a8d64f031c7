"""The `mma.sync` mainloop, for sm_80 and up.

A block's warps form a grid of rows by parts of K. The warps of one part share a ring of stages
filled by `cp.async`, and meet the other parts only in the epilogue. Two kinds of tile use this:

- streaming, for few tokens: one block per SM and many parts of K, with a ring deep enough to keep
  memory busy from before the previous kernel has ended, or a single stage that holds all of K;
- tiled, for many tokens: each decoded fragment meets 32 tokens or more.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from cute_lowbit.device import pdl, ptx
from cute_lowbit.device.barriers import barrier_at
from cute_lowbit.device.memory import shared_base
from cute_lowbit.gemm.common.epilogue import Epilogue
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.smem import STEP_BYTES, SWIZZLE_BYTES
from cute_lowbit.gemm.fusion import PLAIN, Fusion
from cute_lowbit.gemm.mma.config import MmaTile
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding, Problem, Schedule
from cute_lowbit.runtime.hardware import WARP, ceil_div

_COPY_BYTES = 16

_Operands = Iterator[tuple[int, dict[int, list[Int32]]]]
"""Each step of a unit, with its activations for each group of sums."""


class _Warp(NamedTuple):
    """Where one warp works."""

    lane: Int32
    row: Int32
    part: Int32
    ring: Int32
    """The shared address of its part's stages."""
    weight_rows: list[Int64]
    x: Int64
    tokens: Int32
    """How many of the tile's tokens exist."""


class MmaGemm(Gemm):
    def __init__(self, encoding: Encoding, tile: MmaTile, fusion: Fusion = PLAIN) -> None:
        super().__init__(encoding, tile, fusion)
        self.epilogue = Epilogue(self, tile.threads, tile.tokens, tile.features, tile.tokens)
        self.threads = tile.threads
        self.token_groups = ceil_div(tile.tokens, 8) + tile.folds_steps
        self.run_bytes = tile.depth * encoding.unit_bytes
        self.x_run_bytes = tile.depth * self.unit_x_bytes
        self.slot_bytes = tile.slot_bytes(encoding)
        self.part_bytes = tile.part_bytes(encoding)
        self.x_offset = self.slot_bytes - tile.tokens * self.x_run_bytes

    @cute.kernel
    def kernel(self, problem: Problem, schedule: Schedule) -> None:
        tile = self.tile
        thread = Int32(cute.arch.thread_idx()[0])
        token_block, row_block = ptx.divide(Int32(cute.arch.block_idx()[0]), schedule.row_blocks)
        self.scheduler.start(problem, schedule)
        problem, first_token = self.scheduler.token_tile(problem, schedule, token_block)
        first_tile, tile_count = self._share(problem, schedule, row_block)
        corner, extent = (first_token, first_tile * UNIT_ROWS), tile_count * UNIT_ROWS

        table, scale_buffer, barriers, work = tile.regions(self.encoding).at(shared_base()).values()
        warp = self._place(problem, thread, work, corner[0], first_tile, tile_count)

        pdl.launch_dependents()
        if problem.weights_static == 0:
            pdl.wait()
        barrier = barriers + 8 * (warp.part * tile.row_warps + warp.row)
        in_bulk = tile.stages == 1 and pdl.supported()
        if cutlass.const_expr(in_bulk):
            self._copy_weights_in_bulk(problem, warp, barrier)
        else:
            for stage in cutlass.range_constexpr(tile.stages):
                self._copy_weights(problem, warp, stage, stage)
        # The last warps have the least of K, so they see to the scales.
        from_end = tile.threads - 1 - thread
        features = self.epilogue.fetch_features(problem, from_end, corner[1])
        if cutlass.const_expr(self.encoding.table_bytes > 0 and not self.fusion.source):
            self.decoder.fill_table(table, problem.table, thread, tile.threads)
            cute.arch.sync_threads()
        pdl.wait()
        early = self.epilogue.fetch_runs(problem, thread, corner, (warp.tokens, extent))
        warp = self._take_x(problem, warp)
        for stage in cutlass.range_constexpr(tile.stages):
            self._copy_x(problem, warp, stage, stage)
            cute.arch.cp_async_commit_group()
        # Without the branch, the assembler would hold back the copies above until the scales had come.
        if from_end < max(tile.tokens, tile.features):
            tokens = self._fetch_token_scales(problem, warp, from_end, corner[0])
            self.epilogue.publish(problem, (tokens, features), scale_buffer, from_end)

        if cutlass.const_expr(in_bulk):
            cute.arch.mbarrier_wait(barrier_at(barrier, 0), 0)
        cute.arch.cp_async_wait_group(tile.stages - 1)
        self._sync_part(warp)
        sums = [[[self.sum_type(0)] * 4 for _ in range(self.token_groups)] for _ in range(tile.row_tiles)]
        if cutlass.const_expr(tile.stages == 1):
            sums = self._multiply_stage(sums, warp, warp.ring, table)
        else:
            sums = self._multiply(sums, problem, warp, table)
            cute.arch.cp_async_wait_group(0)

        if cutlass.const_expr(self.tile.folds_steps):
            sums = [[[left[0] + right[1], left[1], left[2] + right[3], left[3]]] for left, right in sums]
        self._sync_part(warp)
        self.epilogue.stage(warp.ring + warp.row * (4 * UNIT_ROWS * tile.row_tiles), warp.lane, sums)
        cute.arch.sync_threads()
        parts = [work + part * self.part_bytes for part in range(tile.k_warps)]
        self.epilogue.drain(
            problem, parts, "shared", scale_buffer, thread, corner, (warp.tokens, extent), early=early
        )

    def _share(self, problem: Problem, schedule: Schedule, row_block: Int32) -> tuple[Int32, Int32]:
        """The block's first tile of 16 features, and their count. A gate's tile stays with its up's."""
        pairs = int(self.fusion.gate is not None)
        first, count = ptx.even_share(problem.n >> 4 + pairs, schedule.row_blocks, row_block)
        return first << pairs, count << pairs

    def _take_x(self, problem: Problem, warp: _Warp) -> _Warp:
        """Anything that has to come between the wait for x and the copies of it."""
        return warp

    def _fetch_token_scales(self, problem: Problem, warp: _Warp, thread: Int32, first_token: Int32) -> list:
        return self.epilogue.fetch_tokens(problem, thread, first_token)

    def _place(
        self,
        problem: Problem,
        thread: Int32,
        work: Int32,
        first_token: Int32,
        first_tile: Int32,
        tile_count: Int32,
    ) -> _Warp:
        tile = self.tile
        part, row = ptx.divide(Int32(cute.arch.make_warp_uniform(thread >> 5)), tile.row_warps)
        # A warp with nothing left repeats the block's last tile, and the epilogue drops the result.
        tiles = [
            first_tile + cutlass.min(row * tile.row_tiles + i, tile_count - 1) for i in range(tile.row_tiles)
        ]
        return _Warp(
            lane=thread & 31,
            row=row,
            part=part,
            ring=work + part * self.part_bytes,
            weight_rows=[
                problem.weights + Int64(self.stored_tile(problem, i)) * Int64(problem.weight_pitch)
                for i in tiles
            ],
            x=problem.x + Int64(first_token) * Int64(problem.x_pitch),
            tokens=cutlass.min(problem.m - first_token, tile.tokens),
        )

    @cute.jit
    def _multiply(self, sums: list, problem: Problem, warp: _Warp, table: Int32) -> list:
        tile = self.tile
        runs = ptx.quotient(problem.x_pitch + (self.x_run_bytes - 1), self.x_run_bytes)
        stage_count = ptx.quotient(runs + (tile.k_warps - 1) - warp.part, tile.k_warps)
        slot = Int32(0)
        for stage in cutlass.range(stage_count, unroll=1):
            sums = self._multiply_stage(sums, warp, warp.ring + slot * self.slot_bytes, table)
            cute.arch.cp_async_wait_group(tile.stages - 2)
            self._sync_part(warp)
            if stage + tile.stages < stage_count:
                self._copy_weights(problem, warp, stage + tile.stages, slot)
                self._copy_x(problem, warp, stage + tile.stages, slot)
            cute.arch.cp_async_commit_group()
            slot = Int32(cutlass.select_(slot == tile.stages - 1, 0, slot + 1))
        return sums

    def _multiply_stage(self, sums: list, warp: _Warp, slot: Int32, table: Int32) -> list:
        tile = self.tile
        sums = [list(groups) for groups in sums]
        operands = self._folded_operands if tile.folds_steps else self._operands
        weights = slot + warp.row * (tile.row_tiles * self.run_bytes)
        for unit in range(tile.depth):
            offsets = [
                row * self.run_bytes + unit * self.encoding.unit_bytes for row in range(tile.row_tiles)
            ]
            loaded = [self.decoder.load(weights + offset, warp.lane, table) for offset in offsets]
            for step, x_groups in operands(warp, slot, unit):
                for words, groups in zip(loaded, sums, strict=True):
                    fragment = self.decoder.fragment(words, step)
                    for group, x in x_groups.items():
                        groups[group] = ptx.mma(self.operand, fragment, x, groups[group])
        return sums

    def _operands(self, warp: _Warp, slot: Int32, unit: int) -> _Operands:
        # Lanes past the last token read that token again, which keeps stale memory out of the sums.
        tokens = [
            cutlass.min(8 * group + (warp.lane & 7), warp.tokens - 1) for group in range(self.token_groups)
        ]
        for step in range(0, self.unit_steps, 2):
            line = unit * self.unit_x_bytes + step // 4 * SWIZZLE_BYTES
            piece = step % 4 * 2 + (warp.lane >> 3)
            pairs = [ptx.load_matrices(slot + self._x_place(token, piece) + line) for token in tokens]
            for half in range(2):
                yield step + half, {group: x[2 * half : 2 * half + 2] for group, x in enumerate(pairs)}

    def _folded_operands(self, warp: _Warp, slot: Int32, unit: int) -> _Operands:
        """One token leaves seven columns idle, so the second takes the inputs of two steps further on.

        That halves the reads of x. The first group of sums is right in its first column only, and the second
        in its second.
        """
        row = slot + self._x_place(Int32(0), (warp.lane >> 3) + 4 * (warp.lane & 1))
        for step in range(0, self.unit_steps, 4):
            x = ptx.load_matrices(row + (unit * self.unit_x_bytes + step * STEP_BYTES))
            for half, column in product(range(2), range(2)):
                yield step + 2 * column + half, {column: x[2 * half : 2 * half + 2]}

    @cute.jit
    def _copy_weights_in_bulk(self, problem: Problem, warp: _Warp, barrier: Int32) -> None:
        """An SM answers its loads in order, so `cp.async` would hold up the previous kernel's activations.

        Bulk copies take another path. They can't pad the end of K with zeros, so plain stores do.
        """
        row_tiles, start = self.tile.row_tiles, warp.part * self.run_bytes
        size = cutlass.max(cutlass.min(problem.weight_pitch - start, self.run_bytes), 0)
        runs = [warp.ring + (warp.row * row_tiles + index) * self.run_bytes for index in range(row_tiles)]
        with cute.arch.elect_one():
            cute.arch.mbarrier_init(barrier_at(barrier, 0), 1)
            cute.arch.mbarrier_init_fence()
            cute.arch.mbarrier_arrive_and_expect_tx(barrier_at(barrier, 0), size * row_tiles)
            if size > 0:
                for index in cutlass.range_constexpr(row_tiles):
                    ptx.copy_bulk(runs[index], warp.weight_rows[index] + Int64(start), size, barrier)
        for offset in cutlass.range(
            size + warp.lane * _COPY_BYTES, self.run_bytes, WARP * _COPY_BYTES, unroll=1
        ):
            for index in cutlass.range_constexpr(row_tiles):
                ptx.store("shared", runs[index] + offset, [0] * 4)
        cute.arch.sync_warp()

    def _copy_weights(self, problem: Problem, warp: _Warp, stage: Int32 | int, slot: Int32 | int) -> None:
        """Each warp fetches its own tiles."""
        tile = self.tile
        lane_offset = warp.lane * _COPY_BYTES
        start = (stage * tile.k_warps + warp.part) * self.run_bytes + lane_offset
        target = (
            warp.ring + slot * self.slot_bytes + warp.row * (tile.row_tiles * self.run_bytes) + lane_offset
        )
        for index, row in enumerate(warp.weight_rows):
            source = row + Int64(start)
            for offset in range(0, self.run_bytes, WARP * _COPY_BYTES):
                partial = self.run_bytes - offset < WARP * _COPY_BYTES
                ptx.copy_async(
                    target + (index * self.run_bytes + offset),
                    source + offset,
                    start >= problem.weight_pitch - offset,
                    when=lane_offset < self.run_bytes - offset if partial else None,
                )

    def _copy_x(self, problem: Problem, warp: _Warp, stage: Int32 | int, slot: Int32 | int) -> None:
        """The warps of a part fetch its activations together."""
        tile = self.tile
        threads, pieces = WARP * tile.row_warps, self.x_run_bytes // _COPY_BYTES
        across = math.gcd(pieces, WARP)
        first_token, piece = ptx.divide(warp.row * WARP + warp.lane, across)
        start = (stage * tile.k_warps + warp.part) * self.x_run_bytes + piece * _COPY_BYTES
        stage_base = warp.ring + slot * self.slot_bytes
        source = warp.x + Int64(first_token) * Int64(problem.x_pitch) + Int64(start)
        for token in range(0, tile.tokens, threads // across):
            target = (
                stage_base + self._x_place(first_token + token % 8, piece) + token // 8 * 8 * self.x_run_bytes
            )
            for offset in range(0, self.x_run_bytes, across * _COPY_BYTES):
                ptx.copy_async(
                    target + offset,
                    source + Int64(problem.x_pitch) * token + offset,
                    start >= problem.x_pitch - offset,
                    when=first_token < warp.tokens - token,
                )

    def _x_place(self, token: Int32, piece: Int32) -> Int32:
        """Where a slot keeps 16 bytes of a token. The swizzle spares `ldmatrix` bank conflicts."""
        return self.x_offset + token * self.x_run_bytes + (piece ^ (token & 7)) * _COPY_BYTES

    def _sync_part(self, warp: _Warp) -> None:
        if self.tile.row_warps == 1:
            cute.arch.sync_warp()
        else:
            cute.arch.barrier(barrier_id=1 + warp.part, number_of_threads=WARP * self.tile.row_warps)
