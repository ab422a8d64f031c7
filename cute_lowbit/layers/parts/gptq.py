"""Parts of a `GPTQLinear`."""

from collections.abc import Sequence
from typing import Any

import torch

from cute_lowbit.layers.gptq import GPTQLinear
from cute_lowbit.layers.parts.interface import join_alike, joined_biases, pick, take_columns, take_rows

_WORD_BITS = 32


def _grouped_like(layer: GPTQLinear, tensors: dict[str, Any]) -> GPTQLinear:
    return GPTQLinear(**tensors, config=layer._config.of_a_part(), backend=layer.backend)


def _words_of(run: range, bits: int, what: str) -> range:
    if run.start * bits % _WORD_BITS or run.stop * bits % _WORD_BITS:
        raise ValueError(f"{what} {run.start} to {run.stop} cut a 32-bit word of {bits}-bit fields in two")
    return range(run.start * bits // _WORD_BITS, run.stop * bits // _WORD_BITS)


@take_columns.register
def _grouped_columns(layer: GPTQLinear, runs: Sequence[range]) -> GPTQLinear:
    tensors = layer.state_dict()
    words = [_words_of(run, layer._config.bits, "outputs") for run in runs]
    for name in tensors.keys() - {"g_idx"}:
        tensors[name] = pick(tensors[name], words if name == "qzeros" else runs, -1)
    return _grouped_like(layer, tensors)


@take_rows.register
def _grouped_rows(layer: GPTQLinear, inputs: range, with_bias: bool) -> GPTQLinear:
    """Keeps the groups that those inputs belong to, which under activation order is nearly all of them."""
    whole = layer.state_dict()
    groups, g_idx = pick(layer._input_groups(), [inputs]).unique(return_inverse=True)
    tensors = {
        "qweight": pick(whole["qweight"], [_words_of(inputs, layer._config.bits, "inputs")]),
        "qzeros": whole["qzeros"][groups],
        "scales": whole["scales"][groups],
        "g_idx": g_idx.int(),
        "bias": whole.get("bias") if with_bias else None,
    }
    return _grouped_like(layer, tensors)


@join_alike.register
def _join_grouped(first: GPTQLinear, layers: Sequence[GPTQLinear]) -> GPTQLinear | None:
    kinds = {
        (layer._config, layer._zero_storage, layer._idle_scales.dtype, layer._group_count) for layer in layers
    }
    g_idx = first._input_groups()
    whole_words = not any(layer.out_features * first._config.bits % _WORD_BITS for layer in layers)
    if (
        len(kinds) > 1
        or not whole_words
        or not all(layer._input_groups().equal(g_idx) for layer in layers[1:])
    ):
        return None
    states = [layer.state_dict() for layer in layers]
    tensors = {name: torch.cat([s[name] for s in states], 1) for name in ("qweight", "qzeros", "scales")}
    bias = joined_biases([state.get("bias") for state in states], layers)
    return _grouped_like(first, {**tensors, "g_idx": g_idx, "bias": bias})
