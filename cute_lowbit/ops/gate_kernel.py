"""A gated activation and a residual, on words of two 16-bit floats."""

import math
from typing import Any

from cutlass import Float32, Int32

from cute_lowbit.device import dtypes, ptx
from cute_lowbit.ops.steps import Gate

# 0.5 (1 + tanh(u)) is sigmoid(2 u).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def gated(gate: Gate, dtype: Any, gates: list[Int32], ups: list[Int32]) -> list[Int32]:
    pairs = zip(dtypes.to_floats(dtype, gates), dtypes.to_floats(dtype, ups), strict=True)
    return dtypes.to_words(dtype, [_gated(gate, *pair) for pair in pairs])


def added(dtype: Any, words: list[Int32], residual: list[Int32]) -> list[Int32]:
    return [dtypes.add2(dtype, *pair) for pair in zip(words, residual, strict=True)]


def _gated(gate: Gate, value: Float32, up: Float32) -> Float32:
    if gate.activation == "relu2":
        positive = _at_least(value, 0)
        return positive * positive * up
    if gate.activation == "gelu_tanh":
        return value * _sigmoid(value, _GELU_LINEAR + _GELU_CUBIC * value * value) * up
    if gate.activation == "swiglu_oai":
        value, up = _at_most(value, gate.limit), _at_least(_at_most(up, gate.limit), -gate.limit)
        return value * _sigmoid(value, gate.alpha) * (up + 1)
    return value * _sigmoid(value, 1) * up


def _sigmoid(value: Float32, slope: Any) -> Float32:
    return ptx.reciprocal(1 + ptx.exp2(value * (slope * -math.log2(math.e))))


def _at_least(value: Float32, bound: float) -> Float32:
    return ptx.compute("max.NaN.f32", Float32, value, Float32(bound))


def _at_most(value: Float32, bound: float) -> Float32:
    return ptx.compute("min.NaN.f32", Float32, value, Float32(bound))
