"""Noticing what a program has done to a model, since a fused step or a graph would pass it by."""

from typing import Any

import torch

from cute_lowbit.runtime import settings

# transformers leaves these on a model that once gave its hidden states. They idle until it is asked again.
_IDLE_HOOKS = "transformers.utils.output_capturing"
_REPLACED = {"forward", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill"}
_KNOWN_PACKAGES = ("torch.nn.", "transformers.", "peft.", "cute_lowbit")
_META = torch.device("meta")
_SETTINGS = (bool, int, float, str, type(None))


def is_intercepted(model: Any) -> bool:
    """Whether any Python has to run at each step: a hook, a replaced method, or dropout."""
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    return any(
        (module.training and _minds_training(module))
        or module._forward_pre_hooks
        or any(getattr(hook, "__module__", None) != _IDLE_HOOKS for hook in module._forward_hooks.values())
        or not _REPLACED.isdisjoint(vars(module))
        for module in model.modules()
    )


def _minds_training(module: Any) -> bool:
    """Any new module is in training mode, an adapter's too."""
    if isinstance(module, torch.nn.Dropout):
        return module.p > 0
    return type(module).__module__.startswith("transformers.models.")


def is_known(model: Any) -> bool:
    """Whether it is on one device, and has no code of the program's own, which might do anything."""
    return len({tensor.device for tensor in (*model.parameters(), *model.buffers())} - {_META}) <= 1 and all(
        type(module).forward.__module__.startswith(_KNOWN_PACKAGES) for module in model.modules()
    )


def is_ours(module: Any) -> bool:
    return type(module).__module__.partition(".")[0] == "cute_lowbit"


def backend_of(model: Any) -> str:
    """For the operations that are no products, which the other backends don't name."""
    backends = {vars(module).get("backend") for module in model.modules() if is_ours(module)}
    return "torch" if backends & {"torch", "wmma"} else "auto"


def is_split(module: Any) -> bool:
    """Whether it talks to other processes, which no graph of ours does."""
    return is_ours(module) and vars(module).get("group") is not None


class Snapshot:
    """Equal to a later one unless a module, a setting or a tensor was replaced, moved or written."""

    def __init__(self, model: Any) -> None:
        self._held: list[Any] = [*model.modules()][1:]
        """So that no other object takes their ids or addresses. The model itself must be free to die."""
        self._marks: list[Any] = [settings.switches, *_settings_of(model.config.get_text_config())]
        for module in (model, *self._held):
            self._marks += (id(module), type(module).forward)
            if type(module).__name__.endswith("RotaryEmbedding"):
                continue  # Some rewrite themselves, and each call takes its tables afresh.
            self._marks += _settings_of(module) if module is not model else ()
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if type(tensor) in (torch.Tensor, torch.nn.Parameter):
                    self._held.append(tensor.detach())
                    self._marks += (tensor.data_ptr(), tensor.is_inference() or tensor._version)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._marks == other._marks


def _settings_of(holder: Any) -> list[Any]:
    return [value for value in vars(holder).values() if type(value) in _SETTINGS]
