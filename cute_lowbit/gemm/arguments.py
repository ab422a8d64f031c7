"""From buffers to the problem that a mainloop is given."""

from collections.abc import Sequence
from typing import NamedTuple

from cute_lowbit.gemm.spec import UNIT_ROWS, Problem, pack_dtypes
from cute_lowbit.runtime.plan import Buffer

MAX_SCALE_EDGES = 3
_NO_EDGES = (2**31 - 1,) * MAX_SCALE_EDGES


class Scales(NamedTuple):
    """As `Problem` describes them."""

    tokens: Buffer | None
    features: Buffer
    width: int
    edges: Sequence[int] = ()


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
    """Whether all but x and the tokens' scales may be read before the previous kernel has ended."""
    after_pre_pass: bool = False
    """Whether a small kernel has just made x. Blocks then find some SMs free before others, so each takes
    an SM to itself; otherwise two would land on the first ones."""

    @property
    def m(self) -> int:
        return self.x.shape[:-1].numel()

    @property
    def static(self) -> tuple[Buffer | None, ...]:
        held = (self.weights, self.table, self.bias, self.scales.features if self.scales else None)
        return held if self.weights_static else ()

    def problem(self) -> Problem:
        n = self.out.shape[-1]
        token_scales, feature_scales, width, edges = self.scales or (None, None, n, ())
        first, second, third = (*edges, *_NO_EDGES)[:MAX_SCALE_EDGES]
        return Problem(
            x=self.x,
            weights=self.weights,
            table=self.table,
            out=self.out,
            token_scales=token_scales,
            feature_scales=feature_scales,
            bias=self.bias,
            m=self.m,
            n=n,
            x_pitch=self.x.shape[-1] * self.x.itemsize,
            weight_pitch=self.weights.nbytes * UNIT_ROWS // n,
            dtypes=pack_dtypes(
                out=self.out, token_scales=token_scales, feature_scales=feature_scales, bias=self.bias
            ),
            scale_width=width,
            scale_edges=(first, second, third),
            weights_static=self.weights_static,
        )
