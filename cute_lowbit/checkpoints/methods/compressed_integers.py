"""compressed-tensors' integer layers, whose tensors are the transposes of GPTQ's."""

from typing import Any

import torch

from cute_lowbit.checkpoints.methods import gptq
from cute_lowbit.checkpoints.methods.base import INDICES, Parts, Slot
from cute_lowbit.checkpoints.methods.converted import Scheme
from cute_lowbit.checkpoints.methods.gptq import WORDS
from cute_lowbit.formats.gptq.fields import group_count, word_count, write_fields

_FIELDS_OF_OLD_3_BIT_WORDS = 10


def read_tensors(slot: Slot, scheme: Scheme) -> dict[str, Any]:
    """In GPTQ's layout."""
    if "weight_shape" in slot and slot.read("weight_shape", dtypes=INDICES).tolist() != [slot.n, slot.k]:
        raise slot.error("weight_shape", f"does not hold {[slot.n, slot.k]}")
    groups = group_count(slot.k, scheme.group_size)
    g_idx = slot.read("weight_g_idx", [slot.k], dtypes=INDICES) if "weight_g_idx" in slot else None
    g_idx = None if g_idx is None or (g_idx == -1).all() else g_idx
    if scheme.desc_act and groups > 1 and (g_idx is None or not g_idx.any()):
        raise slot.error("weight_g_idx", "is missing or blank, and the config sets actorder to 'group'")
    qweight, scales = _codes(slot, scheme.bits), slot.read("weight_scale", *_per_group(slot, groups))
    return {
        "qweight": qweight,
        "scales": scales.reshape(-1, groups).T.expand(groups, slot.n),
        "qzeros": _zeros(slot, scheme, groups),
        "g_idx": g_idx,
        "bias": slot.bias(),
    }


def write_tensors(layer: Any, scheme: Scheme, parts: Parts) -> dict[str, torch.Tensor]:
    """As `pack-quantized`."""
    held = gptq.write_tensors(layer)
    scales, shape = held["scales"].T, parts["weight_scale"].shape
    tensors = {
        "weight_packed": held["qweight"].T,
        "weight_scale": (scales[:1] if shape.numel() == 1 else scales).reshape(shape),
        "weight_shape": torch.tensor([layer.out_features, layer.in_features]),
        "weight_zero_point": None if scheme.sym else held["qzeros"].T,
        "weight_g_idx": held["g_idx"] if scheme.desc_act else None,
        "bias": held.get("bias"),
    }
    return {part: tensor for part, tensor in tensors.items() if tensor is not None}


def _per_group(slot: Slot, groups: int) -> list[list[int]]:
    """The shapes of a value for each group of each output, or of one for the whole tensor."""
    return [[slot.n, groups], *[[slot.n], [1], []] * (groups == 1)]


def _widths(fields: int, bits: int) -> list[int]:
    return [word_count(fields, bits), *[-(-fields // _FIELDS_OF_OLD_3_BIT_WORDS)] * (bits == 3)]


def fits(slot: Slot, scheme: Scheme) -> bool:
    words = ([slot.n, width] for width in _widths(slot.k, scheme.bits))
    has_codes = "weight_packed" not in slot or slot.has("weight_packed", *words)
    has_zeros = scheme.sym or "weight_zero_point" in slot
    groups = group_count(slot.k, scheme.group_size)
    return has_codes and has_zeros and slot.has("weight_scale", *_per_group(slot, groups))


def _codes(slot: Slot, bits: int) -> torch.Tensor:
    if "weight_packed" not in slot and "weight" in slot:
        return _packed(slot, "weight", slot.read("weight", [slot.n, slot.k], dtypes=(torch.int8,)).T, bits)
    words = slot.read("weight_packed", *([slot.n, width] for width in _widths(slot.k, bits)), dtypes=WORDS)
    if slot.k * bits % 32:
        raise slot.error(
            "weight_packed", f"has {slot.k} inputs; wanted {bits}-bit fields that fill whole words"
        )
    return _without_gaps(words.T, slot.k, bits)


def _zeros(slot: Slot, scheme: Scheme, groups: int) -> torch.Tensor:
    bits, part = scheme.bits, "weight_zero_point"
    signed = torch.zeros(slot.n, groups, dtype=torch.int8, device=slot.device)
    middle = _packed(slot, part, signed, bits)
    if scheme.sym and part not in slot:
        return middle.T
    if slot.shape(part) in _per_group(slot, groups):  # Early releases do not pack them.
        stored = slot.read(part, dtypes=(torch.int8, torch.int32, torch.int64))
        words = _packed(slot, part, stored.reshape(-1, groups).expand_as(signed), bits)
    else:
        stored = slot.read(part, *([height, groups] for height in _widths(slot.n, bits)), dtypes=WORDS)
        words = _without_gaps(stored, slot.n, bits)
    if scheme.sym and not words.equal(middle):
        raise slot.error(part, "is not zero; if it is right, set symmetric to false in the config")
    return words.T


def _packed(slot: Slot, part: str, signed: torch.Tensor, bits: int) -> torch.Tensor:
    middle = 2 ** (bits - 1)
    if signed.min() < -middle or signed.max() > middle - 1:
        raise slot.error(part, f"holds values that do not fit in {bits} bits")
    return write_fields(signed.short() + middle, bits)


def _without_gaps(words: torch.Tensor, fields: int, bits: int) -> torch.Tensor:
    """Early releases put ten 3-bit fields in a word, and left two bits unused."""
    if len(words) == word_count(fields, bits):
        return words
    parts = [(words >> bits * place & 7).to(torch.uint8) for place in range(_FIELDS_OF_OLD_3_BIT_WORDS)]
    return write_fields(torch.stack(parts, dim=1).flatten(0, 1)[:fields], bits)
