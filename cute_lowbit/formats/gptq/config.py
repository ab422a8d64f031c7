"""What a GPTQ `quantization_config` says of a layer, and the ways in which zero points are stored."""

import re
import warnings
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch

from cute_lowbit.formats.gptq.fields import BITS, check_group_size, read_fields, write_fields

ALIASES = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "format": "checkpoint_format",
    "method": "quant_method",
}
OURS = "cute_lowbit"
"""In `meta.quantizer`: the zero points came from a format that leaves no doubt, or from a checked layer."""

# These describe work around a layer, which its tensors alone would silently leave out.
_BEYOND_A_LAYER = ("rotation", "rotation_config", "adapter", "activation")
# Ones in each 3-bit field would be 0x49249249, 0x92492492, 0x24924924. GPTQModel had the order reversed.
_REVERSED_ONES = (0x24924924, 0x92492492 - 2**32, 0x49249249)
_REVERSED_SINCE, _REVERSED_UNTIL = (1, 8), (7, 0)


class Zeros(Enum):
    """What was taken off the zero points when they were stored."""

    AS_THEY_ARE = "gptq_v2"
    BY_FIELD = "1 from each field, which wraps around"
    BY_WORD = "1 from each field by one subtraction, so a zero point of 0 borrows from the next"
    BY_REVERSED_WORDS = "_REVERSED_ONES from each three words"


