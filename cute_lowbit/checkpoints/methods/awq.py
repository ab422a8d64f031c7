"""AWQ checkpoints. The "gemm" layout packs `qweight` along N, and interleaves the columns in every word."""

from collections.abc import Sequence
from typing import Any

import torch

from cute_lowbit.checkpoints.methods import provenance
from cute_lowbit.checkpoints.methods.base import Builder, Parts, Slot
from cute_lowbit.checkpoints.methods.converted import Converted, Scheme
from cute_lowbit.checkpoints.methods.gptq import WORDS
from cute_lowbit.checkpoints.methods.settings import Settings
from cute_lowbit.checkpoints.tensors import Tensors
from cute_lowbit.formats.gptq.config import ALIASES, canonical
from cute_lowbit.formats.gptq.fields import group_count

_NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)
_COLUMN_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
_EIGHTS = 0x88888888 - 2**32
_KNOWN = {"quant_method", "bits", "group_size", "version", "checkpoint_format", "zero_point", "sym", *ALIASES}
_SCALED = tuple(f".{name}.scales" for name in ("act", "act_fn", "activation_fn", "gelu_impl"))


class Awq(Converted):
    marks = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Settings) -> None:
        super().__init__(Settings(canonical(settings), settings.path))
        settings = self.settings
        settings.choice("bits", (4,), 4)
        settings.choice("version", ("gemm",), "gemm")
        settings.choice("checkpoint_format", ("gemm",), "gemm")
        settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
        settings.choice("zero_point", (True, False), True)
        if settings.get("backend") == "llm-awq":
            raise settings.refusal("backend", "AutoAWQ's layout")
        self.group_size = settings.group_size()
        # AWQ has no order of inputs, though transformers writes GPTQ's key for it.
        settings.allow_only({*_KNOWN, "pack_dtype", "desc_act", *provenance.harmless(settings)})
        self._stays_awq = False

    def scaled_activations(self, tensors: Tensors) -> list[str]:
        names = [name.removesuffix(".scales") for name in tensors.names() if name.endswith(_SCALED)]
        self._stays_awq = bool(names)  # GPTQ has no place for them.
        return names

    def read(self, slot: Slot) -> Builder:
        tensors = read_tensors(slot, self.group_size)
        sym = bool((tensors["qzeros"] == _EIGHTS).all())
        if not sym and not self.settings.get("zero_point", True):
            raise slot.error("qzeros", "holds zero points other than 8; if right, set zero_point to true")
        return self.builder(slot, Scheme(4, self.group_size, sym), **tensors)

    def quantization_config(self, packed: Sequence[Slot], dense: Sequence[Slot]) -> dict[str, Any]:
        if self._stays_awq:
            return {**self.settings, "quant_method": "awq", "model_file_base_name": None}
        return super().quantization_config(packed, dense)

    def write(self, name: str, layer: Any, parts: Parts) -> dict[str, torch.Tensor]:
        if not self._stays_awq:
            return super().write(name, layer, parts)
        tensors = layer.state_dict()
        by_column = tensors["qweight"].unflatten(1, (-1, 8))
        rows = [
            _words([by_column[..., column] >> 4 * row for column in _COLUMN_OF_NIBBLE]) for row in range(8)
        ]
        qzeros = _words([tensors["qzeros"] >> 4 * column for column in _COLUMN_OF_NIBBLE])
        return {**tensors, "qweight": torch.stack(rows, dim=1).flatten(0, 1), "qzeros": qzeros}


def read_tensors(slot: Slot, group_size: int) -> dict[str, Any]:
    """In GPTQ's layout."""
    groups = group_count(slot.k, group_size)
    if slot.k % 8 or slot.n % 8:
        raise slot.error("qweight", f"has {slot.k} inputs and {slot.n} outputs; wanted multiples of 8")
    by_input = slot.read("qweight", [slot.k, slot.n // 8], dtypes=WORDS).view(slot.k // 8, 8, -1)
    zeros = slot.read("qzeros", [groups, slot.n // 8], dtypes=WORDS)
    columns = [_words([by_input[:, row] >> 4 * nibble for row in range(8)]) for nibble in _NIBBLE_OF_COLUMN]
    return {
        "qweight": torch.stack(columns, dim=-1).flatten(1),
        "qzeros": _words([zeros >> 4 * nibble for nibble in _NIBBLE_OF_COLUMN]),
        "scales": slot.read("scales", [groups, slot.n]),
        "bias": slot.bias(),
    }


def _words(nibbles: list[torch.Tensor]) -> torch.Tensor:
    """Eight tensors' lowest four bits, side by side in one."""
    words = torch.zeros_like(nibbles[0])
    for place, nibble in enumerate(nibbles):
        words |= (nibble & 15) << 4 * place
    return words
