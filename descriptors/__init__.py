"""Build, check and explain the descriptors of NVIDIA's tensor cores, on any CPU."""

from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` for this would cost more than the rest of the file.
if TYPE_CHECKING:
    from .errors import DescriptorError, DescriptorWarning
    from .instr import InstrDescriptor
    from .kinds import supports, targets_for
    from .layout import Layout
    from .mma_sm100_desc import (
        CFormat,
        F16F32Format,
        LayoutType,
        Major,
        MaxShift,
        MXF8F6F4Format,
        S8Format,
        Saturate,
        ScaleIn,
        make_instr_desc,
        make_smem_desc_base,
        make_smem_desc_start_addr,
        mma_op_to_idesc,
        smem_desc_base_from_tensor,
        to_C_format,
        to_UMMA_format,
    )
    from .mma_sm100_desc import _layout_type as _layout_type
    from .smem import SmemDescriptor
    from .tile import Tile

__all__ = [
    "CFormat",
    "DescriptorError",
    "DescriptorWarning",
    "F16F32Format",
    "InstrDescriptor",
    "Layout",
    "LayoutType",
    "MXF8F6F4Format",
    "Major",
    "MaxShift",
    "S8Format",
    "Saturate",
    "ScaleIn",
    "SmemDescriptor",
    "Tile",
    "make_instr_desc",
    "make_smem_desc_base",
    "make_smem_desc_start_addr",
    "mma_op_to_idesc",
    "smem_desc_base_from_tensor",
    "supports",
    "targets_for",
    "to_C_format",
    "to_UMMA_format",
]

_MODULES = ("errors", "kinds", "layout", "smem", "tile", "instr", "mma_sm100_desc")


def _load(name: str) -> object:
    """Find a name on its first use, so that importing the package costs next to nothing."""
    if name in _MODULES:
        return import_module(f".{name}", __name__)
    if name not in (*__all__, "_layout_type"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = next(module for module in map(_load, _MODULES) if hasattr(module, name))
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _load
