"""How the pieces of a tile whose K was cut are added up, with no block ever waiting for another.

Each warp leaves its sums in scratch and draws a ticket. The warpgroup that draws the last one adds all the
pieces, in the order of K, and goes on to the epilogue.

Scratch is allocated for each call, so streams and graphs share none. `device.tickets` spares clearing it.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from cute_lowbit.device import ptx
from cute_lowbit.device.tickets import Ticket
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.scheduler import Work, pieces
from cute_lowbit.gemm.spec import TICKET_BYTES, Schedule
from cute_lowbit.runtime.hardware import WARP, WARPGROUP, ceil_div

_WARPS = WARPGROUP // WARP
_FRAGMENT_BYTES = 16
_LINE_BYTES = _FRAGMENT_BYTES * WARPGROUP

Sums = list[list[list[Any]]]
"""[16 features][8 tokens][4 sums]"""


class Meeting(NamedTuple):
    """One thread's view of a cut tile. The sums lie as [piece][warpgroup][8 tokens][16 features][thread]."""

    ticket: Int64
    sums: Int64
    """This thread's first, in the first piece."""
    piece: Int32
    pieces: Int32
    tokens: Int32
    """Those that the tile stores. The others' sums stay behind."""


class StreamK:
    def __init__(self, gemm: Gemm, warpgroups: int, batches: int = 1) -> None:
        """With more `batches`, fewer loads are in flight, and hold fewer registers."""
        self.sum_type, self.batches = gemm.sum_type, batches
        self.piece_bytes = 4 * gemm.tile.tokens * gemm.tile.features
        self.group_bytes = self.piece_bytes // warpgroups

    def meeting(self, schedule: Schedule, work: Work, group: Int32 | int, thread: Int32) -> Meeting:
        count = pieces(schedule)
        tile = schedule.scratch + Int64(work.place * (TICKET_BYTES + count * self.piece_bytes))
        sums = TICKET_BYTES + group * self.group_bytes + thread * _FRAGMENT_BYTES
        return Meeting(
            tile + Int64(8 * group), tile + Int64(sums), work.piece, count, work.end_token - work.token
        )

    def _starts_from_own(self, meeting: Meeting) -> Boolean:
        """The first two floats give the same sum in either order, and integers all do."""
        return meeting.piece < 2 if self.sum_type is Float32 else Boolean(True)

    @cute.jit
    def is_last(
        self, meeting: Meeting, thread: Int32, barrier: Int32, save: cutlass.Constexpr[Callable], job: tuple
    ) -> Boolean:
        """By a warpgroup. It calls `save(*job)`, unless it is the last and can add the others to its own."""
        warps = _WARPS * meeting.pieces
        [seen] = ptx.emit("ld.acquire.gpu.global.b64 $0, [$1]", [Int64], meeting.ticket)
        ticket = Ticket(meeting.ticket, thread & 31 == 0, seen)
        others_are_done = Ticket.lacked(ticket, _WARPS, warps)
        last = _votes_are(WARPGROUP, barrier, others_are_done & self._starts_from_own(meeting))
        if not last:
            Ticket.mark(ticket)
            save(*job)
            cute.arch.sync_warp()
            last = _votes_are(1, barrier, Ticket.draws_last(ticket, warps))
        Ticket.wipe(ticket, when=last & (thread == 0))
        return last

    def save(self, meeting: Meeting, sums: Sums, token: Int32 | int = 0) -> None:
        """`sums` are those of the tile's tokens from `token` on."""
        for row, group, address in self._places(meeting, meeting.piece, sums, token):
            wanted = 8 * group < meeting.tokens - token
            ptx.store("global.cg", address, sums[row][group], when=wanted)

    def add_up(self, meeting: Meeting, sums: Sums, token: Int32 | int = 0) -> Sums:
        """From this piece's sums, those of all K."""
        groups = len(sums[0])
        step = ceil_div(groups, self.batches)
        batches = [
            self._add_batch(meeting, [row[first : first + step] for row in sums], token + 8 * first)
            for first in range(0, groups, step)
        ]
        return [list(chain(*row)) for row in zip(*batches, strict=True)]

    @cute.jit
    def _add_batch(self, meeting: Meeting, sums: Sums, token: Int32 | int) -> Sums:
        own, loads = meeting.piece, meeting.pieces - 1
        if not self._starts_from_own(meeting):
            own, loads = meeting.pieces, meeting.pieces
            sums = self._zeros(sums)
        for index in cutlass.range(loads, unroll=1):
            sums = self._plus(meeting, index + Int32(index >= own), sums, token)
        return sums

    def _zeros(self, sums: Sums) -> Sums:
        return [[[self.sum_type(-0.0 if self.sum_type is Float32 else 0)] * 4 for _ in row] for row in sums]

    def _plus(self, meeting: Meeting, piece: Int32, sums: Sums, token: Int32 | int) -> Sums:
        totals = [list(row) for row in sums]
        for row, group, address in self._places(meeting, piece, sums, token):
            loaded = ptx.load("global.cg", address, 4, self.sum_type)
            totals[row][group] = [a + b for a, b in zip(sums[row][group], loaded, strict=True)]
        return totals

    def _places(self, meeting: Meeting, piece: Int32, sums: Sums, token: Int32 | int) -> Iterator[tuple]:
        start = meeting.sums + Int64(piece * self.piece_bytes + token * (len(sums) * _LINE_BYTES // 8))
        for group in range(len(sums[0])):
            for row in range(len(sums)):
                yield row, group, start + (group * len(sums) + row) * _LINE_BYTES


def _votes_are(wanted: int, barrier: Int32, vote: Boolean) -> Boolean:
    """A barrier of the warpgroup, which counts its threads' votes."""
    [count] = ptx.emit(f"bar.red.popc.u32 $0, $1, {WARPGROUP}, $2", [Int32], barrier, vote)
    # Or the assembler fears that the warp diverges, and keeps the mainloop off the uniform registers.
    return ptx.emit("vote.sync.all.pred $0, $1, 0xffffffff", [Boolean], count == wanted)[0]
