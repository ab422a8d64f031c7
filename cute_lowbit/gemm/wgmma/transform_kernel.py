"""A Hadamard transform of each token's 128 sums, on the tensor cores.

It is one more unit of K. Its activations are the sums, rounded and put in the stage that was read last, and
its weights are signs. Being linear, it comes before the pieces of a cut K are added up.
"""

from typing import Any

import cutlass
from cutlass import Int32

from cute_lowbit.device import dtypes, ptx
from cute_lowbit.gemm.common.smem import SWIZZLE_BYTES

_ONES = {cutlass.Float16: 0x3C00, cutlass.BFloat16: 0x3F80}
_SIGNS = 0x80008000


def stage_sums(operand: Any, sums: list[list[Any]], stage: Int32, group: Int32, thread: Int32) -> None:
    """A warpgroup's [8 tokens][4 sums] fill one of the stage's two boxes, swizzled as TMA would have."""
    lane, box = thread & 31, stage + group * (8 * len(sums) * SWIZZLE_BYTES)
    token, chunk = lane & 7 | lane >> 1 & 8, thread >> 4 & 6 | lane >> 3 & 1
    address = box + token * SWIZZLE_BYTES + 16 * (chunk ^ lane & 7)
    for first in range(0, len(sums), 2):
        words = dtypes.to_words(operand, [*sums[first], *sums[first + 1]])
        ptx.store_matrices_transposed(address + 8 * first * SWIZZLE_BYTES, words)
    ptx.emit("fence.proxy.async.shared::cta", [])


def hadamard_signs(operand: Any, group: Int32, thread: Int32, step: int) -> list[Int32]:
    """A fragment of Sylvester's matrix, which is -1 where row and column share an odd number of bits."""
    row, column = group << 6 | thread >> 1 & 48 | thread >> 2 & 7, 16 * step | 2 * (thread & 3)
    is_odd = ptx.compute("popc.b32", Int32, row & column) & 1
    word = ptx.bits(dtypes.both(_ONES[operand])) ^ is_odd * ptx.bits(_SIGNS) ^ row << 31
    return [word, word, word, word ^ ptx.bits(_SIGNS)]
