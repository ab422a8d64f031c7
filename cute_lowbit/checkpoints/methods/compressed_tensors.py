"""compressed-tensors with integer weights and exact activations. Its tensors are the transposes of GPTQ's."""

from typing import Any

import torch

from cute_lowbit.checkpoints.methods.base import INDICES, Slot
from cute_lowbit.checkpoints.methods.converted import Converted, Scheme
from cute_lowbit.checkpoints.methods.gptq import WORDS
from cute_lowbit.checkpoints.methods.settings import Rules, Settings
from cute_lowbit.formats.gptq.fields import BITS, group_count, word_count, write_fields

_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized", "mixed-precision")
_FLOAT_FORMATS = {"nvfp4": "NVFP4", "mxfp4": "MXFP4", "mxfp8": "MXFP8", "float": "FP8"}
_PRESETS = {"W4A16": Scheme(4, 128, True), "W4A16_ASYM": Scheme(4, 128, False), "W8A16": Scheme(8, -1, True)}
_OF_THE_MODEL = {"quant_method", "format", "config_groups", "sparsity_config"}
_OF_WEIGHTS = {"num_bits", "type", "strategy", "group_size", "symmetric", "actorder"}
# They record how the weights were made, or what the tensors show by themselves.
_HARMLESS = {"version", "ignore", "quantization_status", "global_compression_ratio"}
_HARMLESS_OF_WEIGHTS = {"observer", "observer_kwargs", "scale_dtype", "zp_dtype"}
_FIELDS_OF_OLD_3_BIT_WORDS = 10


class CompressedTensors(Converted):
    marks = ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
    embedding_axis = "n"

    def __init__(self, settings: Settings) -> None:
        if "config_groups" not in settings and "quantization_config" in settings:  # Early releases nest it.
            settings = Settings(settings.pop("quantization_config"), settings.path)
        super().__init__(settings)
        _check_format(settings)
        sparsity = settings.inner(settings.get("sparsity_config") or {}, "sparsity_config")
        sparsity.choice("format", ("dense",), "dense")
        groups = settings.get("config_groups")
        if not groups or not isinstance(groups, dict):
            raise settings.refusal("config_groups", "at least one group")
        self.rules: Rules[Scheme] = Rules(settings, "targets")
        self.by_class: list[Scheme] = []
        self.all_schemes = [self._add_group(name, group) for name, group in groups.items()]
        settings.allow_only(_OF_THE_MODEL | _HARMLESS)

    def _add_group(self, name: str, given: Any) -> Scheme:
        is_preset = isinstance(given, list) and name.upper() in _PRESETS
        group = self.settings.inner({"targets": given} if is_preset else given, name)
        scheme = _PRESETS[name.upper()] if is_preset else _scheme(group)
        for target in group.names("targets"):
            if target.startswith("re:"):
                self.rules.add_pattern(target.removeprefix("re:"), scheme)
            elif target[:1].isupper() and "." not in target:
                self.by_class.append(scheme)
            else:
                self.rules.add_name(target, scheme)
        return scheme

    def read(self, slot: Slot) -> dict[str, Any]:
        named = [*self.rules.matching(slot.stored_name, slot.name), *self.by_class]
        # Targets hold the names of the maker's transformers, which may be neither of ours.
        schemes = [*named, *self.all_schemes]
        scheme = next((scheme for scheme in schemes if _fits(slot, scheme)), schemes[0])
        if "weight_shape" in slot and slot.read("weight_shape", dtypes=INDICES).tolist() != [slot.n, slot.k]:
            raise slot.error("weight_shape", f"does not hold {[slot.n, slot.k]}")
        groups = group_count(slot.k, scheme.group_size)
        g_idx = slot.read("weight_g_idx", [slot.k], dtypes=INDICES) if "weight_g_idx" in slot else None
        g_idx = None if g_idx is None or (g_idx == -1).all() else g_idx
        if scheme.desc_act and groups > 1 and (g_idx is None or not g_idx.any()):
            raise slot.error("weight_g_idx", "is missing or blank, and the config sets actorder to 'group'")
        tensors = {
            "qweight": _codes(slot, scheme.bits),
            "scales": slot.read("weight_scale", *_per_group(slot, groups)).reshape(-1, groups).T,
            "qzeros": _zeros(slot, scheme, groups),
        }
        tensors["scales"] = tensors["scales"].expand(groups, slot.n)
        scheme = scheme._replace(desc_act=g_idx is not None)
        return self.arguments(slot, scheme, **tensors, g_idx=g_idx, bias=slot.bias())


def _check_format(settings: Settings) -> None:
    if kind := _FLOAT_FORMATS.get(str(settings.get("format")).partition("-")[0]):
        raise settings.refusal("format", f"integer weights, since {kind} weights are not supported")
    settings.choice("format", _FORMATS, _FORMATS[0])


def _scheme(group: Settings) -> Scheme:
    _check_format(group)
    weights = group.inner(group.get("weights"), "weights")
    if weights.get("type") == "float":
        raise weights.refusal("type", "'int', since FP4 and FP8 weights are not supported")
    weights.choice("type", ("int",), "int")
    group.allow_only({"targets", "weights", "format"})
    weights.allow_only(_OF_WEIGHTS | _HARMLESS_OF_WEIGHTS)
    unnamed = "channel" if weights.get("group_size", -1) == -1 else "group"
    is_grouped = weights.choice("strategy", ("group", "channel", "tensor"), unnamed) == "group"
    order = weights.choice("actorder", ("group", "dynamic", True, "weight", "static", False), False)
    return Scheme(
        weights.choice("num_bits", BITS, 8),
        weights.group_size() if is_grouped else -1,
        weights.choice("symmetric", (True, False), True),
        order in ("group", "dynamic", True),
    )


def _per_group(slot: Slot, groups: int) -> list[list[int]]:
    """The shapes of a value for each group of each output, or of one for the whole tensor."""
    return [[slot.n, groups], *[[slot.n], [1], []] * (groups == 1)]


def _widths(fields: int, bits: int) -> list[int]:
    return [word_count(fields, bits), *[-(-fields // _FIELDS_OF_OLD_3_BIT_WORDS)] * (bits == 3)]


def _fits(slot: Slot, scheme: Scheme) -> bool:
    if "weight_packed" in slot and slot.shape("weight_packed")[-1] not in _widths(slot.k, scheme.bits):
        return False
    has_zeros = scheme.sym or "weight_zero_point" in slot
    return has_zeros and slot.shape("weight_scale") in _per_group(
        slot, group_count(slot.k, scheme.group_size)
    )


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
