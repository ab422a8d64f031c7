"""GPTQ checkpoints: what their config, bit fields, zero points and group indices mean."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

BITS = (2, 3, 4, 8)
_WORD_BITS = 32
_VERSIONS = {"gptq": 1, "gptq_v2": 2}


class Config(NamedTuple):
    """What a layer needs of a `quantization_config`. `desc_act` is not here, since `g_idx` decides."""

    bits: int
    group_size: int
    """-1 for a single group."""
    sym: bool | None
    version: int
    """Version 1 stores each zero point less one."""
    by_gptqmodel: bool

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Config":
        if not isinstance(config, Mapping):
            raise TypeError(f"config is a {type(config).__name__}; wanted the quantization_config dict")
        given = {str(key).lower(): value for key, value in config.items() if value is not None}

        def setting(*names: str) -> Any:
            return next((given[name] for name in names if name in given), None)

        def choice(allowed: tuple[str, ...], *names: str) -> str:
            texts = {
                name: str(getattr(given[name], "value", given[name])).lower().removeprefix("torch.")
                for name in names
                if name in given
            }
            for name, text in texts.items():
                if text not in allowed:
                    raise ValueError(f"config has {name} {text!r}; wanted {' or '.join(map(repr, allowed))}")
            return next(iter(texts.values()), allowed[0])

        choice(("gptq",), "quant_method", "method")
        choice(("int32",), "pack_dtype")
        version = _VERSIONS[choice(tuple(_VERSIONS), "checkpoint_format", "format")]
        if setting("is_marlin_format"):
            raise ValueError("config has is_marlin_format set; wanted GPTQ's own layout, not Marlin's")
        bits, sym, meta = setting("bits", "w_bit", "wbits"), setting("sym"), setting("meta")
        if not isinstance(bits, int) or bits not in BITS:
            raise ValueError(f"config has bits {bits!r}; wanted 2, 3, 4 or 8")
        if sym not in (None, True, False):
            raise ValueError(f"config has sym {sym!r}; wanted true or false")
        group_size = check_group_size(setting("group_size", "q_group_size"))
        quantizer = meta.get("quantizer") if isinstance(meta, Mapping) else None
        return cls(bits, group_size, sym, version, "gptqmodel" in str(quantizer).lower())


def check_group_size(size: object) -> int:
    if not isinstance(size, int) or isinstance(size, bool) or (size < 1 and size != -1):
        raise ValueError(f"group_size is {size!r}; wanted a positive integer, or -1 for a single group")
    return size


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
    """The inverse of `read_fields`."""
    period = _WORD_BITS // math.gcd(bits, _WORD_BITS)
    runs = fields.unflatten(0, (-1, period))
    words = fields.new_zeros((len(runs), period * bits // _WORD_BITS, fields.shape[1]), dtype=torch.int32)
    for position in range(period):
        row, shift = divmod(position * bits, _WORD_BITS)
        field = runs[:, position].int()
        words[:, row] |= field << shift
        if shift + bits > _WORD_BITS:
            words[:, row + 1] |= field >> (_WORD_BITS - shift)
    return words.flatten(0, 1)


def _one_in_each_field(bits: int) -> int:
    return (2**_WORD_BITS - 1) // (2**bits - 1)


def _offset_by_word(config: Config) -> bool:
    """GPTQModel takes its ones off a whole word at once, so a zero of 0 borrows from the next field."""
    return config.version == 1 and config.by_gptqmodel and config.bits != 3


def true_zeros(qzeros: torch.Tensor, config: Config) -> torch.Tensor:
    """uint8 [G, N] zero points from their stored words."""
    if _offset_by_word(config):
        return read_fields((qzeros + _one_in_each_field(config.bits)).T, config.bits).T
    stored = read_fields(qzeros.T, config.bits).T
    return (stored + 1) & (2**config.bits - 1) if config.version == 1 else stored


def stored_zeros(zeros: torch.Tensor, config: Config) -> torch.Tensor:
    """The inverse of `true_zeros`. No reading loses anything, so the words come back as they were."""
    if _offset_by_word(config):
        return (write_fields(zeros.T, config.bits) - _one_in_each_field(config.bits)).T.contiguous()
    stored = (zeros - 1) & (2**config.bits - 1) if config.version == 1 else zeros
    return write_fields(stored.T, config.bits).T.contiguous()


def check_zeros(zeros: torch.Tensor, config: Config) -> None:
    """Hold true zero points against what the config says of them."""
    middle = 2 ** (config.bits - 1)
    low, high = (int(bound) for bound in torch.aminmax(zeros))
    declared, other = ("gptq", "gptq_v2") if config.version == 1 else ("gptq_v2", "gptq")
    doubt = None
    if low == high == (middle + 1 if config.version == 1 else middle - 1):
        doubt = (
            f"qzeros gives a zero point of {low} throughout when read as checkpoint_format {declared!r}; "
            f"a symmetric layer has {middle}, so the config should probably say {other!r}"
        )
        if config.sym is None or config.sym:
            raise ValueError(doubt)
    elif low == 0 and config.version == 1 and not config.by_gptqmodel:
        doubt = (
            "qzeros has a field of all ones, which is read as a zero point of 0. AutoGPTQ overwrote the "
            "later fields of such a word when it saved them, so those features may be wrong in the file"
        )
    elif config.sym and (low, high) != (middle, middle):
        doubt = f"config has sym set, but qzeros gives zero points from {low} to {high}; using those"
    if doubt:
        warnings.warn(doubt, stacklevel=2)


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
