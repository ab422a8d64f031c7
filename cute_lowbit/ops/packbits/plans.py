"""The three operations on rows and segments of bits. Each fills its last tensor, which is not empty."""

from typing import NamedTuple

import torch

from cute_lowbit.ops.packbits import reference
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.arguments import Int, Long, Pointer
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, launch, resized
from cute_lowbit.runtime.recipe import Recipe

# Threads in a block, and the 16-byte loads that each has in flight. Tuned on an H100.
PACK_BLOCK = (256, 2)
SEGMENT_BLOCK = (256, 4)
UNPACK_THREADS = 256

MAX_SEGMENTS = 2**31 - 2**11
"""The search for a segment counts in int32, and may overshoot by a block's threads."""
# Rows that end inside a byte are packed as segments from this length on; shorter ones are padded.
_LONG_ROW = 512


class PackArguments(NamedTuple):
    x: Pointer
    y: Pointer
    length: Long
    is_float: Int
    big: Int
    pdl: Int


class SegmentArguments(NamedTuple):
    x: Pointer
    indptr: Pointer
    output_indptr: Pointer
    y: Pointer
    length: Long
    size: Long
    segments: Int
    wide: Int
    output_wide: Int
    is_float: Int
    big: Int
    pdl: Int


class UnpackArguments(NamedTuple):
    y: Pointer
    x: Pointer
    size: Long
    length: Long
    big: Int
    pdl: Int


@operation(writes=["y"], unaligned=["x"])
def pack_rows(choice: Choice, x: Buffer, big: bool, y: Buffer) -> Plan:
    if choice.for_kernels is None:
        return call(lambda x, y: y.copy_(reference.pack(x, big)), (x, y))
    length, size = x.shape[-1], y.shape[-1]
    rows = x.numel() // length
    is_ragged = rows > 1 and length % 8 != 0
    if is_ragged and length >= _LONG_ROW:
        starts = buffer(rows + 1, dtype=torch.int64), buffer(rows + 1, dtype=torch.int64)
        offsets = call(
            lambda x: [torch.arange(rows + 1, device=x.device) * n for n in (length, size)], (x,), *starts
        )
        return offsets + pack_segments.plan(choice, x, *starts, big, y)
    plan = resized(x, 8 * size if is_ragged else length)
    arguments = PackArguments(
        plan.result, y, plan.result.numel(), x.is_floating_point(), big, settings.switches.pdl
    )
    return plan + launch(Recipe(f"{__package__}.pack_kernel.PackBits", (x.itemsize, *PACK_BLOCK)), arguments)


@operation(writes=["y"], unaligned=["x", "indptr", "output_indptr"])
def pack_segments(
    choice: Choice, x: Buffer, indptr: Buffer, output_indptr: Buffer, big: bool, y: Buffer
) -> Plan:
    if choice.for_kernels is None:
        return call(reference.pack_segments, (x, indptr, output_indptr, y, big))
    sizes = (x.numel(), y.numel(), len(indptr) - 1)
    kinds = (indptr.itemsize == 8, output_indptr.itemsize == 8, x.is_floating_point())
    arguments = SegmentArguments(x, indptr, output_indptr, y, *sizes, *kinds, big, settings.switches.pdl)
    return launch(
        Recipe(f"{__package__}.segments_kernel.PackSegments", (x.itemsize, *SEGMENT_BLOCK)), arguments
    )


@operation(writes=["x"], unaligned=["y"])
def unpack_rows(choice: Choice, y: Buffer, big: bool, x: Buffer) -> Plan:
    length = x.shape[-1]
    if choice.for_kernels is None:
        return call(lambda y, x: x.copy_(reference.unpack(y, big, length)), (y, x))
    # The kernel knows one run, so each of several rows is unpacked in whole bytes.
    is_one_run = x.numel() == length
    plan = resized(y, y.shape[-1] if is_one_run else reference.packed_size(length))
    whole = x if is_one_run or length % 8 == 0 else x.new_empty((*x.shape[:-1], 8 * plan.result.shape[-1]))
    arguments = UnpackArguments(
        plan.result, whole, plan.result.numel(), whole.numel(), big, settings.switches.pdl
    )
    plan += launch(Recipe(f"{__package__}.unpack_kernel.UnpackBits", (UNPACK_THREADS,)), arguments)
    return plan if whole is x else plan + call(lambda x, whole: x.copy_(whole[..., :length]), (x, whole))


def every_kernel(choice: Choice) -> list[Plan]:
    y, offsets = buffer(1, dtype=torch.uint8), buffer(2, dtype=torch.int64)
    plans = [unpack_rows.plan(choice, y, True, buffer(8, dtype=torch.uint8))]
    for x in (buffer(8, dtype=dtype) for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)):
        plans += [
            pack_rows.plan(choice, x, True, y),
            pack_segments.plan(choice, x, offsets, offsets, True, y),
        ]
    return plans
