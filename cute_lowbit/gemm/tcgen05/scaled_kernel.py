"""The block-scaled `tcgen05` mainloop: the decoding one's warps, with scales beside the codes.

Weights still pass through registers, since their one layout has to suit 16-bit MMAs too. Their codes go on
to a slot in tensor memory. Their scales go back to shared memory as atoms, which `tcgen05.cp` brings to the
same slot, as it does the tokens' scales.

A stage is so little work that barriers would be much of it. So there is one ring, whose stages are full,
then decoded, then free. A stage's place in it fixes its slot.
"""

from dataclasses import replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_lowbit.device import ptx, tensor_memory
from cute_lowbit.device.barriers import Barriers, barrier_at
from cute_lowbit.device.memory import shared_base
from cute_lowbit.device.tensor_memory import at_lane
from cute_lowbit.gemm.common.decoder import ScaledDecoder
from cute_lowbit.gemm.common.image import ATOM_BYTES, ATOM_COLUMNS, STEP_K, scaling
from cute_lowbit.gemm.common.image_tma import ImageProducer
from cute_lowbit.gemm.common.pipeline import PipelineState
from cute_lowbit.gemm.common.smem import STEP_BYTES
from cute_lowbit.gemm.common.tma import Maps
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding, Problem, Schedule
from cute_lowbit.gemm.tcgen05.config import CELL_BYTES, LANES
from cute_lowbit.gemm.tcgen05.kernel import Pipelines, Tcgen05Gemm
from cute_lowbit.gemm.tcgen05.scaled_mainloop import ScaledTcgen05Tile
from cute_lowbit.runtime.hardware import WARP
from descriptors import InstrDescriptor, SmemDescriptor, Tile, make_smem_desc_start_addr

_WARP_ROW_TILES = WARP // UNIT_ROWS


