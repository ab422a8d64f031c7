"""The checkpoint behind a served model: which layers are packed, and how their tensors become our layers."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from cute_lowbit.checkpoints import building, files
from cute_lowbit.checkpoints.methods import method_of
from cute_lowbit.checkpoints.methods.base import Method, Slot
from cute_lowbit.checkpoints.methods.bitnet import BitNet
from cute_lowbit.checkpoints.methods.floats import CACHE_SCALE
from cute_lowbit.checkpoints.methods.gptq import Gptq
from cute_lowbit.checkpoints.tensors import Tensors
from cute_lowbit.formats.gptq import fields
from cute_lowbit.layers.sharding import dense_layer

Received = dict[str, torch.Tensor]
"""One stored layer's tensors, by the ends of their names."""


class Shape(NamedTuple):
    """Of a whole stored layer."""

    n: int
    k: int


def open_source(folder: Path, config: Any, dtype: torch.dtype, is_dummy: bool) -> "Source":
    folder = files.whole_model(folder)
    method = method_of(folder, files.read_json(folder / "config.json"))
    method.select(SimpleNamespace(config=config))  # Some refuse an architecture.
    try:
        return Source(folder, method, dtype)
    except FileNotFoundError as error:
        if not is_dummy:
            raise
        if type(method) is not Gptq or method.settings.get("dynamic"):
            raise ValueError(
                f"{error}. Dummy weights can be made from config.json alone only for GPTQ without `dynamic`; "
                "for any other format the files have to be there"
            ) from error
    return RandomSource(folder, method, dtype)


class Source:
    """It reads the files' headers. The tensors come from vLLM, which may have them from elsewhere."""

    def __init__(self, folder: Path, method: Method, dtype: torch.dtype) -> None:
        self.folder, self.method, self.dtype = folder, method, dtype
        self._stored = self._open()
        self._dtypes: dict[str, torch.dtype] = {}
        self._parts: dict[str, list[str]] = defaultdict(list)
        for name in self._stored.names():
            if not method.is_unused(name):
                owner, _, part = name.replace(".rms_norm.weight", ".rms_norm/weight").rpartition(".")
                self._parts[owner].append(part.replace("/", "."))
        self._names = {name: name for name in self._parts}
        for name in method.scaled_activations(self._stored):
            raise self._stored.error(f"{name}.scales", "scales an activation, which vLLM has no place for")

    def _open(self) -> Tensors:
        return Tensors(self.folder, self.method.settings.get("model_file_base_name"))

    @cached_property
    def has_cache_scales(self) -> bool:
        return any(map(CACHE_SCALE.search, self._stored.names()))

    def rename(self, mapped: Callable[[list[str]], list[str]]) -> None:
        """Also know each layer by the name that vLLM gives it."""
        self._names |= {
            new.removesuffix(".weight"): stored
            for name, stored in self._names.items()
            for new in mapped([f"{name}.weight"])
        }

    def find(self, name: str) -> str | None:
        """The stored name of a layer. Checkpoints of a base model lack the first part of vLLM's."""
        return self._names.get(name) or self._names.get(name.partition(".")[2])

    def is_packed(self, name: str, role: str = "linear") -> bool:
        return self.method.is_quantised(self._slot(name, Shape(0, 0), role, self._stored))

    def parts(self, name: str, role: str) -> dict[str, torch.dtype]:
        """What vLLM will deliver of that layer. It adds all biases itself, bar those of experts."""
        parts = [part for part in self._parts[name] if part != "bias" or role == "expert"]
        for part in parts:
            if part not in self._dtypes:  # It only spares vLLM's warning, so any one layer's will do.
                self._dtypes[part] = self._stored.read(f"{name}.{part}").dtype
        return {part: self._dtypes[part] for part in parts}

    def check_bias(self, name: str, has_bias: bool) -> None:
        method, bias = self.method, f"{name}.bias"
        if bias not in self._stored:
            return
        if has_bias and isinstance(method, BitNet) and not (method.divides or method.online):
            raise self._stored.error(
                bias, "would have to be multiplied by weight_scale, and vLLM only adds it"
            )
        if not has_bias and self._stored.read(bias).any():
            raise self._stored.error(bias, "is not zero, and vLLM's model has no bias there")

    def stand_ins(self, shapes: dict[str, Shape], role: str, device: torch.device) -> Iterable[Received]:
        """Real weights get the layout that a later reload will need."""
        stored = self._open()  # A pickle gives each tensor only once.
        for name in shapes:
            yield {part: stored.read(f"{name}.{part}").to(device) for part in self.parts(name, role)}

    def build(self, batch: dict[str, Received], shape: Shape, role: str) -> Iterable[torch.nn.Module]:
        """Whole layers, on the device of their tensors. One may be dense, among packed neighbours."""
        held = {f"{name}.{part}": each for name, parts in batch.items() for part, each in parts.items()}
        tensors, device = Tensors.holding(self.folder, held), next(iter(held.values())).device
        slots = [self._slot(name, shape, role, tensors) for name in batch]
        for slot in slots:
            slot.device, slot.stored_parts = device, list(batch[slot.name])
        if role == "expert" or all(self.is_packed(name, role) for name in batch):
            return building.layers(self.method, slots, "auto")
        (slot,) = slots
        weight = slot.read("weight", shape)
        slot.check_all_read()
        return [dense_layer(weight.to(self.dtype), None)]

    def _slot(self, name: str, shape: Shape, role: str, tensors: Tensors) -> Slot:
        return Slot(name, name, *shape, False, role, tensors, self.dtype, False, None)


