"""Decoders turn packed words into MMA fragments. They are all that a mainloop knows of a format."""

from abc import ABC, abstractmethod
from typing import Any

from cutlass import Int32, Int64


class Decoder(ABC):
    """Reads one unit (16 rows x 128 columns, see `gemm.spec`) from shared memory.

    A *step* is 32 bytes of K, which is what one MMA takes on every architecture. For lane
    `4 * g + t`, the four registers of a step's fragment hold bytes `4t..4t+3` of: row g; row g + 8;
    row g, 16 bytes further on; row g + 8, 16 bytes further on.
    """

    gain = 1
    """A power of two by which decoded weights exceed the true ones. The epilogue divides it out.

    It is read before tracing, when the DSL does not yet know the target.
    """

    def __init__(self, operand: Any) -> None:
        self.operand = operand

    def fill_table(self, table: Int32, source: Int64, thread: Int32, threads: int) -> None:  # noqa: B027
        """Fill the block's `table_bytes` of shared memory; a barrier follows."""

    @abstractmethod
    def load(self, unit: Int32, lane: Int32, table: Int32) -> Any:
        """Read this lane's share of the unit at a shared address into registers.

        A loop may carry the result, so it holds only run-time values, in any lists and tuples.
        """

    @abstractmethod
    def fragment(self, loaded: Any, step: int) -> list[Int32]:
        """Decode one step from what `load` returned, without reading the unit again."""


class ScaledDecoder(Decoder):
    """For a block-scaled MMA, which takes 4-bit codes as they are, 64 to a step.

    Within a block the inputs may come in any order that the format's quantiser gives the activations too.
    """

    @abstractmethod
    def scales(self, unit: Int32, row: Int32) -> list[Int32]:
        """Read one row's scales, four to a word, the first in the lowest byte."""
