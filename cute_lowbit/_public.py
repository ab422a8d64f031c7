"""Where each public name lives."""

# ruff: noqa: F401
from cute_lowbit.checkpoints import from_pretrained, register
from cute_lowbit.formats.bitnet.functions import (
    bitlinear_fused_int8xint2,
    pack_int2,
    quantize_activations,
    unpack_int2,
)
from cute_lowbit.formats.gptq.q4_matrix import Q4Matrix
from cute_lowbit.formats.qtip.decode import decode_compressed
from cute_lowbit.formats.registry import (
    BitLinear,
    EXL3Linear,
    FP4Linear,
    FP8Linear,
    GPTQLinear,
    TrellisLinear,
)
from cute_lowbit.layers.experts import Experts
from cute_lowbit.ops.packbits.rows import packbits, unpackbits
from cute_lowbit.ops.packbits.segments import segment_packbits
from cute_lowbit.sim import SimulationError, simulate
