"""The private layout of GPTQ weights, and the reference product on it.

Inputs are sorted by group, and each group is padded to whole *sets*: runs of 16 to 128 columns that
share a scale and a zero point. A unit holds, in this order:

- codes, as [read][lane][word]. A read is four words, or the two that are left at 3 bits. The low halves
  of a lane's words form one bit string, and the high halves another. Field `4 * step + r` of the two
  strings is register r of that step's fragment;
- scales, as [g][set][row g or g + 8];
- zero points, a byte each in the same order, unless all are in the middle of the codes' range.
"""

from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from cute_lowbit.formats.gptq import fields
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.layers import cpu
from cute_lowbit.layers.format import bands
from cute_lowbit.runtime.hardware import WARP

_HALVES = (torch.float16, torch.bfloat16)
_SET_COUNTS = (1, 2, 4, 8)
_BANKS = 32
_STEPS, _READ_WORDS = 8, 4


class Layout(NamedTuple):
    bits: int = 4
    sets: int = 1
    """Per unit."""
    zero_points: bool = False
    scale_dtype: torch.dtype = torch.float16
    scales_fit_both: bool = False
    """Whether fp16 and bf16 each hold every scale exactly."""

    @property
    def set_width(self) -> int:
        return UNIT_K // self.sets

    @property
    def part_bytes(self) -> list[int]:
        """A unit's codes, scales and zero points."""
        values = UNIT_ROWS * self.sets
        return [
            UNIT_ROWS * UNIT_K * self.bits // 8,
            values * self.scale_dtype.itemsize,
            values * self.zero_points,
        ]

    @property
    def unit_bytes(self) -> int:
        return sum(self.part_bytes)


class Columns(NamedTuple):
    """Where a layer's inputs lie in its units."""

    x_map: torch.Tensor | None
    """int32: the input of each column, or -1 for padding. None where column j is input j."""
    set_groups: torch.Tensor
    """int32: the group of each set."""


def encoding(layout: Layout, operand: torch.dtype) -> Encoding:
    """Describe units to the kernels, with the cheapest arithmetic that rounds each weight only once."""
    exact_scales = layout.scale_dtype == operand or layout.scales_fit_both
    if operand == torch.float16:
        route, cost = ("narrow", 13) if exact_scales else ("fp32", 29)
    elif layout.bits < 8 and exact_scales:
        route, cost = "narrow", 15
    elif layout.bits < 8 and layout.scale_dtype == torch.float16:
        route, cost = "split", 19
    else:
        route, cost = "fp32", 29
    options = (("layout", layout), ("route", route))
    registers = (layout.sets - 1) * (4 + 2 * layout.zero_points) + 8 * (layout.bits == 8) + 8 * (cost > 15)
    decoder = f"{__package__}.decoder.GptqDecoder"
    return Encoding(decoder, options, operand, layout.unit_bytes, cost, extra_registers=registers)


@cache
def _cpu_decoder(layout: Layout) -> cpu.Decoder:
    codes = {"BITS": layout.bits, "SETS": layout.sets, "ZERO_POINTS": layout.zero_points}
    scales = {
        "SCALE_BYTES": layout.scale_dtype.itemsize,
        "SCALE_IS_FP16": layout.scale_dtype == torch.float16,
    }
    return cpu.Decoder(__package__, layout.unit_bytes, tuple((codes | scales).items()))


