"""The shape of a Hadamard kernel. Free of the DSL, so that the runtime can choose it."""

from typing import NamedTuple

import torch

from cute_lowbit.kernels.geometry import WARP, ceil_div


class Transform(NamedTuple):
    """What is computed; see `ops.qtip_transforms.scaled_hadamard`."""

    width: int
    order: int
    inbound: bool
    x: torch.dtype
    """Also the output's."""
    scales: torch.dtype
    bias: torch.dtype | None


class HadamardTile(NamedTuple):
    """A block makes `columns` outputs in each of the dense factor's rows, with `lanes` threads to a row."""

    columns: int
    lanes: int

    def threads(self, order: int) -> int:
        return WARP * ceil_div(order * self.lanes, WARP)

    @property
    def pitch(self) -> int:
        """Bytes per row in shared memory. Eight words of padding spread an MMA's operand over all banks."""
        return 4 * (self.columns + 8)