def canonical(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """The settings that have a value, in lower case, and each also under today's name for it."""
    given = {str(key).lower(): value for key, value in settings.items() if value is not None}
    return {**{ALIASES[key]: value for key, value in given.items() if key in ALIASES}, **given}


class Config(NamedTuple):
    bits: int
    group_size: int
    """-1 for a single group."""
    sym: bool | None
    version: int
    """Version 1 stores each zero point less one."""
    needs_g_idx: bool
    makers: str
    """`meta.quantizer` and `provider`, in lower case."""

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Config":
        if not isinstance(config, Mapping):
            raise TypeError(f"config is a {type(config).__name__}; wanted the quantization_config dict")
        given = canonical(config)

        def choice(allowed: tuple[str, ...], *names: str) -> str:
            texts = {
                name: str(getattr(given[name], "value", given[name])).lower().removeprefix("torch.")
                for name in names
                if name in given
            }
            for name, text in texts.items():
                if text not in allowed:
                    raise ValueError(f"config has {name} {text!r}; wanted {' or '.join(map(repr, allowed))}")
            return next(reversed(texts.values()), allowed[0])

        choice(("gptq",), "method", "quant_method")
        choice(("int32",), "pack_dtype")
        version = 1 if choice(("gptq", "gptq_v2"), "format", "checkpoint_format") == "gptq" else 2
        if given.get("is_marlin_format"):
            raise ValueError("config has is_marlin_format set; wanted GPTQ's own layout, not Marlin's")
        for name in filter(given.get, _BEYOND_A_LAYER):
            raise ValueError(
                f"config has {name} {given[name]!r}, which a layer alone can't apply; "
                f"use from_pretrained, or apply it yourself and leave {name} out"
            )
        bits, sym, meta = given.get("bits"), given.get("sym"), given.get("meta")
        if not isinstance(bits, int) or bits not in BITS:
            raise ValueError(f"config has bits {bits!r}; wanted 2, 3, 4 or 8")
        if sym not in (None, True, False):
            raise ValueError(f"config has sym {sym!r}; wanted true or false")
        makers = [meta.get("quantizer") if isinstance(meta, Mapping) else "", given.get("provider")]
        makers += ["auto-round"] * ("autoround_version" in given)
        needs_g_idx = bool(given.get("desc_act")) and not given.get("static_groups")
        group_size = check_group_size(given.get("group_size"))
        return cls(bits, group_size, sym, version, needs_g_idx, " ".join(str(m) for m in makers if m).lower())

    def as_dict(self) -> dict[str, Any]:
        kept = {
            "bits": self.bits,
            "group_size": self.group_size,
            "sym": self.sym,
            "desc_act": self.needs_g_idx,
        }
        return {**kept, "format": "gptq" if self.version == 1 else "gptq_v2", "provider": self.makers}

    def of_a_part(self) -> dict[str, Any]:
        """The config of a shard or a join, whose few zero points prove nothing by their pattern."""
        return self._replace(needs_g_idx=False, makers=self.makers.removesuffix(OURS) + OURS).as_dict()


def _possible_storage(config: Config) -> list[Zeros]:
    """More than one where the config does not tell, with the likelier first."""
    if config.version == 2:
        return [Zeros.AS_THEY_ARE]
    by_gptqmodel = "gptqmodel" in config.makers
    if config.bits != 3:
        return [Zeros.BY_WORD if by_gptqmodel or "auto-round" in config.makers else Zeros.BY_FIELD]
    if not by_gptqmodel:
        return [Zeros.BY_FIELD]
    found = re.search(r"gptqmodel:v?(\d+)\.(\d+)", config.makers)
    release = (int(found[1]), int(found[2])) if found else (0, 0)
    if release < _REVERSED_SINCE:
        return [Zeros.BY_REVERSED_WORDS, Zeros.BY_FIELD]
    return [Zeros.BY_REVERSED_WORDS if release < _REVERSED_UNTIL else Zeros.BY_FIELD]


def _word_offsets(storage: Zeros, bits: int, words: torch.Tensor) -> torch.Tensor | int:
    if storage is Zeros.BY_REVERSED_WORDS:
        return words.new_tensor(_REVERSED_ONES).repeat(words.shape[1] // 3 + 1)[: words.shape[1]]
    return (2**32 - 1) // (2**bits - 1) if storage is Zeros.BY_WORD else 0


def decode_zeros(qzeros: torch.Tensor, storage: Zeros, bits: int, n: int) -> torch.Tensor:
    """uint8 [G, N] zero points from their stored words."""
    fields = read_fields((qzeros + _word_offsets(storage, bits, qzeros)).T, bits)[:n].T
    return (fields + 1) & (2**bits - 1) if storage is Zeros.BY_FIELD else fields


def encode_zeros(zeros: torch.Tensor, storage: Zeros, bits: int) -> torch.Tensor:
    """The inverse of `decode_zeros`. No reading loses anything, so the words come back as they were."""
    words = write_fields(((zeros - 1) & (2**bits - 1) if storage is Zeros.BY_FIELD else zeros).T, bits).T
    return (words - _word_offsets(storage, bits, words)).contiguous()


def read_zeros(qzeros: torch.Tensor, config: Config, n: int) -> tuple[torch.Tensor, Zeros]:
    """The true zero points and how they were stored, or an error if they contradict the config."""
    middle = 2 ** (config.bits - 1)
    readings = [(decode_zeros(qzeros, way, config.bits, n), way) for way in _possible_storage(config)]
    for zeros, storage in readings:
        if (zeros == middle).all():
            return zeros, storage
    if len(readings) > 1 and "gptqmodel:" not in config.makers:
        raise ValueError(
            "qzeros of 3 bits depend on the release of GPTQModel that wrote them, and config does not name "
            "it; set meta.quantizer to that release, as in ['gptqmodel:2.2.0']"
        )
    if OURS not in config.makers:
        _check(qzeros, *readings[0], config)
    return readings[0]


def _check(qzeros: torch.Tensor, zeros: torch.Tensor, storage: Zeros, config: Config) -> None:
    """For zero points that are not all in the middle."""
    bits, middle = config.bits, 2 ** (config.bits - 1)
    low, high = (int(bound) for bound in torch.aminmax(zeros))
    overrides = {
        Zeros.AS_THEY_ARE: "checkpoint_format should probably say 'gptq_v2'",
        Zeros.BY_FIELD: "checkpoint_format should probably say 'gptq'",
    }
    if bits == 3:
        overrides[Zeros.BY_FIELD] += ", with no GPTQModel before 7.0 in meta.quantizer"
        overrides[Zeros.BY_REVERSED_WORDS] = (
            "checkpoint_format should probably say 'gptq', with meta.quantizer ['gptqmodel:6.0.3']"
        )
    for other, override in overrides.items():
        if (decode_zeros(qzeros, other, bits, zeros.shape[1]) == middle).all():
            raise ValueError(
                f"qzeros gives zero points from {low} to {high} as the config describes them, and "
                f"{middle} throughout when read in another way, so the config's {override}"
            )
    if config.sym:
        raise ValueError(
            f"config has sym set, but qzeros gives zero points from {low} to {high}, not {middle}; "
            "if they are right, set sym to false, and else correct checkpoint_format"
        )
    if low == 0 and storage is Zeros.BY_FIELD and "gptqmodel" not in config.makers:
        if "auto-round" in config.makers:
            raise ValueError(
                "qzeros of 3 bits has a field of all ones, where auto-round overwrote the neighbours of a "
                "zero point of 0; export the model again, with sym or with a newer auto-round"
            )
        warnings.warn(
            "qzeros has a field of all ones, which is read as a zero point of 0. AutoGPTQ overwrote the "
            "later fields of such a word when it saved them, so those features may be wrong in the file",
            stacklevel=2,
        )
