"""Cutting layers along N or K, and joining them along N. Every result is a new layer of the same class."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import torch
from torch.nn.functional import pad

from cute_lowbit.formats import bitnet, gptq, qtip
from cute_lowbit.formats.encoding import UNIT_ROWS
from cute_lowbit.layers.base import kernel_vector
from cute_lowbit.layers.bitlinear import BitLinear
from cute_lowbit.layers.gptq import GPTQLinear
from cute_lowbit.layers.trellis import TrellisLinear

_WORD_BITS = 32


@singledispatch
def take_columns(layer: Any, runs: Sequence[range]) -> Any:
    """The layer that gives those outputs, one run after another."""
    raise TypeError(f"a {type(layer).__name__} can't be cut")


@singledispatch
def take_rows(layer: Any, inputs: range, with_bias: bool) -> Any:
    """The layer that takes only those inputs."""
    raise TypeError(f"a {type(layer).__name__} can't be cut")


def join(layers: Sequence[Any]) -> Any:
    """One layer that gives all their outputs side by side, or None where the format doesn't allow it."""
    first = layers[0]
    if any(type(layer) is not type(first) or layer.in_features != first.in_features for layer in layers):
        return None
    return _join(first, layers)


@singledispatch
def _join(first: Any, layers: Sequence[Any]) -> Any:
    return None


def _pick(values: torch.Tensor | None, runs: Sequence[range], dim: int = 0) -> Any:
    return (
        None if values is None else torch.cat([values.narrow(dim, run.start, len(run)) for run in runs], dim)
    )


def _joined_biases(biases: Sequence[torch.Tensor | None], layers: Sequence[Any]) -> torch.Tensor | None:
    some = next((bias for bias in biases if bias is not None), None)
    if some is None:
        return None
    pairs = zip(biases, (layer.out_features for layer in layers), strict=True)
    return torch.cat([some.new_zeros(n) if bias is None else bias[:n] for bias, n in pairs])


# Dense layers, which a checkpoint may leave among the packed ones.


def _dense_layer(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.detach())
    if bias is not None:
        layer.bias = torch.nn.Parameter(bias.detach())
    return layer


@take_columns.register
def _dense_columns(layer: torch.nn.Linear, runs: Sequence[range]) -> torch.nn.Linear:
    return _dense_layer(_pick(layer.weight, runs), _pick(layer.bias, runs))


@take_rows.register
def _dense_rows(layer: torch.nn.Linear, inputs: range, with_bias: bool) -> torch.nn.Linear:
    return _dense_layer(_pick(layer.weight, [inputs], 1), layer.bias if with_bias else None)


@_join.register
def _join_dense(first: torch.nn.Linear, layers: Sequence[Any]) -> torch.nn.Linear:
    biases = [layer.bias for layer in layers]
    return _dense_layer(torch.cat([layer.weight for layer in layers]), _joined_biases(biases, layers))


# BitNet.


def ternary_layer(
    w: torch.Tensor,
    ws: torch.Tensor,
    *,
    segments: Sequence[int] | None = None,
    bias: torch.Tensor | None = None,
    quantises_in_fp32: bool = False,
    **options: Any,
) -> BitLinear:
    """From int8 [N, K] weights of any shape."""
    n, k = w.shape
    more_rows, more_columns = -n % UNIT_ROWS, -k % bitnet.K_MULTIPLE
    if segments:
        segments = [*segments[:-1], segments[-1] + more_rows]
    elif ws.numel() > 1:
        ws = pad(ws, (0, more_rows))
    if more_rows or more_columns:
        w = pad(w, (0, more_columns, 0, more_rows))
    layer = BitLinear(bitnet.pack(w), ws, segments=segments, bias=kernel_vector(bias, len(w)), **options)
    layer.in_features, layer.out_features = k, n
    layer._quantises_in_fp32 = quantises_in_fp32
    return layer


