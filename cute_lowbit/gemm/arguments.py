"""From buffers to the problem that a mainloop is given."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from cute_lowbit.gemm.fusion import Fusion, GroupArguments, StepArguments, Steps
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding, Problem, pack_dtypes
from cute_lowbit.ops.hadamard_blocks import Side
from cute_lowbit.ops.steps import Gate, Source
from cute_lowbit.runtime.plan import Buffer, buffer

Sample = Callable[[int, int, torch.Generator], tuple[torch.Tensor, torch.Tensor | None]]
"""From N, K and a generator to random weights of ordinary size in an encoding, and their table."""

MAX_SCALE_EDGES = 3
_NO_EDGES = (2**31 - 1,) * MAX_SCALE_EDGES
_SCHEDULERS = f"{__package__}.common.grouped_scheduler"


class Scales(NamedTuple):
    """As `Problem` describes them."""

    tokens: Buffer | None
    features: Buffer
    width: int
    edges: Sequence[int] = ()


class Sorted(NamedTuple):
    """x and the output have their rows in the order of the experts."""

    experts: int
    tokens: int
    tiles: Buffer
    """int32 [1 + most, 4]. The first value counts the tiles in use. Each later row is an expert, its first
    row and its end row, from 1 to `tokens` apart."""

    @property
    def scheduler(self) -> str:
        return f"{_SCHEDULERS}.SortedScheduler"

    @property
    def most_tiles(self) -> int:
        return len(self.tiles) - 1

    def arguments(self) -> GroupArguments:
        return GroupArguments(self.tiles, self.experts, id_bytes=0, fan_out=1, first_tile=0)


class Routed(NamedTuple):
    """Output row r is expert `ids[r]` on row `r // fan_out` of x. An id out of range writes nothing."""

    experts: int
    ids: Buffer
    fan_out: int

    @property
    def tokens(self) -> int:
        return 1

    @property
    def scheduler(self) -> str:
        return f"{_SCHEDULERS}.RoutedScheduler"

    @property
    def most_tiles(self) -> int:
        return self.ids.numel()

    def arguments(self) -> GroupArguments:
        return GroupArguments(self.ids, self.experts, self.ids.itemsize, self.fan_out, first_tile=0)


class Order(NamedTuple):
    """A permutation of the features, both ways, as int32."""

    x_map: Buffer
    places: Buffer
    """The inverse: where each one goes."""


class Operands(NamedTuple):
    """`out[..., N] = x[..., K] @ weights.T + bias`.

    A token of x is a multiple of 16 bytes. N is a multiple of 16, and K no wider than the weights' units.
    `out`, `bias` and the scales may each be bf16, fp16 or fp32.
    """

    x: Buffer
    weights: Buffer
    out: Buffer
    bias: Buffer | None = None
    table: Buffer | None = None
    scales: Scales | None = None
    weights_static: bool = True
    """Whether all that has no row for each token may be read before the previous kernel has ended."""
    after_pre_pass: bool = False
    """Whether a small kernel has just made x. Blocks then find some SMs free before others, so each takes
    an SM to itself; otherwise two would land on the first ones."""
    source: Source = Source()
    gate: Gate | None = None
    """It halves the output's width. Each half of the weights is a multiple of 16 rows."""
    residual: Buffer | None = None
    order: Order | None = None
    """Of the output's features."""
    groups: Sorted | Routed | None = None
    """The weights, bias and feature scales then hold each expert's rows in turn."""
    transform: Side | None = None
    """Of the sums, as `hadamard_blocks.outbound` does it, with no gate or order. A kernel that takes it in
    uses `scales` and `bias` instead, which have to come to the same."""

    @property
    def m(self) -> int:
        return self.out.shape[:-1].numel()

    @property
    def n(self) -> int:
        return self.out.shape[-1] * (2 if self.gate else 1)

    @property
    def k(self) -> int:
        return (self.x if self.source.x_map is None else self.source.x_map).shape[-1]

    @property
    def static(self) -> tuple[Buffer | None, ...]:
        held = (self.weights, self.table, self.bias, self.scales.features if self.scales else None)
        return (*held * self.weights_static, *self.source.static)

    @property
    def has_steps(self) -> bool:
        return bool(self.gate or self.order) or self.residual is not None

    def with_codes(self, codes: Buffer, scales: Buffer | None) -> "Operands":
        assert self.scales is not None
        return self._replace(x=codes, scales=self.scales._replace(tokens=scales))

    def fusion(self) -> Fusion:
        steps = Steps(self.out.dtype, self.gate, self.residual is not None, self.order is not None)
        return Fusion(
            self.source.kind(self.x.dtype) if self.source else None,
            steps if self.has_steps else None,
            self.groups.scheduler if self.groups else None,
            self.transform is not None,
        )

    def problem(self) -> Problem:
        token_scales, feature_scales, width, edges = self.scales or (None, None, self.n, ())
        first, second, third = (*edges, *_NO_EDGES)[:MAX_SCALE_EDGES]
        # A source's scale never leaves the kernel.
        scaled_as = buffer(1, dtype=torch.float32) if self.source.quantiser else token_scales
        places = self.order.places if self.order else None
        return Problem(
            x=self.x,
            weights=self.weights,
            table=self.table,
            out=self.out,
            token_scales=token_scales,
            feature_scales=feature_scales,
            bias=self.bias,
            m=self.m,
            n=self.n,
            x_pitch=self.k * (1 if self.source.quantiser else self.x.itemsize),
            weight_pitch=self.weights.nbytes
            * UNIT_ROWS
            // (self.n * (self.groups.experts if self.groups else 1)),
            dtypes=pack_dtypes(
                out=self.out, token_scales=scaled_as, feature_scales=feature_scales, bias=self.bias
            ),
            scale_width=width,
            scale_edges=(first, second, third),
            weights_static=self.weights_static,
            source=self.source.arguments() if self.source else (),
            steps=StepArguments(self.residual, places) if self.has_steps else (),
            groups=self.groups.arguments() if self.groups else (),
        )


class Matrix(NamedTuple):
    """A layer that is one product, as the kernels take it. N and K include any padding."""

    encoding: Encoding
    n: int
    k: int
    """Of x, before any `x_map`."""
    weights: Buffer
    sample: Sample
    bias: Buffer | None = None
    table: Buffer | None = None
    scales: Scales | None = None
    x_map: Buffer | None = None
    quantiser: torch.dtype | None = None
    """As in `Source`."""

    def operands(self, x: Buffer, out: Buffer, **others: Any) -> Operands:
        """For an x that is neither gathered nor quantised yet, unless the others name a `source`."""
        others = {"source": Source(None, self.x_map, self.quantiser), **others}
        return Operands(x, self.weights, out, self.bias, self.table, self.scales, **others)
