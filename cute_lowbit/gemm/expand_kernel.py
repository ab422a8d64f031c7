"""The kernel of `expand`. A block takes a patch of units, one above another, and each warp decodes one.

Fragments run along K and the output along N, so a patch is turned on its way through shared memory.
"""

import pkgutil
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cute_lowbit.device import dtypes, memory, pdl, ptx
from cute_lowbit.device.memory import WIDEST
from cute_lowbit.gemm.common.decoder import Decoder
from cute_lowbit.gemm.expand import BLOCKS_PER_SM, PITCH, SKEW, Arguments, regions
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.runtime.hardware import WARP


def _staged(feature: Any) -> Any:
    """Where a feature's weights start in the patch."""
    return feature * PITCH + (feature >> 3) * SKEW


class Expand:
    """Patches are `tiles` units high. `scale_dtype` is that of the features' scales, if there are any."""

    def __init__(self, encoding: Encoding, dtype: torch.dtype, scale_dtype: Any, tiles: int) -> None:
        self.encoding, self.tiles, self.regions = encoding, tiles, regions(encoding, tiles)
        self.operand, self.dtype = dtypes.OF[encoding.operand], dtypes.OF[dtype]
        self.scale_type: Any = dtypes.OF.get(scale_dtype)
        self.decoder: Decoder = pkgutil.resolve_name(encoding.decoder)(self.operand, **dict(encoding.options))
        self.is_final = self.operand is self.dtype and scale_dtype is None and self.decoder.gain == 1

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        shape = ([arguments.blocks], self.tiles * WARP, self.regions.total)
        pdl.launch(self.kernel(arguments), arguments.pdl, stream, *shape, min_blocks_per_mp=BLOCKS_PER_SM)

    @cute.kernel
    def kernel(self, given: Arguments) -> None:
        thread, shared = Int32(cute.arch.thread_idx()[0]), self.regions.at(memory.shared_base())
        warp, lane, first = thread >> 5, thread & 31, Int32(cute.arch.block_idx()[0])
        unit = shared["units"] + warp * self.encoding.unit_bytes
        pdl.launch_dependents()
        pdl.wait()
        self._fetch(given, first, unit, warp, lane)
        if cutlass.const_expr(self.encoding.table_bytes > 0):
            self.decoder.fill_table(shared["table"], given.table, thread, self.tiles * WARP)
        for patch in cutlass.range(first, given.patches, given.blocks, unroll=1):
            column, feature = self._corner(given, patch)
            factors = self._factors(given, feature + UNIT_ROWS * warp + (lane >> 2))
            inputs = self._inputs(given, column, warp, lane)
            cute.arch.cp_async_wait_group(0)
            cute.arch.sync_threads()
            self._stage(self.decoder.load(unit, lane, shared["table"]), factors, shared["patch"], warp, lane)
            cute.arch.sync_threads()
            if patch + given.blocks < given.patches:
                self._fetch(given, patch + given.blocks, unit, warp, lane)
            self._store(given, shared["patch"], inputs, feature, warp, lane)

    def _corner(self, given: Arguments, patch: Int32) -> tuple[Int32, Int32]:
        """Its first column and feature. Blocks that run together write the same rows of the output."""
        across, down = ptx.divide(patch, given.patches_down)
        return across * UNIT_K, down * (self.tiles * UNIT_ROWS)

    def _fetch(self, given: Arguments, patch: Int32, unit: Int32, warp: Int32, lane: Int32) -> None:
        """Below the last tile, that one stands in."""
        size, (column, feature) = self.encoding.unit_bytes, self._corner(given, patch)
        tile = ptx.quotient(cutlass.min(feature + UNIT_ROWS * warp, given.n - 1), UNIT_ROWS)
        row, start = given.weights + Int64(tile) * Int64(given.pitch), ptx.quotient(column, UNIT_K) * size
        for first in range(0, size, WARP * WIDEST):
            offset = first + lane * WIDEST
            wanted = offset < size if first + WARP * WIDEST > size else None
            ptx.copy_async(unit + offset, row + Int64(start + offset), start + offset >= given.pitch, wanted)
        cute.arch.cp_async_commit_group()

    def _factors(self, given: Arguments, upper: Int32) -> list[Float32]:
        """What makes decoded weights the true ones, for a fragment's two rows."""
        factors = [Float32(1 / self.decoder.gain)] * 2
        for row in range(2 if self.scale_type else 0):
            feature, size = cutlass.min(upper + 8 * row, given.n - 1), self.scale_type.width // 8
            segment = ptx.quotient(feature, given.scale_width)
            segment += sum(Int32(feature >= edge) for edge in given.scale_edges)
            scale = memory.read("global", given.scales + Int64(segment) * size, size)
            factors[row] *= dtypes.to_floats(self.scale_type, scale)[0]
        return factors

    def _inputs(self, given: Arguments, first: Int32, warp: Int32, lane: Int32) -> list[Int32]:
        """The input of each column that this lane stores, or -1."""
        inputs, is_mapped = [], given.x_map != 0
        for start in range(0, UNIT_K, 8 * self.tiles):
            column = first + start + 8 * warp + (lane >> 2)
            inside = column < given.columns
            (mapped,) = ptx.load("global", given.x_map + Int64(column) * 4, when=inside & is_mapped)
            inputs.append(Int32(cutlass.select_(inside, cutlass.select_(is_mapped, mapped, column), -1)))
        return inputs

    def _stage(self, loaded: Any, factors: list[Float32], patch: Int32, warp: Int32, lane: Int32) -> None:
        size = 2 * 32 // self.operand.width  # Of a register's weights, once they have 16 bits.
        corner = patch + _staged(UNIT_ROWS * warp + (lane >> 2)) + (lane & 3) * size
        for step in range(2 * UNIT_K // (8 * size)):
            for index, word in enumerate(self.decoder.fragment(loaded, step)):
                address = corner + (_staged(index % 2 * 8) + (2 * step + index // 2) * 4 * size)
                ptx.store("shared", address, self._finished(word, factors[index % 2]))

    def _finished(self, word: Int32, factor: Float32) -> list[Int32]:
        if self.is_final:
            return [word]
        if self.encoding.is_integer:
            values = [Float32(word << shift >> 24) for shift in (24, 16, 8, 0)]
        else:
            values = ptx.unpack_pair(self.operand, word)
        return dtypes.to_words(self.dtype, [value * factor for value in values])

    def _store(
        self, given: Arguments, patch: Int32, inputs: list[Int32], first: Int32, warp: Int32, lane: Int32
    ) -> None:
        """The matrices' rows are so chosen that lane `4g + t` gets features 8t to 8t + 7 of column g."""
        source = patch + _staged(4 * (lane & 6) + 2 * (lane >> 3) + (lane & 1)) + warp * WIDEST
        feature = first + 8 * (lane & 3)
        for index, row in enumerate(inputs):
            target = given.out + 2 * (Int64(row) * Int64(given.n) + Int64(feature))
            for start in range(0, self.tiles * UNIT_ROWS, 32):
                words = ptx.load_matrices(
                    source + (_staged(start) + index * self.tiles * WIDEST), transposed=True
                )
                ptx.store("global", target + 2 * start, words, when=(row >= 0) & (feature + start < given.n))