def ternary_weights(layer: BitLinear) -> torch.Tensor:
    return bitnet.unpack(layer._weights, layer._fragment_layout)[: layer.out_features, : layer.in_features]


def segments_of(layer: Any) -> list[int]:
    """The widths along N that a column shard splits one by one."""
    leading = list(getattr(layer, "_segments", None) or ())[:-1]
    return [*leading, layer.out_features - sum(leading)]


def feature_scales(layer: BitLinear) -> torch.Tensor:
    return bitnet.column_scales(layer._scales, layer.out_features, layer._scale_width, layer._scale_edges)


def _ternary_like(layer: BitLinear, w: torch.Tensor, scales: torch.Tensor, **options: Any) -> BitLinear:
    """`scales` are per feature. They are kept so only where they vary within a segment."""
    segments = options.pop("segments")
    parts = scales.split(segments)
    if not all((part == part[0]).all() for part in parts):
        segments = None
    else:
        scales = torch.stack([part[0] for part in parts])
    options |= {"quantises_in_fp32": layer._quantises_in_fp32, "backend": layer.backend}
    return ternary_layer(w, scales, segments=segments, **options)


@take_columns.register
def _ternary_columns(layer: BitLinear, runs: Sequence[range]) -> BitLinear:
    w, scales, bias = (_pick(t, runs) for t in (ternary_weights(layer), feature_scales(layer), layer._bias))
    return _ternary_like(layer, w, scales, segments=[len(run) for run in runs], bias=bias, norm=layer.norm)


@take_rows.register
def _ternary_rows(layer: BitLinear, inputs: range, with_bias: bool) -> BitLinear:
    """Without the norm, which spans all of the inputs."""
    w, bias = _pick(ternary_weights(layer), [inputs], 1), layer._bias if with_bias else None
    return _ternary_like(layer, w, feature_scales(layer), segments=segments_of(layer), bias=bias)


@_join.register
def _join_ternary(first: BitLinear, layers: Sequence[BitLinear]) -> BitLinear | None:
    if any((x.norm, x._quantises_in_fp32) != (first.norm, first._quantises_in_fp32) for x in layers):
        return None
    return _ternary_like(
        first,
        torch.cat([ternary_weights(layer) for layer in layers]),
        torch.cat([feature_scales(layer) for layer in layers]),
        segments=[width for layer in layers for width in segments_of(layer)],
        bias=_joined_biases([layer._bias for layer in layers], layers),
        norm=first.norm,
    )


# GPTQ.


