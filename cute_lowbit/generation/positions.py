"""What a model's rotary embedding allows: how long a text may be, and when its cache goes stale."""

import math
from typing import Any


def _ropes(config: Any) -> list[dict[str, Any]]:
    """Some architectures have one for each kind of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [each for each in parameters.values() if isinstance(each, dict)] or [parameters]


def _original_length(config: Any, rope: dict[str, Any]) -> int:
    key = "original_max_position_embeddings"
    return rope.get(key) or getattr(config, key, None) or config.max_position_embeddings


def limit(config: Any) -> int | None:
    """A scaled embedding serves `factor` times the length that was trained, whatever the stated limit."""
    config = config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None)
    if not stated:
        return None
    scaled = (_original_length(config, rope) * (rope.get("factor") or 0) for rope in _ropes(config))
    return max(stated, *map(int, scaled))


def horizon(config: Any, length: int) -> float:
    """The longest text that has the frequencies of one of that length."""
    config, ends = config.get_text_config(), [math.inf]
    for rope in _ropes(config):
        kind = rope.get("rope_type", "")
        if kind == "longrope" and length <= _original_length(config, rope):
            ends.append(_original_length(config, rope))
        elif "dynamic" in kind:
            ends.append(max(length, config.max_position_embeddings))
    return min(ends)


def goes_stale(config: Any, prompt: int, length: int) -> bool:
    """Whether transformers would read keys of other frequencies on the way. Only Phi-3 starts afresh."""
    return horizon(config, prompt) < length - 1 and config.model_type != "phi3"


def kinds(config: Any) -> set[str]:
    return {rope.get("rope_type", "default") for rope in _ropes(config.get_text_config())}


FIXED = {"default", "linear", "llama3", "yarn"}
"""The kinds whose frequencies never change."""
