"""What the containers of FP4 and FP8 layers share. They differ in names, and in whether a scale divides."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from cute_lowbit.checkpoints.methods.base import FLOATS, Builder, Method, Parts, Slot
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.formats.fp4.numbers import MXFP4_BLOCK, NVFP4_BLOCK
from cute_lowbit.formats.fp8.layout import BLOCK as FP8_BLOCK
from cute_lowbit.formats.registry import FP4Linear, FP8Linear
from cute_lowbit.runtime.hardware import ceil_div

DTYPES = (torch.bfloat16, torch.float16)
CACHE_SCALE = re.compile(r"\.(q|k|v|kv)_scale$")
"""For engines that round keys and values to FP8. Our cache keeps 16 bits, so it has no use for them."""


class Fp4Names(NamedTuple):
    codes: str
    global_scale: str
    input_scale: str
    divide: bool
    """Whether those two scales do. The layer's multiply."""


class Fp4(NamedTuple):
    names: Fp4Names
    block: int
    has_fp4_inputs: bool

    def fits(self, slot: Slot) -> bool:
        has_inputs = self.block == MXFP4_BLOCK or self.has_fp4_inputs == (self.names.input_scale in slot)
        is_shaped = slot.has(self.names.codes, [slot.n, slot.k // 2])
        return has_inputs and is_shaped and slot.has("weight_scale", [slot.n, slot.k // self.block])

    def read(self, slot: Slot) -> Builder:
        names, is_nvfp4 = self.names, self.block == NVFP4_BLOCK
        if slot.k % self.block:
            raise slot.error(names.codes, f"has {slot.k} inputs; wanted a multiple of {self.block}")
        kinds = (torch.float8_e4m3fn,) if is_nvfp4 else (torch.uint8, torch.float8_e8m0fnu)
        codes = slot.read(names.codes, [slot.n, slot.k // 2], dtypes=(torch.uint8,))
        scales = slot.read("weight_scale", [slot.n, slot.k // self.block], dtypes=kinds).view(kinds[0])
        arguments: dict[str, Any] = {"codes": codes, "scales": scales, "bias": slot.bias()}
        arguments["activations"] = slot.activations or ("auto" if self.has_fp4_inputs else "exact")
        if is_nvfp4:
            arguments["global_scale"] = self._multiplier(slot, names.global_scale)
        if is_nvfp4 and self.has_fp4_inputs:
            if names.input_scale in slot:
                arguments["input_scale"] = self._multiplier(slot, names.input_scale)
            elif slot.activations != "exact":
                raise slot.error(
                    names.input_scale,
                    "is missing, and the config declares 4-bit activations; activations='exact' needs none",
                )
        return partial(FP4Linear, **arguments)

    def _multiplier(self, slot: Slot, part: str) -> torch.Tensor:
        stored = slot.read(part, [], [1]).float().reshape(1)
        scale = 1 / stored if self.names.divide else stored
        if not 0 < scale < torch.inf:
            raise slot.error(part, f"is {float(stored)}; wanted a positive, finite number")
        return scale

    def write(self, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        held, names = layer.state_dict(), self.names
        tensors = {names.codes: held["codes"], "weight_scale": held["scales"]}
        for ours, theirs in (("global_scale", names.global_scale), ("input_scale", names.input_scale)):
            if ours in held:
                scale, stored = held[ours].cpu(), parts.get(theirs, torch.ones(1))
                if names.divide:  # Taking the reciprocal twice may change the last bit.
                    scale = stored if (1 / stored.float() == scale).all() else 1 / scale
                tensors[theirs] = scale.reshape(stored.shape)
        return _with_bias(tensors, held)


class Fp8(NamedTuple):
    """The layer multiplies by exact activations, whichever way the checkpoint would round them to FP8."""

    strategy: str
    """ "tensor", "channel" or "block"."""
    scale_names: tuple[str, ...] = ("weight_scale",)
    input_scale_names: tuple[str, ...] = ("input_scale",)

    def _shapes(self, slot: Slot) -> list[list[int]]:
        """The layer's own comes first."""
        rows, columns = ceil_div(slot.n, FP8_BLOCK), ceil_div(slot.k, FP8_BLOCK)
        return {
            "tensor": [[1], [], [1, 1]],
            "channel": [[slot.n, 1], [slot.n]],
            "block": [[rows, columns], [rows, 1, columns, 1], *[[]] * (rows * columns == 1)],
        }[self.strategy]

    def _scale_name(self, held: Slot | Parts) -> str:
        return next((name for name in self.scale_names if name in held), self.scale_names[0])

    def fits(self, slot: Slot) -> bool:
        return slot.has("weight", [slot.n, slot.k]) and slot.has(self._scale_name(slot), *self._shapes(slot))

    def read(self, slot: Slot) -> Builder:
        weight = slot.read("weight", [slot.n, slot.k], dtypes=(torch.float8_e4m3fn,))
        shapes = self._shapes(slot)
        scale = slot.read(self._scale_name(slot), *shapes, dtypes=(*FLOATS, torch.float8_e8m0fnu))
        for part in filter(slot.__contains__, self.input_scale_names):
            slot.keep(part)
        return partial(FP8Linear, weight, scale.float().reshape(shapes[0]), bias=slot.bias())

    def write(self, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        held, name = layer.state_dict(), self._scale_name(parts)
        scale = held["scale"].reshape(parts[name].shape)
        as_stored = scale.to(parts[name].dtype)  # It loses nothing, unless other scales were loaded since.
        return _with_bias(
            {"weight": held["weight"], name: as_stored if as_stored.float().equal(scale) else scale}, held
        )


def _with_bias(tensors: dict[str, torch.Tensor], held: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {**tensors, "bias": held["bias"]} if "bias" in held else tensors


def check_cache(settings: Settings, key: str) -> bool:
    """Whether it declares a cache. Only an FP8 one is known to be described by `CACHE_SCALE` alone."""
    scheme = settings.get(key) or "none"
    if isinstance(scheme, dict):
        inner = settings.inner(scheme, key)
        scheme = f"fp{inner.get('num_bits', 8)}" if str(inner.get("type")).lower() == "float" else scheme
    if str(scheme).lower() not in ("fp8", "none"):
        raise settings.refusal(key, "an FP8 cache or none, since no other is implemented")
    return str(scheme).lower() == "fp8"


def check_blocks(settings: Settings, key: str) -> None:
    if settings.get(key) != [FP8_BLOCK, FP8_BLOCK]:
        raise settings.refusal(key, f"{[FP8_BLOCK, FP8_BLOCK]}, since no other FP8 blocks are implemented")


class Floats(Method):
    """A container of FP4 and FP8 layers, which is saved as it came."""

    dtypes = DTYPES

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._schemes: dict[str, Fp4 | Fp8] = {}

    @abstractmethod
    def schemes_for(self, slot: Slot) -> Sequence[Fp4 | Fp8]:
        """The likeliest first. The first that fits the tensors applies."""

    def is_unused(self, stored: str) -> bool:
        return bool(CACHE_SCALE.search(stored))

    def read(self, slot: Slot) -> Builder:
        schemes = self.schemes_for(slot)
        scheme = self._schemes[slot.name] = next((each for each in schemes if each.fits(slot)), schemes[0])
        return scheme.read(slot)

    def write(self, name: str, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        return self._schemes[name].write(layer, parts)
