"""Low-bit LLM weights, multiplied without being expanded in memory."""

from cute_lowbit.layers.bitlinear import BitLinear
from cute_lowbit.layers.gptq import GPTQLinear
from cute_lowbit.ops.bitnet import bitlinear_fused_int8xint2, pack_int2, quantize_activations, unpack_int2
from cute_lowbit.sim import SimulationError, simulate

__all__ = [
    "BitLinear",
    "GPTQLinear",
    "SimulationError",
    "bitlinear_fused_int8xint2",
    "pack_int2",
    "quantize_activations",
    "simulate",
    "unpack_int2",
]
