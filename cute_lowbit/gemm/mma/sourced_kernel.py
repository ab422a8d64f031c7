"""The `mma` mainloop for one token that has yet to be normalised, gathered, quantised or transformed.

A small layer's product is mostly latency, and a kernel before it would add a launch and a trip to memory.
Here each block makes the activations for itself, in the shared memory of the encoding's table.
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cute_lowbit.device import ptx
from cute_lowbit.device.dtypes import PIECE_BYTES
from cute_lowbit.device.memory import shared_base
from cute_lowbit.gemm.fusion import Fusion
from cute_lowbit.gemm.mma.config import MmaTile
from cute_lowbit.gemm.mma.kernel import MmaGemm
from cute_lowbit.gemm.spec import Encoding, Problem
from cute_lowbit.ops.source_kernel import RowSource, Share
from cute_lowbit.runtime.hardware import WARP, ceil_div


class _Token(NamedTuple):
    """Stands for the address of x in a warp's place."""

    address: Int64
    share: Share
    scales: list[Float32]


class SourcedMmaGemm(MmaGemm):
    """`table_bytes` holds the token's activations, and then the source's scratch."""

    def __init__(self, encoding: Encoding, tile: MmaTile, fusion: Fusion) -> None:
        super().__init__(encoding, tile, fusion)
        assert fusion.source is not None
        self.row_bytes = encoding.table_bytes - fusion.source.scratch_bytes
        count = ceil_div(self.row_bytes // encoding.operand.itemsize, 8 * tile.threads)
        self.source = RowSource(fusion.source, tile.threads, count)

    def _place(self, problem: Problem, thread: Int32, *place: Any) -> Any:
        warp = super()._place(problem, thread, *place)
        width = ptx.quotient(problem.x_pitch, self.encoding.operand.itemsize)
        return warp._replace(x=_Token(warp.x, self.source.prefetch(problem.source, thread, width), []))

    def _take_x(self, problem: Problem, warp: Any) -> Any:
        """Plain loads, because waiting for `cp.async` would also wait for the weights."""
        share, row = warp.x.share, shared_base()
        pieces = self.source.load(share, warp.x.address)
        pieces, scales = self.source.make(problem.source, share, pieces, row + self.row_bytes, row)
        if self.source.kind.gathers:
            cute.arch.sync_threads()
        self.source.store(share, "shared", row, pieces)
        cute.arch.sync_threads()
        return warp._replace(x=warp.x._replace(scales=scales))

    def _fetch_token_scales(self, problem: Problem, warp: Any, thread: Int32, first_token: Int32) -> list:
        return [self.epilogue.as_fetched(scale) for scale in warp.x.scales]

    def _copy_x(self, problem: Problem, warp: Any, stage: Int32 | int, slot: Int32 | int) -> None:
        start = (stage * self.tile.k_warps + warp.part) * self.x_run_bytes
        for first in range(0, self.x_run_bytes // PIECE_BYTES, WARP * self.tile.row_warps):
            piece = first + warp.row * WARP + warp.lane
            offset = start + piece * PIECE_BYTES
            mine = piece < self.x_run_bytes // PIECE_BYTES
            words = ptx.load("shared", shared_base() + offset, 4, when=mine & (offset < problem.x_pitch))
            target = warp.ring + slot * self.slot_bytes + self._x_place(Int32(0), piece)
            ptx.store("shared", target, words, when=mine)
