"""How the blocks of a `wgmma` cluster add up their parts of K.

Each block finishes a share of the tokens. A thread sends its sums for the other shares, as they lie in its
registers, to the same thread of the blocks that own them. Nobody waits at a cluster barrier afterwards,
whose memory fence alone takes longer than a small tile's whole exchange.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_lowbit.device import ptx
from cute_lowbit.device.barriers import barrier_at
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.runtime.hardware import WARPGROUP

_FRAGMENT_BYTES = 16

_Fragments = list[list[Any]]
"""[8 tokens][4 sums]"""


class PartialSums(NamedTuple):
    """Shared addresses. The sums arrive as [sender][8 tokens][thread] fragments."""

    sums: Int32
    barrier: Int32


class SplitK:
    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.tile = gemm, gemm.tile
        self.line_bytes = _FRAGMENT_BYTES * WARPGROUP * self.tile.warpgroups

    def own_tokens(self) -> Int32:
        """The last shares may be short, or empty."""
        left = self.tile.tokens - self.gemm.scheduler.rank() * self.tile.share
        return cutlass.max(cutlass.min(left, self.tile.share), 0)

    @cute.jit
    def set_up(self, partial_sums: PartialSums, thread: Int32) -> None:
        """By every thread, before a block barrier. Each must call `open` after it."""
        if thread == 0:
            cute.arch.mbarrier_init(barrier_at(partial_sums.barrier, 0), 1)
            cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()

    @cute.jit
    def open(self, partial_sums: PartialSums, thread: Int32) -> None:
        """Say how much will arrive, and wait until the other blocks' inboxes are set up."""
        if thread == 0:
            size = SplitK.own_tokens(self) * (4 * self.tile.features * (self.tile.split_k - 1))
            cute.arch.mbarrier_arrive_and_expect_tx(barrier_at(partial_sums.barrier, 0), size)
        cute.arch.cluster_wait()

    def add_up(self, partial_sums: PartialSums, thread: Int32, fragments: _Fragments) -> _Fragments:
        """From this block's part of all the tile's sums, the whole of its share."""
        rank, place = self.gemm.scheduler.rank(), partial_sums.sums + thread * _FRAGMENT_BYTES
        count = self.tile.share // 8
        shares = [fragments[owner * count : (owner + 1) * count] for owner in range(self.tile.split_k)]
        for owner, share in enumerate(shares):
            target = ptx.address_in_block(place + self._slot(rank, owner), owner)
            barrier = ptx.address_in_block(partial_sums.barrier, owner)
            for index, fragment in enumerate(share):
                ptx.send(target + index * self.line_bytes, fragment, barrier, when=rank != owner)

        cute.arch.mbarrier_wait(barrier_at(partial_sums.barrier, 0), 0)
        totals = []
        for index in range(count):
            parts = [self._part(place, sender, index, share) for sender, share in enumerate(shares)]
            totals.append([sum(rest, first) for first, *rest in zip(*parts, strict=True)])
        return totals

    def _slot(self, sender: Int32 | int, owner: Int32 | int) -> Int32:
        """A block keeps no room for its own sums."""
        return (sender - Int32(sender > owner)) * (self.tile.share // 8 * self.line_bytes)

    def _part(self, place: Int32, sender: int, index: int, kept: _Fragments) -> list[Any]:
        rank, kind = self.gemm.scheduler.rank(), self.gemm.sum_type
        address = place + self._slot(sender, rank) + index * self.line_bytes
        received = ptx.load("shared", address, 4, kind, when=rank != sender)
        if index >= len(kept):
            return received
        return [
            kind(cutlass.select_(rank == sender, *pair)) for pair in zip(kept[index], received, strict=True)
        ]
