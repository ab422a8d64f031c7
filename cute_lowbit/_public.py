"""Where each public name lives."""

# ruff: noqa: F401
from cute_lowbit.checkpoints import from_pretrained
from cute_lowbit.layers.bitlinear import BitLinear
from cute_lowbit.layers.gptq import GPTQLinear
from cute_lowbit.layers.trellis import TrellisLinear
from cute_lowbit.ops.bitnet import bitlinear_fused_int8xint2, pack_int2, quantize_activations, unpack_int2
from cute_lowbit.ops.bits import packbits, unpackbits
from cute_lowbit.ops.bits_segments import segment_packbits
from cute_lowbit.ops.q4_matrix import Q4Matrix
from cute_lowbit.ops.qtip_decode import decode_compressed
from cute_lowbit.sim import SimulationError, simulate
