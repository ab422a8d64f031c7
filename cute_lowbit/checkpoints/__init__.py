"""Model folders as their makers publish them. Only this file imports without the `models` extra."""

import importlib.util
import os
from typing import Any

_EXTRA = ("transformers", "safetensors", "huggingface_hub")


def require_extra() -> None:
    if missing := [package for package in _EXTRA if importlib.util.find_spec(package) is None]:
        raise ImportError(
            f"loading a model needs {' and '.join(missing)}, from the extra cute-lowbit[models]; "
            "run `pip install '.[models]'` in a checkout, or `pip install transformers`"
        )


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    backend: str = "auto",
    quantize: str | None = None,
    activations: str | None = None,
    **kwargs: Any,
) -> Any:
    """A transformers model whose low-bit layers run on our kernels.

    Reads BitNet, GPTQ, AWQ, auto-round, compressed-tensors, ModelOpt, FP8, gpt-oss, QTIP and EXL3
    checkpoints. A dense one is rounded to `quantize`: "int4", "int8", "nvfp4" or "mxfp4". `activations` is
    that of `FP4Linear`; by default "auto" where the checkpoint declares 4-bit activations, and else "exact".

    The other keywords are those of transformers (`dtype`, `revision`, `attn_implementation`, ...), with
    `device_map` naming one device. Under `torchrun` each process gets its share of the model:
    `tensor_parallel=False` gives it the whole, and a process group shares the model among that group.
    """
    require_extra()
    from cute_lowbit.checkpoints.loading import load

    return load(folder_or_hub_id, backend=backend, quantize=quantize, activations=activations, **kwargs)


def register() -> None:
    """From now on, transformers' own loaders give these layers for every checkpoint that we read.

    That covers the auto classes, `pipeline`, and programs built on them. Other models load as before.
    """
    require_extra()
    from cute_lowbit.checkpoints import registration

    registration.register()
