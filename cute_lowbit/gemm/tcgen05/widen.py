"""int8 activations as fp16, for the targets whose `tcgen05` has no integer MMA.

Both operands and every sum are then whole numbers that floats hold exactly. Of each 16 values, the even
ones come first, which is how bytes leave a word most cheaply. An int8 decoder gives fp16 in the same order.
"""

from typing import NamedTuple

import torch

from cute_lowbit.runtime import settings
from cute_lowbit.runtime.arguments import Int, Pointer
from cute_lowbit.runtime.plan import Buffer, Plan, launch
from cute_lowbit.runtime.recipe import Recipe

EXACT_K = 2**15
"""So many products of an int8 and a 2-bit weight stay within 2^23, which leaves fp32 a bit to spare."""
PIECE_VALUES = 16


class Arguments(NamedTuple):
    codes: Pointer
    halves: Pointer
    m: Int
    pieces: Int
    """In a token."""
    pdl: Int


def widened(x: Buffer) -> Plan:
    halves, k = torch.empty_like(x, dtype=torch.float16), x.shape[-1]
    arguments = Arguments(x, halves, x.numel() // k, k // PIECE_VALUES, settings.switches.pdl)
    return launch(Recipe(f"{__name__}_kernel.Widen"), arguments, halves)
