"""`out[m, j] = x[m, x_map[j]]` for 16-bit activations, with zero where the map holds -1.

The map is settled, so both kernels read it while the previous kernel still runs.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from cute_lowbit.kernels import dependent, halves, ptx
from cute_lowbit.kernels.gemm import shared_base
from cute_lowbit.kernels.geometry import ceil_div

_PIECE_BYTES = 16
_PIECE_VALUES = 8


def _pair(low: Int32, high: Int32) -> Int32:
    return halves.pick_bytes(low, high, 0x5410)


class DirectGather:
    """For few tokens: two values per thread, straight from L2, so the wait is one trip to memory.

    It takes no shared memory, which leaves room for the product's blocks to start beside it.
    """

    threads = 128

    @cute.jit
    def __call__(
        self,
        x: Int64,
        x_map: Int64,
        out: Int64,
        m: Int32,
        k: Int32,
        width: Int32,
        dependent_launch: Int32,
        stream: CUstream,
    ) -> None:
        token_blocks = ceil_div(width // 2, self.threads)
        self.kernel(x, x_map, out, k, width // 2, token_blocks).launch(
            grid=[m * token_blocks],
            block=[self.threads],
            stream=stream,
            **dependent.launch_options(dependent_launch),
        )

    @cute.kernel
    def kernel(self, x: Int64, x_map: Int64, out: Int64, k: Int32, pairs: Int32, token_blocks: Int32) -> None:
        dependent.admit_next()
        token, block = ptx.divide(Int32(cute.arch.block_idx()[0]), token_blocks)
        # Spare threads repeat the last pair's loads, and store nothing.
        pair = block * self.threads + Int32(cute.arch.thread_idx()[0])
        inputs = ptx.load("global", x_map + Int64(cutlass.min(pair, pairs - 1)) * 8, 2)
        row = x + Int64(token) * Int64(k) * 2
        target = out + (Int64(token) * Int64(pairs) + Int64(pair)) * 4
        dependent.await_previous()
        values = [ptx.load_narrow("global", row + Int64(index) * 2, 16, when=index >= 0) for index in inputs]
        ptx.store("global", target, [_pair(*values)], when=pair < pairs)


class StagedGather:
    """For many tokens: a block copies a few rows to shared memory and picks from there.

    Global memory sees only whole 16-byte pieces, and a piece of the map serves all of a block's
    tokens. Each staged row follows a piece of zeros, which is where -1 points. `parts` blocks share
    the output of the same tokens.
    """

    threads = 256

    @cute.jit
    def __call__(
        self,
        x: Int64,
        x_map: Int64,
        out: Int64,
        m: Int32,
        k: Int32,
        width: Int32,
        block_tokens: Int32,
        parts: Int32,
        dependent_launch: Int32,
        stream: CUstream,
    ) -> None:
        self.kernel(x, x_map, out, m, 2 * k, width // _PIECE_VALUES, block_tokens, parts).launch(
            grid=[ceil_div(m, block_tokens), parts],
            block=[self.threads],
            smem=block_tokens * (2 * k + _PIECE_BYTES),
            stream=stream,
            **dependent.launch_options(dependent_launch),
        )

    @cute.kernel
    def kernel(
        self,
        x: Int64,
        x_map: Int64,
        out: Int64,
        m: Int32,
        row_bytes: Int32,
        pieces: Int32,
        block_tokens: Int32,
        parts: Int32,
    ) -> None:
        dependent.admit_next()
        thread = Int32(cute.arch.thread_idx()[0])
        first_token = Int32(cute.arch.block_idx()[0]) * block_tokens
        tokens = cutlass.min(m - first_token, block_tokens)
        first_piece = Int32(cute.arch.block_idx()[1]) * self.threads + thread
        rows, pitch = shared_base() + _PIECE_BYTES, row_bytes + _PIECE_BYTES
        inputs = self._inputs(x_map, first_piece, pieces)
        ptx.store("shared", rows + thread * pitch - 4, [Int32(0)], when=thread < tokens)
        dependent.await_previous()

        for token in cutlass.range(tokens, unroll=1):
            source = x + Int64(first_token + token) * Int64(row_bytes)
            for offset in cutlass.range(thread * _PIECE_BYTES, row_bytes, self.threads * _PIECE_BYTES):
                ptx.copy_async(rows + token * pitch + offset, source + Int64(offset), Boolean(False))
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()

        for piece in cutlass.range(first_piece, pieces, parts * self.threads, unroll=1):
            upcoming = self._inputs(x_map, piece + parts * self.threads, pieces)
            for token in cutlass.range(tokens, unroll=1):
                target = out + (Int64(first_token + token) * Int64(pieces) + Int64(piece)) * _PIECE_BYTES
                ptx.store("global", target, self._pick(rows + token * pitch, inputs))
            inputs = upcoming

    def _inputs(self, x_map: Int64, piece: Int32, pieces: Int32) -> list[Int32]:
        address = x_map + Int64(piece) * (4 * _PIECE_VALUES)
        return [i for half in (0, 16) for i in ptx.load("global", address + half, 4, when=piece < pieces)]

    def _pick(self, row: Int32, inputs: list[Int32]) -> list[Int32]:
        values = [ptx.load_narrow("shared", row + 2 * index, 16) for index in inputs]
        return [_pair(*values[i : i + 2]) for i in range(0, _PIECE_VALUES, 2)]
