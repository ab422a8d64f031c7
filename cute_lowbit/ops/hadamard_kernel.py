"""Hadamard transforms, with their scales. `ops.hadamard` says what they compute.

A run of inputs is an array [row of H][fold][column], and the transform acts on each axis alone. A block
makes one fold of the output, so blocks never wait for each other, and each reads the whole run:

1. a few lanes per row add up its folds, with the signs of the block's own row of Sylvester's matrix;
2. they transform the columns by butterflies, in registers and then by shuffles;
3. tensor cores multiply by H. Each fp32 value goes in as the sum of two bf16, which keeps 16 bits.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, Int64

from cute_lowbit.device import dtypes, memory, pdl, ptx
from cute_lowbit.device.memory import shared_base
from cute_lowbit.ops.hadamard import Arguments, HadamardTile, Part, Transform
from cute_lowbit.ops.hadamard_matrices import WORD_BITS
from cute_lowbit.runtime.arguments import dsl_types
from cute_lowbit.runtime.hardware import WARP, ceil_div

_BF16_ONES = 0x3F803F80
_FP32_ONE = 0x3F800000
_PATCH_ROWS = 16
# An MMA sums over 16 halves, which are 8 rows.
_STEP_ROWS = 8
_EARLY_SCALES = 64


class _Run(NamedTuple):
    """Where a block works. Each address is that of its run's first element."""

    x: Int64
    scales: Int64
    bias: Int64
    out: Int64
    signs: Int64
    gain: Int64
    fold: Int32


class _Patch(NamedTuple):
    """A warp's 16 rows of output, as one lane sees them. Each list is for its rows g and g + 8."""

    column: Int32
    """The warp's first."""
    places: list[Int32]
    inside: list[Any]
    signs: list[list[Int32]]
    scales: list[list[Int32]]
    biases: list[list[Int32]]


def _read(dtype: torch.dtype, base: Int64, place: Int32, count: int, skip: int = 0, when: Any = None) -> list:
    address = base + Int64(place * dtype.itemsize) + skip * dtype.itemsize
    return memory.read("global", address, count * dtype.itemsize, when)


def _floats(dtype: torch.dtype, words: list[Int32], count: int) -> list[Float32]:
    return dtypes.to_floats(dtypes.OF[dtype], words)[:count]


def _sign(negative: Int32) -> Float32:
    """-1 where the lowest bit is set, and else 1."""
    return ptx.bitcast(negative << 31 | _FP32_ONE, Float32)


def fma(first: Float32, second: Float32, addend: Float32) -> Float32:
    return ptx.compute("fma.rn.f32", Float32, first, second, addend)


def _butterflies(values: list[Float32]) -> list[Float32]:
    if len(values) == 1:
        return values
    middle = len(values) // 2
    pairs = list(zip(_butterflies(values[:middle]), _butterflies(values[middle:]), strict=True))
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]


def sylvester(values: list[Float32], part: Int32, lanes: int) -> list[Float32]:
    """Transform what `lanes` neighbours hold together, without normalising. This is lane `part`."""
    values = _butterflies(values)
    for bit in range(lanes.bit_length() - 1):
        sign = _sign(part >> bit)
        values = [fma(sign, value, cute.arch.shuffle_sync_bfly(value, 1 << bit)) for value in values]
    return values


def read_gain(address: Int64, inbound: bool) -> Float32:
    """On the way out it is the reciprocal, which for a power of two is a subtraction."""
    gain = ptx.load("global", address, 1, Float32)[0]
    return gain if inbound else ptx.bitcast(2 * _FP32_ONE - ptx.bitcast(gain, Int32), Float32)


def _two_bf16(value: Float32) -> Int32:
    head = ptx.bitcast(ptx.bitcast(value, Int32) & ptx.bits(0xFFFF0000), Float32)
    return ptx.pack_pair(BFloat16, head, value - head)


