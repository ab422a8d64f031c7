"""What the containers share whose integer layers become GPTQ's without loss, and are saved as those."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from cute_lowbit.checkpoints.methods import gptq
from cute_lowbit.checkpoints.methods.base import Builder, Method, Parts, Slot
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.formats.gptq.config import OURS
from cute_lowbit.formats.gptq.layer import GPTQLinear

_VERSION_2 = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "meta": {"quantizer": [OURS]}}


class Scheme(NamedTuple):
    bits: int
    group_size: int
    sym: bool
    desc_act: bool = False


class Converted(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._schemes: dict[str, Scheme] = {}

    def builder(self, slot: Slot, scheme: Scheme, **tensors: Any) -> Builder:
        """What `read` returns, from GPTQ's tensors with zero points as they are."""
        self._schemes[slot.name] = scheme
        return partial(GPTQLinear, **tensors, config=_VERSION_2 | scheme._asdict())

    def quantization_config(self, packed: Sequence[Slot], dense: Sequence[Slot]) -> dict[str, Any]:
        """The commonest scheme, and a rule for each other one and for the layers that stay dense."""
        usual = Counter(self._schemes[slot.name] for slot in packed).most_common(1)[0][0]
        by_scheme = defaultdict(list)
        for slot in packed:
            by_scheme[self._schemes[slot.name]].append(slot)
        dynamic = {f"+:{_any_of(slots)}": s._asdict() for s, slots in by_scheme.items() if s != usual}
        if skipped := [slot for slot in dense if slot.role in ("linear", "expert", "router")]:
            dynamic[f"-:{_any_of(skipped)}"] = {}
        config = _VERSION_2 | usual._asdict() | {"lm_head": any(slot.role == "head" for slot in packed)}
        return config | {"dynamic": dynamic} if dynamic else config

    def write(self, name: str, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        return gptq.write_tensors(layer)


def _any_of(slots: Sequence[Slot]) -> str:
    return f"(?:{'|'.join(re.escape(slot.stored_name) for slot in slots)})$"
