"""A block makes one token's activations, as a `Source` says, with the token in its registers."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64

from cute_lowbit.device import dtypes, ptx, reduce
from cute_lowbit.device.dtypes import PIECE_VALUES
from cute_lowbit.ops import gather_kernel
from cute_lowbit.ops.hadamard_blocks import BLOCK, BlockTile, interleaved
from cute_lowbit.ops.hadamard_blocks_kernel import LaneTransform, Scaling
from cute_lowbit.ops.hadamard_kernel import read_gain
from cute_lowbit.ops.quantize_kernel import Quantiser
from cute_lowbit.ops.steps import SourceArguments, SourceKind
from cute_lowbit.runtime.hardware import WARP

Pieces = list[list[Int32]]


class Share(NamedTuple):
    """A thread's pieces of the token, with what it could fetch before the previous kernel had ended."""

    thread: Int32
    width: Int32
    starts: list[Int32]
    """The first value of each piece."""
    gains: Pieces
    inputs: Pieces
    scalings: list[Scaling]


class RowSource:
    """Each of `threads` holds `count` pieces. Only a source that does nothing may have part of a token."""

    def __init__(self, kind: SourceKind, threads: int, count: int) -> None:
        self.kind, self.threads, self.count = kind, threads, count
        self.dtype = dtypes.OF[kind.dtype]
        self.quantiser = Quantiser(kind.dtype, kind.quantiser) if kind.quantiser else None
        self.transform = LaneTransform(BlockTile(PIECE_VALUES, threads), kind.dtype, torch.float16)

    def prefetch(self, source: SourceArguments, thread: Int32, width: Int32, part: Int32 | int = 0) -> Share:
        starts = [((part * self.count + i) * self.threads + thread) * PIECE_VALUES for i in range(self.count)]
        share = Share(thread, width, starts, [], [], [])
        pieces = [cutlass.min(start, width - 1) >> 3 for start in starts * self.kind.gathers]
        if self.kind.transforms:
            gain = read_gain(source.gain, inbound=True)
            share = share._replace(
                scalings=[Scaling(each, [], gain) for each in self.load(share, source.scales)]
            )
        return share._replace(
            gains=self.load(share, source.gains) if self.kind.normalises else [],
            inputs=[gather_kernel.piece_inputs(source.x_map, piece) for piece in pieces],
        )

    def load(self, share: Share, row: Int64) -> Pieces:
        return [ptx.load("global", row + Int64(2 * at), 4, when=at < share.width) for at in share.starts]

    def store(self, share: Share, space: str, row: Int64 | Int32, pieces: Pieces) -> None:
        for at, words in zip(share.starts, pieces, strict=True):
            if self.kind.transforms:
                first = row + 2 * (at & -BLOCK | interleaved(at))
                for index, word in enumerate(words):
                    ptx.store(space, first + 2 * interleaved(2 * index), [word], when=at < share.width)
                continue
            offset = at * (4 * len(words) // PIECE_VALUES)
            ptx.store(space, row + type(row)(offset), words, when=at < share.width)

    def make(
        self, source: SourceArguments, share: Share, pieces: Pieces, scratch: Int32, row: Int32
    ) -> tuple[Pieces, list[Float32]]:
        """The activations, and the scale of codes. A gather reads the shared `row` until the next barrier."""
        if self.kind.normalises:
            pieces = self._normalised(source, share, pieces, scratch)
        if self.kind.gathers:
            self.store(share, "shared", row, pieces)
            cute.arch.sync_threads()
            pieces = [gather_kernel.pick(row, inputs) for inputs in share.inputs]
        if self.kind.transforms:
            pairs = zip(pieces, share.scalings, strict=True)
            pieces = [self.transform.inbound(*pair, share.thread) for pair in pairs]
        if not self.quantiser:
            return pieces, []
        largest = self.quantiser.largest(pieces, Int32(0))
        scale = self.quantiser.scale(largest, share.thread, self.threads, scratch + 4 * WARP)
        return [self.quantiser.codes(words, scale) for words in pieces], [scale]

    def _normalised(self, source: SourceArguments, share: Share, pieces: Pieces, scratch: Int32) -> Pieces:
        values = [dtypes.to_floats(self.dtype, words) for words in pieces]
        squares = reduce.sum_over_lanes(sum(x * x for piece in values for x in piece), WARP)
        mean = sum(reduce.of_each_warp(squares, share.thread, self.threads, scratch))
        mean *= ptx.reciprocal(Float32(share.width))
        factor = ptx.rsqrt(mean + source.eps)

        def scaled(piece: list[Float32], gains: list[Int32]) -> list[Float32]:
            pairs = zip(piece, dtypes.to_floats(self.dtype, gains), strict=True)
            return [x * factor * (gain + source.offset) for x, gain in pairs]

        return [dtypes.to_words(self.dtype, piece) for piece in map(scaled, values, share.gains)]
