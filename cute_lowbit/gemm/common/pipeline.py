"""The ring of stages that TMA fills."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_lowbit.device import ptx
from cute_lowbit.device.barriers import barrier_at


class PipelineState(NamedTuple):
    """A position in a ring of barriers."""

    slot: Int32
    phase: Int32

    @staticmethod
    def start() -> "PipelineState":
        return PipelineState(Int32(0), Int32(0))

    def after(self, slots: int) -> "PipelineState":
        wraps = self.slot == slots - 1
        return PipelineState(Int32(cutlass.select_(wraps, 0, self.slot + 1)), self.phase ^ Int32(wraps))

    def unless(self, condition: Boolean, other: "PipelineState") -> "PipelineState":
        return PipelineState(
            *(Int32(cutlass.select_(condition, *pair)) for pair in zip(other, self, strict=True))
        )


class Pipeline(NamedTuple):
    """Shared addresses of the stages, and of the barriers that say when each is full or free."""

    x: Int32
    weights: Int32
    full: Int32
    free: Int32

    @staticmethod
    def at(x: Int32, weights: Int32, barriers: Int32, stages: int) -> "Pipeline":
        """`x` has to be aligned to 1024 bytes, for the swizzle."""
        return Pipeline(x, weights, barriers, barriers + 8 * stages)

    def await_full(self, state: PipelineState) -> None:
        cute.arch.mbarrier_wait(barrier_at(self.full, state.slot), state.phase)

    def release(self, slot: Int32, when: Boolean) -> None:
        ptx.emit("mbarrier.arrive.shared::cta.b64 _, [$0]", [], self.free + 8 * slot, when=when)