class ScaledTcgen05Gemm(Tcgen05Gemm):
    decoder: ScaledDecoder

    def __init__(self, encoding: Encoding, tile: ScaledTcgen05Tile) -> None:
        super().__init__(encoding, tile)
        self.tma = self.images = ImageProducer(self)
        self.image, (scale, block, *_) = self.images.image, scaling(encoding)
        self.weight_scales, self.x_scales = tile.scale_columns(encoding)
        self.instruction = InstrDescriptor(
            "mxf4nvf4",
            "e2m1",
            "e2m1",
            m=LANES * tile.group,
            n=tile.tokens,
            scale=scale,
            block=block,
            cta_group=tile.group,
            a_in_tmem=True,
        )
        self.x_tile = Tile(4, tile.tokens // tile.group, self.image.k, "K", f"{self.image.line_bytes}B")

    def _pipelines(self, at: dict[str, Int32]) -> Pipelines:
        ring, _, _, sums = super()._pipelines(at)
        return Pipelines(ring, ring, Barriers(at["x_barriers"], ring.free), sums)

    @cute.jit
    def _set_up(self, pipelines: Pipelines, maps: Maps, warp: Int32) -> None:
        if warp == self.weight_warp:
            with cute.arch.elect_one():
                for place in cutlass.range_constexpr(self.tile.stages):
                    cute.arch.mbarrier_init(barrier_at(pipelines.operands.full, place), self.signallers)
                self._set_up_sums(pipelines.sums)
            self.tma.set_up(pipelines.weights, (maps.weights,), fillers=2, releases=self.issuers)

    def _atoms(self, slot: Int32 | int) -> Int32:
        first = self.tile.regions(self.encoding).at(shared_base())["atoms"]
        return first + slot * (self.image.words * ATOM_BYTES)

    @cute.jit
    def _decode(
        self,
        problem: Problem,
        schedule: Schedule,
        pipelines: Pipelines,
        memory: Int32,
        warp: Int32,
        lane: Int32,
    ) -> None:
        """Tiles are all alike to a decoder. So it takes whole laps of the ring, at constant addresses."""
        count, phase = schedule.whole_waves * schedule.k_stages, Int32(0)
        for turn in cutlass.range(schedule.whole_waves, self.scheduler.turns(problem, schedule), unroll=1):
            work = self.scheduler.work(problem, schedule, turn)
            count += work.end_stage - work.first_stage
        for done in cutlass.range(0, count, self.tile.stages, unroll=1):
            for place in cutlass.range_constexpr(self.tile.stages):
                if place < count - done:
                    self._move_stage(pipelines, memory, place, phase, warp, lane)
            phase ^= 1

    def _move_stage(
        self, pipelines: Pipelines, memory: Int32, place: int, phase: Int32, warp: Int32, lane: Int32
    ) -> None:
        """A warp moves the codes of the 32 rows that it can reach, and the scales of 32 rows."""
        ring, stage, slot = pipelines.weights, Int32(place), place % self.slots

        def units(row_tile: Int32) -> list[Int32]:
            return [self.tma.unit_address(ring, stage, row_tile, unit) for unit in range(self.tile.depth)]

        def fragments(row_tile: Int32) -> list[list[Int32]]:
            loaded = [self.decoder.load(unit, lane, shared_base()) for unit in units(row_tile)]
            return [self.decoder.fragment(each, step) for each in loaded for step in range(self.unit_steps)]

        ring.await_full(PipelineState(stage, phase))
        codes = [fragments(_WARP_ROW_TILES * warp + index) for index in range(_WARP_ROW_TILES)]
        # Lanes 8 apart would store to one bank if their rows were in one column.
        column = warp + (lane >> 3) & ATOM_COLUMNS - 1
        sources = units(_WARP_ROW_TILES * column + (lane >> 4))
        scales = [word for unit in sources for word in self.decoder.scales(unit, lane & 15)]

        # A slot that only this place uses is free, since the lap began by waiting for a later stage.
        sharers = range(slot, self.tile.stages, self.slots)
        if (previous := sharers[sharers.index(place) - 1]) != place:
            tensor_memory.await_signal(ring.free, Int32(previous), phase ^ int(previous > place))
        for index, each in enumerate(codes):
            rows = at_lane(WARP * warp + UNIT_ROWS * index)
            tensor_memory.store_fragments(self._operand_address(memory, Int32(slot)) + rows, each)
        cell = self._atoms(slot) + CELL_BYTES * (ATOM_COLUMNS * lane + column)
        for atom, word in enumerate(scales):
            ptx.store("shared", cell + atom * ATOM_BYTES, [word])
        ptx.emit("fence.proxy.async.shared::cta", [])
        tensor_memory.await_stores()
        tensor_memory.signal(pipelines.operands.full, stage, lane, self.epilogue.leader())

    @cute.jit
    def _issue(
        self,
        pipelines: Pipelines,
        memory: Int32,
        stage: PipelineState,
        operand: PipelineState,
        sums: PipelineState,
        shape: Int32,
        add: Boolean,
    ) -> tuple[PipelineState, PipelineState]:
        """Both blocks' decoders have seen the stage full, so their signal vouches for the tokens too."""
        ring, (_, cluster) = pipelines.weights, self._listeners()
        tensor_memory.await_signal(pipelines.operands.full, stage.slot, stage.phase)
        with cute.arch.elect_one():
            slot, x = ptx.divide(stage.slot, self.slots)[1], ring.x + stage.slot * self.tma.x_bytes
            a = self._operand_address(memory, slot)
            self._copy_scales(a + self.weight_scales, self._atoms(slot), 0, self.image.words)
            self._copy_scales(a + self.x_scales, x, self.images.code_bytes, self.image.atoms)
            self._multiply_stage(memory + sums.slot * self.tile.tokens, a, x, shape, add)
            tensor_memory.signal_after_mmas(ring.free, stage.slot, cluster)
        return PipelineState.after(stage, self.tile.stages), operand

    def _copy_scales(self, target: Int32, source: Int32, offset: int, atoms: int) -> None:
        copy = f"tcgen05.cp.cta_group::{self.tile.group}.32x128b.warpx4 [$2], descriptor"
        for atom in range(atoms):
            descriptor = SmemDescriptor.of_scales(offset + atom * ATOM_BYTES)
            _with_descriptor(
                copy, descriptor, make_smem_desc_start_addr(source), target + atom * ATOM_COLUMNS
            )

    def _instruction_for(self, tokens: Int32) -> Int32:
        """The image fixes which tokens each block of a pair holds, so a ragged tile is no narrower."""
        return Int32(self.instruction.encode())

    def _multiply_stage(self, sums: Int32, a: Int32, x: Int32, shape: Int32, add: Boolean) -> None:
        image, start = self.image, make_smem_desc_start_addr(x)
        for step in range(image.k // STEP_K):
            word, byte = divmod(step * STEP_K // image.block, image.word_scales)
            _with_descriptor(
                f"{self.instruction.opcode} [$2], [$3], descriptor, $4, [$5], [$6], $7",
                self.x_tile.descriptor(k_slice=step),
                start,
                sums,
                a + step * (STEP_BYTES // CELL_BYTES),
                ptx.bits(replace(self.instruction, a_scale_id=byte, b_scale_id=byte).encode()),
                a + (self.weight_scales + word * ATOM_COLUMNS),
                a + (self.x_scales + image.column(0, word)),
                add if step == 0 else Boolean(True),
            )


def _with_descriptor(statement: str, descriptor: SmemDescriptor, start: Int32, *operands: Any) -> None:
    """`start` moves the descriptor to its stage. The other operands count from $2."""
    high, low = divmod(descriptor.encode(), 2**32)
    # One wide addition, where two words would take an addition and a move.
    made = f"mov.b64 descriptor, {{$0, $1}}; add.u64 descriptor, descriptor, {low}"
    ptx.emit(f"{{ .reg .b64 descriptor; {made}; {statement}; }}", [], start, ptx.bits(high), *operands)
