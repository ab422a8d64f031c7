"""Packing one run of elements."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from cute_lowbit.device import bitstream, pdl
from cute_lowbit.device.bitstream import VECTOR, BitStream
from cute_lowbit.ops.packbits.plans import PackArguments
from cute_lowbit.runtime.hardware import ceil_div


class PackBits:
    """A block packs `threads * loads` vectors of `x`, which may start anywhere. `y` starts on 16 bytes."""

    def __init__(self, itemsize: int, threads: int, loads: int) -> None:
        self.bits = BitStream(itemsize, threads, loads)

    @cute.jit
    def __call__(self, arguments: PackArguments, stream: CUstream) -> None:
        kernel = self.kernel(arguments.x, arguments.y, arguments.length, arguments.is_float, arguments.big)
        grid = [Int32(ceil_div(arguments.length, self.bits.elements))]
        bitstream.launch(kernel, arguments.pdl, stream, grid, self.bits.threads, self.bits.shared_bytes)

    @cute.kernel
    def kernel(self, x: Int64, y: Int64, length: Int64, is_float: Int32, big: Int32) -> None:
        thread, block = Int32(cute.arch.thread_idx()[0]), Int64(cute.arch.block_idx()[0])
        first = block * self.bits.elements
        count = Int32(cutlass.min(length - first, Int64(self.bits.elements)))
        y = y + block * self.bits.packed_bytes
        pdl.launch_dependents()
        pdl.wait()

        origin = self.bits.fill(x + first * self.bits.itemsize, count, is_float)
        cute.arch.sync_threads()
        size = (count + 7) >> 3
        for byte in cutlass.range(VECTOR * thread, size, VECTOR * self.bits.threads, unroll=1):
            words = self.bits.read(origin + 8 * byte, VECTOR // 4)
            bitstream.store_packed(y + Int64(byte), words, Int32(0), size - byte, big)
