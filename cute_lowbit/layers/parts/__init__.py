"""Cutting layers along N or K, and joining them along N. Every result is a new layer of the same class."""

# Importing a format's file registers its layer.
from cute_lowbit.layers.parts import bitnet, dense, gptq, qtip  # noqa: F401
from cute_lowbit.layers.parts.interface import join, take_columns, take_rows

__all__ = ["join", "take_columns", "take_rows"]
