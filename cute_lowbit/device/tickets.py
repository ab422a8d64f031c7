"""How blocks meet without waiting: each leaves its results in scratch, and the last to do so goes on.

Nothing clears scratch. So a ticket of 8 bytes counts only while its upper 56 bits hold a mark that is NaN in
every float type. The first to find the mark missing puts it there, and the last wipes it out.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from cute_lowbit.device import ptx

MARK = 0x7FF9_FFA7_7FD3_FF00


class Ticket(NamedTuple):
    """For up to 255 blocks, or warps. One thread of each `leads`."""

    address: Int64
    leads: Boolean
    seen: Int64

    @staticmethod
    def look_at(address: Int64, leads: Boolean) -> "Ticket":
        """Any time after the dependent launch's wait. Early, its latency is hidden."""
        [seen] = ptx.emit("ld.relaxed.gpu.global.b64 $0, [$1]", [Int64], address, when=leads)
        return Ticket(address, leads, seen)

    def is_last(self, blocks: Int32 | int, threads: int) -> Boolean:
        """By a whole block, after its stores. The last may load the others' from "global.cg"."""
        self.mark()
        cute.arch.sync_threads()
        last = self.draws_last(blocks)
        self.wipe(when=last)
        return ptx.emit(f"bar.red.popc.u32 $0, 0, {threads}, $1", [Int32], last)[0] != 0

    def mark(self) -> None:
        """Before it is drawn, with anything in between."""
        unmarked = self.leads & (self.seen & Int64(-256) != Int64(MARK))
        swap = "atom.relaxed.gpu.global.cas.b64 $0, [$1], $2, $3"
        ptx.emit(swap, [Int64], self.address, self.seen, Int64(MARK), when=unmarked)

    def draws_last(self, count: Int32 | int) -> Boolean:
        """Draw, as one of so many. It is false where a thread doesn't lead."""
        [drawn] = ptx.emit(
            "atom.acq_rel.gpu.global.add.u64 $0, [$1], 1", [Int64], self.address, when=self.leads
        )
        return drawn == Int64(MARK) + Int64(count) - 1

    def lacked(self, missing: int, count: Int32) -> Boolean:
        """Whether just so many of `count` had yet to draw, when it was looked at."""
        return self.seen == Int64(MARK) + Int64(count) - missing

    def wipe(self, when: Boolean) -> None:
        ptx.emit("st.relaxed.gpu.global.b64 [$0], $1", [], self.address, Int64(0), when=when)
