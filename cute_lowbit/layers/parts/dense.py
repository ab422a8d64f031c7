"""Parts of dense layers, which a checkpoint may leave among the packed ones."""

from collections.abc import Sequence
from typing import Any

import torch

from cute_lowbit.layers.parts.interface import join_alike, joined_biases, pick, take_columns, take_rows


def _dense_layer(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.detach())
    if bias is not None:
        layer.bias = torch.nn.Parameter(bias.detach())
    return layer


@take_columns.register
def _dense_columns(layer: torch.nn.Linear, runs: Sequence[range]) -> torch.nn.Linear:
    return _dense_layer(pick(layer.weight, runs), pick(layer.bias, runs))


@take_rows.register
def _dense_rows(layer: torch.nn.Linear, inputs: range, with_bias: bool) -> torch.nn.Linear:
    return _dense_layer(pick(layer.weight, [inputs], 1), layer.bias if with_bias else None)


@join_alike.register
def _join_dense(first: torch.nn.Linear, layers: Sequence[Any]) -> torch.nn.Linear:
    biases = [layer.bias for layer in layers]
    return _dense_layer(torch.cat([layer.weight for layer in layers]), joined_biases(biases, layers))
