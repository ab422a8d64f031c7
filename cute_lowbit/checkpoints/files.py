"""Finding a checkpoint's folder, and reading its settings."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

HUB_OPTIONS = ("subfolder", "revision", "cache_dir", "token", "local_files_only", "force_download")

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
PICKLES = (".bin", ".pt", ".pth")
SIDE_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
MODELOPT_FILE = "hf_quant_config.json"
ADAPTER_FILE, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model"
PREVIOUS = ".cute_lowbit-previous"
"""Holds the old model while `save_pretrained` replaces it."""
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")


def locate(
    source: str | os.PathLike[str],
    subfolder: str = "",
    weights: bool = True,
    small: Sequence[str] = SMALL_FILES,
    **options: Any,
) -> Path:
    """The folder itself, or a download of that hub repository. Pickles are fetched only as a last resort."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path / subfolder
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; wanted the folder that holds config.json")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise FileNotFoundError(f"{source} is neither a folder nor a hub id such as 'owner/model'")

    def download(*patterns: str) -> Path:
        wanted = [f"{subfolder}/{pattern}".lstrip("/") for pattern in patterns]
        deeper = f"{subfolder}/*/*".lstrip("/")
        snapshot = huggingface_hub.snapshot_download(
            source, allow_patterns=wanted, ignore_patterns=deeper, **options
        )
        return Path(str(snapshot), subfolder)

    try:
        folder = download(*small, *["*.safetensors"] * weights)
        if weights and all(path.stem == ADAPTER_WEIGHTS for path in folder.glob("*.safetensors")):
            download(*(f"*{suffix}" for suffix in PICKLES))
    except OSError as error:
        raise FileNotFoundError(f"{source} is not a folder, and the hub did not give it: {error}") from error
    return folder


def whole_model(folder: Path) -> Path:
    """The folder, unless a save was killed in the midst of replacing its model."""
    is_interrupted = not (folder / "config.json").exists() and (folder / PREVIOUS / "config.json").exists()
    return folder / PREVIOUS if is_interrupted else folder


def read_json(path: Path) -> dict[str, Any]:
    """Takes UTF-8, 16 or 32, with or without a byte order mark."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        content = json.loads(path.read_bytes(), object_hook=_untagged)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; wanted a JSON object")
    return content


def _untagged(entry: dict[str, Any]) -> Any:
    """transformers writes Infinity and NaN as objects."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry
