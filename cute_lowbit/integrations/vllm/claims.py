"""Which checkpoints we take unasked. Every vLLM user who has us installed runs this, so it is light."""

from collections.abc import Collection, Mapping
from typing import Any

_ONLY_OURS = ("bitnet", "exl3")
_ORDER_DROPPED_IN = (0, 30)
_GROUP_ORDERS = ("group", "dynamic", True)


def is_beyond_vllm(settings: Mapping[str, Any], version: tuple, methods: Collection[str]) -> bool:
    """Whether that vLLM, with those methods, refuses such a `quantization_config` or misreads it."""
    method, takes_order = settings.get("quant_method"), version[:2] < _ORDER_DROPPED_IN
    if method == "gptq":
        rules = _objects(settings.get("dynamic"))
        schemes = [settings, *({**settings, **rule} for rule in rules)]
        is_rotated = settings.get("rotation") not in (None, "none", "", False)  # vLLM would ignore that.
        return is_rotated or any(_needs_our_kernels(scheme, takes_order) for scheme in schemes)
    if method == "compressed-tensors":
        weights = [group.get("weights") for group in _objects(settings.get("config_groups"))]
        orders = [each.get("actorder") for each in weights if isinstance(each, Mapping)]
        return not takes_order and any(order in _GROUP_ORDERS for order in orders)
    return method in _ONLY_OURS and method not in methods


def _needs_our_kernels(scheme: Mapping[str, Any], takes_order: bool) -> bool:
    is_reordered = bool(scheme.get("desc_act")) and scheme.get("group_size") != -1
    return scheme.get("bits") in (2, 3) or scheme.get("sym") is False or (is_reordered and not takes_order)


def _objects(table: Any) -> list[Mapping[str, Any]]:
    """Malformed settings are left for vLLM to complain of."""
    return (
        [each for each in table.values() if isinstance(each, Mapping)] if isinstance(table, Mapping) else []
    )
