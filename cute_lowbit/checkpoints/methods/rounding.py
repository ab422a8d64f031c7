"""A dense checkpoint, whose linear layers are rounded to the nearest low-bit weights as they are read."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from cute_lowbit.checkpoints.methods import floats
from cute_lowbit.checkpoints.methods.base import SHARED_INPUTS, Builder, Method, Parts, Slot
from cute_lowbit.checkpoints.methods.compressed_tensors import FP4_NAMES
from cute_lowbit.checkpoints.methods.converted import Converted, Scheme
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.formats.fp4 import numbers
from cute_lowbit.formats.fp4.format import BLOCKS
from cute_lowbit.formats.registry import FP4Linear, GPTQLinear

CHOICES = ("int4", "int8", "nvfp4", "mxfp4")
_GROUP_SIZE = 128
# Engines join these into one product with one global scale, and are wrong if their own ones differ.
_JOINED = (*SHARED_INPUTS, ("q_a_proj", "kv_a_proj_with_mqa"))


def method_for(quantize: str, path: Path) -> Method:
    settings = Settings({}, path)
    return (
        ToIntegers(settings, int(quantize[3:])) if quantize.startswith("int") else ToFp4(settings, quantize)
    )


class Rounding(Method):
    marks: tuple[str, ...] = ()
    dtypes = floats.DTYPES
    stacked_parts: ClassVar = {"": "weight", "_bias": "bias"}
    granule: int
    """K has to be a multiple of it. Other layers stay dense."""

    def select(self, skeleton: Any) -> None:
        """Towers, the head, routers, tied layers and those that the architecture wants in fp32 stay dense."""
        has_towers = skeleton.config.get_text_config() is not skeleton.config
        inside = set((skeleton.get_decoder() if has_towers else skeleton).modules())
        tied = {*skeleton.all_tied_weights_keys, *skeleton.all_tied_weights_keys.values()}
        precise = {*(skeleton._keep_in_fp32_modules or ()), *(skeleton._keep_in_fp32_modules_strict or ())}
        self._selected = {
            name
            for name, module in skeleton.named_modules()
            if module in inside and f"{name}.weight" not in tied and not precise & {*name.split(".")}
        }

    def is_quantised(self, slot: Slot) -> bool:
        module = slot.name.rsplit(".", 2)[0] if slot.role == "expert" else slot.name
        is_selected = slot.role in ("linear", "expert") and module in self._selected
        return is_selected and "weight" in slot and slot.k % self.granule == 0


def _weight(slot: Slot) -> torch.Tensor:
    weight = (
        slot.read("weight", [slot.k, slot.n]).T
        if slot.is_transposed
        else slot.read("weight", [slot.n, slot.k])
    )
    if not all(bound.isfinite() for bound in weight.aminmax()):
        raise slot.error("weight", "holds numbers that are not finite")
    return weight


class ToIntegers(Rounding, Converted):
    """Saved as GPTQ."""

    def __init__(self, settings: Settings, bits: int) -> None:
        super().__init__(settings)
        self.scheme, self.granule = Scheme(bits, _GROUP_SIZE, sym=False), 32 // bits

    def read(self, slot: Slot) -> Builder:
        self._schemes[slot.name] = self.scheme
        bits, size, sym, _ = self.scheme
        return partial(GPTQLinear.from_float, _weight(slot), slot.bias(), bits=bits, group_size=size, sym=sym)


class ToFp4(Rounding):
    """Saved as compressed-tensors' NVFP4A16 or MXFP4A16."""

    def __init__(self, settings: Settings, kind: str) -> None:
        super().__init__(settings)
        self.kind, self.granule = kind, BLOCKS[kind]
        self._unread: dict[str, Slot] = {}
        self._ahead: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def is_quantised(self, slot: Slot) -> bool:
        if super().is_quantised(slot):
            self._unread[slot.name] = slot
        return slot.name in self._unread

    def read(self, slot: Slot) -> Builder:
        if slot.name not in self._ahead:
            weights = {each.name: _weight(each) for each in self._take_group(slot)}
            peak = torch.tensor(
                max(abs(float(bound)) for each in weights.values() for bound in each.aminmax())
            )
            self._ahead |= {name: (weight, peak) for name, weight in weights.items()}
        weight, peak = self._ahead.pop(slot.name)
        codes, scales, global_scale = numbers.quantise(
            weight.to(slot.device), self.granule, peak.to(slot.device)
        )
        if global_scale is not None:  # It is stored as a divisor, and has to come back the same.
            global_scale = 1 / (1 / global_scale)
        activations = slot.activations or "exact"
        return partial(FP4Linear, codes, scales, global_scale, bias=slot.bias(), activations=activations)

    def _take_group(self, slot: Slot) -> list[Slot]:
        owner, _, leaf = slot.name.rpartition(".")
        leaves = next((names for names in _JOINED if leaf in names and self.kind == "nvfp4"), ())
        names = [name for each in leaves if (name := f"{owner}.{each}") in self._unread] or [slot.name]
        return [self._unread.pop(name) for name in names]

    def quantization_config(self, packed: Sequence[Slot], dense: Sequence[Slot]) -> dict[str, Any]:
        is_nvfp4, layout = self.kind == "nvfp4", f"{self.kind}-pack-quantized"
        weights = {
            "type": "float",
            "num_bits": 4,
            "symmetric": True,
            "dynamic": False,
            "strategy": "tensor_group" if is_nvfp4 else "group",
            "group_size": self.granule,
            "scale_dtype": str(torch.float8_e4m3fn if is_nvfp4 else torch.uint8),
        }
        return {
            "quant_method": "compressed-tensors",
            "format": layout,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "format": layout, "weights": weights}},
            "ignore": sorted({name for slot in dense for name in (slot.name, slot.stored_name)}),
        }

    def write(self, name: str, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        return floats.Fp4(FP4_NAMES, self.granule, False).write(layer, parts)
