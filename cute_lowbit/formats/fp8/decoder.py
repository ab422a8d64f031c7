"""FP8 weights to fp16 or bf16. `layout` describes the layout."""

from typing import Any, NamedTuple

from cutlass import Float16, Float32, Int32

from cute_lowbit.device import memory, ptx, small_floats
from cute_lowbit.formats.fp8.layout import WEIGHT_BYTES
from cute_lowbit.gemm.common.decoder import Decoder
from cute_lowbit.runtime.hardware import WARP

_READ_BYTES = 16


class _Share(NamedTuple):
    words: list[Int32]
    scales: list[Float32]
    """The block's, or none."""


class Fp8Decoder(Decoder):
    """Weights are exact, unless they meet a block's scale: that product is taken in fp32 and then rounded."""

    def __init__(self, operand: Any, by_block: bool) -> None:
        super().__init__(operand)
        self.by_block = by_block

    def load(self, unit: Int32, lane: Int32, table: Int32) -> _Share:
        first, reads = unit + lane * _READ_BYTES, range(0, WEIGHT_BYTES, WARP * _READ_BYTES)
        return _Share(
            [word for read in reads for word in memory.read("shared", first + read, _READ_BYTES)],
            ptx.load("shared", unit + WEIGHT_BYTES, 1, Float32) if self.by_block else [],
        )

    def fragment(self, loaded: _Share, step: int) -> list[Int32]:
        dtype, words = Float16 if self.by_block else self.operand, loaded.words[2 * step : 2 * step + 2]
        pairs = [pair for word in words for pair in small_floats.from_e4m3(dtype, word)]
        if not self.by_block:
            return pairs
        scaled = ([value * loaded.scales[0] for value in ptx.unpack_pair(Float16, pair)] for pair in pairs)
        return [ptx.pack_pair(self.operand, *values) for values in scaled]
