"""Spreading bits into bytes."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from cute_lowbit.device import bitstream, pdl, ptx
from cute_lowbit.device.bitstream import VECTOR
from cute_lowbit.ops.packbits.plans import UnpackArguments
from cute_lowbit.runtime.hardware import ceil_div


class UnpackBits:
    """Each thread writes a vector of `x`, which starts on 16 bytes. Past the end of `y` come zeros.

    Eight ninths of the traffic is stores, so they set the layout: a warp writes 512 bytes in a row,
    and each lane fetches the two bytes that it needs, whatever their alignment.
    """

    def __init__(self, threads: int) -> None:
        self.threads, self.elements = threads, threads * VECTOR

    @cute.jit
    def __call__(self, arguments: UnpackArguments, stream: CUstream) -> None:
        kernel = self.kernel(arguments.y, arguments.x, arguments.size, arguments.length, arguments.big)
        grid = [Int32(ceil_div(arguments.length, self.elements))]
        bitstream.launch(kernel, arguments.pdl, stream, grid, self.threads)

    @cute.kernel
    def kernel(self, y: Int64, x: Int64, size: Int64, length: Int64, big: Int32) -> None:
        thread = Int32(cute.arch.thread_idx()[0])
        first = Int64(cute.arch.block_idx()[0]) * self.elements
        count = Int32(cutlass.min(length - first, Int64(self.elements)))
        readable = Int32(bitstream.clamp(size - (first >> 3), 0, self.elements // 8))
        y, x = y + (first >> 3), x + first
        pdl.launch_dependents()
        pdl.wait()

        words = _spread(y + Int64(2 * thread), readable - 2 * thread, big)
        ptx.store("global", x + Int64(VECTOR * thread), words, when=thread < count >> 4)
        index = (count & -VECTOR) + thread
        if index < count:
            byte = ptx.load_narrow("global", y + Int64(index >> 3), 8, when=index >> 3 < readable)
            ptx.store_narrow("global", x + Int64(index), bitstream.in_order(byte, big) >> (index & 7) & 1, 8)


def _spread(y: Int64, readable: Int32, big: Int32) -> list[Int32]:
    """Two bytes, as a vector of zeros and ones."""
    low, high = (ptx.load_narrow("global", y + byte, 8, when=readable > byte) for byte in range(2))
    flags = bitstream.in_order(low + (high << 8), big)
    # The product holds four copies of a nibble, seven bits apart: bit i lands in byte i.
    return [(flags >> shift & 15) * 0x00204081 & 0x01010101 for shift in range(0, VECTOR, 4)]
