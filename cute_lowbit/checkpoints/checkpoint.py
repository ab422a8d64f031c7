"""What a folder holds: which method, which architecture, and what each of its tensors is for."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import tqdm

from cute_lowbit.checkpoints import adapters, architecture, building, files, mixtures, unfused, wrappers
from cute_lowbit.checkpoints.files import read_json
from cute_lowbit.checkpoints.methods import method_of
from cute_lowbit.checkpoints.methods.base import FLOATS, Method, Slot
from cute_lowbit.checkpoints.names import Names
from cute_lowbit.checkpoints.tensors import Tensors
from cute_lowbit.layers.experts import Experts
from cute_lowbit.layers.linear import PackedLinear

_CAST_AT_ONCE = 2**18


class Checkpoint:
    """Opening one checks its settings and finds a use for every tensor. It reads none of them."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        dtype: Any = None,
        *,
        quantize: str | None = None,
        activations: str | None = None,
        takes_fp32: bool = False,
        maps: bool = False,
        model_class: type | None = None,
        config: Any = None,
        **options: Any,
    ) -> None:
        """`options` are the hub's, or override the config. The others are left in `self.options`.

        The reference `takes_fp32`, and most kernels don't. transformers' loaders choose the `model_class`
        themselves, and may have made the `config`.
        """
        hub_options = {key: options.pop(key) for key in options.keys() & files.HUB_OPTIONS}
        folder, self.adapter = adapters.resolve(files.locate(source, **hub_options), **hub_options)
        self.folder = files.whole_model(folder)
        path = self.folder / "config.json"
        self._settings = read_json(path)
        self.method = method_of(self.folder, self._settings, quantize)
        config, self.options = architecture.configure(path, self._settings, options, config)
        self.tensors = Tensors(self.folder, self.method.settings.get("model_file_base_name"), maps)
        self.skeleton = architecture.skeleton(path, config, self.tensors, model_class)
        self.config = config if type(config) is type(self.skeleton.config) else config.get_text_config()
        self.config.dtype = _dtype(
            dtype, config.dtype or config.get_text_config().dtype, self.method, takes_fp32
        )
        self.scaled_activations = [
            wrappers.scale_activation(self.skeleton, name, self.tensors)
            for name in self.method.scaled_activations(self.tensors)
        ]
        self.rotated = wrappers.down_projections(self.skeleton, path) if self.method.rotates else []
        self.unfused = unfused.find(self.skeleton, self.tensors) if self.method.unfuses else {}
        unfused.split(self.skeleton, self.unfused)

        self._names = Names(self.skeleton, self.tensors, self.options.get("key_mapping"))
        self.linear_slots: list[Slot] = []
        self.mixtures: list[mixtures.ExpertSlots] = []
        self.dense_slots: list[Slot] = []
        self._expanded: list[Slot] = []
        new_slot = partial(Slot, dtype=self.config.dtype, is_transposed=False, activations=activations)
        self.method.select(self.skeleton)
        self._find_slots(new_slot)
        self._find_mixtures(new_slot)
        self.stored_names: dict[str, str] = {}
        """Of the dense tensors, by their names in the model."""
        self._converted: list[str] = []
        self._unused: list[str] = []
        self._assign_tensors()

    @property
    def slots(self) -> list[Slot]:
        """Of every packed layer, and of every matrix of the packed experts."""
        return [*self.linear_slots, *(slot for mixture in self.mixtures for slot in mixture.slots)]

    def _find_slots(self, new_slot: Callable[..., Slot]) -> None:
        stored_names, head = self._names.modules(), self.skeleton.get_output_embeddings()
        routers = mixtures.routers(self.skeleton)
        for name, module in self.skeleton.named_modules():
            is_linear = isinstance(module, torch.nn.Linear | Conv1D)
            if name in routers:
                role, is_transposed = "router", False
            elif is_linear:
                role, is_transposed = "head" if module is head else "linear", isinstance(module, Conv1D)
            elif isinstance(module, torch.nn.Embedding) and self.method.embedding_axis:
                role, is_transposed = "embedding", self.method.embedding_axis == "k"
            else:
                continue
            n, k = module.weight.T.shape if is_transposed else module.weight.shape
            has_bias, stored = getattr(module, "bias", None) is not None, stored_names.get(name, name)
            slot = new_slot(name, stored, n, k, has_bias, role, self.tensors, is_transposed=is_transposed)
            is_quantised = self.method.is_quantised(slot)
            if is_quantised:
                (self.linear_slots if is_linear else self._expanded).append(slot)
            if not is_quantised or (role == "router" and not is_linear):  # That is saved dense.
                self.dense_slots.append(slot)
        if any(slot.role == "head" for slot in self.slots):
            self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = False
            self.skeleton.all_tied_weights_keys = {}

    def _find_mixtures(self, new_slot: Callable[..., Slot]) -> None:
        method, path = self.method, self.folder / "config.json"
        found = list(mixtures.find(self.skeleton, self._names, self.tensors, method.stacked_parts, new_slot))
        for mixture in found:
            dense = [slot for slot in mixture.slots if not method.is_quantised(slot)]
            if not dense:
                self.mixtures.append(mixture)
            elif method.marks and len(dense) < len(mixture.slots):
                raise dense[0].error(
                    method.marks[0],
                    "is missing; a mixture of experts has to be all quantised or all dense, "
                    "with gate and up apart",
                )
            else:
                self.dense_slots += mixture.slots
        others = mixtures.all_in(self.skeleton).keys() - {mixture.name for mixture in found}
        if others and not method.marks:
            raise ValueError(
                f"{path} describes a mixture of experts ({min(others)}) that quantize can't pack"
            )
        if method.rotates and (found or others):
            raise ValueError(f"{path} sets rotation, which is not implemented for a mixture of experts")

    def _assign_tensors(self) -> None:
        slots = [*self.slots, *self._expanded]
        packed, names = {slot.stored_name: slot for slot in slots}, self._names
        stacks = {stack for mixture in self.mixtures for stack in mixture.stacks}
        of_experts = tuple(f"{mixture.stored_name}." for mixture in self.mixtures)
        replaced = {mixture.name for mixture in self.mixtures}
        provided = {name for name in names.expected if name.rpartition(".")[0] in replaced}
        for stored in (name for name in self.tensors.names() if name not in stacks):
            if self.method.is_unused(stored):
                self._unused.append(stored)
                continue
            owners = accumulate(stored.split("."), "{}.{}".format)
            owner = next((owner for owner in owners if owner in packed), "")
            part = stored[len(owner) + 1 :]
            # A router keeps its module, and any other tensor that this has.
            if owner and (part in ("weight", "bias") or f"{packed[owner].name}.{part}" not in names.expected):
                packed[owner].stored_parts.append(part)
                continue
            if stored.startswith(of_experts):
                raise self._stray(stored)
            name, converted = names.in_model(stored)
            if name in names.expected and not converted:
                if (other := self.stored_names.setdefault(name, stored)) != stored:
                    raise self.tensors.error(stored, f"and {other} are two names of one tensor")
            elif name in names.expected and stored.rpartition(".")[2] not in self.method.marks:
                self._converted.append(stored)
                provided.update(converted)
            elif names.is_unused(stored) and not names.is_computed(stored):
                self._unused.append(stored)
            elif not names.is_computed(stored):
                raise self._stray(stored)
        if not self.slots and not self.method.marks:
            raise ValueError(f"{self.tensors.path} holds no linear layer whose width that format can take")
        if not self.slots:
            raise ValueError(
                f"{self.tensors.path} holds no {self.method.marks[0]} tensor, "
                f"although {self.method.settings.path.name} describes a quantised model"
            )
        provided.update(self.stored_names, (f"{s.name}.{part}" for s in slots for part in ("weight", "bias")))
        if missing := names.missing(provided):
            others = f", and so are {len(missing) - 1} more" * (len(missing) > 1)
            raise self.tensors.error(missing[0], f"is missing{others}; config.json describes such a tensor")

    def _stray(self, stored: str) -> ValueError:
        model = type(self.skeleton).__name__
        if "experts" in stored:
            return self.tensors.error(
                stored, f"has no place in the mixture of experts of {model}, or none that Experts implements"
            )
        if stored.rpartition(".")[2] in self.method.marks:
            return self.tensors.error(stored, f"belongs to no linear layer of {model}")
        return self.tensors.error(
            stored, f"is no tensor of {model}, and ignoring it could change the numbers"
        )

    def packed_layers(self, device: torch.device, backend: str) -> Iterator[tuple[str, Any]]:
        """Read and repacked one at a time, so that no second copy of the checkpoint ever exists."""
        for slot in self.slots:
            slot.device = device
        for each in tqdm([*self.linear_slots, *self.mixtures], desc="Repacking layers", disable=None):
            yield each.name, self._build(each, backend).to(self.config.dtype)

    def _build(self, each: Slot | mixtures.ExpertSlots, backend: str) -> torch.nn.Module:
        if isinstance(each, Slot):
            return building.layer(self.method, each, backend)
        return self._build_experts(each, backend)

    def _build_experts(self, mixture: mixtures.ExpertSlots, backend: str) -> Experts:
        roles = [self._build_many(slots, backend) for slots in zip(*mixture.experts, strict=True)]
        try:
            layer = Experts(*roles, activation=mixture.gate, backend=backend)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.tensors.path}: in {mixture.stored_name}, {error}") from error
        slots = getattr(self.config.get_text_config(), "num_experts_per_tok", None)
        layer._slots = slots if isinstance(slots, int) else None
        return layer

    def _build_many(self, slots: Sequence[Slot], backend: str) -> list[PackedLinear]:
        batches = building.batches(slots, slots[0].n, slots[0].k)
        return [layer for batch in batches for layer in building.layers(self.method, batch, backend)]

    def dense_tensors(self) -> dict[str, torch.Tensor]:
        """By stored name. Checked here, because transformers takes any shape from a quantised checkpoint."""
        in_fp32 = self.skeleton._keep_in_fp32_modules or self.skeleton._keep_in_fp32_modules_strict
        dense = {stored: self.tensors.read(stored, dtypes=FLOATS) for stored in self._converted}
        for name, stored in self.stored_names.items():
            like = self._names.expected[name]
            if like.is_floating_point():
                tensor = self.method.read_dense(self.tensors, stored, like.shape)
                dense[stored] = tensor if in_fp32 else _cast(tensor, self.config.dtype)
            else:
                dense[stored] = self.tensors.read(stored, [like.shape])
        # A look-up has no product to fuse the decoding into, and a router's module does more than multiply.
        for slot in self._expanded:
            layer = building.layer(self.method, slot, "torch")
            weight, bias = layer.dequantize(), layer._bias
            parts = {"weight": weight.T if slot.is_transposed else weight}
            parts |= {} if bias is None or not slot.has_bias else {"bias": bias[: slot.n]}
            for part, tensor in parts.items():
                stored = self.stored_names[f"{slot.name}.{part}"] = f"{slot.stored_name}.{part}"
                dense[stored] = tensor.to(self.config.dtype).contiguous()
        return dense

    def unused_tensors(self) -> dict[str, torch.Tensor]:
        """Those that only other programs run. They are kept so that saving loses nothing."""
        kept = {name: tensor for slot in self.slots for name, tensor in slot.kept.items()}
        return kept | {name: self.tensors.read(name).clone() for name in self._unused}

    def generation_config(self) -> Any:
        return architecture.generation_config(self.folder, self._settings, self.config)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In place between the 16-bit types, since an embedding can be half of a checkpoint."""
    if tensor.dtype == dtype or tensor.itemsize != dtype.itemsize or not tensor.is_contiguous():
        return tensor.to(dtype)
    for part in tensor.view(-1).split(_CAST_AT_ONCE):
        part.view(dtype).copy_(part.to(dtype))
    return tensor.view(dtype)


def _dtype(asked: Any, configured: Any, method: Method, takes_fp32: bool) -> torch.dtype:
    if asked is None or asked == "auto":
        return configured if configured in method.dtypes else method.dtypes[0]
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype) or dtype not in (*method.dtypes, *[torch.float32] * takes_fp32):
        otherwise = "" if torch.float32 in method.dtypes else ", or on a CPU torch.float32"
        raise ValueError(f"dtype is {asked!r}; wanted {' or '.join(map(str, method.dtypes))}{otherwise}")
    return dtype
