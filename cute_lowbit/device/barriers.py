"""mbarriers, by their shared addresses."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64

from cute_lowbit.device.memory import shared_pointer


def barrier_at(barriers: Int32, slot: Int32 | int) -> cute.Pointer:
    return shared_pointer(Int64, barriers + 8 * slot, 8)


class Barriers(NamedTuple):
    """Shared addresses of the barriers that say when each slot of a ring is full or free."""

    full: Int32
    free: Int32

    @staticmethod
    def at(address: Int32, slots: int) -> "Barriers":
        return Barriers(address, address + 8 * slots)

    def set_up(self, slots: int, fillers: int, emptiers: int) -> None:
        """By one thread."""
        for slot in range(slots):
            cute.arch.mbarrier_init(barrier_at(self.full, slot), fillers)
            cute.arch.mbarrier_init(barrier_at(self.free, slot), emptiers)
