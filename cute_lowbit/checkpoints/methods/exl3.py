"""`quant_method: exl3`: what exllamav3 writes. Only shapes and markers tell how a layer is coded."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from cute_lowbit.checkpoints.methods.base import FLOATS, Builder, Method, Parts, Slot
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.checkpoints.tensors import Tensors
from cute_lowbit.formats.exl3.format import Exl3 as Exl3Format
from cute_lowbit.formats.exl3.layer import EXL3Linear
from cute_lowbit.formats.exl3.trellis import GENERATORS
from cute_lowbit.formats.trellises import TILE
from cute_lowbit.layers.format import kernel_vector
from cute_lowbit.ops.hadamard_blocks import padded

_MARKED = ("mcg", "mul1")
_SHORTS, _WORDS = (torch.int16, torch.uint16), (torch.int32, torch.uint32)
_SIGNS_PER_SHORT = 16
# These, and every key that ends in "bits", record only how the weights were made.
_HARMLESS = (
    "quant_method",
    "version",
    "calibration",
    "out_scales",
    "codebook",
    "original_quantization_config",
)
# exllamav3 divides some of their weights by a factor that only its code knows.
_FOLDING = ("laguna", "mimo_v2", "mistral4")


class Exl3(Method):
    marks = ("trellis", "suh", "svh", "su", "sv", *_MARKED)
    unfuses = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.pop("tensor_storage", None)  # A list of the tensors, which no loader reads.
        settings.allow_only((*_HARMLESS, *(key for key in settings if key.endswith("bits"))))
        settings["quant_method"] = "exl3"

    def select(self, skeleton: Any) -> None:
        model_type = skeleton.config.get_text_config().model_type
        if model_type.startswith(_FOLDING):
            raise ValueError(
                f"{self.settings.path}: model_type is {model_type!r}, whose weights exllamav3 rescales "
                "for its own code; use that model in another format"
            )

    def read_dense(self, tensors: Tensors, stored: str, shape: Sequence[int]) -> torch.Tensor:
        """A linear layer that was left dense is padded like the others."""
        tensor = tensors.read(stored, [shape, [*map(padded, shape)]], FLOATS)
        return tensor[tuple(map(slice, shape))].contiguous()

    def read(self, slot: Slot) -> Builder:
        n, k = padded(slot.n), padded(slot.k)
        trellis = slot.read("trellis", dtypes=_SHORTS).view(torch.int16)
        if trellis.shape[:-1] != (k // TILE, n // TILE):
            raise slot.error(
                "trellis", f"has shape {list(trellis.shape)}; wanted [{k // TILE}, {n // TILE}, 16 * bits]"
            )
        suh, svh = _read_scales(slot, "su", k), _read_scales(slot, "sv", n)
        bias, codebook = _read_bias(slot), _read_codebook(slot)
        return partial(_layer, trellis, suh, svh, bias=bias, codebook=codebook, n=slot.n, k=slot.k)

    def write(self, name: str, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        stored, codebook = dict(layer.state_dict()), layer._format.codebook
        if "bias" in stored:
            stored["bias"] = kernel_vector(stored["bias"], len(stored["svh"]))
        if codebook in _MARKED:
            stored[codebook] = torch.tensor(GENERATORS[codebook][0], dtype=torch.uint32).view(torch.int32)
        return stored


def _layer(*tensors: torch.Tensor, backend: str, **arguments: Any) -> EXL3Linear:
    """The public constructor can't be told that N and K fall short of the padded tensors'."""
    return EXL3Linear._holding(Exl3Format.pack(*tensors, **arguments), backend)


def _read_scales(slot: Slot, signs: str, length: int) -> torch.Tensor:
    """Old files have only signs, in bits. Where there are both, exllamav3 takes the scales."""
    shape: Sequence[int] = [length // _SIGNS_PER_SHORT]
    packed = slot.read(signs, shape, dtypes=_SHORTS).view(torch.int16) if signs in slot else None
    if packed is None or f"{signs}h" in slot:
        return slot.read(f"{signs}h", [length])
    negative = packed[:, None] >> torch.arange(_SIGNS_PER_SHORT, device=packed.device) & 1
    return (1 - 2 * negative).flatten().half()


def _read_bias(slot: Slot) -> torch.Tensor | None:
    return slot.read("bias", [padded(slot.n)])[: slot.n] if slot.has_bias or "bias" in slot else None


def _read_codebook(slot: Slot) -> str:
    codebook, *others = [name for name in _MARKED if name in slot] or ["3inst"]
    if others:
        raise slot.error(others[0], f"stands beside {codebook}; wanted at most one codebook")
    if codebook in _MARKED:
        stored = int(slot.read(codebook, [], [1], dtypes=_WORDS).view(torch.int32)) % 2**32
        if stored != (multiplier := GENERATORS[codebook][0]):
            raise slot.error(codebook, f"holds the multiplier {stored:#x}; wanted {multiplier:#x}")
    return codebook