def group_of_input(layer: GPTQLinear, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """The `g_idx` that holds for a layer and its `state_dict()`, whether or not it was given one."""
    k, size = layer.in_features, layer._config.group_size
    return gptq.input_groups(tensors.get("g_idx"), k, size, tensors["scales"]).int()


def _grouped_like(layer: GPTQLinear, tensors: dict[str, Any]) -> GPTQLinear:
    held = layer._config
    config = {
        "bits": held.bits,
        "group_size": held.group_size,
        "sym": held.sym,
        "checkpoint_format": "gptq" if held.version == 1 else "gptq_v2",
        "meta": {"quantizer": "gptqmodel" * held.by_gptqmodel},
    }
    return GPTQLinear(**tensors, config=config, backend=layer.backend)


def _words_of(run: range, bits: int, what: str) -> range:
    if run.start * bits % _WORD_BITS or run.stop * bits % _WORD_BITS:
        raise ValueError(f"{what} {run.start} to {run.stop} cut a 32-bit word of {bits}-bit fields in two")
    return range(run.start * bits // _WORD_BITS, run.stop * bits // _WORD_BITS)


@take_columns.register
def _grouped_columns(layer: GPTQLinear, runs: Sequence[range]) -> GPTQLinear:
    tensors = layer.state_dict()
    words = [_words_of(run, layer._config.bits, "outputs") for run in runs]
    for name in tensors.keys() - {"g_idx"}:
        tensors[name] = _pick(tensors[name], words if name == "qzeros" else runs, -1)
    return _grouped_like(layer, tensors)


@take_rows.register
def _grouped_rows(layer: GPTQLinear, inputs: range, with_bias: bool) -> GPTQLinear:
    """Keeps the groups that those inputs belong to, which under activation order is nearly all of them."""
    whole = layer.state_dict()
    groups, g_idx = _pick(group_of_input(layer, whole), [inputs]).unique(return_inverse=True)
    tensors = {
        "qweight": _pick(whole["qweight"], [_words_of(inputs, layer._config.bits, "inputs")]),
        "qzeros": whole["qzeros"][groups],
        "scales": whole["scales"][groups],
        "g_idx": g_idx.int(),
        "bias": whole.get("bias") if with_bias else None,
    }
    return _grouped_like(layer, tensors)


@_join.register
def _join_grouped(first: GPTQLinear, layers: Sequence[GPTQLinear]) -> GPTQLinear | None:
    states = [layer.state_dict() for layer in layers]
    g_idx, scales = group_of_input(first, states[0]), states[0]["scales"]
    for layer, state in zip(layers, states, strict=True):
        same_kind = layer._config == first._config and state["scales"].dtype == scales.dtype
        if not (
            same_kind and len(state["scales"]) == len(scales) and group_of_input(layer, state).equal(g_idx)
        ):
            return None
    tensors = {name: torch.cat([s[name] for s in states], 1) for name in ("qweight", "qzeros", "scales")}
    bias = _joined_biases([state.get("bias") for state in states], layers)
    return _grouped_like(first, {**tensors, "g_idx": g_idx, "bias": bias})


# QTIP. Its layers are never joined, since each has an `SU` and a table of its own.


def _trellis_part(layer: TrellisLinear, axis: int, run: range, with_bias: bool = True) -> TrellisLinear:
    """Axis 0 is the outputs. `rcp` tells which side's transform is made of blocks."""
    side, rcp, scale = (("outputs", 2, "SV"), ("inputs", 1, "SU"))[axis]
    code, shape, tensors = layer._code, (layer.out_features, layer.in_features), layer.state_dict()
    tp_rank = layer.tp_rank
    if len(run) != shape[axis]:
        if layer.rcp != rcp:
            raise ValueError(
                f"one Hadamard transform mixes all {shape[axis]} {side} of this QTIP layer; "
                f"only a layer that was quantised with rcp = {rcp} can be split along them"
            )
        block, tile = shape[axis] // tp_rank, (code.tile_rows, code.tile_columns)[axis]
        stored = 2 * tile if code.kernel_layout else tile
        if any(edge % block or edge % stored for edge in (run.start, run.stop)):
            raise ValueError(
                f"this QTIP layer's Hadamard transform mixes its {side} in blocks of {block}, and they are "
                f"stored in runs of {stored}; {side} {run.start} to {run.stop} would cut one in two"
            )
        strings = qtip.to_strings(tensors["trellis"], code, *shape)
        tensors["trellis"] = qtip.to_trellis(strings.narrow(axis, run.start // tile, len(run) // tile), code)
        tensors[scale], tp_rank = _pick(tensors[scale], [run]), len(run) // block
    bias = _pick(tensors.get("bias"), [range(shape[0]) if axis else run]) if with_bias else None
    options = {"config": layer._quip_params, "rcp": layer.rcp, "tp_rank": tp_rank, "backend": layer.backend}
    return TrellisLinear(**{"tlut": None, **tensors, "bias": bias, **options})


@take_columns.register
def _trellis_columns(layer: TrellisLinear, runs: Sequence[range]) -> TrellisLinear:
    (run,) = runs
    return _trellis_part(layer, 0, run)


@take_rows.register
def _trellis_rows(layer: TrellisLinear, inputs: range, with_bias: bool) -> TrellisLinear:
    return _trellis_part(layer, 1, inputs, with_bias)
