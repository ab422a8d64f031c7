"""Cases for EXL3's whole layer, with its transforms, in the codebook that its converter writes by default."""

import functools

from cute_lowbit.measure import layers
from cute_lowbit.measure.cases import LLAMA_SHAPES, MS, Op


class Layer(layers.Layer):
    tolerance = 2e-3  # Each of the three steps rounds to fp16.


OPS = tuple(
    Op(name, f"EXL3 {bits}-bit layer", functools.partial(Layer, name), LLAMA_SHAPES, MS, sample=name)
    for bits, name in ((3, "exl3_3"), (4, "exl3_4"))
)
