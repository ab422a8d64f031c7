"""compressed-tensors: integer, FP4 and FP8 weights, and any mix of them."""

from collections.abc import Sequence
from typing import Any

import torch

from cute_lowbit.checkpoints.methods import compressed_integers, floats
from cute_lowbit.checkpoints.methods.base import Builder, Parts, Slot
from cute_lowbit.checkpoints.methods.converted import Converted, Scheme
from cute_lowbit.checkpoints.methods.floats import Fp4, Fp8
from cute_lowbit.checkpoints.methods.settings import Rules, Settings
from cute_lowbit.formats.fp4.numbers import MXFP4_BLOCK, NVFP4_BLOCK
from cute_lowbit.formats.gptq.fields import BITS

AnyScheme = Scheme | Fp4 | Fp8

FP4_NAMES = floats.Fp4Names("weight_packed", "weight_global_scale", "input_global_scale", divide=True)
_FORMATS = (
    *("pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"),
    *("float-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_PRESETS: dict[str, AnyScheme] = {
    "W4A16": Scheme(4, 128, True),
    "W4A16_ASYM": Scheme(4, 128, False),
    "W8A16": Scheme(8, -1, True),
    "NVFP4": Fp4(FP4_NAMES, NVFP4_BLOCK, True),
    "NVFP4A16": Fp4(FP4_NAMES, NVFP4_BLOCK, False),
    "MXFP4": Fp4(FP4_NAMES, MXFP4_BLOCK, True),
    "MXFP4A16": Fp4(FP4_NAMES, MXFP4_BLOCK, False),
    "FP8": Fp8("tensor"),
    "FP8_DYNAMIC": Fp8("channel"),
    "FP8_BLOCK": Fp8("block"),
}
_OF_THE_MODEL = {"quant_method", "format", "config_groups", "sparsity_config"}
_OF_A_GROUP = {"targets", "weights", "format"}
_OF_NUMBERS = {"num_bits", "type", "strategy", "group_size", "symmetric"}
# They record how the weights were made, or what the tensors show by themselves.
_HARMLESS = {"version", "ignore", "quantization_status", "global_compression_ratio"}
_HARMLESS_OF_NUMBERS = {"observer", "observer_kwargs", "scale_dtype", "zp_dtype"}
_KNOWN_OF_NUMBERS = _OF_NUMBERS | _HARMLESS_OF_NUMBERS


class CompressedTensors(Converted):
    """A model of integer layers alone is saved as GPTQ, and any other as it came."""

    marks = ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
    embedding_axis: str | None = "n"

    def __init__(self, settings: Settings) -> None:
        if "config_groups" not in settings and "quantization_config" in settings:  # Early releases nest it.
            settings = Settings(settings.pop("quantization_config"), settings.path)
        super().__init__(settings)
        settings.choice("format", _FORMATS, _FORMATS[0])
        sparsity = settings.inner(settings.get("sparsity_config") or {}, "sparsity_config")
        sparsity.choice("format", ("dense",), "dense")
        groups = settings.get("config_groups")
        if not groups or not isinstance(groups, dict):
            raise settings.refusal("config_groups", "at least one group")
        self.rules: Rules[AnyScheme] = Rules(settings, "targets")
        self.by_class: list[AnyScheme] = []
        self.all_schemes = [self._add_group(name, group) for name, group in groups.items()]
        self._float_schemes: dict[str, Fp4 | Fp8] = {}
        self.has_floats = not all(isinstance(scheme, Scheme) for scheme in self.all_schemes)
        if self.has_floats:
            self.dtypes, self.embedding_axis = floats.DTYPES, None
            floats.check_cache(settings, "kv_cache_scheme")
        settings.allow_only({*_OF_THE_MODEL, *_HARMLESS, *["kv_cache_scheme"] * self.has_floats})

    def _add_group(self, name: str, given: Any) -> AnyScheme:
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

    def is_unused(self, stored: str) -> bool:
        return self.has_floats and bool(floats.CACHE_SCALE.search(stored))

    def read(self, slot: Slot) -> Builder:
        # Targets hold the names of the maker's transformers, which may be neither of ours.
        schemes = [*self.rules.matching(slot.stored_name, slot.name), *self.by_class, *self.all_schemes]
        scheme = next((scheme for scheme in schemes if self._fits(slot, scheme)), schemes[0])
        if not isinstance(scheme, Scheme):
            self._float_schemes[slot.name] = scheme
            return scheme.read(slot)
        if self.has_floats and "weight_packed" not in slot:
            raise slot.error("weight_packed", "is missing; beside FP4 or FP8, integer weights must be packed")
        tensors = compressed_integers.read_tensors(slot, scheme)
        return self.builder(slot, scheme._replace(desc_act=tensors["g_idx"] is not None), **tensors)

    def _fits(self, slot: Slot, scheme: AnyScheme) -> bool:
        if not isinstance(scheme, Scheme):
            return scheme.fits(slot)
        return ("weight_packed" in slot or not self.has_floats) and compressed_integers.fits(slot, scheme)

    def quantization_config(self, packed: Sequence[Slot], dense: Sequence[Slot]) -> dict[str, Any]:
        if self.has_floats:
            return {**self.settings, "quant_method": "compressed-tensors"}
        return super().quantization_config(packed, dense)

    def write(self, name: str, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        if not self.has_floats:
            return super().write(name, layer, parts)
        if name in self._float_schemes:
            return self._float_schemes[name].write(layer, parts)
        return compressed_integers.write_tensors(layer, self._schemes[name], parts)


def _scheme(group: Settings) -> AnyScheme:
    group.choice("format", _FORMATS, _FORMATS[0])
    weights = group.inner(group.get("weights"), "weights")
    if weights.choice("type", ("int", "float"), "int") == "float":
        return _float_scheme(group, weights)
    group.allow_only(_OF_A_GROUP)
    weights.allow_only({*_KNOWN_OF_NUMBERS, "actorder"})
    unnamed = "channel" if weights.get("group_size", -1) == -1 else "group"
    is_grouped = weights.choice("strategy", ("group", "channel", "tensor"), unnamed) == "group"
    order = weights.choice("actorder", ("group", "dynamic", True, "weight", "static", False), False)
    return Scheme(
        weights.choice("num_bits", BITS, 8),
        weights.group_size() if is_grouped else -1,
        weights.choice("symmetric", (True, False), True),
        order in ("group", "dynamic", True),
    )


def _float_scheme(group: Settings, weights: Settings) -> Fp4 | Fp8:
    group.allow_only({*_OF_A_GROUP, "input_activations"})
    weights.allow_only({*_KNOWN_OF_NUMBERS, "actorder", "block_structure"})
    weights.choice("symmetric", (True,), True)
    weights.choice("actorder", ("weight", "static", False), False)
    bits = weights.choice("num_bits", (4, 8), 8)
    inputs = group.inner(group.get("input_activations") or {}, "input_activations")
    if inputs:
        inputs.allow_only({*_KNOWN_OF_NUMBERS, "dynamic"})
        inputs.choice("type", ("float",))
        inputs.choice("num_bits", (bits,))
        inputs.choice("symmetric", (True,), True)
    if bits == 8:
        unnamed = (
            "channel" if weights.get("group_size") == -1 else "group" if "group_size" in weights else "tensor"
        )
        strategy = weights.choice("strategy", ("tensor", "channel", "block"), unnamed)
        if strategy == "block":
            floats.check_blocks(weights, "block_structure")
        return Fp8(strategy)
    block = weights.choice("group_size", (NVFP4_BLOCK, MXFP4_BLOCK))
    strategy = "tensor_group" if block == NVFP4_BLOCK else "group"
    for numbers in filter(None, (weights, inputs)):
        numbers.choice("strategy", (strategy,), strategy)
        numbers.choice("group_size", (block,))
    if inputs:  # NVFP4's global scale is calibrated, and all block scales are found for each token.
        inputs.choice("dynamic", ("local",) if block == NVFP4_BLOCK else (True,))
    return Fp4(FP4_NAMES, block, bool(inputs))