class Hadamard:
    def __init__(self, transform: Transform, tile: HadamardTile, parts: int) -> None:
        self.transform, self.tile, self.parts = transform, tile, parts
        self.layout = dsl_types(Arguments)._replace(parts=(dsl_types(Part),) * parts)
        self.order, self.threads = transform.order, tile.threads(transform.order)
        self.row_length = transform.width // self.order
        self.folds = self.row_length // tile.columns
        # A lane holds `vector` columns side by side, at each of these offsets.
        self.vector = min(tile.columns // tile.lanes, 4)
        self.offsets = range(0, tile.columns, self.vector * tile.lanes)
        # A patch is `mmas` of 8 columns each, interleaved so that a lane's outputs are side by side.
        self.warps, row_patches = self.threads // WARP, ceil_div(self.order, _PATCH_ROWS)
        self.mmas = next((n for n in (4, 2) if row_patches * (tile.columns // (8 * n)) >= self.warps), 1)
        self.outputs = min(2 * self.mmas, tile.columns)
        self.column_patches = ceil_div(tile.columns, 8 * self.mmas)
        self.patches = row_patches * self.column_patches

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        grid, smem = [arguments.runs * self.folds, self.parts], self.order * self.tile.pitch
        pdl.launch(self.kernel(arguments), arguments.pdl, stream, grid, self.threads, smem)

    @cute.kernel
    def kernel(self, arguments: Arguments) -> None:
        thread = Int32(cute.arch.thread_idx()[0])
        warp, lane = thread >> 5, thread & 31
        run = self._locate(arguments)
        row, part = ptx.divide(thread, self.tile.lanes)
        # Spare threads repeat the last row, so that every lane can take part in a shuffle.
        place = cutlass.min(row, self.order - 1) * self.row_length + part * self.vector

        # The layer's own tensors are cold, so they are fetched while the previous kernel runs.
        pdl.launch_dependents()
        early_scales = self._early_scales(run, place)
        first_patch = self._open(run, cutlass.min(warp, self.patches - 1), lane)
        factor = read_gain(run.gain, self.transform.inbound) * self.transform.width**-0.5
        pdl.wait()

        self._stage(sylvester(self._add_folds(run, place, early_scales), part, self.tile.lanes), row, part)
        cute.arch.sync_threads()
        if warp < self.patches:
            self._finish(run, first_patch, factor, lane)
        if cutlass.const_expr(self.patches > self.warps):
            for index in cutlass.range(warp + self.warps, self.patches, self.warps, unroll=1):
                self._finish(run, self._open(run, index, lane), factor, lane)

    def _locate(self, arguments: Arguments) -> _Run:
        wanted = self.transform
        index, fold = ptx.divide(Int32(cute.arch.block_idx()[0]), self.folds)
        token, run = ptx.divide(index, arguments.runs_per_token)
        part, feature = arguments.parts[0], Int64(run * wanted.width)
        for number, other in enumerate(arguments.parts[1:], 1):
            part = ptx.select_fields(Int32(cute.arch.block_idx()[1]) == number, other, part)
        first_out = Int64(token) * Int64(arguments.out_pitch) + Int64(part.column) + feature
        return _Run(
            x=part.x + Int64(index) * wanted.width * wanted.x.itemsize,
            scales=part.scales + feature * wanted.scales.itemsize,
            bias=part.bias + feature * (wanted.bias.itemsize if wanted.bias else 0),
            out=part.out + first_out * wanted.x.itemsize,
            signs=part.signs,
            gain=part.gain,
            fold=fold,
        )

    def _read_fold(self, dtype: torch.dtype, base: Int64, place: Int32, fold: int) -> list[Int32]:
        skips = [fold * self.tile.columns + offset for offset in self.offsets]
        return [word for skip in skips for word in _read(dtype, base, place, self.vector, skip)]

    def _early_scales(self, run: _Run, place: Int32) -> list[list[Int32]]:
        """The input's scales, for as many folds as registers can spare."""
        folds = min(self.folds, _EARLY_SCALES * self.tile.lanes // self.tile.columns) * self.transform.inbound
        return [self._read_fold(self.transform.scales, run.scales, place, fold) for fold in range(folds)]

    def _add_folds(self, run: _Run, place: Int32, early_scales: list[list[Int32]]) -> list[Float32]:
        """Half of the folds at a time, as a tree: each level has one sign, from a bit of the block's fold."""
        wanted, count = self.transform, self.tile.columns // self.tile.lanes
        loaded = [self._read_fold(wanted.x, run.x, place, fold) for fold in range(self.folds)]

        def total(first: int, size: int) -> list[Float32]:
            if size > 1:
                half = size // 2
                sign = _sign(run.fold >> half.bit_length() - 1)
                pairs = zip(total(first, half), total(first + half, half), strict=True)
                return [fma(sign, second, lower) for lower, second in pairs]
            values = _floats(wanted.x, loaded[first], count)
            if not wanted.inbound:
                return values
            early = first < len(early_scales)
            words = early_scales[first] if early else self._read_fold(wanted.scales, run.scales, place, first)
            return [v * scale for v, scale in zip(values, _floats(wanted.scales, words, count), strict=True)]

        return total(0, self.folds)

    def _stage(self, values: list[Float32], row: Int32, part: Int32) -> None:
        address = shared_base() + row * self.tile.pitch + part * (4 * self.vector)
        when = row < self.order if self.threads > self.order * self.tile.lanes else None
        for index, offset in enumerate(self.offsets):
            words = [_two_bf16(value) for value in values[index * self.vector : (index + 1) * self.vector]]
            ptx.store("shared", address + 4 * offset, words, when)

    def _open(self, run: _Run, index: Int32, lane: Int32) -> _Patch:
        """Start loading what a patch needs. Past an edge, the last row and column stand in."""
        wanted, sign_words = self.transform, ceil_div(self.order, WORD_BITS)
        down, across = ptx.divide(index, self.column_patches)
        column = across * (8 * self.mmas)
        own_column = column + (lane & 3) * (2 * self.mmas)
        rows = [down * _PATCH_ROWS + (lane >> 2) + lower for lower in (0, 8)]
        inside = [(row < self.order) & (own_column < self.tile.columns) for row in rows]
        rows = [cutlass.min(row, self.order - 1) for row in rows]
        offset = run.fold * self.tile.columns + cutlass.min(own_column, self.tile.columns - self.outputs)
        places = [row * self.row_length + offset for row in rows]

        def read(dtype: torch.dtype | None, base: Int64) -> list[list[Int32]]:
            return [_read(dtype, base, place, self.outputs) for place in places] if dtype else []

        signs = [
            [_read(torch.int32, run.signs, row * sign_words, 1, word)[0] for word in range(sign_words)]
            for row in rows
        ]
        scales = [] if wanted.inbound else read(wanted.scales, run.scales)
        return _Patch(column, places, inside, signs, scales, read(wanted.bias, run.bias))

    def _mix_rows(self, patch: _Patch, lane: Int32) -> list[list[Float32]]:
        """For rows g and g + 8, the lane's outputs."""
        t = lane & 3
        column = cutlass.min(patch.column + (lane >> 2) * self.mmas, self.tile.columns - self.mmas)
        address = shared_base() + t * self.tile.pitch + 4 * column
        signs = [[ptx.shift_right(word, t) for word in words] for words in patch.signs]
        sums = [[Float32(0)] * 4 for _ in range(self.mmas)]
        for first in range(0, self.order, _STEP_ROWS):
            rows = (first, first + _STEP_ROWS // 2)
            a = [self._signed_ones(words, row) for row in rows for words in signs]
            b = zip(*(self._staged(address, row, t) for row in rows), strict=True)
            sums = [ptx.mma(BFloat16, a, pair, before) for pair, before in zip(b, sums, strict=True)]
        return [[each[lower + odd] for odd in (0, 1) for each in sums][: self.outputs] for lower in (0, 2)]

    def _signed_ones(self, words: list[Int32], index: int) -> Int32:
        """An entry of H as two bf16. One product moves its bit to both signs."""
        word, bit = words[index // WORD_BITS], index % WORD_BITS
        chosen = ptx.shift_right(word, bit // 16 * 16) & 1 << bit % 16
        return chosen * ptx.bits(dtypes.both(0x8000) >> bit % 16) + _BF16_ONES

    def _staged(self, address: Int32, row: int, t: Int32) -> list[Int32]:
        """Row `row + t`, or zeros past the last."""
        if row >= self.order:
            return [Int32(0)] * self.mmas
        when = t < self.order - row if row + 4 > self.order else None
        return ptx.load("shared", address + row * self.tile.pitch, self.mmas, when=when)

    def _finish(self, run: _Run, patch: _Patch, factor: Float32, lane: Int32) -> None:
        wanted = self.transform
        for which, sums in enumerate(self._mix_rows(patch, lane)):
            values = [value * factor for value in sums]
            if not wanted.inbound:
                scales = _floats(wanted.scales, patch.scales[which], self.outputs)
                values = [value * scale for value, scale in zip(values, scales, strict=True)]
            if wanted.bias is not None:
                biases = _floats(wanted.bias, patch.biases[which], self.outputs)
                values = [value + bias for value, bias in zip(values, biases, strict=True)]
            size = wanted.x.itemsize
            words = dtypes.to_words(dtypes.OF[wanted.x], values)
            address = run.out + Int64(patch.places[which] * size)
            memory.write("global", address, words, self.outputs * size, patch.inside[which])
