"""A folder's files of weights, whose tensors are read one at a time."""

import copy
import json
import os
import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch

from cute_lowbit.checkpoints.files import ADAPTER_WEIGHTS, PICKLES, SIDE_FILES, read_json

_WEIGHT_SUFFIXES = (".safetensors", *PICKLES)
_TRAINING_STATE = ("training_args", "optimizer", "scheduler", "rng_state")


class _File(NamedTuple):
    path: Path
    shapes: dict[str, list[int]]
    read: Callable[..., torch.Tensor]
    """Takes a name, and perhaps an index along the first axis."""


class Tensors:
    """The tensors of one file or of several shards. Nothing is read until it is asked for."""

    def __init__(self, folder: Path, base_name: str | None = None, maps: bool = False) -> None:
        """If it `maps` the files, reading copies nothing, which suits tensors that go on to a GPU."""
        self.path = _find_weights(folder, base_name)
        self._sources: dict[str, _File] = {}
        listed = _weight_map(self.path) if self.path.suffix == ".json" else {}
        for path in sorted(set(listed.values())) or [self.path]:
            if not path.is_file():
                held = next((f", which holds {name}," for name in listed if listed[name] == path), "")
                raise FileNotFoundError(f"{path}{held} is missing")
            file = _open_pickle(path) if path.suffix in PICKLES else _open_safetensors(path, maps)
            self._sources |= {name: file for name in file.shapes if listed.get(name, path) == path}
        for name in sorted(listed.keys() - self._sources.keys()):
            raise ValueError(f"{listed[name]} lacks the tensor {name}, which {self.path.name} places there")

    @classmethod
    def holding(cls, path: Path, held: dict[str, torch.Tensor]) -> "Tensors":
        file = _File(path, {name: list(tensor.shape) for name, tensor in held.items()}, held.__getitem__)
        tensors = cls.__new__(cls)
        tensors.path, tensors._sources = path, dict.fromkeys(held, file)
        return tensors

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __len__(self) -> int:
        return len(self._sources)

    def shape(self, name: str) -> list[int]:
        if name not in self:
            raise self.error(name, "is missing")
        return self._sources[name].shapes[name]

    def names(self) -> list[str]:
        return list(self._sources)

    def file_of(self, name: str) -> Path:
        return self._sources[name].path if name in self else self.path

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.file_of(name)}: {name} {problem}")

    def read(
        self, name: str, shapes: Sequence[Sequence[int]] = (), dtypes: Sequence[torch.dtype] = ()
    ) -> torch.Tensor:
        """A tensor of one of those shapes and dtypes, where any are given."""
        shape = self.shape(name)
        if shapes and shape not in map(list, shapes):
            raise self.error(name, f"has shape {shape}; wanted {' or '.join(str(list(s)) for s in shapes)}")
        try:
            tensor = self._sources[name].read(name)
        except safetensors.SafetensorError as error:
            raise self.error(name, f"can't be read: {error}") from error
        if dtypes and tensor.dtype not in dtypes:
            raise self.error(name, f"has dtype {tensor.dtype}; wanted {' or '.join(map(str, dtypes))}")
        return tensor

    def sliced(self, slices: Mapping[str, tuple[str, int, Callable[..., torch.Tensor]]]) -> "Tensors":
        """Other tensors, each of which is a function of one of these at one index of its first axis."""

        def read(name: str) -> torch.Tensor:
            whole, index, function = slices[name]
            return function(self._sources[whole].read(whole, index))

        view = copy.copy(self)
        view._sources = {}
        for name, (whole, _, function) in slices.items():
            shape = function(torch.empty(self.shape(whole)[1:], device="meta")).shape
            view._sources[name] = _File(self.file_of(whole), {name: list(shape)}, read)
        return view


def weight_files(folder: Path) -> list[Path]:
    """The file of weights, or the index and its shards."""
    configs = [read_json(folder / name) for name in ("config.json", *SIDE_FILES) if (folder / name).exists()]
    settings = [config.get("quantization_config", config) for config in configs]
    names = (each.get("model_file_base_name") for each in settings if isinstance(each, dict))
    path = _find_weights(folder, next(filter(None, names), None))
    return [path, *_weight_map(path).values()] if path.suffix == ".json" else [path]


def _find_weights(folder: Path, base_name: object) -> Path:
    for suffix in _WEIGHT_SUFFIXES:
        for stem in filter(None, (str(base_name or ""), "model", "pytorch_model")):
            for name in (f"{Path(stem).name}{suffix}", f"{Path(stem).name}{suffix}.index.json"):
                if os.path.lexists(folder / name):
                    return folder / name
    for suffix in _WEIGHT_SUFFIXES:
        found = sorted(folder.glob(f"*{suffix}.index.json")) or sorted(folder.glob(f"*{suffix}"))
        found = [path for path in found if not path.name.startswith((".", ADAPTER_WEIGHTS, *_TRAINING_STATE))]
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"{folder} holds {', '.join(path.name for path in found)}; wanted one of them alone, "
                f"or model{suffix}.index.json if they are shards"
            )
    raise FileNotFoundError(f"{folder} holds no model.safetensors, nor any other file of weights")


def _weight_map(index: Path) -> dict[str, Path]:
    listed = read_json(index).get("weight_map")
    if not listed or not isinstance(listed, dict) or not all(isinstance(v, str) for v in listed.values()):
        raise ValueError(f"{index} has no weight_map from tensors to their files")
    for file in set(listed.values()):
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{index} names {file}, which lies outside its folder")
    return {name: index.parent / file for name, file in listed.items()}


def _open_safetensors(path: Path, maps: bool) -> _File:
    try:
        # On a CPU, mapped pages would stay resident beside their repacked copies.
        file = safetensors.safe_open(path, framework="pt", backend="mmap" if maps else "pread")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} {_damage(path) or f'is not a safetensors file: {error}'}") from error

    def read(name: str, index: int | None = None) -> torch.Tensor:
        if index is None:
            return file.get_tensor(name)
        with safetensors.safe_open(path, framework="pt") as mapped:  # "pread" would read the whole tensor.
            return mapped.get_slice(name)[index].clone()

    names = file.keys()
    return _File(path, {name: file.get_slice(name).get_shape() for name in names}, read)


def _damage(path: Path) -> str | None:
    """What the safetensors library does not say: which tensor was cut short."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            return "is a Git LFS pointer; run `git lfs pull` to get the weights"
        header_size = int.from_bytes(start, "little")
        if 8 + header_size > size:
            return f"is truncated or not a safetensors file: its {size} bytes end before its header does"
        try:
            header = json.loads(file.read(header_size))
            ends = sorted((v["data_offsets"][1], k) for k, v in header.items() if k != "__metadata__")
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
    cut = [name for end, name in ends if 8 + header_size + end > size]
    return f"is truncated: it ends before the end of {cut[0]}" if cut else None


def _open_pickle(path: Path) -> _File:
    try:
        held = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        raise ValueError(
            f"{path} is truncated, or holds objects other than tensors, which are never unpickled"
        ) from error
    if not isinstance(held, dict) or not all(isinstance(value, torch.Tensor) for value in held.values()):
        raise ValueError(f"{path} does not hold a dictionary of tensors")

    def read(name: str, index: int | None = None) -> torch.Tensor:
        return (held.pop(name) if index is None else held[name][index]).detach().clone()

    return _File(path, {name: list(tensor.shape) for name, tensor in held.items()}, read)
