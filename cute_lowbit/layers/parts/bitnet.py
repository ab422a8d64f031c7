"""Parts of a `BitLinear`."""

from collections.abc import Sequence
from typing import Any

import torch

from cute_lowbit.layers.bitlinear import BitLinear
from cute_lowbit.layers.parts.interface import join_alike, joined_biases, pick, take_columns, take_rows


def _ternary_like(
    layer: BitLinear, w: torch.Tensor, scales: torch.Tensor, segments: list[int], **options: Any
) -> BitLinear:
    """`scales` are per feature. They are kept so only where they vary within a segment."""
    options |= {"quantises_in_fp32": layer._quantises_in_fp32, "backend": layer.backend}
    parts = scales.split(segments)
    if all((part == part[0]).all() for part in parts):
        scales, options["segments"] = torch.stack([part[0] for part in parts]), segments
    return BitLinear._from_ternary(w, scales, **options)


@take_columns.register
def _ternary_columns(layer: BitLinear, runs: Sequence[range]) -> BitLinear:
    w, scales, bias = (pick(t, runs) for t in (layer._ternary(), layer._feature_scales(), layer._bias))
    return _ternary_like(layer, w, scales, segments=[len(run) for run in runs], bias=bias, norm=layer.norm)


@take_rows.register
def _ternary_rows(layer: BitLinear, inputs: range, with_bias: bool) -> BitLinear:
    """Without the norm, which spans all of the inputs."""
    w, bias = (
        pick(layer._ternary(), [inputs], 1),
        pick(layer._bias, [range(layer.out_features)]) if with_bias else None,
    )
    return _ternary_like(layer, w, layer._feature_scales(), segments=layer._segment_widths(), bias=bias)


@join_alike.register
def _join_ternary(first: BitLinear, layers: Sequence[BitLinear]) -> BitLinear | None:
    if any((x.norm, x._quantises_in_fp32) != (first.norm, first._quantises_in_fp32) for x in layers):
        return None
    return _ternary_like(
        first,
        torch.cat([layer._ternary() for layer in layers]),
        torch.cat([layer._feature_scales() for layer in layers]),
        segments=[width for layer in layers for width in layer._segment_widths()],
        bias=joined_biases([layer._bias for layer in layers], layers),
        norm=first.norm,
    )
