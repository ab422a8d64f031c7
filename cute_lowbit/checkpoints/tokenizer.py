"""A checkpoint's tokenizer."""

import codecs
import tempfile
from pathlib import Path
from typing import Any

import transformers

from cute_lowbit.checkpoints import adapters, files

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


def load_tokenizer(source: str) -> Any:
    """From the folder or hub id, or else from the base model that it names, as QTIP's checkpoints do."""
    folder = files.locate(source, weights=False)
    if not _has_vocabulary(folder):
        folder, _ = adapters.resolve(folder, weights=False)
    if not _has_vocabulary(folder):
        base = files.read_json(folder / "config.json").get("_name_or_path")
        lack = f"{source} has no {_VOCABULARIES[0]}; name a tokenizer with --tokenizer"
        try:
            folder = files.locate(base, weights=False) if isinstance(base, str) and base else folder
        except OSError as error:
            raise FileNotFoundError(f"{lack} (its base model {error})") from error
        if not _has_vocabulary(folder):
            raise FileNotFoundError(lack)
    # transformers reads only plain UTF-8, so it gets a copy without byte order marks.
    with tempfile.TemporaryDirectory() as copy:
        for path in (path for pattern in files.SMALL_FILES for path in folder.glob(pattern)):
            Path(copy, path.name).write_bytes(_plain_utf8(path))
        try:
            return transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises the base class.
            raise ValueError(f"the tokenizer in {folder} can't be read: {error}") from error


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def _plain_utf8(path: Path) -> bytes:
    content = path.read_bytes()
    if path.suffix != ".model" and content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16").encode()
    return content.removeprefix(codecs.BOM_UTF8)
