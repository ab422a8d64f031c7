"""Parts of a `TrellisLinear`. None are joined, since each has an `SU` and a table of its own."""

from collections.abc import Sequence

from cute_lowbit.formats import qtip
from cute_lowbit.layers.parts.interface import pick, take_columns, take_rows
from cute_lowbit.layers.trellis import TrellisLinear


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
        tensors[scale], tp_rank = pick(tensors[scale], [run]), len(run) // block
    bias = pick(tensors.get("bias"), [range(shape[0]) if axis else run]) if with_bias else None
    options = {"config": layer._quip_params, "rcp": layer.rcp, "tp_rank": tp_rank, "backend": layer.backend}
    return TrellisLinear(**{"tlut": None, **tensors, "bias": bias, **options})


@take_columns.register
def _trellis_columns(layer: TrellisLinear, runs: Sequence[range]) -> TrellisLinear:
    (run,) = runs
    return _trellis_part(layer, 0, run)


@take_rows.register
def _trellis_rows(layer: TrellisLinear, inputs: range, with_bias: bool) -> TrellisLinear:
    return _trellis_part(layer, 1, inputs, with_bias)
