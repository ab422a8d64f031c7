"""ExLlama's two kernels on the checkpoint's own 4-bit layout. `fields` has their references."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float16, Int32, Int64

from cute_lowbit.device import dtypes, pdl, ptx
from cute_lowbit.device.dtypes import both
from cute_lowbit.formats.gptq.q4_matrix import ReconstructArguments, SortArguments
from cute_lowbit.runtime.hardware import WARP, ceil_div

_THREADS = 128
_WORD_CODES = 8
# fp16's 1024, whose last bit is worth 1, and -1025, which also takes off the 1 that stored zeros lack.
_POWER, _MINUS_POWER_AND_ONE = 0x6400, 0xE401
# Measured on an H100: the blocks that a burst serves, those that issue it, and by how many they lead.
_BURST_BLOCKS, _BURST_ISSUERS, _BURST_LEAD = 512, 32, 128
# Unused shared memory keeps an SM to four blocks, so that blocks run close to their order.
_BURST_SHARED_BYTES = 55 * 1024


def _item() -> Int32:
    return Int32(cute.arch.block_idx()[0]) * _THREADS + Int32(cute.arch.thread_idx()[0])


def _eight_words(base: Int64, index: Int32) -> list[Int32]:
    return [word for half in (0, 16) for word in ptx.load("global", base + Int64(index) * 32 + half, 4)]


class MakeSequential:
    """A thread builds four neighbouring words, each from the nibbles of eight others."""

    @cute.jit
    def __call__(self, arguments: SortArguments, stream: CUstream) -> None:
        items = arguments.rows * (arguments.n // 4)
        kernel = self.kernel(arguments.qweight, arguments.x_map, arguments.out, items, arguments.n // 4)
        pdl.launch(kernel, arguments.pdl, stream, [ceil_div(items, _THREADS)], _THREADS)

    @cute.kernel
    def kernel(self, qweight: Int64, x_map: Int64, out: Int64, items: Int32, row_items: Int32) -> None:
        pdl.launch_dependents()
        pdl.wait()
        item = _item()
        if item < items:
            row, piece = ptx.divide(item, row_items)
            words = self._words(qweight + Int64(piece) * 16, row_items, _eight_words(x_map, row))
            ptx.store("global", out + Int64(item) * 16, words)

    def _words(self, column: Int64, row_items: Int32, inputs: list[Int32]) -> list[Int32]:
        words = [Int32(0)] * 4
        for place, index in enumerate(inputs):
            sources = ptx.load("global", column + Int64(index >> 3) * Int64(row_items) * 16, 4)
            codes = [ptx.shift_right(source, 4 * (index & 7)) & 15 for source in sources]
            words = [word | code << 4 * place for word, code in zip(words, codes, strict=True)]
        return words


class Reconstruct:
    """A thread expands 8 x 8 weights, so that a warp stores 512 bytes in a row, eight times.

    All inputs are static, and are fetched while the previous kernel still runs. `groups` holds each
    row's group, in ascending order. Memory loses time whenever it turns from writing to reading, so with
    `bursts` (sm_90a) a few blocks draw the codes of many later ones into L2 at once.
    """

    def __init__(self, bursts: bool) -> None:
        self.bursts = bursts

    @cute.jit
    def __call__(self, arguments: ReconstructArguments, stream: CUstream) -> None:
        items = arguments.rows * (arguments.n // 8)
        kernel, smem = self.kernel(arguments, items, arguments.n // 8), _BURST_SHARED_BYTES * self.bursts
        pdl.launch(kernel, arguments.pdl, stream, [ceil_div(items, _THREADS)], _THREADS, smem)

    @cute.kernel
    def kernel(self, arguments: ReconstructArguments, items: Int32, row_items: Int32) -> None:
        qweight, qzeros, scales, groups, out, *_ = arguments
        pdl.launch_dependents()
        item = cutlass.min(_item(), items - 1)
        row, piece = ptx.divide(item, row_items)
        groups = groups + Int64(row) * (4 * _WORD_CODES)
        first = ptx.load("global", groups)[0]
        last = ptx.load("global", groups + 4 * (_WORD_CODES - 1))[0]
        words = _eight_words(qweight, item)
        if cutlass.const_expr(self.bursts):
            self._burst(qweight, items)
        shared = self._group(qzeros, scales, first * row_items + piece)
        pitch = Int64(row_items) * 16
        out = out + Int64(row) * _WORD_CODES * pitch + Int64(piece) * 16
        pdl.wait()

        if _item() < items:
            if first == last:
                for place in cutlass.range_constexpr(_WORD_CODES):
                    ptx.store("global", out + pitch * place, self._weights(words, place, *shared))
            else:
                for inner in cutlass.range(_WORD_CODES, unroll=1):
                    group = ptx.load("global", groups + Int64(inner) * 4)[0]
                    own = self._group(qzeros, scales, group * row_items + piece)
                    lowered = [ptx.shift_right(word, 4 * inner) for word in words]
                    ptx.store("global", out + pitch * Int64(inner), self._weights(lowered, 0, *own))

    @cute.jit
    def _burst(self, qweight: Int64, items: Int32) -> None:
        burst, issuer = ptx.divide(_item() + _BURST_LEAD * _THREADS, _BURST_BLOCKS * _THREADS)
        share = _BURST_BLOCKS // _BURST_ISSUERS
        first = burst * (_BURST_BLOCKS * _THREADS) + issuer * share
        if (issuer < _BURST_ISSUERS * _THREADS) & (issuer & (WARP - 1) == 0) & (first < items):
            size = cutlass.min(items - first, WARP * share) * 32
            ptx.emit("cp.async.bulk.prefetch.L2.global [$0], $1", [], qweight + Int64(first) * 32, size)

    def _group(self, qzeros: Int64, scales: Int64, index: Int32) -> tuple[Int32, list[Int32]]:
        """The zeros and scales of eight features."""
        zeros = ptx.load("global", qzeros + Int64(index) * 4)[0]
        return zeros, ptx.load("global", scales + Int64(index) * 16, 4)

    def _weights(self, words: list[Int32], place: int, zeros: Int32, scales: list[Int32]) -> list[Int32]:
        """One row. What rows have in common is pure, so the compiler works it out once."""
        weights = []
        for pair, scale in enumerate(scales):
            stored = dtypes.pick_bytes(zeros, ptx.shift_right(zeros, 4), 0x0400 + 0x0101 * pair) & both(15)
            codes = dtypes.pick_bytes(words[2 * pair], words[2 * pair + 1], 0x5410 if place < 4 else 0x7632)
            raised = ptx.mask_and_flip(ptx.shift_right(codes, 4 * (place % 4)), both(15), both(_POWER))
            difference = dtypes.add2(Float16, raised, stored + ptx.bits(both(_MINUS_POWER_AND_ONE)))
            weights.append(dtypes.mul2(Float16, difference, scale))
        return weights
