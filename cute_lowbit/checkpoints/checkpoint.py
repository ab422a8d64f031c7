"""What a folder holds: which method, which architecture, and which of its layers are quantised."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import tqdm

from cute_lowbit.checkpoints import files, gptq
from cute_lowbit.checkpoints.bitnet import BitNet
from cute_lowbit.checkpoints.files import Tensors, read_json
from cute_lowbit.checkpoints.method import FLOATS, Method, Slot
from cute_lowbit.checkpoints.qtip import Qtip
from cute_lowbit.layers.base import PackedLinear

_METHODS: dict[str, type[Method]] = {
    "bitnet": BitNet,
    "gptq": gptq.Gptq,
    "awq": gptq.Awq,
    "compressed-tensors": gptq.CompressedTensors,
}
_SIDE_FILES = ("quantize_config.json", "quant_config.json")
_CAST_AT_ONCE = 2**18


class Checkpoint:
    """Opening one checks its settings and reads no tensor."""

    def __init__(self, source: str | os.PathLike[str], dtype: Any = None, **options: Any) -> None:
        """`options` are the hub's, or override the config. The others are left in `self.options`."""
        self.folder = files.locate(source, **{k: options.pop(k) for k in options.keys() & files.HUB_OPTIONS})
        settings = read_json(self.folder / "config.json")
        self.method = _method(self.folder, settings)
        self.config, self.options = _architecture(self.folder / "config.json", settings, options)
        self.config.dtype = _dtype(dtype, self.config.dtype, self.method)
        self.tensors = Tensors(self.folder, self.method.settings.get("model_file_base_name"))
        with torch.device("meta"):
            self.skeleton = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)](
                copy.deepcopy(self.config)
            )
        self.slots = self._quantised_slots()
        if any(slot.is_head for slot in self.slots):
            self.config.tie_word_embeddings = False

    def _quantised_slots(self) -> list[Slot]:
        slots, head = [], self.skeleton.get_output_embeddings()
        for name, module in self.skeleton.named_modules():
            if isinstance(module, torch.nn.Linear | Conv1D):
                n, k = module.weight.T.shape if isinstance(module, Conv1D) else module.weight.shape
                slot = Slot(
                    name, n, k, module.bias is not None, module is head, self.tensors, self.config.dtype
                )
                slots += [slot] if self.method.is_quantised(slot) else []
        claimed = {slot.name for slot in slots}
        for name in self.tensors.names():
            owner, _, part = name.rpartition(".")
            if part in self.method.marks and owner not in claimed:
                raise self.tensors.error(
                    name, f"belongs to no linear layer of {type(self.skeleton).__name__}"
                )
        if not slots:
            raise ValueError(
                f"{self.tensors.path} holds no {self.method.marks[0]} tensor, "
                f"although {self.method.path.name} describes a quantised model"
            )
        return slots

    def packed_layers(self, device: torch.device, backend: str) -> Iterator[tuple[str, PackedLinear]]:
        """Read and repacked one at a time, so that no second copy of the checkpoint ever exists."""
        for slot in tqdm(self.slots, desc="Repacking layers"):
            slot.device = device
            yield slot.name, self._build(slot, backend)

    def _build(self, slot: Slot, backend: str) -> PackedLinear:
        arguments = self.method.read(slot)
        try:
            return self.method.build(backend, **arguments)
        except (ValueError, TypeError) as error:
            paths = sorted({str(self.tensors.file_of(f"{slot.name}.{part}")) for part in slot.dtypes})
            raise ValueError(f"{' and '.join(paths)}: in {slot.name}, {error}") from error

    def dense_tensors(self) -> dict[str, torch.Tensor]:
        """All the others. Checked here, because transformers takes any shape from a quantised checkpoint."""
        skeleton, packed = self.skeleton, tuple(f"{slot.name}." for slot in self.slots)
        expected = skeleton.state_dict()
        in_fp32 = skeleton._keep_in_fp32_modules or skeleton._keep_in_fp32_modules_strict
        dense = {}
        for name in self.tensors.names():
            if name.startswith(packed):
                continue
            like = expected.get(name, expected.get(f"{skeleton.base_model_prefix}.{name}"))
            if like is None or not like.is_floating_point():
                dense[name] = self.tensors.read(name)
            else:
                tensor = self.tensors.read(name, [like.shape], FLOATS)
                dense[name] = tensor if in_fp32 else _cast(tensor, self.config.dtype)
        return dense

    def generation_config(self) -> Any:
        path = self.folder / "generation_config.json"
        return transformers.GenerationConfig.from_dict(read_json(path)) if path.exists() else None


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In place between the 16-bit types, since an embedding can be half of a checkpoint."""
    if tensor.dtype == dtype or tensor.itemsize != dtype.itemsize or not tensor.is_contiguous():
        return tensor.to(dtype)
    for part in tensor.view(-1).split(_CAST_AT_ONCE):
        part.view(dtype).copy_(part.to(dtype))
    return tensor.view(dtype)


def _method(folder: Path, config: dict[str, Any]) -> Method:
    """config.json has the last word, and a side file fills in what it leaves out."""
    path = folder / "config.json"
    key = "quip_params" if config.get("quip_params") else "quantization_config"
    settings = config.get(key) or {}
    if not isinstance(settings, dict):
        raise ValueError(f"{path}: {key} is {settings!r}; wanted a JSON object")
    if key == "quip_params":
        return Qtip(settings, path)
    settings = _given(settings)
    side_file = next((folder / name for name in _SIDE_FILES if (folder / name).exists()), None)
    beside = _given(read_json(side_file)) if side_file else {}
    if not settings and not beside:
        raise ValueError(
            f"{path} has neither quantization_config nor quip_params, and there is no {_SIDE_FILES[0]}; "
            "a model that is not quantised loads with transformers itself"
        )
    if side_file:
        path = path if settings else side_file
        settings = gptq.canonical(beside) | gptq.canonical(settings)
    unnamed = "awq" if "zero_point" in settings else "gptq"
    name = str(settings.get("quant_method") or settings.get("method") or unnamed).lower()
    if name not in _METHODS:
        raise ValueError(
            f"{path}: quant_method is {name!r}; wanted {', '.join(_METHODS)}, or QTIP's quip_params"
        )
    return _METHODS[name](settings, path)


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in settings.items() if value is not None}


def _architecture(
    path: Path, settings: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The transformers config with the caller's overrides, and the options that were not overrides."""
    model_type = settings.get("model_type")
    known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    if not known or transformers.CONFIG_MAPPING[model_type] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"{path}: model_type is {model_type!r}; wanted a causal language model "
            f"that transformers {transformers.__version__} implements"
        )
    settings = {
        key: value for key, value in settings.items() if key not in ("quantization_config", "auto_map")
    }
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(
            settings, return_unused_kwargs=True, **options
        )
    except Exception as error:  # Its validators raise classes of their own.
        raise ValueError(f"{path}: {error}") from error


def _dtype(asked: Any, configured: Any, method: Method) -> torch.dtype:
    if asked is None or asked == "auto":
        return configured if configured in method.activations else method.activations[0]
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype) or dtype not in method.activations:
        raise ValueError(f"dtype is {asked!r}; wanted {' or '.join(map(str, method.activations))}")
    return dtype
