"""`save_pretrained`, such that a folder holds a whole model at every moment.

The new files are written beside the old ones, which are then linked into a hidden folder. config.json goes
first and comes last, and while it is gone the loader reads the hidden folder.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from cute_lowbit.checkpoints import files
from cute_lowbit.checkpoints.tensors import weight_files

_DRAFT = ".cute_lowbit-draft"
_CONFIG = "config.json"
_OURS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|(generation_)?config\.json")


def save(model: Any, tensors: dict[str, torch.Tensor], folder: Path, max_shard_size: int | str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / files.ADAPTER_FILE).exists():
        raise ValueError(
            f"{folder} holds {files.ADAPTER_FILE}, so loading would add that adapter to the model; "
            "save elsewhere, or move the adapter's files"
        )
    draft = folder / _DRAFT
    with _locked(folder):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            huggingface_hub.save_torch_state_dict(tensors, draft, max_shard_size=max_shard_size)
            _write_configs(model, draft, (folder / files.SIDE_FILES[0]).exists())
            for path in draft.iterdir():
                _flush(path)
            _replace(folder, draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _write_configs(model: Any, draft: Path, with_side_file: bool) -> None:
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    documents = {_CONFIG: config, **model.hf_quantizer.job.method.side_files()}
    # transformers sorts keys, and the order of `dynamic` decides which rule applies.
    if settings := getattr(model.config, "quantization_config", None):
        config["quantization_config"] = settings
        if with_side_file:
            documents[files.SIDE_FILES[0]] = settings
    for name, document in documents.items():
        (draft / name).write_text(json.dumps(document, indent=2) + "\n")
    if generation := getattr(model, "generation_config", None):
        text = generation.to_json_string(keys_to_pop=["compile_config"])
        (draft / "generation_config.json").write_text(text, encoding="utf-8")


def _replace(folder: Path, draft: Path) -> None:
    previous = folder / files.PREVIOUS
    is_interrupted = files.whole_model(folder) == previous
    if not is_interrupted:
        shutil.rmtree(previous, ignore_errors=True)
        _link_all(_model_files(folder), previous)
    old = [path.name for path in previous.iterdir()]
    try:
        _swap(folder, draft, old)
    except BaseException:
        _link_all(list(previous.iterdir()), draft / "undo")
        _swap(folder, draft / "undo", old)
        shutil.rmtree(previous, ignore_errors=True)
        raise
    shutil.rmtree(previous, ignore_errors=True)


def _model_files(folder: Path) -> list[Path]:
    """What a loader would read. Pickles are among them only if they are the weights."""
    found = {path for path in folder.iterdir() if _is_replaced(path.name)}
    if (folder / _CONFIG).exists():
        with contextlib.suppress(OSError, ValueError):  # What can't be loaded has no weights to keep.
            found.update(weight_files(folder))
    return [path for path in found if path.is_file() and path.parent == folder]


def _is_replaced(name: str) -> bool:
    return bool(_OURS.fullmatch(name)) or name in (*files.SIDE_FILES, files.MODELOPT_FILE)


def _link_all(paths: list[Path], target: Path) -> None:
    target.mkdir()
    for path in paths:
        try:
            os.link(path.resolve(), target / path.name)
        except OSError:  # Some file systems have no hard links.
            shutil.copy2(path, target / path.name)
            _flush(target / path.name)
    _flush(target)


def _swap(folder: Path, source: Path, old: list[str]) -> None:
    """Every old file goes, since a loader that looks for weights by their suffix would mix them in."""
    (folder / _CONFIG).unlink(missing_ok=True)
    _flush(folder)
    for path in folder.iterdir():
        if path.name in old or _is_replaced(path.name):
            path.unlink()
    for path in sorted(source.iterdir(), key=lambda path: path.name == _CONFIG):
        path.replace(folder / path.name)
        _flush(folder)


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
