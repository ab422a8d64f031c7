"""BitNet b1.58: 2-bit weights in -2..1 against int8 activations.

Two layouts hold the same codes, `w + 2`, sixteen to a 32-bit word. In both, bits 2j and 2j+1 of
a word's four bytes are four consecutive weights of one row, which we call a quad.

- The original layout is Microsoft's: a word holds 16 consecutive weights of one row.
- The fragment layout is private: a word holds one lane's four MMA registers.
"""

import torch

from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.layers import cpu
from cute_lowbit.ops.quantize import MIN_AMAX
from cute_lowbit.runtime import checks

K_MULTIPLE = 32
CODE_OFFSET = 2
MAX_K = 2**23 - K_MULTIPLE
"""Beyond it, products of -128 and -2 would overflow int32."""

# Quads are indexed [tile, row half, row % 8, unit or block, ...]; these give the order in memory.
_ORIGINAL_ORDER = (0, 3, 1, 4, 2, 5)  # tile, block of 32, row half, K half, row % 8 | quad
_FRAGMENT_ORDER = (0, 3, 2, 6, 4, 5, 1)  # tile, unit, row % 8, quad, step | K half, row half

_UNIT_BYTES = UNIT_ROWS * UNIT_K // 4
# The fast decode leaves weights multiplied by 64, which int32 sums survive only below this K.
_LONG_K = 2**17
# Float32 holds every partial sum of this many products exactly.
_EXACT_FP32_K = 2**15
_REFERENCE_WEIGHTS_AT_ONCE = 2**20


def check_shape(name: str, value: torch.Tensor, k: int, columns: str) -> None:
    n = value.shape[0]
    if n == 0 or k == 0 or n % UNIT_ROWS or k % K_MULTIPLE:
        raise ValueError(
            f"{name} has shape {list(value.shape)}; wanted [N, {columns}] with N a positive multiple of "
            f"{UNIT_ROWS} and K of {K_MULTIPLE} (BitLinear.from_float pads other shapes)"
        )
    if k > MAX_K:
        raise ValueError(f"{name} has K = {k}; wanted at most {MAX_K}, so that int32 holds every sum")


def check_packed(packed: torch.Tensor) -> tuple[int, int]:
    """N and K of weights in the original layout."""
    checks.tensor("packed", packed, (torch.int8,), dims=2)
    n, quarter_k = packed.shape
    check_shape("packed", packed, 4 * quarter_k, "K/4")
    return n, 4 * quarter_k


def encoding(k: int, fragment_layout: bool) -> Encoding:
    """Describe packed weights of width `k` to the kernels."""
    options = (("fragment_layout", fragment_layout), ("long_k", k >= _LONG_K))
    cost, registers = (8, 0) if fragment_layout else (12, 12)
    return Encoding(
        f"{__package__}.decoder.BitNetDecoder",
        options,
        torch.int8,
        _UNIT_BYTES,
        cost,
        extra_registers=registers,
    )


def _quad_axes(n: int, k: int, fragment_layout: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape that splits a matrix of quads into the layout's axes, and their order in memory."""
    rows = (n // UNIT_ROWS, 2, 8)
    if fragment_layout:
        return (*rows, k // UNIT_K, 4, 2, 4), _FRAGMENT_ORDER
    return (*rows, k // K_MULTIPLE, 2, 4), _ORIGINAL_ORDER


def pack(w: torch.Tensor, fragment_layout: bool = False) -> torch.Tensor:
    """int8 [N, K] in -2..1 -> int8 [N, K/4]. The fragment layout needs K % 128 == 0."""
    n, k = w.shape
    shape, order = _quad_axes(n, k, fragment_layout)
    codes = (w + CODE_OFFSET).contiguous().view(-1).view(torch.int32)
    quads = codes.view(shape).permute(order).reshape(-1, 4)
    words = quads[:, 0] | quads[:, 1] << 2 | quads[:, 2] << 4 | quads[:, 3] << 6
    return words.view(torch.int8).view(n, k // 4)


def unpack(packed: torch.Tensor, fragment_layout: bool = False) -> torch.Tensor:
    """int8 [N, K/4] -> int8 [N, K]."""
    n, k = packed.shape[0], packed.shape[1] * 4
    shape, order = _quad_axes(n, k, fragment_layout)
    words = packed.clone(memory_format=torch.contiguous_format).view(-1).view(torch.int32)
    quads = torch.stack([words >> shift for shift in (0, 2, 4, 6)], dim=1) & 0x03030303
    inverse = [order.index(axis) for axis in range(len(order))]
    codes = quads.view([shape[axis] for axis in order]).permute(inverse).reshape(-1)
    return codes.view(torch.int8).view(n, k) - CODE_OFFSET


def ternarise(
    weight: torch.Tensor, mean_dtype: torch.dtype = torch.float32
) -> tuple[torch.Tensor, torch.Tensor]:
    """The absmean rule: float [N, K] -> int8 [N, K] in -1..1, and the fp32 scale that multiplies it."""
    weight = weight.detach()
    gain = 1 / weight.abs().mean(dtype=mean_dtype).float().clamp(min=MIN_AMAX)
    return (weight.float() * gain).round_().clamp_(-1, 1).to(torch.int8), (1 / gain).reshape(1)


def integer_product(
    a: torch.Tensor, packed: torch.Tensor, fragment_layout: bool = False, backend: str = "torch"
) -> torch.Tensor:
    """The exact int32 [M, N] product, unpacking a cache-sized band of rows at a time."""
    k, constants = a.shape[1], (("FRAGMENT_LAYOUT", fragment_layout), ("CODE_OFFSET", CODE_OFFSET))
    if k <= _EXACT_FP32_K:
        decoder = cpu.Decoder(__package__, _UNIT_BYTES, constants)
        if (floats := cpu.product(decoder, backend, a, packed.reshape(-1, UNIT_ROWS * k // 4))) is not None:
            return floats.int()
    band = max(1, _REFERENCE_WEIGHTS_AT_ONCE * (16 if a.is_cuda else 1) // (k * UNIT_ROWS)) * UNIT_ROWS
    a_parts = a.float().split(_EXACT_FP32_K, dim=1)
    sums = torch.zeros(a.shape[0], packed.shape[0], dtype=torch.int32, device=a.device)
    with torch.autocast(a.device.type, enabled=False):
        for rows, columns in zip(packed.split(band), sums.split(band, dim=1), strict=True):
            w_parts = unpack(rows, fragment_layout).float().split(_EXACT_FP32_K, dim=1)
            for a_part, w_part in zip(a_parts, w_parts, strict=True):
                columns.add_((a_part @ w_part.T).to(torch.int32))
    return sums


def rescale(sums: torch.Tensor, s: torch.Tensor, ws: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """fp32 `sums / s * ws + bias`, rounded after each step. `ws` is per column."""
    out = sums.float() / s.float().reshape(-1, 1) * ws.float()
    return out if bias is None else out + bias.float()
