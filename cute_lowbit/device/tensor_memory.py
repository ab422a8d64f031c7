"""Blackwell's tensor memory, and the instructions that use it.

An address is `lane << 16 | column`. Warp w reaches only lanes `32 * (w % 4)` and the 31 after them.
A `group` is 1, or 2 for a pair of blocks whose even one multiplies for both.
"""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_lowbit.device import pdl, ptx
from cute_lowbit.device.barriers import barrier_at


def at_lane(lane: Int32 | int) -> Int32 | int:
    return lane << 16


def allocate(result: Int32, columns: int, group: int = 1) -> None:
    """By one warp of each block, before a barrier. The address lands at `result` in shared memory.

    A kernel that holds tensor memory while it waits for one that needs some would wait for ever. So this
    waits for the previous kernel first, and lets the next one start only afterwards.
    """
    pdl.wait()
    ptx.emit(f"tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [$0], {columns}", [], result)
    ptx.emit(f"tcgen05.relinquish_alloc_permit.cta_group::{group}.sync.aligned", [])
    pdl.launch_dependents()
    ptx.emit("tcgen05.fence::before_thread_sync", [])


def free(address: Int32, columns: int, group: int = 1) -> None:
    ptx.emit(f"tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 $0, {columns}", [], address)


def store_fragments(address: Int32, fragments: Sequence[Sequence[Int32]]) -> None:
    """Start storing a decoder's fragments of consecutive steps: 16 lanes, and 8 columns a step."""
    words = [word for fragment in fragments for word in fragment]
    shape = f"16x128b.x{len(words) // 2}"
    ptx.emit(f"tcgen05.st.sync.aligned.{shape}.b32 [$0], {ptx.registers(1, len(words))}", [], address, *words)


def load_fragments(address: Int32, columns: int, kind: type) -> list[list[Any]]:
    """Start loading 16 lanes of sums, as the 16 x 8 fragments that `mma.sync` would leave."""
    count, words = columns // 8, columns // 2
    operands = f"{ptx.registers(0, words)}, [${words}]"
    sums = ptx.emit(f"tcgen05.ld.sync.aligned.16x256b.x{count}.b32 {operands}", [kind] * words, address)
    return [sums[first : first + 4] for first in range(0, words, 4)]


def await_stores() -> None:
    ptx.emit("tcgen05.wait::st.sync.aligned", [])


def await_loads() -> None:
    ptx.emit("tcgen05.wait::ld.sync.aligned", [])


def multiply(opcode: str, sums: Int32, a: Int32, b: tuple[Int32, Int32], shape: Int32, add: Boolean) -> None:
    """By one thread: start `sums = a @ b.T`, or add that. `b` is a descriptor's low and high word."""
    mma = f"{opcode} [$0], [$1], descriptor, $4, $5"
    ptx.emit(
        f"{{ .reg .b64 descriptor; mov.b64 descriptor, {{$2, $3}}; {mma}; }}", [], sums, a, *b, shape, add
    )


def signal_after_mmas(barriers: Int32, slot: Int32, blocks: Int32 | int | None = None) -> None:
    """By the thread that issued them: make one arrival once all its MMAs so far are done.

    A pair's arrives in each of the cluster's `blocks`, which has a bit for each rank.
    """
    commit = "tcgen05.commit.cta_group::{}.mbarrier::arrive::one.shared::cluster"
    if blocks is None:
        ptx.emit(f"{commit.format(1)}.b64 [$0]", [], barriers + 8 * slot)
        return
    to_each = f"{commit.format(2)}.multicast::cluster.b64 [$0], mask"
    ptx.emit(f"{{ .reg .b16 mask; cvt.u16.u32 mask, $1; {to_each}; }}", [], barriers + 8 * slot, blocks)


def signal(barriers: Int32, slot: Int32, lane: Int32 | None = None, block: Int32 | None = None) -> None:
    """By a warp whose loads or stores are done: make an arrival per thread, or given `lane` just one.

    The barrier is this block's, or else that of the cluster's `block`.
    """
    ptx.emit("tcgen05.fence::before_thread_sync", [])
    if lane is not None:
        cute.arch.sync_warp()
    arrives, space = None if lane is None else lane == 0, "cta"
    if block is not None:
        barriers, space = ptx.address_in_block(barriers, block), "cluster"
    ptx.emit(f"mbarrier.arrive.shared::{space}.b64 _, [$0]", [], barriers + 8 * slot, when=arrives)


def await_signal(barriers: Int32, slot: Int32, phase: Int32) -> None:
    """Wait for a barrier's phase, and hold later tcgen05 instructions back until then."""
    cute.arch.mbarrier_wait(barrier_at(barriers, slot), phase)
    fence_after_barrier()


def fence_after_barrier() -> None:
    ptx.emit("tcgen05.fence::after_thread_sync", [])
