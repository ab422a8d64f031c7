"""The `mma` mainloop for one token whose inputs are out of order.

A small layer's product is mostly latency, and a gather kernel before it would add a launch and a trip
to memory. Here each block permutes the token for itself, in the shared memory of the encoding's table.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from cute_lowbit.device import ptx
from cute_lowbit.device.memory import shared_base
from cute_lowbit.gemm.mma.kernel import MmaGemm
from cute_lowbit.gemm.spec import Problem
from cute_lowbit.ops import gather_kernel
from cute_lowbit.ops.gather_kernel import PIECE_BYTES
from cute_lowbit.runtime.hardware import WARP


class _Token(NamedTuple):
    """Stands for the address of x in a warp's place."""

    address: Int64
    offsets: list[Int32]
    """Of this thread's pieces."""
    inputs: list[list[Int32]]


class GatheringMmaGemm(MmaGemm):
    """`problem.table` is a static int32 permutation of K, and `table_bytes` holds the token."""

    def _place(self, problem: Problem, thread: Int32, *place: Any) -> Any:
        """The map is on its way before the previous kernel has ended."""
        warp = super()._place(problem, thread, *place)
        starts = range(0, self.encoding.table_bytes, self.tile.threads * PIECE_BYTES)
        offsets = [thread * PIECE_BYTES + start for start in starts]
        pieces = [cutlass.min(offset, problem.x_pitch - 1) >> 4 for offset in offsets]
        inputs = [gather_kernel.piece_inputs(problem.table, piece) for piece in pieces]
        return warp._replace(x=_Token(warp.x, offsets, inputs))

    def _copy_x(self, problem: Problem, warp: Any, stage: Int32 | int, slot: Int32 | int) -> None:
        if isinstance(stage, int) and stage == 0:
            self._permute(problem, warp.x)
        start = (stage * self.tile.k_warps + warp.part) * self.x_run_bytes
        for first in range(0, self.x_run_bytes // PIECE_BYTES, WARP * self.tile.row_warps):
            piece = first + warp.row * WARP + warp.lane
            offset = start + piece * PIECE_BYTES
            mine = piece < self.x_run_bytes // PIECE_BYTES
            words = ptx.load("shared", shared_base() + offset, 4, when=mine & (offset < problem.x_pitch))
            target = warp.ring + slot * self.slot_bytes + self._x_place(Int32(0), piece)
            ptx.store("shared", target, words, when=mine)

    def _permute(self, problem: Problem, token: _Token) -> None:
        """Plain loads, because waiting for `cp.async` would also wait for the weights."""
        row = shared_base()

        def put(pieces: list[list[Int32]]) -> None:
            for offset, words in zip(token.offsets, pieces, strict=True):
                ptx.store("shared", row + offset, words, when=offset < problem.x_pitch)
            cute.arch.sync_threads()

        put(
            [ptx.load("global", token.address + Int64(o), 4, when=o < problem.x_pitch) for o in token.offsets]
        )
        picked = [gather_kernel.pick(row, inputs) for inputs in token.inputs]
        cute.arch.sync_threads()
        put(picked)
