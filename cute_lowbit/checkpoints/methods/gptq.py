"""GPTQ checkpoints, as AutoGPTQ, GPTQModel, optimum and auto-round write them."""

from functools import partial
from typing import Any

import torch

from cute_lowbit.checkpoints.methods import provenance
from cute_lowbit.checkpoints.methods.base import INDICES, Builder, Method, Parts, Slot
from cute_lowbit.checkpoints.methods.settings import Rules, Settings
from cute_lowbit.formats.gptq.config import ALIASES, canonical
from cute_lowbit.formats.gptq.fields import BITS, group_count, word_count
from cute_lowbit.formats.gptq.layer import GPTQLinear

WORDS = (torch.int32,)
_OF_A_LAYER = {"bits", "group_size", "sym", "desc_act", "static_groups", "checkpoint_format", *ALIASES}
_CHECKED = {"quant_method", "pack_dtype"}
_OF_THE_MODEL = {"dynamic", "rotation"}


class Gptq(Method):
    marks: tuple[str, ...] = ("qweight", "qzeros", "scales", "g_idx")
    embedding_axis = "k"

    def __init__(self, settings: Settings) -> None:
        super().__init__(Settings(canonical(settings), settings.path))
        settings = self.settings
        settings |= {"quant_method": "gptq", **_scheme(settings, _OF_THE_MODEL)}
        self.rotates = settings.choice("rotation", ("hadamard", "random", "none", "", False), "") in (
            "hadamard",
            "random",  # That is the other rotation, which is folded into the weights.
        )
        self.default = {key: value for key, value in settings.items() if key not in _OF_THE_MODEL}
        self.rules: Rules[dict[str, Any]] = Rules(settings, "dynamic")
        dynamic = settings.get("dynamic") or {}
        if not isinstance(dynamic, dict):
            raise settings.refusal("dynamic", "settings by regular expression")
        for pattern, rule in dynamic.items():
            if not pattern.startswith("-:"):
                changes = canonical(settings.inner(rule, f"dynamic[{pattern!r}]"))
                merged = settings.inner(self.default | changes, f"dynamic[{pattern!r}]")
                self.rules.add_pattern(pattern.removeprefix("+:"), merged | _scheme(merged, set()))

    def read(self, slot: Slot) -> Builder:
        """Tools that sort config.json lose the order of rules, so the first one whose shapes fit applies."""
        configs = list(self.rules.matching(slot.stored_name, slot.name)) or [self.default]
        config = next((config for config in configs if _fits(slot, config)), configs[0])
        return partial(GPTQLinear, **read_tensors(slot, config), config=config)

    def quantization_config(self, packed: Any, dense: Any) -> dict[str, Any]:
        """The weights are saved under the usual file name."""
        return {key: value for key, value in self.settings.items() if key != "model_file_base_name"}

    def write(self, name: str, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        return write_tensors(layer)


def _scheme(settings: Settings, also_known: set[str]) -> dict[str, Any]:
    settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
    settings.choice("format", ("gptq", "gptq_v2"), "gptq")
    scheme = {
        "checkpoint_format": settings.choice("checkpoint_format", ("gptq", "gptq_v2"), "gptq"),
        "bits": settings.choice("bits", BITS),
        "group_size": settings.group_size(),
        "sym": settings.choice("sym", (True, False), True),
    }
    settings.allow_only({*_OF_A_LAYER, *_CHECKED, *also_known, *provenance.harmless(settings)})
    return scheme


def _fits(slot: Slot, config: dict[str, Any]) -> bool:
    shapes = [word_count(slot.k, config["bits"]), slot.n], [group_count(slot.k, config["group_size"]), slot.n]
    return (slot.shape("qweight"), slot.shape("scales")) == shapes


def read_tensors(slot: Slot, config: dict[str, Any]) -> dict[str, Any]:
    bits, groups = config["bits"], group_count(slot.k, config["group_size"])
    qweight = slot.read("qweight", [word_count(slot.k, bits), slot.n], dtypes=WORDS)
    g_idx = slot.read("g_idx", [slot.k], dtypes=INDICES) if "g_idx" in slot else None
    if g_idx is not None and groups > 1 and not g_idx.any():
        g_idx = None  # Old files store zeros in place of none.
    if g_idx is None and groups > 1 and config.get("desc_act") and not config.get("static_groups"):
        raise slot.error("g_idx", "is missing or all zeros, and the config sets desc_act")
    return {
        "qweight": qweight,
        "qzeros": slot.read("qzeros", [groups, word_count(slot.n, bits)], dtypes=WORDS),
        "scales": slot.read("scales", [groups, slot.n]),
        "g_idx": g_idx,
        "bias": slot.bias(),
    }


def write_tensors(layer: GPTQLinear) -> dict[str, torch.Tensor]:
    """Other loaders expect a `g_idx` in every layer."""
    return {**layer.state_dict(), "g_idx": layer._format.input_groups(layer._packed.tensors)}
