"""The block-scaled `tcgen05` mainloop: the decoding one's warps and rings, with scales beside the codes.

Weights still pass through registers into tensor memory, since their one layout has to suit 16-bit MMAs too.
A slot there holds a stage's codes, their scales, and the tokens' scales, which `tcgen05.cp` brings.
"""

from dataclasses import replace
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_lowbit.device import ptx, tensor_memory
from cute_lowbit.device.memory import shared_base
from cute_lowbit.device.tensor_memory import at_lane
from cute_lowbit.gemm.common.decoder import ScaledDecoder
from cute_lowbit.gemm.common.image import ATOM_BYTES, ATOM_COLUMNS, STEP_K, scaling
from cute_lowbit.gemm.common.image_tma import ImageProducer
from cute_lowbit.gemm.common.pipeline import Pipeline, PipelineState
from cute_lowbit.gemm.common.smem import STEP_BYTES
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding
from cute_lowbit.gemm.tcgen05.config import CELL_BYTES, LANES
from cute_lowbit.gemm.tcgen05.kernel import Tcgen05Gemm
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

    def _decode_stage(
        self,
        pipelines: Any,
        memory: Int32,
        stage: PipelineState,
        operand: PipelineState,
        row_tile: Int32,
        first_unit: Int32,
        lane: Int32,
    ) -> None:
        """A warp moves the codes of the 32 rows that it can reach, and its quarter's copy of all scales."""

        def units(row_tile: Int32) -> list[Int32]:
            return [
                self.tma.unit_address(pipelines.weights, stage.slot, row_tile, u)
                for u in range(self.tile.depth)
            ]

        def fragments(unit: Int32) -> list[list[Int32]]:
            loaded = self.decoder.load(unit, lane, shared_base())
            return [self.decoder.fragment(loaded, step) for step in range(self.unit_steps)]

        pipelines.weights.await_full(stage)
        codes = [
            [each for unit in units(row_tile + i) for each in fragments(unit)] for i in range(_WARP_ROW_TILES)
        ]
        columns = [
            [word for unit in units(first + (lane >> 4)) for word in self.decoder.scales(unit, lane & 15)]
            for first in range(0, LANES // UNIT_ROWS, _WARP_ROW_TILES)
        ]

        tensor_memory.await_signal(pipelines.operands.free, operand.slot, operand.phase ^ 1)
        rows = self._operand_address(memory, operand.slot) + at_lane(UNIT_ROWS * row_tile)
        for index, each in enumerate(codes):
            tensor_memory.store_fragments(rows + at_lane(UNIT_ROWS * index), each)
        _store_rows(
            rows + self.weight_scales, [word for words in zip(*columns, strict=True) for word in words]
        )
        tensor_memory.await_stores()
        if self.tile.group == 2:
            self._vouch_for_x(pipelines.activations, stage, row_tile)
        tensor_memory.signal(pipelines.operands.full, operand.slot, lane, self.epilogue.leader())
        pipelines.weights.release(stage.slot, when=lane == 0)

    @cute.jit
    def _vouch_for_x(self, activations: Pipeline, stage: PipelineState, row_tile: Int32) -> None:
        """The even block can't wait on the odd one's barrier, so one warp's signal says that it is full."""
        if (self.scheduler.rank() & 1 == 1) & (row_tile == 0):
            Pipeline.await_full(activations, stage)

    def _instruction_for(self, tokens: Int32) -> Int32:
        """The image fixes which tokens each block of a pair holds, so a ragged tile is no narrower."""
        return Int32(self.instruction.encode())

    def _multiply_stage(self, sums: Int32, a: Int32, x: Int32, shape: Int32, add: Boolean) -> None:
        image, start = self.image, make_smem_desc_start_addr(x)
        for atom in range(image.atoms):
            source = SmemDescriptor.of_scales(self.images.code_bytes + atom * ATOM_BYTES)
            copy = f"tcgen05.cp.cta_group::{self.tile.group}.32x128b.warpx4 [$2], descriptor"
            _with_descriptor(copy, source, start, a + (self.x_scales + atom * ATOM_COLUMNS))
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
    scoped = f"{{ .reg .b64 descriptor; mov.b64 descriptor, {{$0, $1}}; {statement}; }}"
    ptx.emit(scoped, [], start + low, ptx.bits(high), *operands)


def _store_rows(address: Int32, words: list[Int32]) -> None:
    """Start storing each thread's words along its own lane."""
    store = f"tcgen05.st.sync.aligned.32x32b.x{len(words)}.b32 [$0], {ptx.registers(1, len(words))}"
    ptx.emit(store, [], address, *words)
