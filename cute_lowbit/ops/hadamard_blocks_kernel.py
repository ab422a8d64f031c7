"""Hadamard transforms of 128 values. `ops.hadamard_blocks` says what they compute.

A few lanes share a block, and work in fp32: butterflies in registers, and then by shuffles.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cute_lowbit.device import dtypes, memory, pdl, ptx
from cute_lowbit.ops.gate_kernel import added, gated
from cute_lowbit.ops.hadamard_blocks import (
    BLOCK,
    Arguments,
    BlockTile,
    Kind,
    Part,
    RouteArguments,
    interleaved,
)
from cute_lowbit.ops.hadamard_kernel import fma, read_gain, sylvester
from cute_lowbit.runtime.arguments import dsl_types


class Scaling(NamedTuple):
    """A lane's share of a side's static tensors."""

    scales: list[Int32]
    biases: list[Int32]
    gain: Float32


class LaneTransform:
    """The arithmetic of lane `lane` of those that share a block, on the words that a tile gives it."""

    def __init__(self, tile: BlockTile, dtype: torch.dtype, scales: torch.dtype) -> None:
        self.lanes, self.dtype, self.scales = tile.lanes, dtypes.OF[dtype], dtypes.OF[scales]

    def inbound(self, words: list[Int32], scaling: Scaling, lane: Int32) -> list[Int32]:
        pairs = zip(dtypes.to_floats(self.dtype, words), self._factors(scaling), strict=True)
        # With its rounding named, the assembler can't merge a product into the butterflies as it pleases.
        scaled = [ptx.compute("mul.rn.f32", Float32, *pair) for pair in pairs]
        return dtypes.to_words(self.dtype, sylvester(scaled, lane, self.lanes))

    def outbound(self, words: list[Int32], scaling: Scaling, lane: Int32, bias: Any) -> list[Int32]:
        values = sylvester(dtypes.to_floats(self.dtype, words), lane, self.lanes)
        biases = dtypes.to_floats(dtypes.OF[bias], scaling.biases) if bias else [Float32(-0.0)] * len(values)
        return dtypes.to_words(self.dtype, [*map(fma, values, self._factors(scaling), biases)])

    def _factors(self, scaling: Scaling) -> list[Float32]:
        factor = scaling.gain * BLOCK**-0.5
        return [scale * factor for scale in dtypes.to_floats(self.scales, scaling.scales)]


class _Place(NamedTuple):
    """Where a lane works, in one part. Addresses are those of its first value."""

    scaling: Scaling
    padded: Int64
    column: Int32
    """In the plain rows."""
    inside: Boolean
    """Whether its values are more than padding."""


class BlockHadamard:
    def __init__(self, kind: Kind, tile: BlockTile) -> None:
        self.kind, self.tile = kind, tile
        self.transform = LaneTransform(tile, kind.dtype, kind.scales)
        self.per_group = tile.threads // tile.lanes
        self.interleaved_places = [2 * interleaved(pair) for pair in range(0, tile.vector, 2)]
        routes = dsl_types(RouteArguments) if kind.is_routed else ()
        self.layout = dsl_types(Arguments)._replace(parts=(dsl_types(Part),) * kind.parts, routes=routes)

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        grid = [(arguments.blocks + (self.per_group - 1)) // self.per_group]
        pdl.launch(self.kernel(arguments), arguments.pdl, stream, grid, self.tile.threads)

    @cute.kernel(preprocess=False)
    def kernel(self, arguments: Arguments) -> None:
        kind = self.kind
        block, lane = ptx.divide(Int32(cute.arch.thread_idx()[0]), self.tile.lanes)
        block += Int32(cute.arch.block_idx()[0]) * self.per_group
        # Spare lanes repeat the last block, so that every lane can take part in a shuffle.
        is_wanted = block < arguments.blocks
        row, across = ptx.divide(cutlass.min(block, arguments.blocks - 1), arguments.blocks_per_token)
        plain_row, expert = row, Int32(0)
        if kind.is_routed and kind.inbound:
            # So the product, and the transform after it, find the routes final from their start.
            pdl.wait()
            plain_row = ptx.quotient(row, arguments.routes.fan_out)
        pdl.launch_dependents()
        if kind.is_routed:
            expert, is_known = _expert(arguments.routes, row)
            is_wanted &= is_known

        # The layer's own tensors are cold, so they are fetched while the previous kernel runs.
        if kind.gate:
            places = [self._open(part, row, across, expert, lane) for part in arguments.parts]
        else:
            part = _part_of(arguments.parts, across)
            places = [self._open(part, row, across - part.first_block, expert, lane)]
        pdl.wait()

        first = Int64(plain_row) * Int64(arguments.pitch) + Int64(places[0].column)
        if kind.inbound:
            self._go_in(arguments, places[0], first, lane, is_wanted)
        else:
            self._go_out(arguments, places, first, lane, is_wanted)

    def _open(self, part: Part, row: Int32, block: Int32, expert: Int32, lane: Int32) -> _Place:
        kind, own = self.kind, lane * self.tile.vector
        column, width = block * BLOCK + own, Int64(part.width + (BLOCK - 1) & -BLOCK)
        feature = Int64(expert) * width + Int64(column)
        scaling = Scaling(
            self._read(kind.scales, part.scales, feature),
            self._read(kind.bias, part.bias, feature) if kind.bias else [],
            read_gain(part.gain + Int64(4 * expert), kind.inbound),
        )
        place = Int64(row) * width + Int64(block * BLOCK + (interleaved(own) if kind.interleaves else own))
        return _Place(scaling, part.padded + 2 * place, part.first_column + column, column < part.width)

    def _go_in(self, arguments: Arguments, place: _Place, first: Int64, lane: Int32, is_wanted: Any) -> None:
        words = self._read(self.kind.dtype, arguments.plain, first, place.inside)
        words = self.transform.inbound(words, place.scaling, lane)
        if not self.kind.interleaves:
            return ptx.store("global", place.padded, words, is_wanted)
        for offset, word in zip(self.interleaved_places, words, strict=True):
            ptx.store("global", place.padded + offset, [word], is_wanted)

    def _go_out(
        self, arguments: Arguments, places: list[_Place], first: Int64, lane: Int32, is_wanted: Any
    ) -> None:
        kind, dtype, inside = self.kind, self.transform.dtype, places[0].inside
        sums = [self._read_padded(place.padded) for place in places]
        residual = self._read(kind.dtype, arguments.residual, first, inside) if kind.adds else []
        outs = [
            self.transform.outbound(s, p.scaling, lane, kind.bias) for s, p in zip(sums, places, strict=True)
        ]
        words = gated(kind.gate, dtype, *outs) if kind.gate else outs[0]
        words = added(dtype, words, residual) if kind.adds else words
        ptx.store("global", arguments.plain + 2 * first, words, is_wanted & inside)

    def _read(self, dtype: torch.dtype, base: Int64, first: Int64, when: Any = None) -> list[Int32]:
        return memory.read("global", base + first * dtype.itemsize, self.tile.vector * dtype.itemsize, when)

    def _read_padded(self, address: Int64) -> list[Int32]:
        if not self.kind.interleaves:
            return ptx.load("global", address, self.tile.vector // 2)
        return [ptx.load("global", address + offset)[0] for offset in self.interleaved_places]


def _part_of(parts: Sequence[Part], block: Int32) -> Part:
    found = parts[0]
    for part in parts[1:]:
        found = ptx.select_fields(block >= part.first_block, part, found)
    return found


def _expert(routes: RouteArguments, row: Int32) -> tuple[Int32, Boolean]:
    """The first stands in for one that is out of range."""
    expert, is_known = memory.read_id(routes.ids, routes.id_bytes, row, routes.experts)
    return ptx.either(is_known, expert, 0), is_known
