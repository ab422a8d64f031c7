"""GPTQ checkpoints, and the two 4-bit formats that are GPTQ in another order."""

import re
from pathlib import Path
from typing import Any

import torch

from cute_lowbit.checkpoints.method import Method, Slot
from cute_lowbit.formats.gptq import BITS, group_count
from cute_lowbit.kernels.geometry import ceil_div
from cute_lowbit.layers.gptq import GPTQLinear

_INT32 = (torch.int32,)
_INDICES = (torch.int32, torch.int64)
_ALIASES = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "format": "checkpoint_format",
    "method": "quant_method",
}
_AWQ_NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)
_EIGHTS = 0x88888888 - 2**32


def canonical(settings: dict[str, Any]) -> dict[str, Any]:
    """Each setting also under today's name for it."""
    return {**{_ALIASES[key]: value for key, value in settings.items() if key in _ALIASES}, **settings}


class Gptq(Method):
    marks: tuple[str, ...] = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: dict[str, Any], path: Path) -> None:
        super().__init__(canonical(settings), path)
        self.setting("is_marlin_format", (False,), False)
        self.setting("pack_dtype", ("int32", "torch.int32"), "int32")
        self.setting("format", ("gptq", "gptq_v2"), "gptq")
        self.settings |= {
            "quant_method": "gptq",
            "bits": self.setting("bits", BITS),
            "checkpoint_format": self.setting("checkpoint_format", ("gptq", "gptq_v2"), "gptq"),
            "sym": self.setting("sym", (True, False), True),
        }
        self.check_group_size(self.settings.get("group_size"))
        try:
            self.overrides = [
                (
                    re.compile(re.sub("^[+-]:", "", pattern)),
                    {} if pattern.startswith("-:") else canonical(rule),
                )
                for pattern, rule in (self.settings.get("dynamic") or {}).items()
            ]
        except (re.error, AttributeError) as error:
            raise self.refusal("dynamic", settings["dynamic"], "settings by regular expression") from error

    def check_group_size(self, size: Any) -> None:
        if not isinstance(size, int) or (size < 1 and size != -1):
            raise self.refusal("group_size", size, "a positive whole number, or -1")

    def read(self, slot: Slot) -> dict[str, Any]:
        override = next((rule for pattern, rule in self.overrides if pattern.match(slot.name)), {})
        config = {**self.settings, **override, "dynamic": None}
        bits, size = config["bits"], config["group_size"]
        if bits not in BITS:
            raise self.refusal(f"bits for {slot.name}", bits, "2, 3, 4 or 8")
        self.check_group_size(size)
        qweight = slot.read("qweight", [ceil_div(slot.k * bits, 32), slot.n], dtypes=_INT32)
        groups = group_count(slot.k, size)
        g_idx = slot.read("g_idx", [slot.k], dtypes=_INDICES).int() if "g_idx" in slot else None
        if g_idx is not None and groups > 1 and not g_idx.any():
            g_idx = None  # Old files store zeros in place of none.
        if g_idx is None and groups > 1 and config.get("desc_act") and not config.get("static_groups"):
            raise slot.error("g_idx", f"is missing or all zeros, and {self.path.name} sets desc_act")
        return {
            "qweight": qweight,
            "qzeros": slot.read("qzeros", [groups, ceil_div(slot.n * bits, 32)], dtypes=_INT32),
            "scales": slot.read("scales", [groups, slot.n]),
            "g_idx": g_idx,
            "bias": slot.bias(),
            "config": config,
        }

    def build(self, backend: str, **arguments: Any) -> GPTQLinear:
        return GPTQLinear(**arguments, backend=backend)

    def write(self, layer: Any, dtypes: dict[str, torch.dtype]) -> dict[str, torch.Tensor]:
        """Other loaders expect a `g_idx` in every layer."""
        return {**layer.state_dict(), "g_idx": layer._input_groups()}


