"""Spreading bits into bytes."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from cute_lowbit.device import bitstream, pdl, ptx
from cute_lowbit.device.bitstream import VECTOR
from cute_lowbit.ops.packbits.plans import UnpackArguments


class UnpackBits:
    """Each thread writes `stores` vectors of `x`, which starts on 16 bytes. Past the end of `y` come zeros.

    Eight ninths of the traffic is stores, so they set the layout: a warp writes 512 bytes in a row,
    and each lane fetches the two bytes that it needs, whatever their alignment.
    """

    def __init__(self, threads: int, stores: int) -> None:
        self.threads, self.stores = threads, stores
        self.elements = threads * stores * VECTOR

    @cute.jit
    def __call__(self, arguments: UnpackArguments, stream: CUstream) -> None:
        self.kernel(arguments.y, arguments.x, arguments.size, arguments.length, arguments.big).launch(
            grid=[Int32((arguments.length + self.elements - 1) // self.elements)],
            block=[self.threads],
            stream=stream,
            **bitstream.launch_options(arguments.pdl),
        )

    @cute.kernel
    def kernel(self, y: Int64, x: Int64, size: Int64, length: Int64, big: Int32) -> None:
        thread = Int32(cute.arch.thread_idx()[0])
        first = Int64(cute.arch.block_idx()[0]) * self.elements
        count = Int32(cutlass.min(length - first, Int64(self.elements)))
        readable = Int32(bitstream.clamp(size - (first >> 3), 0, self.elements // 8))
        y, x = y + (first >> 3), x + first
        pdl.launch_dependents()
        pdl.wait()

        self._whole_vectors(y, x, thread, readable, count >> 4, big)
        index = (count & -VECTOR) + thread
        if index < count:
            byte = ptx.load_narrow("global", y + Int64(index >> 3), 8, when=index >> 3 < readable)
            ptx.store_narrow("global", x + Int64(index), bitstream.in_order(byte, big) >> (index & 7) & 1, 8)

    def _whole_vectors(
        self, y: Int64, x: Int64, thread: Int32, readable: Int32, vectors: Int32, big: Int32
    ) -> None:
        y, readable = y + Int64(2 * thread), readable - 2 * thread
        x, vectors = x + Int64(VECTOR * thread), vectors - thread
        steps = range(0, self.stores * self.threads, self.threads)
        pairs = [
            [
                ptx.load_narrow("global", y + byte, 8, when=readable > byte)
                for byte in (2 * step, 2 * step + 1)
            ]
            for step in steps
        ]
        for step, (low, high) in zip(steps, pairs, strict=True):
            flags = bitstream.in_order(low + (high << 8), big)
            # The product holds four copies of a nibble, seven bits apart: bit i lands in byte i.
            words = [(flags >> shift & 15) * 0x00204081 & 0x01010101 for shift in range(0, VECTOR, 4)]
            ptx.store("global", x + VECTOR * step, words, when=vectors > step)
