"""Low-bit LLM weights, multiplied without being expanded in memory."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from cute_lowbit._public import *  # noqa: F403

__all__ = [  # noqa: F405
    "BitLinear",
    "EXL3Linear",
    "Experts",
    "FP4Linear",
    "FP8Linear",
    "GPTQLinear",
    "Q4Matrix",
    "SimulationError",
    "TrellisLinear",
    "bitlinear_fused_int8xint2",
    "decode_compressed",
    "from_pretrained",
    "pack_int2",
    "packbits",
    "quantize_activations",
    "register",
    "segment_packbits",
    "simulate",
    "unpack_int2",
    "unpackbits",
]


def __getattr__(name: str) -> Any:
    """The names are imported on first use, so that `cute-lowbit --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    public = importlib.import_module("cute_lowbit._public")
    globals().update({each: getattr(public, each) for each in __all__})
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
