"""What a model's rotary embedding allows: how long a text may be, and when its cache goes stale."""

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


def goes_stale(config: Any, length: int) -> bool:
    """Whether the frequencies change as the text reaches that length, so that cached keys no longer hold."""
    config = config.get_text_config()
    for rope in _ropes(config):
        kind = rope.get("rope_type", "")
        if kind == "longrope" and length == _original_length(config, rope) + 1:
            return True
        if "dynamic" in kind and length > config.max_position_embeddings:
            return True
    return False


def is_fixed(config: Any) -> bool:
    kinds = (rope.get("rope_type", "") for rope in _ropes(config.get_text_config()))
    return not any(kind == "longrope" or "dynamic" in kind for kind in kinds)
