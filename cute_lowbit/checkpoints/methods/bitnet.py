"""BitNet checkpoints, for each of the three linear layers of transformers.

| class, mode | weight | result |
| bitlinear | packed | sums / s / weight_scale + bias |
| autobitlinear, offline | packed or ternary | (sums / s + bias) * weight_scale |
| autobitlinear, online | the float weights from training | sums / s * mean(abs(weight)) + bias |
"""

from functools import partial
from typing import Any

import torch
from transformers.quantizers.quantizers_utils import should_convert_module

from cute_lowbit.checkpoints.methods.base import FLOATS, Builder, Method, Parts, Slot
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.formats.bitnet import layout
from cute_lowbit.formats.bitnet.format import BitNet as BitNetFormat
from cute_lowbit.formats.bitnet.layer import BitLinear

_SHIFTS = (0, 2, 4, 6)  # A byte holds the codes `w + 1` of four rows, a quarter of the matrix apart.
_KNOWN = ("linear_class", "quantization_mode", "use_rms_norm", "rms_norm_eps", "modules_to_not_convert")


class BitNet(Method):
    marks = ("weight_scale",)
    dtypes = (torch.bfloat16, torch.float16, torch.float32)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.divides = (
            settings.choice("linear_class", ("bitlinear", "autobitlinear"), "bitlinear") == "bitlinear"
        )
        mode = settings.choice("quantization_mode", ("offline", "online"), "offline")
        self.online = mode == "online" and not self.divides
        self.has_norm = settings.choice("use_rms_norm", (False, True), False)
        self.eps = settings.get("rms_norm_eps", 1e-6)
        if self.has_norm and not isinstance(self.eps, int | float):
            raise settings.refusal("rms_norm_eps", "a number")
        self.kept_dense = settings.names("modules_to_not_convert")
        settings.allow_only(("quant_method", *_KNOWN))

    def is_quantised(self, slot: Slot) -> bool:
        if super().is_quantised(slot):
            return True
        if slot.role in ("expert", "router"):  # transformers converts only linear layers.
            return False
        if slot.role == "head" and not (self.online and self.kept_dense and "weight" in slot):
            return False
        return should_convert_module(slot.name, self.kept_dense)

    def read(self, slot: Slot) -> Builder:
        bias = slot.bias()
        if self.online:
            w, scale = _ternarise(slot.read("weight", [slot.n, slot.k]))
            if not scale.isfinite().all():
                raise slot.error("weight", "holds numbers that are not finite")
        else:
            w, scale = _read_ternary(slot), slot.read("weight_scale", [1], []).float().reshape(1)
            if self.divides:
                scale = 1 / scale
            elif bias is not None:
                bias = bias.float() * scale
            if not scale.isfinite().all():
                raise slot.error("weight_scale", "makes the weights infinite or NaN")
        return partial(_layer, w, scale, bias, self._read_norm(slot), not self.divides)

    def _read_norm(self, slot: Slot) -> torch.nn.Module | None:
        if not self.has_norm:
            if "rms_norm.weight" in slot:
                raise slot.error("rms_norm.weight", "is there, but the config does not set use_rms_norm")
            return None
        norm = torch.nn.RMSNorm(slot.k, self.eps, device="meta")
        norm.weight = torch.nn.Parameter(slot.read("rms_norm.weight", [slot.k]).to(slot.dtype))
        return norm

    def write(self, name: str, layer: BitLinear, parts: Parts) -> dict[str, torch.Tensor]:
        held = layer._packed.tensors
        w, scale, bias = layer._format.ternary(held), held["scales"].float(), held["bias"]
        tensors = (
            {f"rms_norm.{part}": value for part, value in layer.norm.state_dict().items()}
            if layer.norm
            else {}
        )
        if bias is not None:
            bias = bias[: len(w)]
            tensors["bias"] = bias if self.online or self.divides else (bias / scale).nan_to_num(0)
        if not self.online:
            tensors["weight"] = _pack(w) if parts["weight"].dtype == torch.uint8 else w
            tensors["weight_scale"] = 1 / scale if self.divides else scale
        tensors = {part: value.to(parts[part].dtype) for part, value in tensors.items()}
        if self.online:
            tensors["weight"] = _latent_weights(w, scale, parts["weight"].dtype)
        return tensors


def _layer(w: torch.Tensor, ws: torch.Tensor, bias: Any, norm: Any, in_fp32: bool, backend: str) -> BitLinear:
    weights = BitNetFormat.from_ternary(w, ws, bias, quantises_in_fp32=in_fp32, reorders=backend != "wmma")
    return BitLinear._holding(weights, backend, norm)


def _read_ternary(slot: Slot) -> torch.Tensor:
    weight = slot.read("weight", dtypes=(torch.uint8, torch.int8, *FLOATS))
    packed = weight.dtype == torch.uint8
    wanted = [-(-slot.n // len(_SHIFTS)) if packed else slot.n, slot.k]
    if list(weight.shape) != wanted:
        raise slot.error("weight", f"has shape {list(weight.shape)}; wanted {wanted} for {weight.dtype}")
    if packed:
        w = torch.cat([weight >> shift & 3 for shift in _SHIFTS])[: slot.n].view(torch.int8).sub_(1)
    else:
        w = weight.to(torch.int8)
    if w.min() < -1 or w.max() > 1 or not (packed or (w == weight).all()):
        raise slot.error("weight", "holds weights other than -1, 0 and 1")
    return w


def _pack(w: torch.Tensor) -> torch.Tensor:
    codes = torch.nn.functional.pad((w + 1).to(torch.uint8), (0, 0, 0, -len(w) % len(_SHIFTS)))
    first, second, third, fourth = codes.chunk(len(_SHIFTS))
    return first | second << 2 | third << 4 | fourth << 6


def _ternarise(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """An fp64 mean gives the same scale on every device and rank."""
    return layout.ternarise(weight, torch.float64)


def _latent_weights(w: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Float weights that ternarise to `w` and `scale`: two neighbouring magnitudes, mixed to hit the mean."""
    nonzero = w.flatten() != 0
    count, total = nonzero.sum().clamp(min=1), scale.double() * w.numel()
    nearest = (total / count).to(dtype)
    shortfall = total - count * nearest.double()
    neighbour = torch.nextafter(nearest, torch.where(shortfall > 0, torch.inf, 0).to(dtype))
    neighbours = (shortfall / (neighbour.double() - nearest.double())).round().long()
    weight = w * torch.where(nonzero.cumsum(0) <= neighbours, neighbour, nearest).view(w.shape)
    if dtype.itemsize < 4 and not torch.equal(_ternarise(weight)[1], scale):
        return _latent_weights(w, scale, torch.float32)  # A small matrix has too few weights to mix.
    return weight