class Awq(Gptq):
    """AutoAWQ's "gemm" layout packs `qweight` along N, and interleaves the columns in every word."""

    def __init__(self, settings: dict[str, Any], path: Path) -> None:
        Method.__init__(self, canonical(settings), path)
        self.setting("bits", (4,), 4)
        self.setting("version", ("gemm",), "gemm")
        self.setting("checkpoint_format", ("gemm",), "gemm")
        self.setting("zero_point", (True,), True)
        super().__init__(_as_v2(self.settings.get("group_size"), sym=False), path)

    def read(self, slot: Slot) -> dict[str, Any]:
        groups = group_count(slot.k, self.settings["group_size"])
        if slot.k % 8:
            raise slot.error("qweight", f"has {slot.k} inputs; wanted a multiple of 8")
        by_input = slot.read("qweight", [slot.k, slot.n // 8], dtypes=_INT32).view(slot.k // 8, 8, -1)
        zeros = slot.read("qzeros", [groups, slot.n // 8], dtypes=_INT32)
        columns = [
            _words([by_input[:, row] >> 4 * nibble for row in range(8)]) for nibble in _AWQ_NIBBLE_OF_COLUMN
        ]
        return {
            "qweight": torch.stack(columns, dim=-1).flatten(1),
            "qzeros": _words([zeros >> 4 * nibble for nibble in _AWQ_NIBBLE_OF_COLUMN]),
            "scales": slot.read("scales", [groups, slot.n]),
            "bias": slot.bias(),
            "config": self.settings,
        }


class CompressedTensors(Gptq):
    """The "pack-quantized" format holds the transposes of GPTQ's tensors."""

    marks = ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")

    def __init__(self, settings: dict[str, Any], path: Path) -> None:
        Method.__init__(self, settings, path)
        self.setting("format", ("pack-quantized",))
        for key in ("transform_config", "kv_cache_scheme"):
            if settings.get(key):
                raise self.refusal(key, settings[key], "none: only the weights may be quantised")
        groups = settings.get("config_groups")
        if not groups or not isinstance(groups, dict):
            raise self.refusal("config_groups", groups, "at least one group")
        self.schemes = [self._scheme(name, group) for name, group in groups.items()]
        super().__init__(_as_v2(**self.schemes[0]), path)

    def _scheme(self, name: str, group: Any) -> dict[str, Any]:
        weights = group.get("weights") if isinstance(group, dict) else None
        if not isinstance(weights, dict):
            raise self.refusal(f"{name}.weights", weights, "their bits and group size")
        found = {"type": "int", "strategy": "group", **group, **weights}
        allowed: dict[str, tuple] = {
            "num_bits": (4,),
            "type": ("int",),
            "strategy": ("group", "channel"),
            "input_activations": (None,),
            "output_activations": (None,),
        }
        for key, values in allowed.items():
            if found.get(key) not in values:
                raise self.refusal(f"{key} of {name}", found.get(key), " or ".join(map(repr, values)))
        size = -1 if found["strategy"] == "channel" else found.get("group_size")
        self.check_group_size(size)
        return {"group_size": size, "sym": found.get("symmetric", True)}

    def read(self, slot: Slot) -> dict[str, Any]:
        qweight = slot.read("weight_packed", [slot.n, slot.k // 8], dtypes=_INT32).T
        if "weight_shape" in slot and slot.read("weight_shape", dtypes=_INDICES).tolist() != [slot.n, slot.k]:
            raise slot.error("weight_shape", f"does not hold {[slot.n, slot.k]}")
        counts = [group_count(slot.k, scheme["group_size"]) for scheme in self.schemes]
        scales = slot.read("weight_scale", *([slot.n, count] for count in counts)).T
        fitting = [scheme for scheme, count in zip(self.schemes, counts, strict=True) if count == len(scales)]
        sym = "weight_zero_point" not in slot and any(scheme["sym"] for scheme in fitting)
        if sym:
            qzeros = qweight.new_full((len(scales), slot.n // 8), _EIGHTS)
        else:
            qzeros = slot.read("weight_zero_point", [slot.n // 8, len(scales)], dtypes=_INT32).T
        scheme = {"group_size": fitting[0]["group_size"], "sym": sym}
        if scheme != self.schemes[0]:
            self.settings.setdefault("dynamic", {})[f"+:{re.escape(slot.name)}$"] = scheme
        g_idx = slot.read("weight_g_idx", [slot.k], dtypes=_INDICES).int() if "weight_g_idx" in slot else None
        self.settings["desc_act"] |= g_idx is not None
        tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}
        return {**tensors, "bias": slot.bias(), "config": _as_v2(**scheme)}


def _as_v2(group_size: Any, sym: bool) -> dict[str, Any]:
    return {
        "bits": 4,
        "group_size": group_size,
        "sym": sym,
        "desc_act": False,
        "checkpoint_format": "gptq_v2",
    }


def _words(nibbles: list[torch.Tensor]) -> torch.Tensor:
    """Eight tensors' lowest four bits, side by side in one."""
    words = torch.zeros_like(nibbles[0])
    for place, nibble in enumerate(nibbles):
        words |= (nibble & 15) << 4 * place
    return words
