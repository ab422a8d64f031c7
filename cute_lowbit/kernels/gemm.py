"""What every mainloop shares: its arguments, its decoder and its part in dependent launch."""

import importlib
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from cute_lowbit.formats.encoding import Encoding
from cute_lowbit.kernels import geometry
from cute_lowbit.kernels.decoders import Decoder

OPERANDS = {torch.int8: cutlass.Int8, torch.float16: cutlass.Float16, torch.bfloat16: cutlass.BFloat16}


class Problem(NamedTuple):
    """`out[m, n] = sum(x[m] * weights[n]) / token_scales[m] * feature_scales[segment(n)] + bias[n]`."""

    x: Int64
    weights: Int64
    table: Int64
    out: Int64
    token_scales: Int64
    feature_scales: Int64
    bias: Int64
    m: Int32
    n: Int32
    x_pitch: Int32
    """Bytes per token."""
    weight_pitch: Int32
    """Bytes per tile of 16 features."""
    dtypes: Int32
    """Two bits each, lowest first, for out, token_scales, feature_scales and bias."""
    scale_width: Int32
    scale_edges: tuple[Int32, Int32, Int32]
    """`segment(n)` is `n // scale_width`, plus one for every edge that n has reached."""
    settled: Int32
    """Whether all inputs but x and token_scales are older than the previous kernel, and may be read early."""


class Placement(NamedTuple):
    """How a grid meets the GPU. The results don't depend on it."""

    sm_count: Int32
    dependent_launch: Int32
    least_shared_bytes: Int32
    """For a streaming block to ask for, so that no second one of its kernel lands on the same SM."""


class Gemm:
    """A mainloop around a decoder. Weights are the MMA's A operand, and tokens its N side."""

    def __init__(self, encoding: Encoding, tile: Any) -> None:
        module, name = encoding.decoder.split(".")
        decoder_class = getattr(importlib.import_module(f"cute_lowbit.kernels.decoders.{module}"), name)
        self.encoding = encoding
        self.tile = tile
        self.operand = OPERANDS[encoding.operand]
        self.decoder: Decoder = decoder_class(self.operand, **dict(encoding.options))
        self.sum_type = Int32 if self.operand is cutlass.Int8 else cutlass.Float32
        self.unit_x_bytes = geometry.unit_x_bytes(encoding)
        self.unit_steps = self.unit_x_bytes // geometry.STEP_BYTES

    @cute.jit
    def __call__(
        self,
        x: Int64,
        weights: Int64,
        table: Int64,
        out: Int64,
        token_scales: Int64,
        feature_scales: Int64,
        bias: Int64,
        m: Int32,
        n: Int32,
        x_pitch: Int32,
        weight_pitch: Int32,
        dtypes: Int32,
        scale_width: Int32,
        first_edge: Int32,
        second_edge: Int32,
        third_edge: Int32,
        settled: Int32,
        sm_count: Int32,
        dependent_launch: Int32,
        least_shared_bytes: Int32,
        stream: CUstream,
    ) -> None:
        addresses = (x, weights, table, out, token_scales, feature_scales, bias)
        edges = (first_edge, second_edge, third_edge)
        problem = Problem(*addresses, m, n, x_pitch, weight_pitch, dtypes, scale_width, edges, settled)
        self.launch(problem, Placement(sm_count, dependent_launch, least_shared_bytes), stream)

    def launch(self, problem: Problem, placement: Placement, stream: CUstream) -> None:
        raise NotImplementedError


def shared_base() -> Int32:
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint())
