"""What a product's kernel can do beyond multiplying, and the arguments that each part takes."""

from typing import NamedTuple

import torch

from cute_lowbit.ops.steps import Gate, SourceKind
from cute_lowbit.runtime.arguments import Int, Pointer


class Steps(NamedTuple):
    """What becomes of the sums once they are rounded to the 16-bit `dtype`, in this order."""

    dtype: torch.dtype
    gate: Gate | None
    """The weights are then the gate's rows and the up projection's, and a kernel takes 16 of each in turn."""
    adds: bool
    scatters: bool


class StepArguments(NamedTuple):
    residual: Pointer
    places: Pointer
    """int32: where each feature goes in the output."""


class GroupArguments(NamedTuple):
    """Each tile of tokens meets one of `count` matrices, which lie one after another."""

    table: Pointer
    """The tiles of `Sorted` tokens, or the ids of `Routed` ones."""
    count: Int
    id_bytes: Int
    fan_out: Int
    first_tile: Int
    """Of 16 features. A kernel sets it to that of the group at hand."""


class Fusion(NamedTuple):
    """A kernel is compiled for one, and takes the arguments of only those parts that it has."""

    source: SourceKind | None = None
    steps: Steps | None = None
    scheduler: str | None = None
    """The dotted name of one for groups."""
    transforms: bool = False
    """Whether each 128 features of the sums go through Sylvester's matrix, before their scales."""

    @property
    def gate(self) -> Gate | None:
        return self.steps.gate if self.steps else None


PLAIN = Fusion()