def choose(
    bits: int, groups: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, given: Layout | None = None
) -> tuple[Layout, Columns]:
    """Unless one is given, the layout that spares the gather if any does, and then takes the fewest bytes."""
    fitting = [dtype for dtype in _HALVES if torch.equal(scales.to(dtype).to(scales.dtype), scales)]
    scale_dtype = fitting[0] if fitting and scales.dtype == torch.float32 else scales.dtype
    zero_points = bool((zeros != 2 ** (bits - 1)).any())
    layouts = [Layout(bits, s, zero_points, scale_dtype, len(fitting) == 2) for s in _SET_COUNTS]

    # In NumPy, since PyTorch would wake its threads for these few numbers, and stall if the cores are busy.
    of_inputs = groups.cpu().numpy().astype(np.int64)
    # Order within a group is free. Sorting it by bank spreads each of the gather's reads over the banks.
    order = (of_inputs * _BANKS + np.arange(len(groups)) // 2 % _BANKS).argsort(kind="stable")
    in_order = bool((np.diff(of_inputs) >= 0).all())
    present, sizes = np.unique(of_inputs, return_counts=True)

    def cost(layout: Layout) -> tuple[bool, int]:
        sets = int(_sets_of(sizes, layout).sum())
        gathers = not in_order or bool((sizes[:-1] % layout.set_width).any())
        return gathers, -(-sets // layout.sets) * layout.unit_bytes

    layout = given or min(layouts, key=cost)
    sets, to_device = _sets_of(sizes, layout), partial(torch.tensor, dtype=torch.int32, device=scales.device)
    x_map = to_device(_padded_order(order, sizes, sets * layout.set_width)) if cost(layout)[0] else None
    return layout, Columns(x_map, to_device(present.repeat(sets)))


def common(layouts: Collection[Layout]) -> Layout:
    """One that holds whatever any of these hold. They have the same bits."""
    first, needed = next(iter(layouts)), {each.scale_dtype for each in layouts if not each.scales_fit_both}
    scale_dtype = torch.float32 if len(needed) > 1 else next(iter(needed), first.scale_dtype)
    sets, zero_points = max(each.sets for each in layouts), any(each.zero_points for each in layouts)
    return Layout(first.bits, sets, zero_points, scale_dtype, not needed)


def _sets_of(sizes: np.ndarray, layout: Layout) -> np.ndarray:
    return (sizes + layout.set_width - 1) // layout.set_width


def _padded_order(order: np.ndarray, sizes: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """It ends at the first multiple of 8 that covers the inputs, so a short last group costs no padding."""
    padding = widths - sizes
    columns = np.arange(len(order)) + (padding.cumsum() - padding).repeat(sizes)
    x_map = np.full(columns[-1] // 8 * 8 + 8, -1, np.int32)
    x_map[columns] = order
    return x_map


def _in_stored_order(per_column: torch.Tensor) -> torch.Tensor:
    """Reorder the last axis so that a word holds lane t's columns 2t, 2t + 8, 2t + 1 and 2t + 9 of a step."""
    return per_column.unflatten(-1, (-1, 2, 8)).transpose(-1, -2).flatten(-3)


def _column_inputs(columns: Columns, k: int, layout: Layout) -> torch.Tensor:
    """The input of every column of the units, or -1."""
    inputs = torch.arange(k, device=columns.set_groups.device) if columns.x_map is None else columns.x_map
    units = -(-len(columns.set_groups) // layout.sets)
    return pad(inputs.long(), (0, units * UNIT_K - len(inputs)), value=-1)


def _bands(weights: torch.Tensor, layout: Layout) -> Iterator[tuple[slice, list[torch.Tensor]]]:
    """A few tiles at a time: their features, and views of their codes, scales and zero points.

    Codes are indexed [tile, unit, word], and the others [tile, row half, g, unit, set].
    """
    units = weights.unflatten(1, (-1, layout.unit_bytes))
    for tiles, features in bands(weights, units.shape[1] * UNIT_K):
        codes, scales, zeros = units[tiles].split(layout.part_bytes, dim=2)
        per_set = [scales.view(layout.scale_dtype), zeros][: 1 + layout.zero_points]
        parts = [part.unflatten(2, (8, layout.sets, 2)).permute(0, 4, 2, 1, 3) for part in per_set]
        yield features, [codes.view(torch.int32), *parts]


def _field_places(bits: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """For each register of a lane: the word and bit where its codes start, and masks of their two parts.

    The second part is in the next word. Only 3-bit codes have one.
    """
    start, ones = torch.arange(4 * _STEPS, dtype=torch.int32, device=device) * bits, 2**bits - 1
    shift = start[:, None] % 16
    inside = (0xFFFF >> shift & ones) * 0x10001
    return start // 16, shift, inside, ones * 0x10001 - inside


def _words_of(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """[tile, unit, word] from uint8 [features, columns in stored order]."""
    word, shift, inside, beyond = _field_places(bits, codes.device)
    quads = codes.view(torch.int32).view(len(codes) // UNIT_ROWS, 2, 8, -1, _STEPS, 4)
    quads = quads.permute(4, 1, 0, 3, 2, 5).reshape(_STEPS, 2, -1)  # [step, row half, tile, unit and lane]
    pairs = torch.stack([quads, quads >> 8], 1).flatten(0, 2)
    words = pairs.new_zeros((2 * bits, pairs.shape[1])).index_add_(0, word, (pairs & inside) << shift)
    if 16 % bits:
        words.index_add_(0, (word + 1) % len(words), (pairs & beyond) >> 16 - shift)
    reads = words.view(len(words), len(codes) // UNIT_ROWS, -1, WARP).split(_READ_WORDS)
    return torch.cat([read.permute(1, 2, 3, 0).flatten(2) for read in reads], 2)


def _codes_of(units: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `_words_of`."""
    word, shift, inside, beyond = _field_places(bits, units.device)
    reads = [read.unflatten(2, (WARP, -1)) for read in units.split(WARP * _READ_WORDS, 2)]
    words = torch.cat(reads, 3).flatten(0, 2).T.contiguous()
    pairs = words.index_select(0, word).bitwise_right_shift_(shift).bitwise_and_(inside)
    if 16 % bits:
        pairs |= words.index_select(0, (word + 1) % len(words)) << 16 - shift & beyond
    first, second = pairs.view(_STEPS, 2, 2, len(units), -1, 8, 4).unbind(1)
    return (first | second << 8).permute(2, 1, 4, 3, 0, 5).contiguous().view(torch.uint8)


def _feature_rows(per_feature: torch.Tensor) -> torch.Tensor:
    """[columns, features] -> [features, columns], padded to whole tiles."""
    return pad(per_feature.T, (0, 0, 0, -per_feature.shape[1] % UNIT_ROWS)).contiguous()


def pack(
    qweight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, layout: Layout, columns: Columns
) -> torch.Tensor:
    """uint8 [tiles, units * unit_bytes] from a checkpoint's codes and scales, and true zero points."""
    inputs = _column_inputs(columns, len(qweight) * 32 // layout.bits, layout)
    # Padding repeats the last real column, whose weight is finite with that set's scale.
    real = torch.where(inputs >= 0, torch.arange(len(inputs), device=inputs.device), 0).cummax(0).values
    sources = _in_stored_order(inputs[real])
    set_groups = columns.set_groups[real[:: layout.set_width] // layout.set_width]

    shape = (-(-qweight.shape[1] // UNIT_ROWS), len(inputs) // UNIT_K * layout.unit_bytes)
    weights = qweight.new_empty(shape, dtype=torch.uint8)
    for features, (words, *per_set) in _bands(weights, layout):
        codes = _feature_rows(fields.read_fields(qweight[:, features], layout.bits, sources))
        words.copy_(_words_of(codes, layout.bits))
        for part, values in zip(per_set, (scales, zeros), strict=False):
            part.copy_(_feature_rows(values[set_groups, features]).view(part.shape))
    return weights


def _unpacked(parts: list[torch.Tensor], layout: Layout) -> list[torch.Tensor]:
    """A band's uint8 codes [features, columns in stored order], and scales and zeros [features, sets]."""
    words, *per_set = parts
    codes = _codes_of(words, layout.bits)
    if not layout.zero_points:
        per_set.append(torch.full_like(per_set[0], 2 ** (layout.bits - 1), dtype=torch.uint8))
    return [part.reshape(len(words) * UNIT_ROWS, -1) for part in (codes, *per_set)]


def reordered(weights: torch.Tensor, layout: Layout, order: torch.Tensor) -> torch.Tensor:
    """The units whose output i is output `order[i]` of these. The padding after them stays."""
    unpacked = [_unpacked(parts, layout) for _, parts in _bands(weights, layout)]
    codes, *per_set = (torch.cat(pieces) for pieces in zip(*unpacked, strict=True))
    order = torch.cat([order, torch.arange(len(order), len(codes), device=order.device)])
    result = torch.empty_like(weights)
    for features, (words, *parts) in _bands(result, layout):
        words.copy_(_words_of(codes[order[features]], layout.bits))
        for part, values in zip(parts, per_set, strict=False):
            part.copy_(values[order[features]].view(part.shape))
    return result


def _stored_places(columns: Columns, k: int, layout: Layout) -> torch.Tensor:
    """Where each input lies in a row of codes."""
    return _in_stored_order(_column_inputs(columns, k, layout)).argsort()[-k:]


def input_groups(columns: Columns, k: int, layout: Layout) -> torch.Tensor:
    return columns.set_groups[_stored_places(columns, k, layout) // layout.set_width]


def unpack(
    weights: torch.Tensor,
    qweight: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    layout: Layout,
    columns: Columns,
) -> None:
    """Fill in what `pack` was given, bar the rows of groups that have no input."""
    places = _stored_places(columns, len(qweight) * 32 // layout.bits, layout)
    sets = len(columns.set_groups)
    for features, parts in _bands(weights, layout):
        n = qweight[:, features].shape[1]
        codes, set_scales, set_zeros = (part[:n].T for part in _unpacked(parts, layout))
        qweight[:, features] = fields.write_fields(codes[places], layout.bits)
        scales[columns.set_groups, features] = set_scales[:sets].to(scales.dtype)
        zeros[columns.set_groups, features] = set_zeros[:sets]


def _decoded(parts: list[torch.Tensor], layout: Layout, dtype: torch.dtype) -> torch.Tensor:
    """A band's weights, in stored order: the fp32 product, rounded to `dtype`."""
    codes, scales, zeros = _unpacked(parts, layout)
    sets = codes.float().unflatten(1, (-1, layout.set_width))
    return sets.sub_(zeros.float()[..., None]).mul_(scales.float()[..., None]).flatten(1).to(dtype)


def dequantize(
    weights: torch.Tensor, k: int, layout: Layout, columns: Columns, dtype: torch.dtype
) -> torch.Tensor:
    """[tiles * 16, K], with inputs in their original order."""
    places = _stored_places(columns, k, layout)
    dense = weights.new_empty((len(weights) * UNIT_ROWS, k), dtype=dtype)
    for features, parts in _bands(weights, layout):
        dense[features] = _decoded(parts, layout, dtype).index_select(1, places)
    return dense


def product(
    x: torch.Tensor, weights: torch.Tensor, layout: Layout, bias: torch.Tensor | None, backend: str = "torch"
) -> torch.Tensor:
    """[..., tiles * 16] from gathered `x`, with weights rounded to x's dtype and sums in fp32."""
    if (sums := cpu.product(_cpu_decoder(layout), backend, x, weights)) is not None:
        return (sums if bias is None else sums.add_(bias)).to(x.dtype).view(*x.shape[:-1], -1)
    width = weights.shape[1] // layout.unit_bytes * UNIT_K
    out = x.new_empty((*x.shape[:-1], len(weights) * UNIT_ROWS))
    wide = _in_stored_order(pad(x, (0, width - x.shape[-1]))).float().view(-1, width)
    with torch.autocast(x.device.type, enabled=False):
        for features, parts in _bands(weights, layout):
            sums = wide @ _decoded(parts, layout, x.dtype).float().T
            out.view(len(wide), -1)[:, features] = sums if bias is None else sums + bias[features]
    return out


def random_units(layout: Layout, n: int, k: int, generator: torch.Generator) -> tuple[torch.Tensor, None]:
    """Scales are multiples of 1/128, which every dtype holds."""
    shape = (n // UNIT_ROWS, k // UNIT_K * layout.unit_bytes)
    weights = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    for _, (_, scales, *zeros) in _bands(weights, layout):
        scales.copy_(torch.randint(1, 16, scales.shape, generator=generator) / 128)
        for each in zeros:
            each.bitwise_and_(2**layout.bits - 1)
    return weights, None
