"""QTIP's fused product, and the checks on a checkpoint's settings and tensors."""

from collections.abc import Mapping
from operator import index
from typing import Any

import torch

from cute_lowbit.formats import qtip, qtip_units
from cute_lowbit.formats.qtip import HASH_BITS, TILE, Code
from cute_lowbit.ops import checks
from cute_lowbit.ops.checks import dense
from cute_lowbit.ops.registry import operator
from cute_lowbit.runtime import gemm, stamps
from cute_lowbit.runtime.devices import Unavailable, check_target, device_for, fall_back

_MAX_STATE_BITS = 32


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Checkpoints keep some of their integers in tensors."""
    try:
        number = index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; wanted an integer") from None
    if number < least or (most is not None and number > most):
        wanted = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
        raise ValueError(f"{name} is {number}; wanted {wanted}")
    return number


def parse_config(config: Mapping[str, Any]) -> Code:
    if not isinstance(config, Mapping):
        raise TypeError(f"config is a {type(config).__name__}; wanted the checkpoint's quip_params dict")
    mode = config.get("decode_mode")
    if mode not in qtip.MODES:
        raise ValueError(f"config['decode_mode'] is {mode!r}; wanted one of {', '.join(qtip.MODES)}")

    def setting(key: str, least: int = 1, most: int | None = None) -> int:
        if key not in config:
            raise ValueError(f"config has no {key!r}; wanted the checkpoint's whole quip_params")
        return integer(f"config[{key!r}] for {mode!r}", config[key], least, most)

    state_bits, table_bits = setting("L", 1, _MAX_STATE_BITS), 0
    if mode == "lut":
        table_bits = setting("tlut_bits", state_bits, state_bits)
    elif mode in qtip.TABLE_MODES:
        table_bits = setting("tlut_bits", 0, HASH_BITS - (mode == "quantlut_sym"))
    fixed = 2 if mode == "quantlut_sym" else 1 if mode in qtip.COMPUTED_MODES else None
    per_state = setting("V", fixed or 1, fixed)
    code = Code(mode, state_bits, setting("K"), per_state, table_bits, setting("td_x"), setting("td_y"))
    if code.tile_size % per_state or code.tile_size * code.bits % 16:
        raise ValueError(
            f"config has tiles of td_x * td_y = {code.tile_size} weights; wanted a multiple of "
            f"V = {per_state} that fills whole 16-bit words at K = {code.bits}"
        )
    return code


def check_tensors(
    trellis: torch.Tensor, tlut: torch.Tensor | None, su: torch.Tensor, sv: torch.Tensor, code: Code
) -> tuple[int, int]:
    """N and K of a checkpoint's layer."""
    checks.tensor("trellis", trellis, (torch.int16,), dims=2)
    tile = (2 * TILE, 2 * TILE) if code.kernel_layout else (code.tile_rows, code.tile_columns)
    for name, vector, multiple in zip(("SV", "SU"), (sv, su), tile, strict=True):
        checks.tensor(name, vector, (*checks.FLOATS, torch.float64), dims=1)
        if not len(vector) or len(vector) % multiple:
            raise ValueError(
                f"{name} has shape {list(vector.shape)}; wanted a positive multiple of {multiple} values"
            )
    n, k = len(sv), len(su)
    wanted = [n * k // code.tile_size, code.tile_size * code.bits // 16]
    if list(trellis.shape) != wanted:
        raise ValueError(
            f"trellis has shape {list(trellis.shape)}; wanted {wanted} for {k} values in SU, {n} in SV "
            f"and config['K'] = {code.bits}"
        )
    check_table(tlut, code)
    checks.same_device("trellis", trellis, tlut=tlut, SU=su, SV=sv)
    return n, k


def check_table(tlut: Any, code: Code) -> None:
    if code.mode in qtip.COMPUTED_MODES:
        if tlut is not None:
            raise ValueError(f"tlut was given; wanted None, since {code.mode!r} computes its codebook")
        return
    checks.tensor("tlut", tlut, checks.FLOATS)
    wanted = [2**code.table_bits, code.per_state]
    if list(tlut.shape) != wanted:
        raise ValueError(f"tlut has shape {list(tlut.shape)}; wanted {wanted}, which is [2**tlut_bits, V]")


def check_operand(x: torch.Tensor) -> None:
    if x.dtype == torch.float32:
        raise Unavailable("QTIP's kernels take float16 or bfloat16 activations, and x is float32")


def _product_like(x: torch.Tensor, weights: torch.Tensor, tlut: Any, *arguments: Any) -> torch.Tensor:
    *_, tile_rows, _tile_columns, _after_pre_pass, _backend = arguments
    return x.new_empty((*x.shape[:-1], weights.shape[0] * tile_rows))


@operator(_product_like)
def trellis_matmul(
    x: torch.Tensor,
    weights: torch.Tensor,
    tlut: torch.Tensor | None,
    mode: str,
    state_bits: int,
    bits: int,
    per_state: int,
    table_bits: int,
    tile_rows: int,
    tile_columns: int,
    after_pre_pass: bool,
    backend: str,
) -> torch.Tensor:
    """`weights`, from `qtip_units.pack`, and `tlut` are settled. The arguments after them spell a `Code`."""
    code = Code(mode, state_bits, bits, per_state, table_bits, tile_rows, tile_columns)
    device, k = device_for(x, backend), x.shape[-1]
    out = x.new_empty((*x.shape[:-1], weights.shape[0] * tile_rows))
    if not x.numel():
        return out
    if device is not None:
        try:
            check_target(device)
            check_operand(x)
            if obstacle := qtip_units.obstacle(code):
                raise Unavailable(f"no kernel multiplies this QTIP layer, since {obstacle}")
            stored = None if tlut is None else tlut.dtype
            encoding = qtip_units.encoding(code, out.shape[-1], k, x.dtype, stored, device.shared_bytes)
            stamps.fence_if_written(weights, tlut)
            gemm.multiply(
                device, backend, encoding, dense(x), weights, out, True, None, tlut, None, after_pre_pass
            )
            return out
        except Unavailable as reason:
            fall_back(reason, backend)
    tokens = x.reshape(-1, k).float()
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        parts = [tokens @ band.to(x.dtype).float().T for band in qtip_units.decode(weights, code, tlut, k)]
    return out.copy_(torch.cat(parts, 1).view(out.shape))
