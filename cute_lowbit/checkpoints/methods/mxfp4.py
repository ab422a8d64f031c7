"""`quant_method: mxfp4`: OpenAI's gpt-oss, whose experts are stacked, with gate and up taking turns."""

import re
from functools import partial
from typing import Any, ClassVar

import torch

from cute_lowbit.checkpoints.methods import floats
from cute_lowbit.checkpoints.methods.base import Builder, Method, Parts, Slot
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.formats.fp4.numbers import MXFP4_BLOCK
from cute_lowbit.formats.registry import FP4Linear

_FIRST_EXPERT = re.compile(r"(.+)\.0\.gate_proj\.blocks")


class Mxfp4(Method):
    marks = ("blocks", "scales")
    dtypes = floats.DTYPES
    stacked_parts: ClassVar = {"_blocks": "blocks", "_scales": "scales", "_bias": "bias"}

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # The tensors show what is quantised. `dequantize` is a choice of whoever loaded the model last.
        settings.allow_only(("quant_method", "modules_to_not_convert", "dequantize"))

    def select(self, skeleton: Any) -> None:
        if (model_type := skeleton.config.model_type) != "gpt_oss":
            raise self.settings.refusal(
                "quant_method", f"it only for gpt_oss, and model_type is {model_type!r}"
            )

    def is_quantised(self, slot: Slot) -> bool:
        return slot.role == "expert" and super().is_quantised(slot)

    def read(self, slot: Slot) -> Builder:
        if slot.k % MXFP4_BLOCK:
            raise slot.error("blocks", f"has {slot.k} inputs; wanted a multiple of {MXFP4_BLOCK}")
        shape = [slot.n, slot.k // MXFP4_BLOCK]
        codes = slot.read("blocks", [*shape, MXFP4_BLOCK // 2], dtypes=(torch.uint8,)).flatten(1)
        scales = slot.read("scales", shape, dtypes=(torch.uint8,))
        return partial(FP4Linear, codes, scales, bias=slot.bias(), activations=slot.activations or "exact")

    def write(self, name: str, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        held = layer.state_dict()
        return {"blocks": held.pop("codes").unflatten(1, (-1, MXFP4_BLOCK // 2)), **held}

    def stack(self, stored: dict[str, torch.Tensor]) -> None:
        for owner in [found[1] for name in stored if (found := _FIRST_EXPERT.fullmatch(name))]:
            count = next(e for e in range(len(stored)) if f"{owner}.{e}.gate_proj.blocks" not in stored)
            for suffix, part in self.stacked_parts.items():
                gate, up, down = (
                    torch.stack([stored.pop(f"{owner}.{e}.{role}_proj.{part}") for e in range(count)])
                    for role in ("gate", "up", "down")
                )
                stored[f"{owner}.gate_up_proj{suffix}"] = torch.stack([gate, up], 2).flatten(1, 2)
                stored[f"{owner}.down_proj{suffix}"] = down
