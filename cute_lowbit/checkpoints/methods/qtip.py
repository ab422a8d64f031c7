"""QTIP checkpoints: a Llama config with `quip_params`, and a trellis for each projection."""

from functools import partial
from typing import Any

import torch

from cute_lowbit.checkpoints.methods.base import Builder, Method, Parts, Slot
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.formats.qtip.layer import TrellisLinear
from cute_lowbit.formats.qtip.trellis import TABLE_MODES, parse_config

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_APPLIED = ("L", "K", "V", "td_x", "td_y", "tlut_bits", "decode_mode")
# The tensors show which layers were skipped, and how each was split.
_HARMLESS = ("codebook_version", "split_for_tp", "skip_list")
_DEFAULT_SHARDS = 8


class Qtip(Method):
    marks = ("trellis", "tlut", "SU", "SV", "rcp", "tp_rank")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.params = {key: settings[key.lower()] for key in _APPLIED if key.lower() in settings}
        try:
            self.has_table = parse_config(self.params).mode in TABLE_MODES
        except (ValueError, TypeError) as error:
            raise ValueError(f"{settings.path}: in quip_params, {error}") from error
        settings.choice("codebook", ("bitshift",), "bitshift")
        settings.allow_only(("codebook", *map(str.lower, _APPLIED), *_HARMLESS))

    def quantization_config(self, packed: Any, dense: Any) -> None:
        return None

    def read(self, slot: Slot) -> Builder:
        config = self.params
        tile = config["td_x"] * config["td_y"]
        shape = [slot.n * slot.k // tile, tile * config["K"] // 16]
        return partial(
            TrellisLinear,
            trellis=slot.read("trellis", shape, dtypes=(torch.int16, torch.uint16)).view(torch.int16),
            tlut=slot.read("tlut", [2 ** config["tlut_bits"], config["V"]]) if self.has_table else None,
            SU=slot.read("SU", [slot.k]),
            SV=slot.read("SV", [slot.n]),
            bias=slot.bias(),
            rcp=_read_count(slot, "rcp", 0),
            tp_rank=_read_count(slot, "tp_rank", _DEFAULT_SHARDS),
            config=config,
        )

    def write(self, name: str, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        return {**layer.state_dict(), "rcp": torch.tensor(layer.rcp), "tp_rank": torch.tensor(layer.tp_rank)}


def _read_count(slot: Slot, part: str, default: int) -> int:
    return int(slot.read(part, [], [1], dtypes=_INTEGERS)) if part in slot else default
