"""The kernel of `widen`."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float16, Int32, Int64

from cute_lowbit.device import dtypes, memory, pdl, ptx
from cute_lowbit.gemm.tcgen05.widen import PIECE_VALUES, Arguments

_THREADS = 256
# With its sign bit flipped, a byte below the exponent of 1024 reads as its value plus 1152.
_OFFSET = 0x6480
_SIGN = 0x8000


class Widen:
    """A block per token."""

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        kernel = self.kernel(arguments.codes, arguments.halves, arguments.pieces)
        pdl.launch(kernel, arguments.pdl, stream, [arguments.m], _THREADS)

    @cute.kernel
    def kernel(self, codes: Int64, halves: Int64, pieces: Int32) -> None:
        first = Int64(cute.arch.block_idx()[0]) * Int64(pieces)
        pdl.launch_dependents()
        pdl.wait()
        for piece in cutlass.range(Int32(cute.arch.thread_idx()[0]), pieces, _THREADS, unroll=1):
            start = (first + Int64(piece)) * PIECE_VALUES
            words = memory.read("global", codes + start, PIECE_VALUES)
            pairs = [_even_bytes(word >> shift) for shift in (0, 8) for word in words]
            memory.write("global", halves + 2 * start, pairs, 2 * PIECE_VALUES)


def _even_bytes(word: Int32) -> Int32:
    raised = ptx.mask_and_flip(word, dtypes.both(0xFF), dtypes.both(_OFFSET))
    return dtypes.add2(Float16, raised, ptx.bits(dtypes.both(_SIGN | _OFFSET)))
