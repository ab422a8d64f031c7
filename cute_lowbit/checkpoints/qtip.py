"""QTIP checkpoints: a Llama config with `quip_params`, and a trellis for each projection."""

from pathlib import Path
from typing import Any

import torch

from cute_lowbit.checkpoints.method import Method, Slot
from cute_lowbit.layers.trellis import TrellisLinear

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_TABLE_MODES = ("lut", "quantlut", "quantlut_sym")
_DEFAULT_SHARDS = 8


class Qtip(Method):
    marks = ("trellis", "tlut", "SU", "SV", "rcp", "tp_rank")

    def __init__(self, settings: dict[str, Any], path: Path) -> None:
        super().__init__(settings, path)
        for key in ("L", "K", "V", "td_x", "td_y"):
            if not isinstance(settings.get(key), int) or settings[key] < 1:
                raise self.refusal(f"{key} of quip_params", settings.get(key), "a positive whole number")
        self.has_table = self.setting("decode_mode", (*_TABLE_MODES, "1mad", "2mad", "3inst")) in _TABLE_MODES
        if self.has_table:
            self.setting("tlut_bits", range(1, 17))

    def quantization_config(self) -> None:
        return None

    def read(self, slot: Slot) -> dict[str, Any]:
        config = self.settings
        tile = config["td_x"] * config["td_y"]
        shape = [slot.n * slot.k // tile, tile * config["K"] // 16]
        return {
            "trellis": slot.read("trellis", shape, dtypes=(torch.int16, torch.uint16)).view(torch.int16),
            "tlut": slot.read("tlut", [2 ** config["tlut_bits"], config["V"]]) if self.has_table else None,
            "SU": slot.read("SU", [slot.k]),
            "SV": slot.read("SV", [slot.n]),
            "bias": slot.bias(),
            "rcp": _read_count(slot, "rcp", 0),
            "tp_rank": _read_count(slot, "tp_rank", _DEFAULT_SHARDS),
            "config": config,
        }

    def build(self, backend: str, **arguments: Any) -> TrellisLinear:
        return TrellisLinear(**arguments, backend=backend)

    def write(self, layer: Any, dtypes: dict[str, torch.dtype]) -> dict[str, torch.Tensor]:
        return {**layer.state_dict(), "rcp": torch.tensor(layer.rcp), "tp_rank": torch.tensor(layer.tp_rank)}


def _read_count(slot: Slot, part: str, default: int) -> int:
    return int(slot.read(part, [], [1], dtypes=_INTEGERS)) if part in slot else default