class RandomSource(Source):
    """GPTQ weights that fit a config.json with no files beside it."""

    def _open(self) -> Tensors:
        return Tensors.holding(self.folder, {})

    def find(self, name: str) -> str:
        return name

    def is_packed(self, name: str, role: str = "linear") -> bool:
        return role in ("linear", "expert") or (role == "head" and bool(self.method.settings.get("lm_head")))

    def parts(self, name: str, role: str) -> dict[str, torch.dtype]:
        return dict.fromkeys(("qweight", "qzeros", "g_idx"), torch.int32) | {"scales": torch.float16}

    def stand_ins(self, shapes: dict[str, Shape], role: str, device: torch.device) -> Iterable[Received]:
        """All share one order, as layers do that were quantised on one input."""
        bits: int = self.method.settings["bits"]
        shared = {shape: self._zeros_and_order(shape, device) for shape in dict.fromkeys(shapes.values())}
        for shape in shapes.values():
            (n, k), held = shape, shared[shape]
            words = (fields.word_count(k, bits), n)
            scales = torch.empty(len(held["qzeros"]), n, dtype=torch.float16, device=device)
            yield held | {
                "qweight": torch.randint(-(2**31), 2**31, words, dtype=torch.int32, device=device),
                # With one sign, the codes' mean would build up until all tokens went to the same experts.
                "scales": scales.normal_(std=k**-0.5 / 2 ** (bits - 1)),
            }

    def _zeros_and_order(self, shape: Shape, device: torch.device) -> Received:
        settings, (n, k) = self.method.settings, shape
        bits, middle = settings["bits"], 2 ** (settings["bits"] - 1)
        size = k if settings["group_size"] == -1 else settings["group_size"]
        low, high = (middle, middle + 1) if settings["sym"] else (1, 2 * middle)
        zeros = torch.randint(low, high, (n, fields.group_count(k, size)), device=device)
        zeros -= int(settings["checkpoint_format"] == "gptq")
        shuffled = torch.randperm(k, generator=torch.Generator().manual_seed(0))
        order = shuffled if settings.get("desc_act") else torch.arange(k)
        return {
            "qzeros": fields.write_fields(zeros.byte(), bits).T.contiguous(),
            "g_idx": (order // size).to(device, torch.int32),
        }
