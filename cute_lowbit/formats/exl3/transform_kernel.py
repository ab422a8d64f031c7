"""Hadamard transforms of 128 values. `transform` says what they compute.

A few lanes share a block, and work in fp32: butterflies in registers, and then by shuffles.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cute_lowbit.device import dtypes, memory, pdl, ptx
from cute_lowbit.formats.exl3.layout import interleaved
from cute_lowbit.formats.exl3.transform import BLOCK, Arguments, TransformTile, Types
from cute_lowbit.ops.hadamard_kernel import fma, read_gain, sylvester


class BlockHadamard:
    def __init__(self, inbound: bool, types: Types, tile: TransformTile) -> None:
        self.inbound, self.types, self.tile = inbound, types, tile
        self.starts = range(0, BLOCK, BLOCK // tile.pieces)
        self.per_group = tile.threads // tile.lanes

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        grid = [(arguments.blocks + (self.per_group - 1)) // self.per_group]
        pdl.launch(self.kernel(arguments), arguments.pdl, stream, grid, self.tile.threads)

    @cute.kernel
    def kernel(self, arguments: Arguments) -> None:
        self._transform(arguments)

    def _transform(self, arguments: Arguments) -> None:
        types, tile = self.types, self.tile
        block, part = ptx.divide(Int32(cute.arch.thread_idx()[0]), tile.lanes)
        block += Int32(cute.arch.block_idx()[0]) * self.per_group
        # Spare lanes repeat the last block, so that every lane can take part in a shuffle.
        is_wanted, block = block < arguments.blocks, cutlass.min(block, arguments.blocks - 1)
        token, across = ptx.divide(block, arguments.blocks_per_token)
        own = part * tile.vector
        column = across * BLOCK + own
        padded, plain = Int64(block) * BLOCK, Int64(token) * Int64(arguments.width) + Int64(column)
        inside = [column + start < arguments.width for start in self.starts]

        # The layer's own tensors are cold, so they are fetched while the previous kernel runs.
        pdl.launch_dependents()
        scales = self._read(types.scales, arguments.scales, Int64(column))
        biases = self._read(types.bias, arguments.bias, Int64(column)) if types.bias else []
        factor = read_gain(arguments.gain, self.inbound) * BLOCK**-0.5
        pdl.wait()

        place, when = (plain, inside) if self.inbound else (padded + Int64(own), None)
        values = _floats(types.x, self._read(types.x, arguments.x, place, when))
        factors = [scale * factor for scale in _floats(types.scales, scales)]
        if self.inbound:
            words = scaled_transform(values, factors, part, tile.lanes, types.x)
            address = arguments.out + (padded + Int64(interleaved(own))) * types.x.itemsize
            for offset, some in interleaved_runs(words, self.starts):
                ptx.store("global", address + offset * types.x.itemsize, some, is_wanted)
            return
        values = sylvester(values, part, tile.lanes)
        addends = _floats(types.bias, biases) if types.bias else [Float32(-0.0)] * len(values)
        words = dtypes.to_words(dtypes.OF[types.x], [*map(fma, values, factors, addends)])
        address, count = arguments.out + plain * types.x.itemsize, tile.vector // 2
        for piece, start in enumerate(self.starts):
            some = words[piece * count : (piece + 1) * count]
            ptx.store("global", address + start * types.x.itemsize, some, is_wanted & inside[piece])

    def _read(self, dtype: torch.dtype, base: Int64, place: Int64, when: Any = None) -> list[Int32]:
        """The words of a lane's pieces, with zeros for any that `when` rules out."""
        address, size = base + place * dtype.itemsize, self.tile.vector * dtype.itemsize
        return [
            word
            for piece, start in enumerate(self.starts)
            for word in memory.read("global", address + start * dtype.itemsize, size, when and when[piece])
        ]


def _floats(dtype: torch.dtype, words: list[Int32]) -> list[Float32]:
    return dtypes.to_floats(dtypes.OF[dtype], words)


def scaled_transform(
    values: list[Float32], factors: list[Float32], part: Int32, lanes: int, dtype: torch.dtype
) -> list[Int32]:
    products = [value * factor for value, factor in zip(values, factors, strict=True)]
    return dtypes.to_words(dtypes.OF[dtype], sylvester(products, part, lanes))


def interleaved_runs(words: list[Int32], starts: range) -> list[tuple[int, list[Int32]]]:
    """A lane's words, in as few stores as their places allow. Each comes with its offset, in values."""
    count = len(words) // len(starts)
    places = [interleaved(start + 2 * i) for start in starts for i in range(count)]
    at = dict(zip(places, words, strict=True))
    size = next(size for size in (8, 4, 2) if size - 2 in at)
    return [(first, [at[first + i] for i in range(0, size, 2)]) for first in at if first % size == 0]
