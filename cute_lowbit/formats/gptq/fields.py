"""GPTQ checkpoints: what their bit fields and group indices mean."""

import math
from collections.abc import Sequence

import torch

from cute_lowbit.runtime import checks

BITS = (2, 3, 4, 8)
_WORD_BITS = 32


def check_group_size(size: object) -> int:
    if not isinstance(size, int) or isinstance(size, bool) or (size < 1 and size != -1):
        raise ValueError(f"group_size is {size!r}; wanted a positive integer, or -1 for a single group")
    return size


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // _WORD_BITS)


def read_fields(words: torch.Tensor, bits: int, index: torch.Tensor | None = None) -> torch.Tensor:
    """uint8 fields of the bit strings that run down the columns of `words`: all, or those at `index`."""
    if index is None:
        index = torch.arange(len(words) * _WORD_BITS // bits, device=words.device)
    start = index.long() * bits
    row, shift = start // _WORD_BITS, (start % _WORD_BITS).int()[:, None]
    fields = words.index_select(0, row).bitwise_right_shift_(shift)
    if _WORD_BITS % bits:
        inside = (_WORD_BITS - shift).clamp(max=bits)
        following = words.index_select(0, (row + 1).clamp(max=len(words) - 1))
        fields.bitwise_and_((1 << inside) - 1).bitwise_or_(following.bitwise_left_shift_(inside))
    return fields.to(torch.uint8).bitwise_and_(2**bits - 1)


def write_fields(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `read_fields`. Zeros fill the last word."""
    period, length = _WORD_BITS // math.gcd(bits, _WORD_BITS), word_count(len(fields), bits)
    if len(fields) % period:
        fields = torch.nn.functional.pad(fields, (0, 0, 0, -len(fields) % period))
    runs = fields.unflatten(0, (-1, period))
    words = fields.new_zeros((len(runs), period * bits // _WORD_BITS, fields.shape[1]), dtype=torch.int32)
    for position in range(period):
        row, shift = divmod(position * bits, _WORD_BITS)
        field = runs[:, position].int()
        words[:, row] |= field << shift
        if shift + bits > _WORD_BITS:
            words[:, row + 1] |= field >> (_WORD_BITS - shift)
    return words.flatten(0, 1)[:length]


def group_count(k: int, group_size: int) -> int:
    return 1 if group_size == -1 else -(-k // group_size)


def input_groups(g_idx: torch.Tensor | None, k: int, group_size: int, scales: torch.Tensor) -> torch.Tensor:
    """The int64 group of each input."""
    groups, wanted = len(scales), group_count(k, group_size)
    if g_idx is not None:
        low, high = (int(bound) for bound in torch.aminmax(g_idx))
        if low < 0 or high >= groups:
            raise ValueError(
                f"g_idx holds values from {low} to {high}; wanted 0 to {groups - 1}, the rows of scales"
            )
        # Old files fill an unused g_idx with zeros. Only a shard this short can lie wholly in group 0.
        if high > 0 or k <= group_size:
            return g_idx.long()
    if groups != wanted:
        raise ValueError(
            f"scales has {groups} rows; wanted {wanted} for K = {k} and group_size {group_size}, "
            "or a g_idx that is not all zeros"
        )
    return torch.arange(k, device=scales.device) // (k if group_size == -1 else group_size)


def make_sequential(qweight: torch.Tensor, x_map: torch.Tensor) -> torch.Tensor:
    """4-bit weights whose input j is input `x_map[j]` of `qweight`."""
    return write_fields(read_fields(qweight, 4, x_map), 4)


def reconstruct(
    qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor, groups: torch.Tensor
) -> torch.Tensor:
    """fp16 [K, N] as ExLlama reads 4-bit weights: a zero point is its field plus one, and may be 16."""
    zeros = read_fields(qzeros.T, 4).T.half() + 1
    return read_fields(qweight, 4).half().sub_(zeros[groups]).mul_(scales[groups])


def check_tensors(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    g_idx: torch.Tensor | None,
    bits: int,
    scale_dtypes: Sequence[torch.dtype] = checks.FLOATS,
) -> tuple[int, int]:
    """N and K of a checkpoint's layer."""
    checks.tensor("qweight", qweight, (torch.int32,), dims=2)
    checks.tensor("qzeros", qzeros, (torch.int32,), dims=2)
    checks.tensor("scales", scales, scale_dtypes, dims=2)
    rows, n = qweight.shape
    if not rows or not n or rows * 32 % bits:
        raise ValueError(
            f"qweight has shape {[rows, n]}; wanted [K * {bits} / 32, N], with K and N positive and "
            f"{bits}-bit fields filling whole words along K"
        )
    k, groups = rows * 32 // bits, len(scales)
    if not groups or scales.shape[1] != n:
        raise ValueError(f"scales has shape {list(scales.shape)}; wanted [groups, {n}] to match qweight")
    if qzeros.shape != (wanted := (groups, word_count(n, bits))):
        raise ValueError(
            f"qzeros has shape {list(qzeros.shape)}; wanted {list(wanted)} "
            f"for scales of shape {[groups, n]} and bits = {bits}"
        )
    if g_idx is not None:
        checks.tensor("g_idx", g_idx, (torch.int32, torch.int64))
        if g_idx.shape != (k,):
            raise ValueError(
                f"g_idx has shape {list(g_idx.shape)}; wanted [{k}] "
                f"for {rows} rows of qweight and bits = {bits}"
            )
    checks.same_device("qweight", qweight, qzeros=qzeros, scales=scales, g_idx=g_idx)
    if qweight.is_meta:
        raise ValueError(
            "qweight is on the meta device; wanted real values, since the layout depends on them"
        )
    return n, k
